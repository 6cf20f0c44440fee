"""Sweeps over seeds."""


def check_each(seeds, check):
    """Call `check` on each seed. A failure says which one it was."""
    for seed in seeds:
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise

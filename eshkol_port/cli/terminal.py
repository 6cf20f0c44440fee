"""Results go to stdout. Progress, notes and errors go to stderr."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Any

from eshkol_lang.errors import aligned
from eshkol_port.insight.words import as_json

if TYPE_CHECKING:
    from rich.progress import Progress

FAILED, REFUSED, INTERRUPTED = 1, 2, 130
_LOGGED_UPDATES = 10
# Names come from strangers' files, and must not drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _inert(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def show(text: str = "") -> None:
    print(_inert(text), flush=True)


def tell(text: str) -> None:
    sys.stdout.flush()
    print(_inert(text), file=sys.stderr, flush=True)


def note(text: str) -> None:
    tell(f"note: {text}")


def show_table(rows: Iterable[Sequence[str]]) -> None:
    for line in aligned(list(rows)):
        show(line)


def show_json(result: Any) -> None:
    show(as_json(result))


def show_result(json: bool, facts: Any, *lines: str) -> None:
    """Show the `facts` if `json` was asked for, and otherwise the `lines` that tell them."""
    for text in [as_json(facts)] if json else lines:
        show(text)


def quietly() -> redirect_stdout:
    """Send what a model's source prints to stderr, clear of the results."""
    return redirect_stdout(sys.stderr)


@contextmanager
def working(title: str) -> Iterator[None]:
    """Do work of unknown length `quietly`. A terminal shows a moving bar and the time so far."""
    with quietly(), _bar(title, timed=True) if sys.stderr.isatty() else nullcontext() as bar:
        if bar:
            bar.add_task("", total=None)
        yield


def _bar(title: str, *, timed: bool = False) -> Progress:
    from rich import progress
    from rich.console import Console

    counts = progress.MofNCompleteColumn(), progress.TimeRemainingColumn(elapsed_when_finished=True)
    return progress.Progress(
        title,
        progress.BarColumn(),
        *([progress.TimeElapsedColumn()] if timed else counts),
        "{task.description}",
        console=Console(stderr=True),
        transient=True,
    )


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int, str], None]]:
    """Yield a function of the steps done, their total and a remark. A log gets a few lines."""
    if not sys.stderr.isatty():

        def log(done: int, total: int, remark: str) -> None:
            if done in (1, total) or done % -(-total // _LOGGED_UPDATES) == 0:
                tell(f"{title} {done}/{total} {remark}".rstrip())

        yield log
        return
    with _bar(title) as bar:
        task = bar.add_task("compiling", total=None)
        yield lambda done, total, remark: bar.update(
            task, completed=done, total=total, description=remark
        )

"""From forms to values: expansion, compilation to closures, and the machine that runs them."""

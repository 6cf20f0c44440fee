import pytest

from eshkol_lang.syntax.writer import display


@pytest.fixture
def xla(evaluate):
    return lambda text: evaluate(f"(require eshkol/xla) (define v (tensor [1 2 3])) {text}")


@pytest.fixture
def shown(xla):
    return lambda text: display(xla(text))

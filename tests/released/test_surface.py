"""A program that works with one release works with every later one."""

from released.surface import pinned, surface


def test_nothing_public_has_gone_and_nothing_is_public_by_accident():
    now, before = surface(), pinned()
    assert not sorted(before - now), "users' programs name these"
    assert not sorted(now - before), "make these private, or run python tests/released/surface.py"

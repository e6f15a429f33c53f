from tests.released.surface import PINNED, surface


def test_nothing_that_was_released_is_gone_or_changed():
    """A line may be edited only so that every call which it allowed still means the same."""
    assert sorted({*PINNED.read_text().splitlines()} - {*surface()}) == []


def test_nothing_becomes_public_by_accident():
    """What is added to surface.txt is supported for good. Otherwise give it an underscore."""
    assert sorted({*surface()} - {*PINNED.read_text().splitlines()}) == []

"""Help with a misspelt name."""

from collections.abc import Iterable


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """The end of a sentence that rejects `wrong`: the nearest valid name, and all of them."""
    import difflib

    names = sorted(valid)
    if not names:
        return "."
    nearest = max(names, key=lambda name: difflib.SequenceMatcher(None, wrong[:100].lower(), name).ratio())
    return f"; the nearest is '{nearest}' (of {', '.join(names)})."

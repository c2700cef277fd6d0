"""RFC 6901 pointers."""

from collections.abc import Iterable


def escape_key(key: str) -> str:
    """An object key as one segment of a pointer."""
    return key.replace("~", "~0").replace("/", "~1")


def pointer(steps: Iterable[str | int]) -> str:
    return "".join(f"/{escape_key(str(step))}" for step in steps)


def pointer_steps(text: str) -> list[str]:
    """The keys of a valid pointer. An index stays text."""
    return [step.replace("~1", "/").replace("~0", "~") for step in text.split("/")[1:]]

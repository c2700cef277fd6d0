"""The limit on the search for a pairing of unordered elements."""

BASE_STEPS = 20_000_000
"""A step is about what it takes to compare one number of a candidate."""
STEPS_PER_BYTE = 4


class Work:
    """Counted, not timed, so that the same inputs meet the limit on every machine or on none."""

    def __init__(self, input_bytes: int) -> None:
        self._left = BASE_STEPS + STEPS_PER_BYTE * input_bytes

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise OutOfWork


class OutOfWork(Exception):
    pass

"""Leaves that JSON cannot hold, such as the numpy arrays inside a Python value.

Such a leaf stands in the JSON text as a token, which is a string that starts with a mark. The walk hands
each pair that has a token to `Leaves.judge`, and so never learns what a token stands for.
"""

from typing import Any, NamedTuple

from msgspec import Raw

from json_regress_json.compare.batch import Pairs


class Judged(NamedTuple):
    """The verdict on one pair. With nothing set, the pair matches."""

    code: str | None = None
    """The finding to report at the pair."""
    details: Any = None
    """That finding's details, in place of the two shown values."""
    opened: tuple[Raw, Raw] | None = None
    """Texts with which the walk goes on at the same pair. They may hold tokens too."""


class Leaves:
    """What the walk needs to know about tokens. This class is for text that has none."""

    mark = b""
    """How the text of a token starts, with its opening quote."""

    def judge(self, pairs: Pairs) -> list[Judged]:
        """One verdict for each pair. Trial pairings ask too, so it must have no side effects."""
        raise NotImplementedError

    def outline(self, value: Raw) -> Raw:
        """The text to take a fingerprint of: values that match must have outlines that match."""
        return value

    def plain(self, value: Raw) -> Raw:
        """The text by which a value is compared exactly, as the key of a record is."""
        return value

    def opened(self, value: Raw) -> Raw:
        """For a token, text that has its members, in which to look for what a rule selects."""
        return value

    def shown(self, value: Raw) -> Raw:
        """The text to show in a finding."""
        return value


NO_LEAVES = Leaves()

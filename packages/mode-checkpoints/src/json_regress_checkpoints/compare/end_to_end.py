"""Which layers named `(end to end)` may be on one side only.

A run has a cache, or a result of `generate`, only if it asked for one. Such a thing is recorded as a group
of layers, and a run that never asked has none of them:

    expected                     actual                 verdict
    cache:0:keys, :0:values      nothing                not compared, and the summary says so
    cache:0:keys, :0:values      cache:0:keys           the values are missing
    cache:0:keys, cache:tokens   an empty cache:tokens  the cache was lost, which shows as another shape
"""

import re
from collections.abc import Iterable

from json_regress_checkpoints.format.manifest import END_TO_END, Place, Position

_GROUP = re.compile(r".*?:(cache|generate)(?=$|:|#)")
_TALLIES = re.compile(r":(cache:tokens|generate:parts)(#\d+)?$")
"""The recorder's own notes on a group, which an exported graph or a bare tensor has no counterpart of."""


class Groups:
    """The groups that both runs have in a step, from the expected checkpoints that have a partner."""

    def __init__(self, paired: Iterable[Position]) -> None:
        end_to_end = (position for position in paired if position.layer.startswith(END_TO_END))
        self._shared = {_group(position) for position in end_to_end if not _TALLIES.search(position.layer)}

    def needs_partner(self, position: Position) -> bool:
        """Whether the other run must have this end-to-end checkpoint. A limit says that it was asked for."""
        is_owed = position.limit is not None or _group(position) in self._shared
        return is_owed and not _TALLIES.search(position.layer)

    def never_asked_for(self, lone: Iterable[Position], *, in_any_step: bool) -> list[str]:
        """The names of the groups that the other run rightly lacks, among checkpoints without a partner.

        With `in_any_step`, it is enough that a group was compared in one step.
        """
        end_to_end = (each for each in lone if each.layer.startswith(END_TO_END) and each.limit is None)
        groups = [_group(each) for each in end_to_end if not _TALLIES.search(each.layer)]
        names = dict.fromkeys(group[2] for group in groups if group not in self._shared)
        compared = {name for _, _, name in self._shared} if in_any_step else set()
        return [name for name in names if name not in compared]


def _group(position: Position) -> Place:
    """Its step and `(end to end):cache`, for each tensor of that cache. Any other layer is its own group."""
    match = _GROUP.match(position.layer)
    return position.episode_id, position.step, match[0] if match else position.layer

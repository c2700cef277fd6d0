"""What a page has room for: which findings it lists, and which tokens its viewer holds.

Say one code has 90,000 runs of findings and another has 3. The codes take turns, so the page lists all 3
and 197 of the others. Each listed run first gets a window of tokens around it, so that a click always
has somewhere to go. The samples then share the rest of the viewer, and most of them fit whole.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import msgspec

from json_regress.blocks import Sample
from json_regress.terminal import visible
from json_regress_sft.auditing.engine import Audit
from json_regress_sft.auditing.summary import MAX_RUNS, Finding, FindingRun
from json_regress_sft.checks import RANK
from json_regress_sft.checks.hits import DOCUMENT
from json_regress_sft.render.views import SampleView, Window, revisit

Link = tuple[str, int | None]
"""A sample's name in the viewer, and a token's index if the sample has any."""
_ACCEPTED_RUNS = 3
_REACH = 16
_MAX_RUN_TOKENS = 32
_WINDOW_TOKENS = 2 * _REACH + _MAX_RUN_TOKENS
_FAVOURED_SHARES = 50
_MAX_NAME = 200


def listed_runs(
    runs: Mapping[str, Sequence[FindingRun]], accepted: Collection[str], most: int = MAX_RUNS
) -> dict[str, list[FindingRun]]:
    """The first runs of every code, about `most` in all. An accepted code gets only a few."""
    offered = [runs[code][: _ACCEPTED_RUNS if code in accepted else most] for code in RANK if code in runs]
    in_turns = (run for turn in itertools.zip_longest(*offered) for run in turn if run is not None)
    listed = defaultdict(list)
    for run in itertools.islice(in_turns, max(most, len(offered))):
        listed[run.first.code].append(run)
    return dict(listed)


class HeldSamples:
    """The samples of one audit that the viewer holds, and the token to which each listed finding leads."""

    def __init__(
        self,
        audit: Audit,
        runs: Mapping[int, Sequence[FindingRun]],
        favoured: Collection[int],
        room: int,
        suffix: str = "",
    ) -> None:
        """Hold the samples that are keys of `runs`, in `room` tokens. The `favoured` get larger shares."""
        self.samples: dict[int, Sample] = {}
        self.links: dict[Finding, Link] = {}
        ordinals = [ordinal for ordinal in runs if ordinal != DOCUMENT]
        reserved = {ordinal: _WINDOW_TOKENS * max(len(runs[ordinal]), 1) for ordinal in ordinals}
        shares = {ordinal: _FAVOURED_SHARES if ordinal in favoured else 1 for ordinal in ordinals}
        spare, shares_left = room - sum(reserved.values()), sum(shares.values())
        names = set()
        for ordinal, view in revisit(audit, ordinals):
            allowed = reserved[ordinal] + max(spare, 0) * shares[ordinal] // shares_left
            sample = view.sample(None if view.length <= allowed else _windows(view, runs[ordinal], allowed))
            # What a short sample does not use goes to the later ones.
            spare += reserved[ordinal] - len(sample.tokens)
            shares_left -= shares[ordinal]
            name = sample.id + suffix
            if visible(name) in names or len(name) > _MAX_NAME:
                name = f"{sample.id[:_MAX_NAME]}{suffix} (sample {ordinal + 1})"
            names.add(visible(name))
            self.samples[ordinal] = msgspec.structs.replace(sample, id=name)
            for first, _ in runs[ordinal]:
                # In a comparison, some of the runs are those of the sample's other version.
                if first.sample == ordinal:
                    self.links[first] = (name, view.focus(first) if view.length else None)


def by_sample(listed: Mapping[str, Sequence[FindingRun]]) -> defaultdict[int, list[FindingRun]]:
    """The same runs, by the ordinal of their sample."""
    runs = defaultdict(list)
    for run in itertools.chain.from_iterable(listed.values()):
        runs[run.first.sample].append(run)
    return runs


def _windows(view: SampleView, runs: Sequence[FindingRun], allowed: int) -> list[Window]:
    """At most `allowed` tokens: those around the runs, or with none the two ends of the sample."""
    if not runs:
        return [(0, allowed // 2), (view.length - allowed // 2, view.length)]
    windows = []
    size = allowed // len(runs)
    for run in runs:
        lead = max((size - run.length) // 2, _REACH)
        start = max(min(view.focus(run.first) - lead, view.length - size), 0)
        windows.append((start, start + size))
    return windows

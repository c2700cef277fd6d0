"""Merging proposed rules into the fewest patterns that reach no node beyond those they reached before.

If `$.train.loss` and `$.eval.loss` each get a tolerance, `$.*.loss` is tried in their place. It is kept if
it selects just as many nodes of the expected documents as the two did, and their tolerances are similar.
With a steady `$.target.loss` beside them it would select one more, so the two would stay apart.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from json_regress_json.calibrate.covering import IGNORE, TOO_NOISY, ProposedRule, covering_rule
from json_regress_json.calibrate.evidence import VALUE_CODES, Variation, pointer_to
from json_regress_json.rules.paths import Segment, format_pattern, parse_path

Segments = tuple[Segment, ...]

# A matcher for so few of a pattern's nodes names them, and leaves the steady ones exact.
_FEW_PATHS = 3
_FEW_POSITIONS = 16
# Tolerances further apart than this stay apart.
_SIMILAR = 100


class Proposal(NamedTuple):
    path: str
    rule: ProposedRule
    variation: Variation
    reach: int
    """How many nodes of the expected documents the path selects."""
    size: float
    """The least absolute tolerance at which one of those documents would match zeros at the path."""


class RuleMerger:
    def __init__(self, documents: list[Any], margin: float) -> None:
        self._documents = documents
        self._margin = margin

    def merge(self, variations: dict[str, Variation]) -> list[Proposal]:
        """The proposals, in the order of their paths, that cover the variations at these paths."""
        # Where a node changes in type, presence or length, its rule passes all that is inside it too.
        whole = {parse_path(path) for path, each in variations.items() if not each.codes <= VALUE_CODES}
        by_path = {
            proposal.path: proposal
            for path, variation in variations.items()
            if whole.isdisjoint(_ancestors(parse_path(path)))
            for proposal in self._narrowed(path, variation)
        }
        tried: set[Segments] = set()
        while options := _untried_merges(by_path, tried):
            for segments, parts in options:
                if any(part.path not in by_path for part in parts):
                    continue  # an earlier merge of this round took one of them
                tried.add(segments)
                if merged := self._merged(format_pattern(segments), parts):
                    for part in parts:
                        del by_path[part.path]
                    by_path[merged.path] = merged
        return [by_path[path] for path in sorted(by_path)]

    def _propose(self, path: str, variation: Variation, size: float = math.inf) -> Proposal:
        """An absolute tolerance stays below `size`, and below the size of the numbers at the path."""
        segments = parse_path(path)
        covered = []
        for document in self._documents:
            selected = _select([document], segments)
            covered += selected
            # Where expected has only zeros, zeros are right.
            if largest := max((abs(value) for value in selected if type(value) in (int, float)), default=0):
                size = min(size, largest)
        rule = covering_rule(variation, covered, size, self._margin)
        return Proposal(path, rule, variation, len(covered), size)

    def _narrowed(self, path: str, variation: Variation) -> list[Proposal]:
        """A rule that gives up a value altogether should not reach the steady neighbours of one.

        A matcher does that. So does the tolerance of a run time, 20, for the accuracy beside it, 0.9.
        """
        proposal = self._propose(path, variation)
        if variation.codes != {"value_mismatch"} or proposal.rule == TOO_NOISY:
            return [proposal]
        if proposal.rule.field == "tolerances":
            if len(variation.places) > _FEW_PATHS or not self._gives_up_steady_numbers(proposal):
                return [proposal]
            return [self._propose(place, variation) for place in sorted(map(pointer_to, variation.places))]
        varying = len(variation.places) * len(self._documents)
        if 2 * varying > proposal.reach and proposal.rule != IGNORE:
            return [proposal]
        if len(variation.places) <= _FEW_PATHS:
            return [
                self._propose(pointer, variation) for pointer in sorted(map(pointer_to, variation.places))
            ]
        positions = sorted({step for _, step in variation.places})
        if path.endswith("[*]") and len(positions) <= min(_FEW_POSITIONS, len(variation.places) // 2):
            return [self._propose(f"{path[:-3]}[{position}]", variation) for position in positions]
        return [proposal]

    def _gives_up_steady_numbers(self, tolerance: Proposal) -> bool:
        """Whether it would let a number at its path that never varied fall to zero."""
        absolute = tolerance.rule.settings.get("absolute", 0)
        selected = _select(self._documents, parse_path(tolerance.path))
        numbers = {value for value in selected if type(value) in (int, float)}
        steady = numbers.difference(tolerance.variation.expected)
        return any(0 < abs(number) <= absolute for number in steady)

    def _merged(self, path: str, parts: list[Proposal]) -> Proposal | None:
        """One proposal in place of the parts, unless it would give away more than they do."""
        if any(part.rule == TOO_NOISY for part in parts):
            return None
        variation = Variation.of_all(part.variation for part in parts)
        merged = self._propose(path, variation, min(part.size for part in parts))
        if merged.reach != sum(part.reach for part in parts):
            return None
        if merged.rule == IGNORE and parse_path(path) == (Segment(),):
            return None  # It would pass any member that a later run adds, too.
        if merged.rule.field != "tolerances":
            return merged if all(part.rule == merged.rule for part in parts) else None
        if any(part.rule.field != "tolerances" for part in parts):
            return None
        limits = [limit for each in (merged, *parts) for limit in each.rule.settings.values()]
        return merged if max(limits) <= _SIMILAR * min(limits) else None


def _untried_merges(
    by_path: dict[str, Proposal], tried: set[Segments]
) -> list[tuple[Segments, list[Proposal]]]:
    """Each pattern that could replace several proposals, with those. The largest come first."""
    options = [
        (segments, parts)
        for segments, parts in _wider_patterns(by_path).items()
        if len(parts) > 1 and segments not in tried
    ]
    return sorted(options, key=lambda option: (-len(option[1]), option[0][0].descends))


def _wider_patterns(by_path: dict[str, Proposal]) -> dict[Segments, list[Proposal]]:
    """Each pattern with one name made a wildcard, or with all before the last name left out."""
    wider: dict[Segments, list[Proposal]] = {}
    for proposal in by_path.values():
        if proposal.path.startswith("$") and "outside_tolerance" not in proposal.variation.codes:
            segments = parse_path(proposal.path)
            named = [
                at for at, segment in enumerate(segments) if segment.name is not None and not segment.descends
            ]
            options = [(*segments[:at], Segment(), *segments[at + 1 :]) for at in named]
            options += [(segments[at]._replace(descends=True), *segments[at + 1 :]) for at in named[-1:]]
            for option in options:
                wider.setdefault(option, []).append(proposal)
    return wider


def _ancestors(segments: Segments) -> Iterator[Segments]:
    return (segments[:length] for length in range(len(segments)))


def _select(nodes: list[Any], segments: Segments) -> list[Any]:
    """The values that a path selects in decoded documents."""
    for segment in segments:
        if segment.descends:
            level, nodes = nodes, []
            while level:
                nodes += level
                level = _select(level, (Segment(),))
        nodes = [
            child for node in nodes if isinstance(node, dict | list) for child in _children(node, segment)
        ]
    return nodes


def _children(node: dict[str, Any] | list[Any], segment: Segment) -> list[Any]:
    if isinstance(node, dict):
        if segment.is_literal:
            return [node[segment.name]] if segment.name in node else []
        return list(node.values())
    if not segment.is_literal:
        return node
    return [] if segment.position is None else node[segment.position : segment.position + 1]

"""Suggests a partner for a layer from the partners of the same layer in other blocks.

    known pair    layer.0.key    blocks.0.qkv, [32:64] of axis 2
    its pattern   layer.N.key    blocks.N.qkv, [32:64] of axis 2
    suggestion    layer.1.key    blocks.1.qkv, [32:64] of axis 2

A name may hold several numbers. Each one that is the same on both sides gives a pattern.
"""

import re
from collections import Counter, defaultdict

from msgspec.structs import replace

from json_regress_checkpoints.format.layouts import Partner
from json_regress_tensor.model.tensors import Shape

_NUMBER = re.compile(r"\d+")
_PLACEHOLDER = "\0"
"""It stands for the number in a pattern, since no name is likely to hold it."""


class Analogies:
    """The patterns of some known pairs, each with the number of pairs that follow it."""

    def __init__(self, pairs: dict[str, Partner]) -> None:
        self._known: dict[str, Counter[Partner]] = defaultdict(Counter)
        for layer, partner in pairs.items():
            # For each of the partner's numbers in turn, the pattern that each of its layers has there.
            columns = list(zip(*map(_patterns, partner.layers), strict=False))
            for pattern, number in _patterns(layer):
                for column in columns:
                    if all(other_number == number for _, other_number in column):
                        layers = tuple(other_pattern for other_pattern, _ in column)
                        self._known[pattern][replace(partner, layers=layers, by="analogy")] += 1

    def suggest(self, layer: str, shape: Shape) -> list[Partner]:
        """Partners for an expected layer of this shape, the commonest first. Their layers may not exist."""
        votes = Counter[Partner]()
        for pattern, number in _patterns(layer):
            for partner, count in self._known[pattern].items():
                layers = tuple(name.replace(_PLACEHOLDER, number) for name in partner.layers)
                votes[replace(partner, layers=layers, shape=None if partner.shape is None else shape)] += (
                    count
                )
        return [partner for partner, _ in votes.most_common()]


def _patterns(name: str) -> list[tuple[str, str]]:
    """For each number in a name, the name with the placeholder in its place, and the number."""
    return [
        (name[: number.start()] + _PLACEHOLDER + name[number.end() :], number[0])
        for number in _NUMBER.finditer(name)
    ]

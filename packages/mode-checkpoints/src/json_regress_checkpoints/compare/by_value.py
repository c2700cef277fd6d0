"""Pairs the layers of two recordings that share no names, by finding each one's values in the other.

    expected                          actual                   paired by
    layer.0.query     (2, 9, 32)      blocks.0.qkv  (2, 9, 96)     value: [0:32] of axis 2
    layer.0.key       (2, 9, 32)      blocks.0.qkv                 value: [32:64] of axis 2
    layer.0.output    (2, 9, 32)      blocks.0.mlp  (9, 2, 32)     value: axes [1, 0, 2]
    layer.1.output    (2, 9, 32)      blocks.1.mlp  (9, 2, 32)     analogy with block 0

Each tensor is read once, and only samples are compared (see `samples`). A faulty layer is close to nothing,
and must not drop out of the comparison for that. So what is left over pairs, in this order, by having
the same name, by analogy with another block, and by its position between two pairs. Every pair is then
compared in full, so a wrong one gives a finding and never a match.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from json_regress_checkpoints.compare.analogies import Analogies
from json_regress_checkpoints.compare.partners import is_input, is_output
from json_regress_checkpoints.compare.samples import CLOSE, distances, layouts, sample
from json_regress_checkpoints.format.layouts import Partner, values_of
from json_regress_checkpoints.format.manifest import END_TO_END, Place
from json_regress_checkpoints.format.reading import Recording
from json_regress_checkpoints.format.redaction import is_ignored
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Array, Names
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import Shape

_AS_CLOSE = 1.5
"""An actual layer pairs only with what is no more than this many times as far from it as the nearest."""
_JUMP = 5
_ROUNDING = 0.02
"""A distance that grows `_JUMP` times from one pair to the next, and beyond this, has a fault between."""


def pair_by_value(
    expected: Recording, actual: Recording, rules: CheckpointRules, *, every_gap: bool = False
) -> dict[Place, Partner]:
    """Where the values of each expected checkpoint lie in the actual recording, within the same step.

    Args:
        expected: A run of the reference.
        actual: A run of the port, on the same input.
        rules: Their `ignore` and `rename` apply.
        every_gap: Whether layers pair by position even if the error does not jump after them. A reference
            that is to follow has no need of that, since any fault there shows at its next pair.

    Returns:
        A partner for each place that has one.
    """
    names = Names(rules)
    actual_steps = _steps(actual, names, renames=True)
    partners: dict[Place, Partner] = {}
    for step, layers in _steps(expected, names, renames=False).items():
        if step in actual_steps:
            search = _Search(_Step(expected, layers), _Step(actual, actual_steps[step]), names)
            partners |= {(*step, layer): partner for layer, partner in search.run(every_gap).items()}
    return partners


def _steps(recording: Recording, names: Names, renames: bool) -> dict[tuple[str, int], dict[str, int]]:
    """The index of each layer that may pair by value, by step."""
    steps: dict[tuple[str, int], dict[str, int]] = defaultdict(dict)
    for index, position in enumerate(recording.positions):
        layer = position.layer
        renamed = names.renamed(layer) if renames else layer
        if not (is_ignored(names, layer, renamed) or is_input(layer) or layer.startswith(END_TO_END)):
            steps[position.episode_id, position.step][layer] = index
    return steps


class _Step:
    """The layers of one side in one step, each with a sample of its values as they lie."""

    def __init__(self, recording: Recording, layers: dict[str, int]) -> None:
        self.recording = recording
        self.indices = layers
        self.shapes = {layer: recording.tensors[index].shape for layer, index in layers.items()}
        self.samples: dict[str, Array] = {}

    def read(self, layer: str) -> Array:
        with OpenFiles() as files:
            values = values_of(self.recording.tensors[self.indices[layer]], files)
        self.samples[layer] = sample(values)
        return values

    def padding(self, layer: str) -> Array | None:
        padding = self.recording.padding(self.indices[layer])
        return None if padding is None else sample(np.broadcast_to(padding, self.shapes[layer]))

    def content(self, layer: str) -> tuple[Shape, bytes]:
        """The same for layers that hand one tensor on, such as a projection and the dropout after it."""
        return self.shapes[layer], self.samples[layer].tobytes()

    def distinct(self, layers: list[str], paired: Iterable[str]) -> list[str]:
        """The layers that do not merely hand on the values of an earlier or a paired one."""
        seen = set(map(self.content, paired))
        distinct = []
        for layer in layers:
            if self.content(layer) not in seen:
                seen.add(self.content(layer))
                distinct.append(layer)
        return distinct

    def outputs(self, count: int) -> list[str]:
        """What the model returned. If this side does not say, it is the last `count` layers."""
        return [layer for layer in self.shapes if is_output(layer)] or list(self.shapes)[-count:]


class _Candidates(NamedTuple):
    """Every way in which the other side could hold one layer, and the layer's distance from each."""

    partners: list[Partner]
    distances: Array


def _candidates(wanted: _Step, layers: list[str], source: _Step, within: list[str]) -> dict[str, _Candidates]:
    """For each of the wanted `layers` that has any, its candidates `within` the layers of the other side."""
    # Layers of one shape have the same candidates, so each layout is sampled once for them all.
    shapes = dict.fromkeys(wanted.shapes[layer] for layer in layers)
    partners: dict[Shape, list[Partner]] = defaultdict(list)
    samples: dict[Shape, list[Array]] = defaultdict(list)
    for name in within:
        values = source.read(name)
        for shape in shapes:
            for layout in layouts(values.shape, shape):
                partners[shape].append(replace(layout, layers=(name,)))
                samples[shape].append(sample(values, layout))
    matrices = {shape: np.array(rows) for shape, rows in samples.items()}
    found = {}
    for layer in layers:
        if (shape := wanted.shapes[layer]) in matrices:
            apart = distances(wanted.samples[layer], matrices[shape], wanted.padding(layer))
            found[layer] = _Candidates(partners[shape], apart)
    return found


class _Search:
    """Pairs the layers of one step."""

    def __init__(self, expected: _Step, actual: _Step, names: Names) -> None:
        self._expected = expected
        self._actual = actual
        self._names = names
        self._pairs: dict[str, Partner] = {}
        self._distance: dict[str, float] = {}
        """Of the pairs that were found by value."""
        self._taken: dict[str, list[Partner]] = defaultdict(list)
        """By actual layer, the parts of it that have an inner layer for their partner."""
        self._outputs = expected.outputs(1)
        self._inner = [layer for layer in expected.shapes if layer not in self._outputs]
        for layer in expected.shapes:
            expected.read(layer)
        self._candidates = _candidates(expected, list(expected.shapes), actual, list(actual.shapes))

    def run(self, every_gap: bool) -> dict[str, Partner]:
        """Each way to pair gets only the layers that the surer ways before it have left over."""
        self._pair_outputs(self._outputs, self._actual.outputs(len(self._outputs)))
        self._pair_closest()
        self._pair_joined()
        self._pair_by_name()
        self._pair_by_analogy()
        self._pair_by_position(every_gap)
        self._pair_repeats()
        return self._pairs

    def _pair_outputs(self, outputs: list[str], actual_outputs: list[str]) -> None:
        """Only with each other, or a result that was spoilt after the last layer would go unseen.

        They go by name, or else in order among those that fit, and their values choose only the layout.
        If the values chose the partner, a port that swapped two results would match.
        """
        named = {self._names.renamed(name): name for name in actual_outputs}
        named = {layer: name for layer, name in named.items() if layer in outputs and is_output(layer)}
        free = [name for name in actual_outputs if name not in named.values()]
        for layer in outputs:
            options = defaultdict(list)
            for distance, partner in self._options(layer):
                if self._may_be_output(layer, partner):
                    options[partner.layers[0]].append((distance, partner))
            fitting = [name for name in ([named[layer]] if layer in named else free) if name in options]
            if not fitting:
                continue
            shape = self._expected.shapes[layer]
            name = next((name for name in fitting if self._actual.shapes[name] == shape), fitting[0])
            distance, partner = min(options[name], key=lambda option: option[0])
            if distance <= CLOSE:
                self._pairs[layer], self._distance[layer] = partner, distance
            else:
                self._pairs[layer] = replace(options[name][0][1], by="position")
            if name in free:
                free.remove(name)

    def _may_be_output(self, layer: str, partner: Partner) -> bool:
        """An output is whole. If it has the expected shape, other axes would be a fault and no layout."""
        has_same_shape = self._actual.shapes[partner.layers[0]] == self._expected.shapes[layer]
        return not partner.span and not (has_same_shape and partner.shape is not None)

    def _pair_closest(self) -> None:
        """The closest first, and only where each side is about the nearest that the other has."""
        nearest: dict[Shape, Array] = {}
        for layer, (_, apart) in self._candidates.items():
            shape = self._expected.shapes[layer]
            nearest[shape] = np.minimum(nearest.get(shape, apart), apart)
        options = []
        for order, layer in enumerate(self._inner):
            if layer not in self._candidates:
                continue
            partners, apart = self._candidates[layer]
            own_limit = min(CLOSE, _AS_CLOSE * apart.min())
            limits = np.minimum(own_limit, _AS_CLOSE * nearest[self._expected.shapes[layer]])
            for index in np.flatnonzero(apart <= limits).tolist():
                # Among equals, such as a module and its last child, a whole layer of the same name is best.
                partner = partners[index]
                is_slice, has_other_name = partner.span is not None, partner.layers[0] != layer
                rank = float(apart[index]), is_slice, has_other_name, order, index
                options.append((rank, layer, partner))
        for (distance, *_), layer, partner in sorted(options, key=lambda option: option[0]):
            if layer not in self._pairs and self._is_free(partner):
                self._add(layer, partner)
                self._distance[layer] = distance

    def _pair_joined(self) -> None:
        """The other way round: an expected layer that is fused, and whose parts the actual side has apart."""
        lone, parts = self._lone_expected(), self._lone_actual()
        if not lone or len(parts) < 2:
            return
        # For each fused layer and axis, the part that starts at each offset, and where that part ends.
        spans: dict[tuple[str, int], dict[int, tuple[int, str]]] = defaultdict(dict)
        for part, (partners, apart) in _candidates(self._actual, parts, self._expected, lone).items():
            where = partners[apart.argmin()]
            fused = where.layers[0]
            has_same_rank = len(self._actual.shapes[part]) == len(self._expected.shapes[fused])
            if apart.min() <= CLOSE and where.span and where.axes is None and has_same_rank:
                start, end = where.span
                spans[fused, where.axis].setdefault(start, (end, part))
        for (layer, axis), by_start in spans.items():
            end, joined = 0, []
            while end in by_start:
                end, part = by_start[end]
                joined.append(part)
            partner = Partner(tuple(joined), self._expected.shapes[layer], axis, by="value")
            if joined and self._fits(layer, partner):
                self._add(layer, partner)

    def _pair_by_name(self) -> None:
        renamed = {self._names.renamed(layer): layer for layer in self._actual.shapes}
        for layer in self._lone_expected():
            if layer in renamed and renamed[layer] not in self._taken:
                self._add(layer, self._guess(layer, renamed[layer], "name") or Partner((renamed[layer],)))

    def _pair_by_analogy(self) -> None:
        analogies = Analogies(self._pairs)
        for layer in self._lone_expected():
            for partner in analogies.suggest(layer, self._expected.shapes[layer]):
                if self._fits(layer, partner) and self._is_free(partner):
                    self._add(layer, partner)
                    break

    def _pair_by_position(self, every_gap: bool) -> None:
        """Layers that both sides have left over between the same two pairs are likely to be one layer."""
        lone_actual = self._actual.distinct(self._lone_actual(), self._taken)
        for gap, after, before, is_suspect in self._gaps():
            lone = self._expected.distinct(gap, self._distance)
            others = [
                layer
                for layer in lone_actual
                if after < self._actual.indices[layer] < before and layer not in self._taken
            ]
            fitting = {
                other: [layer for layer in lone if self._guess(layer, other, "position")] for other in others
            }
            others = [other for other in others if fitting[other]]
            lone = [layer for layer in lone if any(layer in fitting[other] for other in others)]
            if len(lone) == len(others) and (every_gap or is_suspect):
                chosen = list(zip(lone, others, strict=True))
            elif others and is_suspect:
                # Only the first can be told. What comes after a fault may be close once it is followed.
                chosen = [(self._likeliest(fitting[others[0]], others[0]), others[0])]
            else:
                continue
            for layer, other in chosen:
                if partner := self._guess(layer, other, "position"):
                    self._add(layer, partner)

    def _pair_repeats(self) -> None:
        """A layer that hands on the values of a paired one, as dropout does, has the same partner."""
        by_content = {
            self._expected.content(layer): self._pairs[layer] for layer in self._inner if layer in self._pairs
        }
        for layer in self._lone_expected():
            if partner := by_content.get(self._expected.content(layer)):
                self._pairs[layer] = partner

    def _gaps(self) -> Iterator[tuple[list[str], float, float, bool]]:
        """Each run of unpaired layers, the actual indices around it, and whether the error jumps there."""
        gap: list[str] = []
        after, level = -1, 0.0
        for layer in self._expected.shapes:
            if layer not in self._pairs:
                gap.append(layer)
                continue
            index = self._actual.indices[self._pairs[layer].layers[-1]]
            distance = self._distance.get(layer, 1.0)
            if gap:
                # The last layer of a side that marks no outputs is paired as one, and may be in this gap too.
                yield gap, after, index + 1, distance > max(_JUMP * level, _ROUNDING)
            gap, after, level = [], max(after, index), distance
        if gap:
            yield gap, after, np.inf, True

    def _likeliest(self, layers: list[str], other: str) -> str:
        """The layer that still resembles `other`, as a residual sum does, or else the first."""
        apart = [min(d for d, p in self._options(layer) if p.layers[0] == other) for layer in layers]
        return layers[int(np.argmin(apart))] if min(apart) < 2 * CLOSE else layers[0]

    def _guess(self, layer: str, other: str, by: Literal["name", "position"]) -> Partner | None:
        """All of `other` as this layer, in the layout that the other pairs have most."""
        shape = self._actual.shapes[other]
        whole = [layout for layout in layouts(shape, self._expected.shapes[layer]) if not layout.span]
        if len(whole) > 1:
            usual = Counter(
                partner.axes
                for partner in self._pairs.values()
                if len(self._actual.shapes[partner.layers[0]]) == len(shape)
            )
            whole.sort(key=lambda layout: -usual[layout.axes])
        return replace(whole[0], layers=(other,), by=by) if whole else None

    def _options(self, layer: str) -> Iterator[tuple[float, Partner]]:
        if layer in self._candidates:
            partners, apart = self._candidates[layer]
            yield from zip(apart.tolist(), partners, strict=True)

    def _lone_expected(self) -> list[str]:
        return [layer for layer in self._inner if layer not in self._pairs]

    def _lone_actual(self) -> list[str]:
        return [layer for layer in self._actual.shapes if layer not in self._taken and not is_output(layer)]

    def _fits(self, layer: str, partner: Partner) -> bool:
        if not all(name in self._actual.shapes for name in partner.layers):
            return False
        shapes = [self._actual.shapes[name] for name in partner.layers]
        return partner.fits(shapes) and (
            partner.shape is not None or shapes == [self._expected.shapes[layer]]
        )

    def _is_free(self, partner: Partner) -> bool:
        """Whether no other inner layer has been paired with any of these values."""
        for other in (taken for layer in partner.layers for taken in self._taken.get(layer, ())):
            if not (partner.span and other.span and partner.axis == other.axis):
                return False
            if partner.span[0] < other.span[1] and other.span[0] < partner.span[1]:
                return False
        return True

    def _add(self, layer: str, partner: Partner) -> None:
        self._pairs[layer] = partner
        for name in partner.layers:
            self._taken[name].append(partner)

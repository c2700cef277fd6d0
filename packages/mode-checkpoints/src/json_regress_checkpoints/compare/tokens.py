"""Lines up cached decoding, which has a step for each token, with one forward pass over all the tokens.

The full pass is cut into the steps of the other recording, and the two are then compared as usual. With a
prompt of 3 tokens and 2 more that were decoded:

    layer        full pass       step 0                 step 1                step 2
    block        (1, 5, 8)       (1, 3, 8)  [0:3]       (1, 1, 8)  [3:4]      (1, 1, 8)  [4:5]
    logits       (1, 5, 50)      (1, 1, 50) [2:3]       (1, 1, 50) [3:4]      (1, 1, 50) [4:5]
    weights      (1, 5, 5)       (1, 3, 3)  [0:3, 0:3]  (1, 1, 4)  [3:4, 0:4] (1, 1, 5)  [4:5, 0:5]

An axis is cut only where the two shapes differ, so 5 heads are never taken for 5 tokens. What does not fit
is left whole, and is then a finding.

A step's cache shows in the next step, which reads it. That of the last step is compared with the full pass's.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec
import numpy as np

from json_regress.plugin import Failure
from json_regress_checkpoints.format.layouts import derived, values_of
from json_regress_checkpoints.format.manifest import END_TO_END, NEW_TOKENS, PaddingEntry, Position
from json_regress_checkpoints.format.reading import Recording
from json_regress_tensor.api import Array, Names, Tensor
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import Shape

_MANY_READS = 64

_Steps = dict[int, dict[str, int]]
"""The index of each checkpoint of one episode, by step and by the layer name that it pairs under."""
_Spans = dict[int, range]
"""What is kept of each axis that is cut."""


class Cut(NamedTuple):
    """Where a checkpoint of the cut recording comes from."""

    origin: int
    id: str
    """Its index and id in the recording of the full pass."""
    tokens: range | None = None
    """None for a layer that does not run over the tokens, such as an encoder's."""
    axis: int = 0


class Aligned(NamedTuple):
    expected: Recording
    actual: Recording
    is_expected_cut: bool
    cuts: list[Cut]
    """For each checkpoint of the side that was cut."""
    full_tokens: int
    decoded_tokens: int


def align_tokens(expected: Recording, actual: Recording, names: Names) -> Aligned:
    """Both recordings with the same steps. Raises a `Failure` unless one has one step in each episode."""
    sides = expected_episodes, actual_episodes = _episodes(expected, None), _episodes(actual, names)
    is_single = [all(len(steps) == 1 for steps in episodes.values()) for episodes in sides]
    if is_single[0] == is_single[1]:
        cause = "both have one step" if is_single[0] else "both have several"
        raise Failure(
            "invalid_rules",
            f"align: 'tokens' needs one forward pass on one side and its steps on the other, but {cause}",
        )
    is_expected_cut = is_single[0]
    if is_expected_cut:
        cutter = _Cutter(expected, actual)
        expected = cutter.cut(expected_episodes, actual_episodes)
    else:
        cutter = _Cutter(actual, expected)
        actual = cutter.cut(actual_episodes, expected_episodes)
    return Aligned(expected, actual, is_expected_cut, cutter.cuts, cutter.full_tokens, cutter.decoded_tokens)


def _episodes(recording: Recording, names: Names | None) -> dict[str, _Steps]:
    episodes: dict[str, _Steps] = defaultdict(lambda: defaultdict(dict))
    for index, position in enumerate(recording.positions):
        layer = names.renamed(position.layer) if names else position.layer
        episodes[position.episode_id][position.step][layer] = index
    return episodes


class _Cutter:
    """Makes the full pass into a recording with the steps of the decoded one. No value is read for that."""

    def __init__(self, full: Recording, decoded: Recording) -> None:
        self.cuts: list[Cut] = []
        self.full_tokens = self.decoded_tokens = 0
        self._full = full
        self._decoded = decoded
        self._positions: list[Position] = []
        self._tensors: list[Tensor] = []
        self._masks = list(full.masks)

    def cut(self, full: dict[str, _Steps], decoded: dict[str, _Steps]) -> Recording:
        for episode, steps in full.items():
            ((step, layers),) = steps.items()
            decoded_steps = decoded.get(episode, {step: {}})
            end_to_end = {layer: layers.pop(layer) for layer in list(layers) if layer.startswith(END_TO_END)}
            if layers:
                self._cut_episode(layers, decoded_steps)
            self._add_to_last_step(end_to_end, decoded_steps)
        beside = self._full.other_members
        members = {index: beside[cut.origin] for index, cut in enumerate(self.cuts) if cut.origin in beside}
        return msgspec.structs.replace(
            self._full,
            positions=self._positions,
            tensors=self._tensors,
            masks=self._masks,
            other_members=members,
        )

    def _cut_episode(self, layers: dict[str, int], steps: _Steps) -> None:
        shapes = {
            layer: [
                self._decoded.tensors[step[layer]].shape if layer in step else None for step in steps.values()
            ]
            for layer in layers
        }
        counts, total = self._token_counts(layers, shapes)
        self.full_tokens += total
        self.decoded_tokens += sum(counts)
        edges = list(itertools.accumulate(counts, initial=0))
        varying = {
            layer
            for layer, index in layers.items()
            if set(shapes[layer]) - {None, self._full.tensors[index].shape}
        }
        for number, step in enumerate(steps):
            tokens = range(edges[number], edges[number + 1])
            if tokens.stop > total:
                break  # These steps have no partner, which the pairing reports.
            for layer, index in layers.items():
                shape = shapes[layer][number]
                if shape is not None:
                    self._add(index, step, _spans(self._full.tensors[index].shape, shape, tokens, total))
                elif layer in varying or (number == 0 and not any(shapes[layer])):
                    self._add(index, step, {})  # This step lacks it, which the pairing reports too.
        if edges[-1] < total:
            for layer in filter(varying.__contains__, layers):
                self._add(layers[layer], max(steps) + 1, {})

    def _add_to_last_step(self, end_to_end: dict[str, int], steps: _Steps) -> None:
        """Of keys and values, the last step has only those that it added, which end the full pass's."""
        last = max(steps)
        for layer, index in end_to_end.items():
            whole, new = self._full.tensors[index].shape, steps[last].get(layer + NEW_TOKENS)
            if new is None:
                self._add(index, last, {})
                continue
            part = self._decoded.tensors[new].shape
            fits = len(whole) == len(part) > 1 and part[-2] <= whole[-2]
            spans = {len(whole) - 2: range(whole[-2] - part[-2], whole[-2])} if fits else {}
            self._add(index, last, spans, NEW_TOKENS)

    def _token_counts(
        self, layers: dict[str, int], shapes: dict[str, list[Shape | None]]
    ) -> tuple[list[int], int]:
        """How many tokens each step has, and the full pass, from the layers that differ in just one axis."""
        votes: Counter[tuple[tuple[int, ...], int]] = Counter()
        for layer, index in layers.items():
            whole = self._full.tensors[index].shape
            parts = [shape for shape in shapes[layer] if shape is not None and len(shape) == len(whole)]
            axes = {axis for shape in parts for axis in range(len(whole)) if shape[axis] != whole[axis]}
            if len(parts) == len(shapes[layer]) and len(axes) == 1:
                (axis,) = axes
                votes[tuple(shape[axis] for shape in parts), whole[axis]] += 1
        if not votes:
            return [0] * len(next(iter(shapes.values()))), 0
        # Counts that add up are right. Logits may cover only a step's last token, and keys all so far.
        counts, total = max(votes, key=lambda vote: (sum(vote[0]) == vote[1], votes[vote], -vote[1]))
        return list(counts), total

    def _add(self, index: int, step: int, spans: _Spans, suffix: str = "") -> None:
        position, tensor = self._full.positions[index], self._full.tensors[index]
        padding = position.padding
        if spans:
            shape = tuple(len(spans.get(axis, range(length))) for axis, length in enumerate(tensor.shape))
            padding = padding and self._cut_padding(padding, spans, len(shape))
            tensor = derived(tensor, shape, functools.partial(_read_spans, tensor, spans))
            # Of attention weights, the first axis that is cut is that of the queries.
            axis = min(spans, key=lambda axis: (len(spans[axis]), axis))
            self.cuts.append(Cut(index, position.id, spans[axis], axis))
        else:
            self.cuts.append(Cut(index, position.id))
        layer = position.layer + suffix
        name = f"{position.episode_id}/{step}/{layer}"
        self._positions.append(
            msgspec.structs.replace(position, id=name, step=step, layer=layer, padding=padding)
        )
        self._tensors.append(tensor)

    def _cut_padding(self, padding: PaddingEntry, spans: _Spans, axes: int) -> PaddingEntry | None:
        span = spans.get(padding.token_axis % axes)
        if padding.batch_axis is not None and padding.batch_axis % axes in spans:
            return None
        if span is None:
            return padding
        mask = self._full.masks[padding.mask][:, span.start : span.stop]
        if not mask.any():
            return None
        self._masks.append(mask)
        return msgspec.structs.replace(padding, mask=len(self._masks) - 1)


def _spans(whole: Shape, part: Shape, tokens: range, total: int) -> _Spans:
    """Each axis ends at the step's last token, and covers its tokens, its last few, or all so far."""
    if len(whole) != len(part):
        return {}
    spans = {}
    for axis, (full_length, length) in enumerate(zip(whole, part, strict=True)):
        if length == full_length:
            continue
        if full_length != total or not (0 < length <= len(tokens) or 0 < length == tokens.stop):
            return {}
        spans[axis] = range(tokens.stop - length, tokens.stop)
    return spans


def _read_spans(tensor: Tensor, spans: _Spans, files: OpenFiles) -> Array:
    """Reads little more than the step's own values, or each step would cost as much as the full pass."""
    first = min(spans)
    before, length, after = tensor.shape[:first], tensor.shape[first], tensor.shape[first + 1 :]
    cuts = [
        slice(spans[axis].start, spans[axis].stop) if axis in spans else slice(None)
        for axis in range(len(tensor.shape))
    ]
    if math.prod(before) > _MANY_READS or not tensor.size:
        return values_of(tensor, files)[tuple(cuts)]
    width, span = math.prod(after), spans[first]
    starts = (run * length + span.start for run in range(math.prod(before)))
    runs = [tensor.read(start * width, (start + len(span)) * width, files) for start in starts]
    cuts[first] = slice(None)
    return np.concatenate(runs).reshape(*before, len(span), *after)[tuple(cuts)]

"""Finds a layer in another recording by its name, where the two spell it differently.

    expected               actual
    h.0.mlp                _orig_mod.h.0.mlp         a wrapper, as `torch.compile` and PEFT add
    h.0.mlp                model.h.0.mlp             a module that wraps the whole model, as for an export
    h.0.attn:0             h.0.attn                  one side returns a tuple
    (output):logits        (output):linear_14        an ONNX graph has its own names for outputs
    block.bn               block.conv:~norm          an exporter has folded the norm into its convolution

Layers are asked for one at a time, in execution order, so that a reference can follow while it runs.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from json_regress_checkpoints.compare.samples import CLOSE, distances, sample
from json_regress_checkpoints.format.layouts import Partner, arranged_tensor, values_of
from json_regress_checkpoints.format.manifest import (
    INPUT,
    OUTPUT,
    WITH_NORM,
    Place,
    shared_prefixes,
    without_wrappers,
)
from json_regress_checkpoints.format.reading import Recording
from json_regress_checkpoints.format.redaction import is_ignored
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Array, Names, Tensor, as_array
from json_regress_tensor.model.files import OpenFiles

_CACHE_PART = re.compile("key|value")


class Found(NamedTuple):
    partner: Partner | None
    """None if the name and the layout are the same on both sides."""
    tensor: Tensor
    """In the expected layout."""
    indices: tuple[int, ...]
    """The actual checkpoints that it is made from."""


def is_output(layer: str) -> bool:
    """Whether this is something that the model itself returned."""
    return layer.startswith(OUTPUT) and not is_input(layer)


def is_input(layer: str) -> bool:
    return layer.endswith(INPUT)


def is_from_graph(recording: Recording) -> bool:
    """Whether its names are those of a graph's scopes, which do not tell a module's outputs apart."""
    return str(recording.metadata["backend"]).startswith(("onnxruntime", "torchscript"))


def in_cache_order(outputs: list[str]) -> list[str]:
    """Outputs in the order of a transformers cache: block by block, keys first, and cross-attention last.

    That is read from names such as `present.0.decoder.key` or `key_cache_0`. Others keep their order.
    """

    def place(name: str) -> tuple[bool, list[int], str]:
        blocks = [int(number) for number in re.findall(r"\d+", name)]
        return "encoder" in name or "cross" in name, blocks, _CACHE_PART.findall(name)[-1]

    named = sorted(filter(_CACHE_PART.search, outputs), key=place)
    return named or outputs


class Partners:
    """The layers of the actual recording, to be looked up by their places in the expected one.

    Args:
        actual: The recording to look in.
        rules: Their `rename` and `ignore` apply.
        known: Pairs that were found already, such as by value. Then only a module's input is found by name.
        taken: The indices of actual checkpoints that have their partners already.

    Example:
        found = Partners(port, rules).find(("main", 0, "h.0.attn:0"), reference_values)
    """

    def __init__(
        self,
        actual: Recording,
        rules: CheckpointRules,
        known: dict[Place, Partner] | None = None,
        taken: Iterable[int] = (),
    ) -> None:
        self._actual = actual
        self._known = known
        self._names = Names(rules)
        self._as_written: dict[Place, int] = {}
        self._by_name: dict[Place, int] = {}
        """Both give a checkpoint's index: by its recorded name, and by that renamed and without wrappers."""
        self._by_call: dict[Place, list[int]] = defaultdict(list)
        """The indices of all that each call of a module returned."""
        self._taken = set(taken)
        self._asked_calls: set[Place] = set()
        self._lacking: list[str] = []
        """The expected modules that have had no partner, since the last that had one."""
        self._folds = _Folds()
        for index, position in enumerate(actual.positions):
            step = position.episode_id, position.step
            for written in (position.layer, *position.feeds):
                renamed = self._names.renamed(written)
                if is_ignored(self._names, written, renamed):
                    continue
                layer = without_wrappers(renamed)
                self._as_written[*step, written] = index
                # A wrapper ends after the module inside it, and it is the wrapper's result that is used.
                self._by_name[*step, layer] = index
                if layer.endswith(WITH_NORM):
                    self._folds.convolutions[*step, _call(layer)] = index
                if not is_input(layer):
                    self._by_call[*step, _call(layer)].append(index)
        self._prefixes = shared_prefixes(layer for _, _, layer in self._by_call)
        if not all(is_output(actual.positions[index].layer) for index in self._taken):
            self._prefixes = [""]  # Some inner layer pairs as it is, so nothing wraps the model.

    def find(self, place: Place, expected: object) -> Found | None:
        """The actual values for a layer. Its `expected` values decide among a module's outputs."""
        found = self._find(place, expected)
        if is_input(layer := place[2]):
            return found
        if found is None:
            self._lacking.append(_call(layer))
        else:
            self._lacking.clear()
        return found

    def _find(self, place: Place, expected: object) -> Found | None:
        episode, step, layer = place
        if self._known is not None and not is_input(layer):
            if place not in self._known or is_ignored(self._names, layer):
                return None
            return self.at(place, self._known[place])
        named = self._named(place)
        if self._folds.convolutions and self._folds.comes_before_norm(place, named, expected):
            return None
        if named is None:
            index = self._folds.norms.get(place)
            return None if index is None or is_ignored(self._names, layer) else self._take(index, layer)
        call = episode, step, _call(named[2])
        is_first_leaf = call not in self._asked_calls
        if not is_input(layer):
            self._asked_calls.add(call)
        if named in self._by_name and not is_from_graph(self._actual):
            return self._take(self._by_name[named], layer)
        if is_input(layer):
            return self._entering(named, layer, expected)
        return self._among_outputs(named, layer, expected, is_first_leaf)

    def _entering(self, named: Place, layer: str, expected: object) -> Found | None:
        """The value that enters a module in a graph, if it is plainly the argument that the module took.

        An optimizer moves operations from one module into the next, so it may be something else. It counts
        if it is close to `expected`, or if the graph lacks the whole block that `expected` came from.
        """
        index = self._by_name.get(named)
        if index is None or self._actual.tensors[index].shape != _shape_of(expected):
            return None
        *earlier, last = self._lacking or [""]
        lacks_block = any(module.startswith(f"{last}.") for module in earlier)
        if lacks_block or self._closest(expected, [index]) is not None:
            return self._take(index, layer)
        return None

    def find_by_name(self, place: Place) -> Found | None:
        """The layer of the same name, but for the wrappers that libraries are known to add."""
        episode, step, layer = place
        index = self._by_name.get((episode, step, without_wrappers(layer)))
        return None if index is None else self._take(index, layer)

    def at(self, place: Place, partner: Partner | None) -> Found | None:
        """The values that a partner describes, or that have the very same name. None if there are none."""
        episode, step, layer = place
        partner = partner or Partner((layer,))
        indices = [self._as_written.get((episode, step, name), -1) for name in partner.layers]
        if -1 in indices:
            return None
        tensors = [self._actual.tensors[index] for index in indices]
        if not partner.fits([tensor.shape for tensor in tensors]):
            return None
        is_plain = partner == Partner((layer,))
        return Found(None if is_plain else partner, arranged_tensor(tensors, partner), tuple(indices))

    def _named(self, place: Place) -> Place | None:
        """The place as the actual side would spell it, if it has that module at all."""
        episode, step, layer = place
        if is_ignored(self._names, layer):
            return None
        layer = without_wrappers(layer)
        for prefix in [""] if layer.startswith(OUTPUT) else self._prefixes:
            named = episode, step, prefix + layer
            if named in self._by_name or (episode, step, _call(named[2])) in self._by_call:
                if not layer.startswith(OUTPUT) and not is_input(layer):
                    self._prefixes = [prefix]  # The first module that is found settles it.
                return named
        return None

    def _among_outputs(self, named: Place, layer: str, expected: object, is_first_leaf: bool) -> Found | None:
        """The output of the same call that is close to `expected`, or else the one in the same position."""
        episode, step, name = named
        tensors, positions = self._actual.tensors, self._actual.positions
        shape = _shape_of(expected)
        free = [index for index in self._by_call[episode, step, _call(name)] if index not in self._taken]
        same_shape = [index for index in free if tensors[index].shape == shape]
        # An exporter merges a module's last reshape with the next one, which leaves the values in order.
        candidates = same_shape + [
            index for index in free if tensors[index].size == np.prod(shape) and index not in same_shape
        ]

        exact = self._by_name.get(named)
        likely = None
        if exact in same_shape or (exact is not None and is_output(layer)):
            likely = exact
        elif same_shape and is_output(layer):
            likely = same_shape[0]
        elif is_first_leaf:
            likely = next((i for i in same_shape if ":" not in name or ":" not in positions[i].layer), None)

        # The model's outputs go by name or by order. By value, a port that swapped two would match.
        if candidates and candidates != [likely] and not (is_output(layer) and likely is not None):
            closest = self._closest(expected, candidates)
            likely = likely if closest is None else closest
        if likely is None:
            return None
        is_reshaped = likely in candidates and likely not in same_shape and not is_output(layer)
        return self._take(likely, layer, shape if is_reshaped else None)

    def _closest(self, expected: object, candidates: list[int]) -> int | None:
        if not self._actual.tensors[candidates[0]].size:
            return None
        others = [_sample_of(self._actual.tensors[index]) for index in candidates]
        apart = distances(_sample_of(expected), np.array(others))
        return candidates[apart.argmin()] if apart.min() <= CLOSE else None

    def _take(self, index: int, layer: str, shape: tuple[int, ...] | None = None) -> Found:
        if not is_input(layer):
            self._taken.add(index)
        partner = Partner((self._actual.positions[index].layer,), shape)
        tensor = arranged_tensor([self._actual.tensors[index]], partner)
        return Found(None if partner == Partner((layer,)) else partner, tensor, (index,))


class _Folds:
    """Finds the batch norm that each convolution of the actual side has absorbed.

    The graph no longer names it. It is the module that, on the expected side, is given the convolution's
    output, and that has no node in the graph.
    """

    def __init__(self) -> None:
        self.convolutions: dict[Place, int] = {}
        self.norms: dict[Place, int] = {}
        """Both give the index of the actual checkpoint that holds the result of the two together."""
        self._by_output: dict[bytes, int] = {}

    def comes_before_norm(self, place: Place, named: Place | None, expected: object) -> bool:
        """Note an expected layer. True if it holds a convolution's bare output, which the graph lacks."""
        episode, step, layer = place
        values = _sample_of(expected).tobytes()
        if named in self.convolutions:
            self._by_output[values] = self.convolutions[named]
        if is_output(layer) or values not in self._by_output:
            return False
        if is_input(layer):
            self.norms[episode, step, _call(layer)] = self._by_output[values]
        return True


def _shape_of(expected: object) -> tuple[int, ...]:
    return expected.shape if isinstance(expected, Tensor) else tuple(np.shape(expected))  # type: ignore[call-overload]


def _sample_of(expected: object) -> Array:
    with OpenFiles() as files:
        values = values_of(expected, files) if isinstance(expected, Tensor) else as_array(expected)
        return sample(values)


def _call(layer: str) -> str:
    """The call of a module that returned this layer: `attn#2` for `attn#2:0`."""
    return layer.partition(":")[0]

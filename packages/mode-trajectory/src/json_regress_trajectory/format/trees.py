"""The values of the tensor fields: each a tensor, or objects and arrays that nest tensors.

A value is split into its *layout*, which is all but its numbers, and its tensors. These observations

    {"arm": {"shape": [2], "dtype": "float32", "data": [0.1, 0.2]}, "grip": {"shape": [], ...}}
    {"arm": {"shape": [2], "dtype": "float32", "data": [0.3, 0.4]}, "grip": {"shape": [], ...}}

share one layout, an object of `arm` and `grip`, and add four tensors to one column. Nearly all values of a
trajectory have the same layout. So layouts are compared once, and all the `arm` tensors reach the kernel
as the rows of one matrix.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from json_regress.jsontext import MAX_DEPTH, escape_key
from json_regress.ordering import natural_order
from json_regress_tensor.api import Array, Measures, Task, measure_rows
from json_regress_tensor.formats.json_tensors import (
    BadTensor,
    BareJsonTensor,
    JsonTensor,
    Kind,
    TensorColumn,
    other_members,
    parse_tensors,
)
from json_regress_tensor.model.numbering import Numbering
from json_regress_tensor.model.tensors import BLOCK

_bare_tensor = msgspec.json.Decoder(BareJsonTensor).decode
_tensor = msgspec.json.Decoder(JsonTensor).decode
_container = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode
_nests_objects = re.compile(rb"[\[\s]*\{").match
# The array of steps, the step, the tensor and its data take four levels.
_MAX_BRANCH_DEPTH = MAX_DEPTH - 4
# Each field is known by its whole path, so one long key above many fields would be copied for each.
_LONG_PATH, _MAX_LONG_PATHS = 1000, 20_000_000


class Branch(msgspec.Struct, frozen=True, cache_hash=True):
    """An object, or an array with its indices as keys."""

    is_array: bool
    keys: tuple[str, ...]
    members: tuple["Layout", ...]


Layout = Kind | Branch
"""All that a value holds but its numbers."""


class BadTree(Exception):
    """The value at `index` has something wrong at `path` within it."""

    def __init__(self, index: int, path: str, cause: str, *, is_tensor: bool) -> None:
        self.index = index
        self.path = path
        self.cause = cause
        self.is_tensor = is_tensor
        """Whether it is a tensor that is malformed, not something else in a tensor's place."""


class Trees(msgspec.Struct):
    """Many values, each known by its index."""

    layouts: list[Layout]
    layout_of: Array
    """For each value, its index in `layouts`."""
    first_leaf: Array
    """For each value, where its tensors start in `leaves`. They follow in the order of `tensor_paths`."""
    leaves: Array
    """Indices in `column`."""
    column: TensorColumn
    other_members: dict[int, dict[str, str]]
    """For the few tensors of `column` that have members such as `scale` beside their data, those as JSON."""

    def layout(self, tree: int) -> Layout:
        layout: Layout = self.layouts[self.layout_of[tree]]
        return layout

    def tensors(self, trees: Any, leaf: int) -> Any:
        """The index in `column` of one leaf of each of these values."""
        return self.leaves[self.first_leaf[trees] + leaf]

    @classmethod
    def join(cls, parts: Sequence["Trees"]) -> "Trees":
        layouts = Numbering()
        layout_of = [layouts.of(part.layouts)[part.layout_of] for part in parts]
        before = np.cumsum([0, *(len(part.leaves) for part in parts[:-1])])
        return cls(
            list(layouts),
            np.concatenate(layout_of),
            np.concatenate([part.first_leaf + shift for part, shift in zip(parts, before, strict=True)]),
            np.concatenate([part.leaves + shift for part, shift in zip(parts, before, strict=True)]),
            TensorColumn.join([part.column for part in parts]),
            {
                index + shift: members
                for part, shift in zip(parts, before.tolist(), strict=True)
                for index, members in part.other_members.items()
            },
        )


def tensor_paths(layout: Layout, path: str) -> Iterator[tuple[str, Kind]]:
    """The path and the kind of each tensor in a layout."""
    if isinstance(layout, Branch):
        for key, member in zip(layout.keys, layout.members, strict=True):
            yield from tensor_paths(member, member_path(path, key))
    else:
        yield path, layout


def leaf_count(layout: Layout) -> int:
    return sum(map(leaf_count, layout.members)) if isinstance(layout, Branch) else 1


def member_path(path: str, key: str) -> str:
    """The field path of a member: `observation/pixels`."""
    return f"{path}/{escape_key(key)}"


def group_by_layout(
    expected: Trees, expected_trees: Array, actual: Trees, actual_trees: Array
) -> Iterator[tuple[Array, Layout, Layout]]:
    """Group pairs of values by their two layouts. Each group is its rising indices in the arrays given."""
    if not len(expected_trees):
        return
    keys = expected.layout_of[expected_trees] * len(actual.layouts) + actual.layout_of[actual_trees]
    order = np.argsort(keys, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield group, expected.layout(expected_trees[group[0]]), actual.layout(actual_trees[group[0]])


def measure_tensors(
    expected: TensorColumn, expected_indices: Array, actual: TensorColumn, actual_indices: Array, task: Task
) -> Measures:
    """Measure pairs of tensors that all have one shape and dtype, as many at a time as fit in cache."""
    at_once = BLOCK // max(expected[expected_indices[0]].size, 1) + 1
    parts = []
    for start in range(0, len(expected_indices), at_once):
        part = slice(start, start + at_once)
        parts.append(
            measure_rows(expected.rows(expected_indices[part]), actual.rows(actual_indices[part]), task)
        )
    return Measures.join(parts)


def parse_trees(texts: list[Raw]) -> tuple[Trees, Array]:
    """Parse values of valid JSON. Also returns how many object members were read in each."""
    splitter = _Splitter(len(texts))
    layout_of = splitter.split(texts, np.arange(len(texts)), "", 1)
    owners = np.concatenate(splitter.owners)
    counts = np.bincount(owners, minlength=len(texts))
    first_leaf, leaves = np.cumsum(counts) - counts, np.argsort(owners, kind="stable")
    column = TensorColumn.join(splitter.columns)
    trees = Trees(list(splitter.layouts), layout_of, first_leaf, leaves, column, splitter.other_members)
    # Each tensor was read as three members: its shape, dtype and data.
    return trees, splitter.members + 3 * counts


class _Splitter:
    """Descends through many values at once, one path at a time, and collects their tensors."""

    def __init__(self, size: int) -> None:
        self.members = np.zeros(size, np.int64)
        """For each value, how many members its objects have, apart from those of its tensors."""
        self.layouts = Numbering()
        self._long_paths = 0
        self._by_number: list[Layout] = []
        # Runs of tensors, and the value to which each tensor belongs.
        self.columns = [parse_tensors([])]
        self.owners = [np.empty(0, np.int64)]
        self.other_members: dict[int, dict[str, str]] = {}

    def split(self, texts: list[Raw], owners: Array, path: str, depth: int) -> Array:
        """The number of each text's layout. All stand at one path, each in another value."""
        try:
            tensors = list(map(_bare_tensor, texts))
        except msgspec.ValidationError:
            return self._split_by_keys(texts, owners, path, depth)
        return self._add_tensors(tensors, owners, path)

    def _add_tensors(self, tensors: Sequence[JsonTensor], owners: Array, path: str) -> Array:
        try:
            column = parse_tensors(tensors)
        except BadTensor as bad:
            raise BadTree(int(owners[bad.index]), path, bad.cause, is_tensor=True) from None
        self.columns.append(column)
        self.owners.append(owners)
        return self._number(column.kinds, column.kind_of)

    def _split_by_keys(self, texts: list[Raw], owners: Array, path: str, depth: int) -> Array:
        """For texts that are not all bare tensors: those of one form are split together."""
        opened = _open_all(texts, owners, path)
        by_form: dict[tuple[str, ...] | int | None, list[int]] = defaultdict(list)
        for index, value in enumerate(opened):
            if isinstance(value, dict):
                by_form[tuple(value)].append(index)
            elif isinstance(value, list):
                by_form[len(value)].append(index)
            else:
                by_form[None].append(index)
        numbers = np.empty(len(texts), np.int64)
        for form, indices in by_form.items():
            values = [opened[index] for index in indices]
            if form is not None:
                numbers[indices] = self._branches(values, owners[indices], path, depth)
                continue
            first_tensor = sum(map(len, self.owners))
            numbers[indices] = self._add_tensors(values, owners[indices], path)
            for tensor, index in enumerate(indices, first_tensor):
                try:
                    members = other_members(texts[index])
                except (TypeError, ValueError, RecursionError):
                    # The caller then checks the text, which names the number or the nesting at fault.
                    raise BadTree(
                        int(owners[index]), path, "a member is past a limit of JSON", is_tensor=True
                    ) from None
                if members:
                    self.other_members[tensor] = members
        return numbers

    def _branches(self, values: list[Any], owners: Array, path: str, depth: int) -> Array:
        """For objects that have the same keys, or arrays of one length."""
        if depth > _MAX_BRANCH_DEPTH:
            raise BadTree(
                int(owners[0]), path, f"tensors nest more than {_MAX_BRANCH_DEPTH} deep", is_tensor=True
            )
        is_array = isinstance(values[0], list)
        keys = range(len(values[0])) if is_array else sorted(values[0], key=natural_order)
        if len(path) > _LONG_PATH:
            self._long_paths += len(path) * len(keys)
            if self._long_paths > _MAX_LONG_PATHS:
                cause = f"the paths of the fields below it come to over {_MAX_LONG_PATHS:,} characters"
                raise BadTree(int(owners[0]), f"{path[:60]}...", cause, is_tensor=True)
        if not is_array:
            self.members[owners] += len(keys)
        columns = [
            self.split(
                [value[key] for value in values], owners, member_path(path, str(key)), depth + 1
            ).tolist()
            for key in keys
        ]
        # Two values have the same layout if their members' layouts have the same numbers.
        distinct = Numbering()
        which = distinct.of(zip(*columns, strict=True) if columns else [()] * len(values))
        names = tuple(map(str, keys))
        members = (tuple(map(self._by_number.__getitem__, numbers)) for numbers in distinct)
        return self._number([Branch(is_array, names, layouts) for layouts in members], which)

    def _number(self, layouts: Sequence[Layout], which: Array) -> Array:
        """The numbers of `layouts[which]`."""
        self._by_number += [layout for layout in layouts if layout not in self.layouts]
        numbers: Array = self.layouts.of(layouts)[which]
        return numbers


def _open_all(texts: list[Raw], owners: Array, path: str) -> list[Any]:
    """Each text as a dict or a list of its members' texts, or else as a `JsonTensor`."""
    opened: list[Any] = []
    try:
        opened.extend(map(_container, texts))
    except msgspec.ValidationError:
        cause = 'expected a tensor, such as {"shape": [], "dtype": "int64", "data": [1]}'
        raise BadTree(int(owners[len(opened)]), path, cause, is_tensor=False) from None
    for index, value in enumerate(opened):
        if type(value) is dict and ("data" in value or "dtype" in value) and _is_meant_as_tensor(value):
            try:
                opened[index] = _tensor(texts[index])
            except msgspec.ValidationError as error:
                cause = f"it is not a tensor of shape, dtype and data: {error}"
                raise BadTree(int(owners[index]), path, cause, is_tensor=True) from None
    return opened


def _is_meant_as_tensor(value: dict[str, Raw]) -> bool:
    """An observation may have parts named like a tensor's members, but those then hold objects."""
    present = [value[key] for key in ("shape", "dtype", "data") if key in value]
    return len(present) > 1 and not all(map(_nests_objects, present))

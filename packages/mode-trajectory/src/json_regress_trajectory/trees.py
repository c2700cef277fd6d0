"""The values of the tensor fields: each a tensor, or objects and arrays that nest tensors.

Values are taken apart a whole column at a time, since nearly all of them have the same layout.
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
from json_regress_tensor.api import (
    Array,
    BadTensor,
    JsonTensor,
    Kind,
    Numbering,
    TensorColumn,
    parse_tensors,
)

_tensor = msgspec.json.Decoder(JsonTensor).decode
_container = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode
_nests_objects = re.compile(rb"[\[\s]*\{").match
# The array of steps, the step, the tensor and its data take four levels.
_MAX_BRANCH_DEPTH = MAX_DEPTH - 4


class Branch(msgspec.Struct, frozen=True, cache_hash=True):
    """An object, or an array with its indices as keys."""

    is_array: bool
    keys: tuple[str, ...]
    members: tuple["Layout", ...]


Layout = Kind | Branch
"""All that a value holds but its numbers."""


class BadTree(Exception):
    def __init__(self, index: int, path: str, cause: str, is_tensor: bool) -> None:
        self.index = index
        self.path = path
        self.cause = cause
        self.is_tensor = is_tensor
        """Whether it is a tensor that is malformed, not something else in a tensor's place."""


class Trees(msgspec.Struct):
    layouts: list[Layout]
    layout_of: Array
    first_leaf: Array
    """For each value, where its tensors start in `leaves`. They follow in the order of `walk`."""
    leaves: Array
    """Indices in `column`."""
    column: TensorColumn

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
        )


def walk(layout: Layout, path: str) -> Iterator[tuple[str, Kind]]:
    """The path and the kind of each tensor in a layout."""
    if isinstance(layout, Branch):
        for key, member in zip(layout.keys, layout.members, strict=True):
            yield from walk(member, below(path, key))
    else:
        yield path, layout


def leaf_count(layout: Layout) -> int:
    return sum(map(leaf_count, layout.members)) if isinstance(layout, Branch) else 1


def below(path: str, key: str) -> str:
    return f"{path}/{escape_key(key)}"


def parse_trees(texts: list[Raw]) -> tuple[Trees, Array]:
    """Parse values of valid JSON. Also returns how many object members were read in each."""
    splitter = _Splitter(len(texts))
    layout_of = splitter.split(texts, np.arange(len(texts)), "", 1)
    owners = np.concatenate(splitter.owners)
    counts = np.bincount(owners, minlength=len(texts))
    first_leaf, leaves = np.cumsum(counts) - counts, np.argsort(owners, kind="stable")
    trees = Trees(list(splitter.layouts), layout_of, first_leaf, leaves, TensorColumn.join(splitter.columns))
    return trees, splitter.members + 3 * counts


class _Splitter:
    def __init__(self, size: int) -> None:
        self.members = np.zeros(size, np.int64)
        self.layouts = Numbering()
        self._by_number: list[Layout] = []
        # Runs of tensors, and the value to which each tensor belongs.
        self.columns = [parse_tensors([])]
        self.owners = [np.empty(0, np.int64)]

    def split(self, texts: list[Raw], owners: Array, path: str, depth: int) -> Array:
        """The number of each text's layout. All stand at one path, each in another value."""
        try:
            column = parse_tensors(list(map(_tensor, texts)))
        except msgspec.ValidationError:
            return self._split_by_keys(texts, owners, path, depth)
        except BadTensor as bad:
            raise BadTree(int(owners[bad.index]), path, bad.cause, True) from None
        self.columns.append(column)
        self.owners.append(owners)
        return self._number(column.kinds, column.kind_of)

    def _split_by_keys(self, texts: list[Raw], owners: Array, path: str, depth: int) -> Array:
        opened = _open_all(texts, owners, path)
        alike: dict[tuple[str, ...] | int | None, list[int]] = defaultdict(list)
        for index, value in enumerate(opened):
            form = None if value is None else len(value) if type(value) is list else tuple(value)
            alike[form].append(index)
        numbers = np.empty(len(texts), np.int64)
        for form, indices in alike.items():
            split, values = (self.split, texts) if form is None else (self._branches, opened)
            numbers[indices] = split([values[index] for index in indices], owners[indices], path, depth)
        return numbers

    def _branches(self, values: list[Any], owners: Array, path: str, depth: int) -> Array:
        """For objects that have the same keys, or arrays of one length."""
        if depth > _MAX_BRANCH_DEPTH:
            raise BadTree(int(owners[0]), path, f"tensors nest more than {_MAX_BRANCH_DEPTH} deep", True)
        is_array = isinstance(values[0], list)
        keys = range(len(values[0])) if is_array else sorted(values[0], key=natural_order)
        self.members[owners] += 0 if is_array else len(keys)
        columns = [
            self.split([value[key] for value in values], owners, below(path, str(key)), depth + 1).tolist()
            for key in keys
        ]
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
    """The members of each container of tensors, and None for each tensor."""
    opened: list[Any] = []
    try:
        opened.extend(map(_container, texts))
    except msgspec.ValidationError:
        cause = 'expected a tensor, such as {"shape": [], "dtype": "int64", "data": [1]}'
        raise BadTree(int(owners[len(opened)]), path, cause, False) from None
    for index, value in enumerate(opened):
        if type(value) is dict and ("data" in value or "dtype" in value) and _is_meant_as_tensor(value):
            try:
                _tensor(texts[index])
            except msgspec.ValidationError as error:
                cause = f"it is not a tensor of shape, dtype and data: {error}"
                raise BadTree(int(owners[index]), path, cause, True) from None
            opened[index] = None
    return opened


def _is_meant_as_tensor(value: dict[str, Raw]) -> bool:
    """An observation may have parts named like a tensor's members, but those then hold objects."""
    present = [value[key] for key in ("shape", "dtype", "data") if key in value]
    return len(present) > 1 and not all(map(_nests_objects, present))

"""The findings and statistics of a report. The values that they show are rebuilt from the columns."""

import fnmatch
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from json_regress.jsontext import MAX_SHOWN_BYTES, REDACTED, escape_key, nonfinite, shown_value
from json_regress.plugin import FindingGroup, UnusedRule
from json_regress.values import parse_path
from json_regress_tensor.api import Names, Pair, finding_details
from json_regress_trajectory.compare.differences import ABSENT, Comparison, Difference, Node
from json_regress_trajectory.format.steps import CUT, FIELDS, TENSOR_FIELDS, Steps
from json_regress_trajectory.format.trees import Branch, member_path
from json_regress_trajectory.rules import TrajectoryRules

TENSOR_CODES = ("shape_mismatch", "dtype_mismatch", "numeric_mismatch")
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Location(msgspec.Struct, frozen=True):
    """It points into the expected side, unless only the actual side has the row."""

    path: str
    row: int
    episode_id: str
    step: int
    field: str
    actual_row: int | UnsetType = UNSET
    """Given where rows pair by episode."""
    code: str | UnsetType = UNSET
    """Given in `Statistics.first_divergences`."""


class Values(msgspec.Struct, frozen=True):
    """The details of any finding that is not about two tensors."""

    expected: dict[str, Any]
    actual: dict[str, Any]


class Statistics(msgspec.Struct, frozen=True):
    expected_steps: int
    actual_steps: int
    episodes: int
    diverged_episodes: int
    first_divergences: list[Location]
    first_divergences_truncated: bool
    ignored_fields: int
    max_absolute_error: Any
    """A number, or `"Infinity"` if the difference of two doubles is too large for one."""
    cuts_only_expected: int | UnsetType = UNSET
    cuts_only_actual: int | UnsetType = UNSET
    """How many truncated steps have `cut` on that side alone, where it is not compared."""
    unused_rules: list[UnusedRule] | UnsetType = UNSET
    finding_groups: list[FindingGroup] | UnsetType = UNSET
    """By code and field. Given if the report does not list every finding."""


def location_of(comparison: Comparison, slot: int, path: str) -> Location:
    """It has an `actual_row`, since only the last window tells whether rows pair by episode."""
    expected_row, actual_row = (int(rows[slot]) for rows in comparison.slots)
    steps, row = comparison.expected, expected_row
    if expected_row == ABSENT:
        steps, row = comparison.actual, actual_row
    in_file = steps.first_row + row
    return Location(
        path=f"/{in_file}/{path}" if path else f"/{in_file}",
        row=in_file,
        episode_id=steps.episode_id(row),
        step=int(steps.columns["step"][row]),
        field=path,
        actual_row=UNSET if actual_row == ABSENT else comparison.actual.first_row + actual_row,
    )


def details_of(comparison: Comparison, slot: int, difference: Difference, rules: TrajectoryRules) -> Any:
    expected = _Row(comparison.expected, int(comparison.slots.expected[slot]), comparison.names, rules)
    actual = _Row(comparison.actual, int(comparison.slots.actual[slot]), comparison.names, rules)
    expected_node, actual_node = difference.nodes
    if difference.code not in TENSOR_CODES:
        return Values(expected.shown(difference, expected_node), actual.shown(difference, actual_node))
    assert expected_node and actual_node
    expected_tensor = comparison.expected.trees.column[expected.tensor_index(difference.path, expected_node)]
    actual_tensor = comparison.actual.trees.column[actual.tensor_index(difference.path, actual_node)]
    return finding_details(Pair(expected_tensor, actual_tensor, difference.tolerances), rules)


class _Row:
    """Rebuilds the parts of one row as JSON values, without what the rules ignore."""

    def __init__(self, steps: Steps, row: int, names: Names, rules: TrajectoryRules) -> None:
        self._steps = steps
        self._row = row
        self._names = names
        # A secret may have moved, as when its parent became an array, so its name is hidden at any path.
        last_names = [glob.rpartition("/")[2] for glob in rules.ignore if "/" in glob]
        last_names += [end.name or "" for path in rules.ignore_paths for end in parse_path(path)[-1:]]
        self._hidden_names = [name for name in last_names if name.strip("*?") and not name.isdigit()]

    def shown(self, difference: Difference, node: Node | None) -> dict[str, Any]:
        """This side of a finding: a whole row, a scalar field, or a part of a tensor field."""
        path = difference.path
        if self._row == ABSENT or (node is None and _field_of(path) in TENSOR_FIELDS):
            return shown_value(None)
        if node and difference.member is not None:
            text = self._other_members(path, node).get(difference.member)
            if text is not None:
                self._names.refuse_within(path, text)
            return shown_value(None if text is None else text.encode())
        if node:
            return shown_value(_encode(self._node(path, node)))
        return shown_value(
            _encode(self._field(path) if path else {name: self._field(name) for name in FIELDS})
        )

    def tensor_index(self, path: str, node: Node) -> int:
        tree = self._steps.columns[_field_of(path)][self._row]
        return int(self._steps.trees.tensors(tree, node.leaf))

    def _other_members(self, path: str, node: Node) -> dict[str, str]:
        return self._steps.trees.other_members.get(self.tensor_index(path, node), {})

    def _field(self, field: str) -> Any:
        if self._names.ignores(field):
            return REDACTED
        if field == "episode_id":
            return self._steps.episode_id(self._row)
        if field == "reward":
            reward = self._steps.reward(self._row)
            return nonfinite.writable([reward])[0] if isinstance(reward, float) else reward
        value = self._steps.columns[field].item(self._row)
        if field in TENSOR_FIELDS:
            return self._node(field, Node(self._steps.trees.layout(value), 0))
        return bool(value) if field == CUT else value

    def _node(self, path: str, node: Node) -> Any:
        if isinstance(node.layout, Branch):
            values = {
                key: REDACTED if self._hides(path, key) else self._node(member_path(path, key), member)
                for key, member in node.members().items()
            }
            return list(values.values()) if node.layout.is_array else values
        tensor = self._steps.trees.column[self.tensor_index(path, node)]
        # So many values are already too long to show, whatever follows them.
        data = tensor.array[:MAX_SHOWN_BYTES].tolist()
        if tensor.array.dtype.kind == "f":
            data = nonfinite.writable(data)
        elif tensor.dtype == "bool":
            data = [bool(value) if value in (0, 1) else value for value in data]
        others = {}
        for key, text in self._other_members(path, node).items():
            is_hidden = self._hides(path, key) or self._names.ignores_within(member_path(path, key), text)
            others[key] = REDACTED if is_hidden else msgspec.Raw(text)
        return {"shape": list(tensor.shape), "dtype": tensor.dtype, "data": data, **others}

    def _hides(self, path: str, key: str) -> bool:
        if self._names.ignores(member_path(path, key)):
            return True
        return any(fnmatch.fnmatchcase(escape_key(key), name) for name in self._hidden_names)


def _field_of(path: str) -> str:
    return path.partition("/")[0]

"""Reading a trajectory from a JSON array or JSON Lines, and checking it."""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Raw

from json_regress.jsontext import (
    LineBatch,
    check_json,
    check_limits,
    check_lines,
    check_unique_keys,
    count_members,
    paused_gc,
    read_json,
    read_lines,
)
from json_regress.plugin import JSON_LINES, Executor, Failure, Source
from json_regress_tensor.api import Array, Numbering, parse_numbers
from json_regress_trajectory.contract import Breach, check_contract
from json_regress_trajectory.memory import with_json_tensors
from json_regress_trajectory.steps import FIELDS, TENSOR_FIELDS, Steps
from json_regress_trajectory.trees import BadTree, parse_trees

_BATCH_ROWS = 4096


class _Step(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    episode_id: Annotated[str, msgspec.Meta(min_length=1)]
    step: Raw
    observation: Raw
    action: Raw
    reward: Raw
    next_observation: Raw
    terminated: bool
    truncated: bool


_step = msgspec.json.Decoder(_Step).decode
_steps = msgspec.json.Decoder(list[_Step]).decode
_UNDECODED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_both(expected: Source, actual: Source, executor: Executor) -> tuple[Steps, Steps]:
    """Each side in a process of its own, where they are large enough for that to pay."""
    if expected.in_memory or actual.in_memory:
        return read_steps(expected), read_steps(actual)
    first, second = executor.map(read_steps, (expected, actual), expected.size() + actual.size())
    return first, second


def read_steps(source: Source) -> Steps:
    if source.in_memory:
        source = msgspec.structs.replace(source, value=with_json_tensors(source))
    is_lines = source.has_suffix(*JSON_LINES)
    try:
        with paused_gc():
            steps = Steps.join(list(_lines(source) if is_lines else _document(source)))
        check_contract(steps)
    except Breach as breach:
        raise breach.failure(source) from None
    return steps


def _document(source: Source) -> Iterator[Steps]:
    text = read_json(source)
    members = 0
    try:
        try:
            rows = _steps(text)
        except msgspec.ValidationError as error:
            raise _undecoded(error, source) from None
        for first in range(0, len(rows) or 1, _BATCH_ROWS):
            batch = rows[first : first + _BATCH_ROWS]
            steps, read = _columns(batch, first, [0] * len(batch))
            members += read
            yield steps
    except (Breach, Failure, *_UNDECODED):
        check_json(text, source)  # bad JSON comes first, and has a line and a column
        raise
    _check_unread(text, members, source, 1)


def _lines(source: Source) -> Iterator[Steps]:
    first = 0
    for batch in read_lines(source):
        try:
            steps, members = _columns_of_lines(batch, first)
        except (Breach, *_UNDECODED):
            check_lines(batch, source)
            raise
        _check_unread(batch.text, members, source, batch.first_line)
        first += len(steps)
        yield steps


def _columns_of_lines(batch: LineBatch, first: int) -> tuple[Steps, int]:
    numbers, lines = batch.records()
    rows: list[_Step] = []
    try:
        rows.extend(map(_step, lines))
    except msgspec.ValidationError as error:
        raise Breach(first + len(rows), _cause(str(error)), numbers[len(rows)]) from None
    return _columns(rows, first, numbers)


def _check_unread(text: bytes, members_read: int, source: Source, first_line: int) -> None:
    """What was decoded has been checked. Any other member is an extra one of a tensor, or a repeat."""
    if text.count(b":") != members_read and count_members(text) != members_read:
        check_limits(text, source, first_line)
        check_unique_keys(text, source, first_line)


def _undecoded(error: msgspec.ValidationError, source: Source) -> Exception:
    if row := re.search(r"at `\$\[(\d+)\][.\w]*`$", str(error)):
        return Breach(int(row[1]), _cause(str(error)))
    return source.failure(
        "invalid_trajectory", "a trajectory is an array of steps, or JSON Lines named .jsonl"
    )


def _cause(message: str) -> str:
    cause, _, place = message.partition(" - at `$")
    field = place.rstrip("`").partition(".")[2]
    if cause.endswith("unknown field `done`"):
        return "`done` is not accepted: a step has `terminated` and `truncated`"
    if "unknown field" in cause:
        cause += f"; a step has exactly {', '.join(FIELDS)}"
    return f"{field}: {cause}" if field else cause


def _columns(rows: list[_Step], first: int, lines: Sequence[int]) -> tuple[Steps, int]:
    """A batch of rows as columns, and how many object members were read for it."""
    written = {field: list(map(operator.attrgetter(field), rows)) for field in FIELDS}
    episodes = Numbering()
    columns = {
        "episode_id": episodes.of(written["episode_id"]),
        "step": _numbers(written["step"], "int64", "step must be a whole number", first, lines),
        "reward": _numbers(written["reward"], "float64", "reward must be a finite number", first, lines),
        "terminated": np.array(written["terminated"], bool),
        "truncated": np.array(written["truncated"], bool),
    }
    # Nearly every observation has the very text of the next_observation before it, and is parsed once.
    size = len(rows)
    before = [None, *written["next_observation"]]
    is_new = list(map(operator.ne, written["observation"], before))
    texts = [
        *written["action"],
        *written["next_observation"],
        *itertools.compress(written["observation"], is_new),
    ]
    columns["action"] = np.arange(size)
    columns["next_observation"] = size + np.arange(size)
    columns["observation"] = (
        np.where(is_new, 2 * size + np.cumsum(is_new, dtype=int), columns["next_observation"]) - 1
    )
    try:
        trees, members = parse_trees(texts)
    except BadTree as bad:
        row, field = min(
            (row, field)
            for field in TENSOR_FIELDS
            for row in np.flatnonzero(columns[field] == bad.index).tolist()
        )
        cause = f"{field}{bad.path}: {bad.cause}"
        raise Breach(
            first + row, cause, lines[row], "invalid_input" if bad.is_tensor else "invalid_trajectory"
        ) from None
    read = len(FIELDS) * size + sum(int(members[columns[field]].sum()) for field in TENSOR_FIELDS)
    return Steps(list(episodes), columns, trees, np.array(lines, np.int64)), read


def _numbers(texts: list[Raw], label: str, rule: str, first: int, lines: Sequence[int]) -> Array:
    try:
        return np.concatenate(parse_numbers([Raw(b"[%b]" % b",".join(texts))], label)[0])
    except ValueError:
        if len(texts) == 1:
            raise Breach(first, rule, lines[0]) from None
        for row, text in enumerate(texts):
            _numbers([text], label, rule, first + row, lines[row : row + 1])
        raise

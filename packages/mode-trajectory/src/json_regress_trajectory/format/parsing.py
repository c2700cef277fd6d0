"""From the text of a JSON array, or of some JSON Lines, to batches of steps. Any worker can do this."""

import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Raw

from json_regress.jsontext import (
    LineBatch,
    canonical_number,
    check_json,
    check_limits,
    check_lines,
    check_unique_keys,
    count_members,
    nonfinite,
    paused_gc,
    read_data,
)
from json_regress.plugin import Failure, Source
from json_regress_tensor.api import Array
from json_regress_tensor.formats.json_numbers import parse_numbers
from json_regress_tensor.model.numbering import Numbering
from json_regress_trajectory.format.contract import InvalidTrajectory
from json_regress_trajectory.format.memory import json_text
from json_regress_trajectory.format.steps import CUT, FIELDS, TENSOR_FIELDS, UNSTATED, Steps
from json_regress_trajectory.format.trees import BadTree, parse_trees

_BATCH_ROWS = 4096
# A double keeps any number of this many digits.
_SAFE_DIGITS = 15


class _Step(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    episode_id: Annotated[str, msgspec.Meta(min_length=1)]
    step: Raw
    observation: Raw
    action: Raw
    reward: Raw
    next_observation: Raw
    terminated: bool
    truncated: bool
    cut: bool = UNSTATED  # type: ignore[assignment]
    """The default is a number, so that a whole column becomes an array in one call."""


_step = msgspec.json.Decoder(_Step).decode
_steps = msgspec.json.Decoder(list[_Step]).decode
_UNDECODED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def parse_document(source: Source) -> list[Steps] | Failure:
    """The batches of a JSON array or of steps in memory. A fault is returned, to be raised in its turn."""
    try:
        with paused_gc():
            return list(_document(source))
    except InvalidTrajectory as invalid:
        return invalid.failure(source)
    except Failure as failure:
        return failure


def _document(source: Source) -> Iterator[Steps]:
    text = json_text(source) if source.in_memory else read_data(source)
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
    except (InvalidTrajectory, Failure, *_UNDECODED):
        check_json(text, source)  # bad JSON comes first, and has a line and a column
        raise
    _check_unread(text, members, source, 1)


def parse_lines(source: Source, batch: LineBatch | Failure) -> Steps:
    """Some lines of a file. The row of an `InvalidTrajectory` counts from the first of them."""
    if isinstance(batch, Failure):
        raise batch
    batch = batch.with_stand_ins()
    try:
        with paused_gc():
            steps, members = _columns_of_lines(batch)
    except (InvalidTrajectory, *_UNDECODED):
        check_lines(batch, source)
        raise
    _check_unread(batch.text, members, source, batch.first_line)
    return steps


def _columns_of_lines(batch: LineBatch) -> tuple[Steps, int]:
    numbers, lines = batch.records()
    rows: list[_Step] = []
    try:
        rows.extend(map(_step, lines))
    except msgspec.ValidationError as error:
        raise InvalidTrajectory(len(rows), _cause(str(error)), numbers[len(rows)]) from None
    return _columns(rows, 0, numbers)


def _check_unread(text: bytes, members_read: int, source: Source, first_line: int) -> None:
    """Check the whole text only if it has more object members than were decoded, which is rare.

    Such a member is a repeated key, or lies beside a tensor's data. Each member has a colon, so counting
    colons usually settles it.
    """
    if text.count(b":") != members_read and count_members(text) != members_read:
        check_limits(text, source, first_line)
        check_unique_keys(text, source, first_line)


def _undecoded(error: msgspec.ValidationError, source: Source) -> Exception:
    if row := re.search(r"at `\$\[(\d+)\][.\w]*`$", str(error)):
        return InvalidTrajectory(int(row[1]), _cause(str(error)))
    return source.failure(
        "invalid_trajectory", "a trajectory is an array of steps, or JSON Lines named .jsonl"
    )


def _cause(message: str) -> str:
    cause, _, place = message.partition(" - at `$")
    field = place.rstrip("`").partition(".")[2]
    if cause.endswith("unknown field `done`"):
        return "`done` is not accepted: a step has `terminated` and `truncated`"
    if "unknown field" in cause:
        cause += f"; a step has exactly {', '.join(FIELDS)}, and perhaps {CUT}"
    return f"{field}: {cause}" if field else cause


def _columns(rows: list[_Step], first: int, lines: Sequence[int]) -> tuple[Steps, int]:
    """A batch of rows as columns, and how many object members were read for it."""
    written = {field: list(map(operator.attrgetter(field), rows)) for field in (*FIELDS, CUT)}
    episodes = Numbering()
    columns = {
        "episode_id": episodes.of(written["episode_id"]),
        "step": _numbers(written["step"], "int64", "step must be a whole number", first, lines),
        "reward": _numbers(written["reward"], "float64", "reward must be a number", first, lines),
        "terminated": np.array(written["terminated"], bool),
        "truncated": np.array(written["truncated"], bool),
        CUT: np.array(written[CUT], np.int8),
    }
    for episode_id in filter(nonfinite.is_stand_in, episodes):
        row = written["episode_id"].index(episode_id)
        raise InvalidTrajectory(first + row, "episode_id must be a string", lines[row])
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
    own_text = 2 * size + np.cumsum(is_new, dtype=int) - 1
    columns["observation"] = np.where(is_new, own_text, columns["next_observation"] - 1)
    try:
        trees, members = parse_trees(texts)
    except BadTree as bad:
        row, field = min(
            (row, field)
            for field in TENSOR_FIELDS
            for row in np.flatnonzero(columns[field] == bad.index).tolist()
        )
        cause = f"{field}{bad.path}: {bad.cause}"
        raise InvalidTrajectory(
            first + row, cause, lines[row], "invalid_input" if bad.is_tensor else "invalid_trajectory"
        ) from None
    read = len(FIELDS) * size + sum(int(members[columns[field]].sum()) for field in TENSOR_FIELDS)
    read += int(np.count_nonzero(columns[CUT] != UNSTATED))
    long_rewards = _long_rewards(written["reward"], columns["reward"].tolist())
    return Steps(list(episodes), columns, trees, np.array(lines, np.int64), long_rewards), read


def _long_rewards(texts: list[Raw], doubles: list[float]) -> dict[int, int | Decimal]:
    """The rewards that would pass for another number as doubles, such as 90071992547409.93."""
    shortest = msgspec.json.encode(doubles)[1:-1]
    if b",".join(texts) == shortest:
        return {}
    found = {}
    for row, (text, spelling) in enumerate(zip(map(bytes, texts), shortest.split(b","), strict=True)):
        if len(text) > _SAFE_DIGITS and text != spelling and math.isfinite(doubles[row]):
            number = canonical_number(text.decode())
            if not isinstance(number, float) and number != doubles[row]:
                found[row] = number
    return found


def _numbers(texts: list[Raw], label: str, rule: str, first: int, lines: Sequence[int]) -> Array:
    """Parse one field of many rows at once, and only on a failure row by row, to name the bad one."""
    try:
        return np.concatenate(parse_numbers([Raw(b"[%b]" % b",".join(texts))], label)[0])
    except ValueError:
        if len(texts) == 1:
            raise InvalidTrajectory(first, rule, lines[0]) from None
        for row, text in enumerate(texts):
            _numbers([text], label, rule, first + row, lines[row : row + 1])
        raise

"""A trajectory without the fields that the rules ignore, for a baseline or a failure bundle.

The result must still be a valid trajectory, so a placeholder has the type of what it stands for: an empty
tensor, or a reward of zero. Step numbers and end flags stay, since they say where episodes begin and end.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Raw

from json_regress.jsontext import REDACTED, nonfinite, read_data, read_lines
from json_regress.plugin import JSON_LINES, Executor, Source, Stored
from json_regress_tensor.api import Names
from json_regress_trajectory.format.memory import stored_array
from json_regress_trajectory.format.reading import Trajectory, open_trajectories, read_to_end
from json_regress_trajectory.format.trees import Branch, Layout, member_path
from json_regress_trajectory.rules import TrajectoryRules

_PLACEHOLDER = {"shape": [0], "dtype": "uint8", "data": []}
_open_object = msgspec.json.Decoder(dict[str, Raw]).decode
_open_array = msgspec.json.Decoder(list[Raw]).decode


def redact(source: Source, rules: TrajectoryRules) -> Stored | None:
    if not rules.ignores_values:
        return None
    (trajectory,) = open_trajectories([source], rules, Executor(1))
    # Nothing is written of a trajectory that is not valid.
    read_to_end(trajectory.batches())
    rows = _redacted_rows(source, trajectory, Names(rules))
    if source.has_text_suffix(*JSON_LINES):
        return Stored(".jsonl", (nonfinite.with_words(row) + b"\n" for row in rows))
    return stored_array(list(rows))


def _redacted_rows(source: Source, trajectory: Trajectory, names: Names) -> Iterator[bytes]:
    last_row = trajectory.rows - 1
    rows = ((steps, *each) for steps in trajectory.batches() for each in enumerate(steps.ends().tolist()))
    for (steps, row, is_end), text in zip(rows, _row_texts(source), strict=True):
        step: dict[str, object] = dict(_open_object(text))
        step["episode_id"] = steps.episode_id(row)
        if names.ignores("reward"):
            step["reward"] = 0
        # A state within an episode stands in two fields, which must stay equal. What is compared in either
        # is no secret, and stays in both.
        state = ["observation", "next_observation"]
        is_first = steps.columns["step"][row] == 0
        is_last = is_end or steps.first_row + row == last_row
        for field, paths in (
            ("observation", ["observation"] if is_first else state),
            ("action", ["action"]),
            ("next_observation", ["next_observation"] if is_last else state),
        ):
            layout = steps.trees.layout(steps.columns[field][row])
            step[field] = _redacted_value(step[field], layout, paths, names)
        yield msgspec.json.encode(step)


def _row_texts(source: Source) -> Iterator[bytes | Raw]:
    if source.has_text_suffix(*JSON_LINES):
        for batch in read_lines(source):
            yield from batch.with_stand_ins().records()[1]
    else:
        yield from _open_array(read_data(source))


def _redacted_value(text: object, layout: Layout, paths: Sequence[str], names: Names) -> object:
    """`paths` are the field paths under which this value stands, apart from those that are ignored above."""
    assert isinstance(text, Raw)
    compared = [path for path in paths if not names.ignores(path)]
    if not compared:
        return _PLACEHOLDER
    if not isinstance(layout, Branch):
        members = _open_object(text)
        tensor: dict[str, object] = dict(members)
        for key in tensor.keys() - _PLACEHOLDER.keys():
            for path in compared:
                names.refuse_within(member_path(path, key), bytes(members[key]))
            if all(names.ignores(member_path(path, key)) for path in compared):
                tensor[key] = REDACTED
        return tensor
    members = (
        dict(zip(layout.keys, _open_array(text), strict=True)) if layout.is_array else _open_object(text)
    )
    layouts = dict(zip(layout.keys, layout.members, strict=True))
    redacted = {
        key: _redacted_value(member, layouts[key], [member_path(path, key) for path in compared], names)
        for key, member in members.items()
    }
    return list(redacted.values()) if layout.is_array else redacted

"""Validating and comparing trajectories one step at a time."""

import itertools
import math

FIELDS = [
    "episode_id",
    "step",
    "observation",
    "action",
    "reward",
    "next_observation",
    "terminated",
    "truncated",
]


def is_tensor(value):
    return isinstance(value, dict) and isinstance(value.get("dtype"), str)


def bare(value):
    """Without the members beside a tensor's data."""
    if is_tensor(value):
        return {key: value[key] for key in ("shape", "dtype", "data")}
    if isinstance(value, dict):
        return {key: bare(member) for key, member in value.items()}
    return [bare(member) for member in value]


def first_breach(steps):
    """The first row that breaks the contract, or None."""
    seen = set()
    for row, step in enumerate(steps):
        before = steps[row - 1] if row else None
        if before is None or before["terminated"] or before["truncated"]:
            if step["step"] != 0 or step["episode_id"] in seen:
                return row
        elif (
            step["episode_id"] != before["episode_id"]
            or step["step"] != before["step"] + 1
            or any(tree_differences(bare(step["observation"]), bare(before["next_observation"]), "", 0, []))
        ):
            return row
        seen.add(step["episode_id"])
    return None


def differences(expected_steps, actual_steps, absolute=0, align="auto", ignore=()):
    """(code, path) of every finding, in order."""
    for (row, expected), (other_row, actual) in pairs(expected_steps, actual_steps, align):
        if expected is None or actual is None:
            yield ("missing", f"/{row}") if expected else ("unexpected", f"/{other_row}")
            continue
        for field in FIELDS:
            if isinstance(expected[field], dict | list):
                for code, path in tree_differences(expected[field], actual[field], field, absolute, ignore):
                    yield code, f"/{row}/{path}"
            elif field not in ignore and expected[field] != actual[field]:
                if field != "reward" or not absolute:
                    yield "value_mismatch", f"/{row}/{field}"
                elif abs(expected[field] - actual[field]) > absolute:
                    yield "outside_tolerance", f"/{row}/{field}"


def pairs(expected, actual, align):
    if align == "auto":
        ids = (dict.fromkeys(step["episode_id"] for step in side) for side in (expected, actual))
        align = "episode" if all(one == other for one, other in zip(*ids, strict=False)) else "row"

    def rows(steps, episode_id):
        return [(row, s) for row, s in enumerate(steps) if episode_id in (None, s["episode_id"])]

    for episode_id in (
        dict.fromkeys(s["episode_id"] for s in expected + actual) if align == "episode" else [None]
    ):
        yield from itertools.zip_longest(
            rows(expected, episode_id), rows(actual, episode_id), fillvalue=(None, None)
        )


def tree_differences(expected, actual, path, absolute, ignore):
    if path in ignore:
        return
    if expected is None or actual is None:
        yield "unexpected" if expected is None else "missing", path
    elif type(expected) is not type(actual) or is_tensor(expected) != is_tensor(actual):
        yield "type_mismatch", path
    elif not is_tensor(expected):
        expected, actual = (
            dict(enumerate(side)) if isinstance(side, list) else side for side in (expected, actual)
        )
        for key in sorted(expected | actual):
            yield from tree_differences(expected.get(key), actual.get(key), f"{path}/{key}", absolute, ignore)
    else:
        yield from tensor_differences(expected, actual, path, absolute)
        for key in sorted((expected | actual).keys() - {"shape", "dtype", "data"}):
            if key not in expected or key not in actual:
                yield "missing" if key in expected else "unexpected", f"{path}/{key}"
            elif expected[key] != actual[key]:
                yield "value_mismatch", f"{path}/{key}"


def tensor_differences(expected, actual, path, absolute):
    if expected["shape"] != actual["shape"]:
        yield "shape_mismatch", path
    elif expected["dtype"] != actual["dtype"]:
        yield "dtype_mismatch", path
    else:
        assert len(expected["data"]) == math.prod(expected["shape"])
        allowed = absolute if expected["dtype"].startswith("float") else 0
        if any(abs(e - a) > allowed for e, a in zip(expected["data"], actual["data"], strict=True)):
            yield "numeric_mismatch", path

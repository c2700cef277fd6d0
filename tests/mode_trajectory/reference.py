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
            or any(tree_differences(step["observation"], before["next_observation"], "", 0, []))
        ):
            return row
        seen.add(step["episode_id"])
    return None


def differences(expected, actual, absolute=0, align="row", ignore=()):
    """(code, path) of every finding, in order."""
    for (row, ours), (other_row, theirs) in pairs(expected, actual, align):
        if ours is None or theirs is None:
            yield ("missing", f"/{row}") if ours else ("unexpected", f"/{other_row}")
            continue
        for field in FIELDS:
            if isinstance(ours[field], dict | list):
                for code, path in tree_differences(ours[field], theirs[field], field, absolute, ignore):
                    yield code, f"/{row}/{path}"
            elif field not in ignore and ours[field] != theirs[field]:
                if field != "reward" or not absolute:
                    yield "value_mismatch", f"/{row}/{field}"
                elif abs(ours[field] - theirs[field]) > absolute:
                    yield "outside_tolerance", f"/{row}/{field}"


def pairs(expected, actual, align):
    def rows(steps, episode_id):
        return [(row, s) for row, s in enumerate(steps) if episode_id in (None, s["episode_id"])]

    for episode_id in (
        dict.fromkeys(s["episode_id"] for s in expected + actual) if align == "episode" else [None]
    ):
        yield from itertools.zip_longest(
            rows(expected, episode_id), rows(actual, episode_id), fillvalue=(None, None)
        )


def tree_differences(ours, theirs, path, absolute, ignore):
    if path in ignore:
        return
    if ours is None or theirs is None:
        yield "unexpected" if ours is None else "missing", path
    elif type(ours) is not type(theirs) or is_tensor(ours) != is_tensor(theirs):
        yield "type_mismatch", path
    elif not is_tensor(ours):
        ours, theirs = (dict(enumerate(side)) if isinstance(side, list) else side for side in (ours, theirs))
        for key in sorted(ours | theirs):
            yield from tree_differences(ours.get(key), theirs.get(key), f"{path}/{key}", absolute, ignore)
    elif ours["shape"] != theirs["shape"]:
        yield "shape_mismatch", path
    elif ours["dtype"] != theirs["dtype"]:
        yield "dtype_mismatch", path
    else:
        assert len(ours["data"]) == math.prod(ours["shape"])
        allowed = absolute if ours["dtype"].startswith("float") else 0
        if any(abs(e - a) > allowed for e, a in zip(ours["data"], theirs["data"], strict=True)):
            yield "numeric_mismatch", path

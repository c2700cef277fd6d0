import json

import json_regress

RULES = {"schema_version": 1, "mode": "trajectory"}


def tensor(*data, label="float32"):
    return {"shape": [len(data)], "dtype": label, "data": list(data)}


def episode(episode_id, length, observe=tensor, finished=True):
    """Steps whose state is the number of steps taken."""
    return [
        {
            "episode_id": episode_id,
            "step": step,
            "observation": observe(step),
            "action": tensor(1, label="int64"),
            "reward": 1.0,
            "next_observation": observe(step + 1),
            "terminated": finished and step == length - 1,
            "truncated": False,
        }
        for step in range(length)
    ]


def compare(expected, actual, **rules):
    return json_regress.compare(expected, actual, RULES | rules).to_dict()


def compare_files(expected, actual, **rules):
    return json_regress.compare_files(expected, actual, RULES | rules).to_dict()


def write(path, steps):
    lines = "".join(json.dumps(step) + "\n" for step in steps)
    path.write_text(json.dumps(steps) if path.suffix == ".json" else lines)
    return path


def found(report):
    return [(finding["code"], finding["location"]["path"]) for finding in report["findings"]]


def refusal(report, code="invalid_trajectory"):
    """The location and the message of a report that must be an error."""
    first = report["first_difference"]
    assert (report["status"], first and first["code"]) == ("error", code), report
    return first["location"], first["details"]["message"]

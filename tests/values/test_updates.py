"""An update keeps what still matches, in a value whose parts have types."""

import json
from collections import namedtuple

import numpy as np
import pytest

Metrics = namedtuple("Metrics", "loss steps")
UNORDERED = {"arrays": [{"path": "/runs", "match": "unordered"}]}


@pytest.mark.parametrize(
    ("make", "rules"),
    [
        (Metrics, {}),
        (lambda loss, steps: Metrics(np.float64(loss), steps), {}),
        (lambda loss, steps: Metrics(Metrics(loss, None), np.int32(steps)), {}),
        (lambda loss, steps: [np.float64(loss), steps, Metrics("a", ())], {}),
        (lambda loss, steps: {"runs": [Metrics(np.float64(loss), 1)], "steps": steps}, UNORDERED),
        (lambda loss, steps: [Metrics(loss, f"sk-{steps}"), steps], {"ignore_paths": ["$..steps"]}),
    ],
)
def test_only_the_change_is_written_and_every_type_stays(baselines, make, rules):
    rules = {"absolute": 0.1, **rules}
    path = baselines.write(make(0.5, 2), **rules)
    wanted = path.read_text()
    path.unlink()
    baselines.write(make(0.5, 1), **rules)
    assert baselines.write(make(0.53, 2), **rules).read_text() == wanted


@pytest.mark.parametrize("meta", [None, {}, {"run": "text"}, {"run": []}, {"run": {}}])
def test_an_update_drops_a_matched_value_whose_container_is_gone(baselines, meta):
    matchers = [{"path": "/meta", "type": ["object", "null"]}, {"path": "/meta/run/id", "type": "string"}]
    baselines.write({"meta": {"run": {"id": "a"}}, "loss": 0.5}, matchers=matchers, absolute=0.1)
    path = baselines.write({"meta": meta, "loss": 0.53}, matchers=matchers, absolute=0.1)
    assert json.loads(path.read_text()) == {"meta": meta, "loss": 0.5}


def test_a_tuple_whose_fields_change_takes_the_new_ones(baselines):
    longer = namedtuple("Metrics", "loss steps seed")
    baselines.write(Metrics(0.5, 1))
    assert "0.53" not in baselines.write(longer(0.53, 1, 7), absolute=0.1).read_text()
    assert not baselines.check(namedtuple("Metrics", "loss seed steps")(0.5, 1, 7))

import collections
import datetime

import numpy as np
import pyarrow as pa

Size = collections.namedtuple("Size", "width height")


def test_mixed_value(regress):
    value = {"w": [np.ones(2, "float32")], "at": datetime.date(2026, 1, 2), "token": "secret"}
    regress(value, ignore_paths=["/token"], absolute=0.1)


def test_typed_json(regress):
    regress({"size": Size(3, 4), "loss": float("nan")})


def test_ignored_json(regress):
    regress({"token": "secret", "loss": float("inf")}, ignore_paths=["/token"])


def test_table(regress):
    regress(pa.table({"id": [1, 2], "score": [0.5, None]}), keys=["id"])

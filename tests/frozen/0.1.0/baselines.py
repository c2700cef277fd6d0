import numpy as np
import pytest


@pytest.mark.parametrize("word", ["A/b"])
def test_json(regress, word):
    regress({"word": word})


def test_array(regress):
    regress(np.arange(3.0), name="lone")


def test_arrays(regress):
    regress({"w": np.ones(2, "float32"), "ids": np.arange(2, dtype="int64")})


def test_arrays_beside_settings(regress):
    regress({"ids": np.arange(3), "text": "é", "cache": None, "notes": []})

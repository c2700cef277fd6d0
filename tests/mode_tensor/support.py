import json

import ml_dtypes
import numpy as np

import json_regress

WHOLE = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
NARROW += ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]
FLOATING = ["float16", "float32", "float64", *NARROW]
COMPLEX = ["complex64", "complex128"]


def dtype(label):
    return np.dtype(getattr(ml_dtypes, label, label))


def compare(expected, actual, **rules):
    return json_regress.compare(expected, actual, {"schema_version": 1, "mode": "tensor", **rules}).to_dict()


def compare_files(expected, actual, **rules):
    rules = {"schema_version": 1, "mode": "tensor", **rules}
    return json_regress.compare_files(expected, actual, rules).to_dict()


def tensor(data, label="float32", shape=None):
    return {"shape": [len(data)] if shape is None else shape, "dtype": label, "data": data}


def found(report):
    """(code, tensor name) of each finding."""
    return [(finding["code"], finding["location"].get("tensor")) for finding in report["findings"]]


def refusal(report, code="invalid_input"):
    """The message of a report that must be an error."""
    assert (report["status"], report["first_difference"]["code"]) == ("error", code), report
    return report["first_difference"]["details"]["message"]


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data

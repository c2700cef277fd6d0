import dataclasses
import datetime
import enum
import json
import uuid
from collections import OrderedDict, namedtuple
from decimal import Decimal
from types import MappingProxyType

import msgspec
import numpy as np
import pytest

from json_regress.jsontext import encode_value
from json_regress.plugin import Failure, Source

SOURCE = Source.from_value("actual", None)


@dataclasses.dataclass
class Point:
    x: object


class Renamed(msgspec.Struct, rename="camel"):
    first_name: object
    unset: object = msgspec.UNSET


class Tagged(msgspec.Struct, tag=True):
    x: int


class Colour(enum.Enum):
    RED = "red"


def nested(depth, leaf):
    return [nested(depth - 1, leaf)] if depth else leaf


def cycle():
    value = {"a": []}
    value["a"] += [value, value]
    return value


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"b": (1, 2.5), "a": [None, True, 2**70]}, f'{{"a":[null,true,{2**70}],"b":[1,2.5]}}'),
        ([Point(Renamed(1)), namedtuple("Pair", "a b")(1, 2)], '[{"x":{"firstName":1}},[1,2]]'),
        ([OrderedDict(b=1, a=2), MappingProxyType({})], '[{"a":2,"b":1},{}]'),
        ({1: 0, None: 0, False: 0, np.int8(2): 0}, '{"1":0,"2":0,"false":0,"null":0}'),
        (Decimal("0.12345678901234567890123"), "0.12345678901234567890123"),
        (
            [np.arange(4).reshape(2, 2), np.float64(0.5), np.bool_(True), np.str_("a")],
            '[[[0,1],[2,3]],0.5,true,"a"]',
        ),
        (
            [Colour.RED, datetime.date(2026, 1, 2), uuid.UUID(int=0)],
            f'["red","2026-01-02","{uuid.UUID(int=0)}"]',
        ),
        (nested(128, 1), json.dumps(nested(128, 1))),
        (Tagged(1), '{"type":"Tagged","x":1}'),
        ([np.timedelta64(5, "Y"), np.array([10**18], "m8[ns]")], f'["5 years",["{10**18} nanoseconds"]]'),
        (np.datetime64(1, "ns"), '"1970-01-01T00:00:00.000000001"'),
        ({(1, 2): {10, 9}, "b": b"a"}, '{"[1,2]":[9,10],"b":"base64:YQ=="}'),
        (np.ma.array([1, 2], mask=[False, True]), "[1,null]"),
    ],
    ids=range(13),
)
def test_values_are_written_faithfully(value, text):
    assert encode_value(value, SOURCE) == text.encode()


@pytest.mark.parametrize(
    ("value", "path", "cause"),
    [
        (float("nan"), "", "NaN"),
        ({"a/b": [None] * 999 + [float("-inf")]}, "/a~1b/999", "infinity"),
        (Point(np.array([[1, np.nan]], np.float32)), "/x/0/1", "NaN"),
        ([Renamed(float("inf"))], "/0/firstName", "infinity"),
        ([Decimal("NaN")], "/0", "NaN"),
        ([Decimal("1e-999")], "/0", "too small"),
        ([10**5000], "/0", "too large"),
        ({"a": {1: 0, "1": 0}}, "/a", "two keys"),
        ({object(): 0}, "", "key of type object"),
        ([np.array([1j])], "/0/0", "complex"),
        ([object()], "/0", "object"),
        (["\ud800"], "/0", "surrogate"),
        (cycle(), "/a/0", "contains itself"),
        (nested(129, 1), "/0" * 128, "128"),
        (nested(128, np.zeros(1)), "/0" * 128, "128"),
        ({"a": np.zeros(1, [("x", int)])}, "/a", "named fields"),
    ],
    ids=range(16),
)
def test_what_json_would_blur_is_refused_with_its_path(value, path, cause):
    with pytest.raises(Failure, match=cause) as caught:
        encode_value(value, SOURCE)
    assert (caught.value.code, caught.value.location) == ("invalid_input", {"side": "actual", "path": path})

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.mode_tensor.support import compare, compare_files, dtype, found, refusal, tensor

LONG = ", ".join(["0.5"] * 60_000)


@pytest.fixture
def texts(tmp_path):
    def run(expected, actual=None, **rules):
        paths = tmp_path / "e.json", tmp_path / "a.json"
        for path, text in zip(paths, (expected, expected if actual is None else actual), strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return compare_files(*paths, **rules)

    return run


def written(data, label="float32", size=1):
    return f'{{"shape": [{size}], "dtype": "{label}", "data": [{data}]}}'


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("text", "not a tensor"),
        ({"shape": [1], "data": [1]}, "dtype"),
        (tensor([1], ""), "dtype"),
        (tensor([1], shape=[-1]), "shape"),
        (tensor([1], shape=[True]), "shape"),
        (tensor([1], shape=[1.5]), "shape"),
        (tensor([1], shape=[1] * 65), "shape"),
        (tensor([], shape=[0, 2**70]), "shape"),
        (tensor([1], shape=[2**32, 2**32]), "does not fit"),
        (tensor([1, 2], shape=[3]), "does not fit"),
        (tensor([], shape=[]), "does not fit"),
        (tensor([1], shape=[0]), "does not fit"),
        (tensor([[1], [2]]), "flat"),
        (tensor([[1.5] * 50_000] * 2, shape=[100_000]), "flat"),
        (tensor([[0] * 70_000] * 2, "int8", shape=[140_000]), "flat"),
        (tensor(1, shape=[]), "flat"),
        (tensor("1" * 200_000, shape=[]), "flat"),
        (tensor([None]), "without quotes"),
        (tensor(["NaN"]), "without quotes"),
        (tensor(["true"], "bool"), "flat"),
        (tensor([True]), "only under the dtype bool"),
        (tensor([True], "uint8"), "only under the dtype bool"),
        (tensor([1.5], "int64"), "fraction"),
        (tensor([0.5], "bool"), "fraction"),
    ],
)
def test_what_is_not_a_tensor_is_refused_even_against_itself(value, cause):
    assert cause in refusal(compare(value, value))


@pytest.mark.parametrize("label", ["float64", "int64"])
@pytest.mark.parametrize("number", ["1e999", "-1e-999", "1E-400", "9" * 400, "0." + "0" * 400 + "1"])
def test_numbers_beyond_a_double_are_refused_wherever_they_are(texts, label, number):
    zeros = "0, " * 60_000

    assert "double" in refusal(texts(written(number, label)))
    assert "double" in refusal(texts(written(zeros + number, label, 60_001)))
    assert "double" in refusal(texts(written(LONG, size=60_000)[:-1] + f', "note": {number}}}'))


def test_the_rest_of_the_document_is_checked_at_its_true_place(texts):
    large = written(LONG.replace(" ", "\n"), size=60_000)

    assert "line 60001" in refusal(texts(f'{{"t": {large},\n"x": 1, "x": 2}}', pointer="/t"))
    assert "128" in refusal(texts(f'{{"t": {large}, "x": {"[" * 128}{"]" * 128}}}', pointer="/t"))
    assert "UTF-8" in refusal(
        texts(f'{{"t": {large}, "x": "'.encode() + b'\xff"}', pointer="/t"), "invalid_json"
    )
    assert "128" in refusal(texts("[" * 100_000 + "]" * 100_000))


def test_text_that_only_starts_like_the_data_is_still_checked(texts):
    decoy = LONG[:5000] + "1e999, " + LONG

    assert "double" in refusal(texts(f'{{"decoy": [{decoy}], ' + written(LONG, size=60_000)[1:]))


def test_a_repeated_key_hides_nothing(texts):
    assert "repeated" in refusal(texts(written("1"), written("2")[:-1] + ', "data": [1]}'))
    assert "repeated" in refusal(texts(written(LONG, size=60_000)[:-1] + f', "data": [{LONG}]}}'))


@pytest.mark.parametrize(
    "text", ["", written("nan"), written("1,"), written("1") + " x", written(LONG + ",")]
)
def test_bad_json_is_located(texts, text):
    assert "line 1" in refusal(texts(text), "invalid_json")


def test_whole_numbers_are_exact_however_they_are_spelled(texts):
    def verdict(expected, actual, label="int64", **rules):
        size = expected.count(",") + 1
        return texts(written(expected, label, size), written(actual, label, size), **rules)["status"]

    assert verdict("100, 0, 9007199254740993", "1e2, -0.0, 9007199254740993.0") == "match"
    assert verdict("9007199254740992", "9007199254740993.0") == "mismatch"
    assert verdict(f"{2**64 - 1}, -1", f"{2**64 - 2}, -1", "uint64") == "mismatch"
    assert verdict(f"{2**64 - 1}, -1", f"{2**64 - 2}, -1", "uint64", absolute=1) == "match"
    assert verdict("1e308", "-1e308", relative=1.9) == verdict("256", "0", "uint8") == "mismatch"
    assert verdict("255", "-1", "uint8") == verdict("true", "2", "bool") == "mismatch"
    assert verdict(f"{2**63}", f"{-(2**63)}") == "mismatch"
    assert verdict("true, false", "1, 0", "bool") == "match"
    assert verdict("1", "1.00000000000000000001") == "error"


@pytest.mark.parametrize("label", ["float128", "np.float96", "<f16"])
def test_floats_wider_than_a_double_are_not_rounded_to_one(label):
    assert compare(tensor([2**60 + 1], label), tensor([2**60 + 2], label))["status"] == "mismatch"


def test_values_count_as_written_and_labels_as_text():
    assert compare(tensor([0.1]), tensor([0.10000000149011612]))["status"] == "mismatch"
    assert compare(tensor([0.5], "q4"), tensor([0.75], "q4"), absolute=0.25)["status"] == "match"
    assert found(compare(tensor([1], "float32"), tensor([1], "f32"))) == [("dtype_mismatch", None)]


@pytest.mark.parametrize("label", ["float16", "bfloat16", "float32", "float8_e4m3fn", "complex64"])
def test_against_a_binary_side_values_are_rounded_to_the_label(label):
    binary = np.array([0.1, 3], dtype(label))

    assert compare(tensor([0.1, 3], label), binary)["status"] == "match"
    assert compare(binary, tensor([0.1, 3], label))["status"] == "match"
    assert compare(binary, tensor([0.1, 4], label))["status"] == "mismatch"
    with np.errstate(all="ignore"):
        overflowed = np.array([0.1, 1e300]).astype(dtype(label))
    assert compare(tensor([0.1, 1e300], label), overflowed, equal_nan=True)["statistics"]["mismatched"] == 1


def test_whole_numbers_do_not_wrap_against_a_binary_side():
    assert compare(tensor([256], "uint8"), np.zeros(1, np.uint8))["status"] == "mismatch"
    assert compare(tensor([True, False], "bool"), np.array([True, False]))["status"] == "match"
    for size in (1, 9000):
        binary = np.full(size, 2**63 - 1, np.uint64)
        assert compare(tensor([2**63 - 2] * size, "uint64"), binary)["statistics"]["mismatched"] == size
        assert compare(tensor([2**63 - 1] * size, "uint64"), binary)["status"] == "match"


def test_the_pointer_leads_to_the_tensor():
    expected, actual = (
        {"a/b": [None, {"~": tensor([value]) | {"unit": value}}], "x": value} for value in (1, 2)
    )

    assert compare(expected, actual, pointer="/a~1b/1/~0")["first_difference"]["location"] == {
        "path": "/a~1b/1/~0"
    }
    assert compare(expected, actual, pointer="/a~1b/1/~0", absolute=1)["status"] == "match"
    for pointer in ("/a~1b/01/~0", "/a~1b/2", "/a~1b/-1/~0", "/x/y", "/missing"):
        assert "nowhere" in refusal(compare(expected, actual, pointer=pointer))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-le"])
def test_any_way_of_saving_gives_the_same_result(texts, encoding):
    value = tensor([0.5, -2, 1e-7, 0], shape=[2.0, 2])
    saved = json.dumps(value, indent="\t", sort_keys=True).replace("\n", "\r\n").encode(encoding)

    assert texts(json.dumps(value | {"shape": [2, 2]}), saved)["status"] == "match"


doubles = st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1)
integers = st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1)


@settings(max_examples=12, deadline=None)
@given(doubles | integers)
def test_long_data_is_parsed_as_python_parses_it(numbers):
    # This many are cut into several pieces.
    array = np.resize(numbers, 60_000)

    assert compare(tensor(array.tolist(), array.dtype.name), array)["status"] == "match"


@pytest.mark.parametrize("label", ["float64", "int64"])
def test_a_change_in_the_last_piece_of_long_data_is_found(texts, label):
    data = list(range(40_000))

    report = texts(json.dumps(tensor(data, label), indent=1), json.dumps(tensor([*data[:-1], 7], label)))

    assert [sample["index"] for sample in report["statistics"]["samples"]] == [39_999]


@pytest.mark.parametrize(
    ("last", "label", "status"),
    [
        (("NaN", "NaN"), "float32", "match"),
        (("0.5", "-Infinity"), "float32", "mismatch"),
        ((2**64 - 1, 2**64 - 2), "uint64", "mismatch"),
        (("1", "1,"), "float32", "error"),
        (("null", "1e999"), "float32", "error"),
    ],
)
def test_long_files_read_on_two_cores_give_the_report_of_one(tmp_path, cli, last, label, status):
    for name, value in zip(("e.json", "a.json"), last, strict=True):
        text = written("12345678901234, " * 300_000 + str(value), label, 300_001)
        (tmp_path / name).write_text(text[:-1] + ', "scale": NaN}')
    rules = {"schema_version": 1, "mode": "tensor", "equal_nan": True, "other_members": "compare"}
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    one, two = (
        json.loads(cli("compare", "e.json", "a.json", "rules.json", "--format=json", f"--jobs={jobs}").out)
        for jobs in (1, 2)
    )
    assert one == two
    assert two["status"] == status


def test_the_members_beside_an_ignored_tensor_are_not_enough_for_a_match(tmp_path):
    for side, value in (("e", 1.0), ("a", 2.0)):
        (tmp_path / side).mkdir()
        (tmp_path / side / "tokens.json").write_text(json.dumps(tensor([value]) | {"scale": 2}))

    report = compare_files(tmp_path / "e", tmp_path / "a", ignore=["token*"])

    assert "`ignore_files`" in refusal(report, "invalid_rules")

"""Tensors that are screened on their device. Without a GPU the CPU stands in, through the same code."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import json_regress
from json_regress_tensor.compare import spans
from json_regress_tensor.model import devices
from json_regress_tensor.values import arrays
from tests.mode_tensor import reference
from tests.mode_tensor.support import compare, dtype
from tests.mode_tensor.test_kernel_properties import edge_rules, pairs

pytestmark = pytest.mark.filterwarnings("error")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATING = ["float16", "bfloat16", "float32", "float64"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
WHOLE = ["bool", "uint8", "int8", "int16", "int32", "int64"]
SIZE = 72_000
PIECE = 20_000


@pytest.fixture(autouse=True)
def copied(monkeypatch):
    """Let the device screen, in small pieces, and give the size of each copy from it to the host."""
    monkeypatch.setattr(arrays, "SCREENING_DEVICES", {DEVICE})
    monkeypatch.setattr(devices, "PIECE", PIECE)
    spans._exact_device.cache_clear()
    sizes, to_host = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: sizes.append(tensor.numel()) or to_host(tensor))
    yield sizes
    spans._exact_device.cache_clear()


def on_device(array):
    bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return bits.view(getattr(torch, array.dtype.name)).to(DEVICE)


def noisy(shape, labels=("float32", "float32")):
    values, noise = np.random.default_rng(0).standard_normal((2, *shape))
    return values.astype(dtype(labels[0])), (values + noise * 1e-3).astype(dtype(labels[1]))


@pytest.mark.parametrize("label", FLOATING + FLOAT8 + WHOLE)
@settings(max_examples=25)
@given(data=st.data())
def test_every_dtype_agrees_with_the_reference(label, copied, data):
    sides = data.draw(pairs(label))
    expected, actual = map(reference.values_of, sides)
    rules = data.draw(edge_rules(expected, actual))
    failing = sum(not reference.passes(e, a, **rules) for e, a in zip(expected, actual, strict=True))
    at = data.draw(st.sampled_from([0, PIECE - 1, SIZE]))
    padded = [np.insert(np.ones(SIZE, side.dtype), at, side) for side in sides]
    copied.clear()

    report = compare(*map(on_device, padded), **rules)

    # A mismatch is counted again on the host, and any disagreement with the device would be an error.
    assert report["status"] == ("mismatch" if failing else "match")
    assert report["statistics"]["mismatched"] == failing
    assert report["statistics"]["max_absolute_error"] == reference.max_error(expected, actual)
    assert sum(size for size in copied if size < SIZE) <= 2 * len(expected)
    assert sum(size > SIZE for size in copied) == (2 if failing else 0)


VIEWS = {
    "plain": lambda values: values,
    "transposed": lambda values: values.swapaxes(0, 2),
    "sliced": lambda values: values[:, ::2, 1:],
    "long rows": lambda values: values.reshape(3, -1),
    "flat": lambda values: values.reshape(-1)[::2],
}
TOLERANCES = [
    {},
    {"absolute": 0.1},
    {"absolute": 3e-3},
    {"relative": 0.5},
    {"absolute": 5e-3, "relative": 0.02},
    *({rule: limit} for rule in ("relative_l2", "row_relative_l2") for limit in (0.05, 1e-4)),
]


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("labels", [("float32", "bfloat16"), ("float16", "float16"), ("float64", "float32")])
def test_any_strides_and_tolerances_give_the_report_that_arrays_give(view, labels):
    sides = noisy((3, 400, 130), labels)
    for side in sides:
        side[0, 0, 4], side[1, 2, 6], side[1, 8, 10], side[2, 4] = -np.inf, np.nan, -3e4, 0

    for rules in TOLERANCES:
        rules = rules | {"equal_nan": True, "allow_dtype_change": True}
        report, wanted = (
            compare(*(view(on_device(s)) for s in sides), **rules),
            compare(*map(view, sides), **rules),
        )

        assert report["status"] == wanted["status"] != "error"
        for field, value in wanted["statistics"].items():
            assert report["statistics"][field] == (pytest.approx(value, 1e-5) if "l2" in field else value)


@pytest.mark.parametrize("rule", ["relative_l2", "row_relative_l2"])
@pytest.mark.parametrize("shape", [(720, 100), (3, 24_001)])
def test_a_norm_is_exact_at_its_limit_also_under_autocast(rule, shape):
    sides = noisy(shape, ("float32", "bfloat16"))
    e, a = (side.astype(float).reshape(1 if rule == "relative_l2" else shape[0], -1) for side in sides)
    e_norm, a_norm, error = (np.linalg.norm(side, axis=1) for side in (e, a, e - a))
    plain = float(np.sqrt(np.mean((error / np.maximum(e_norm, a_norm)) ** 2)))

    with torch.autocast(DEVICE):
        reports = [
            compare(*map(on_device, sides), **{rule: plain * factor}, allow_dtype_change=True)
            for factor in (2, 1 + 1e-9, 1 - 1e-9)
        ]

    assert [report["status"] for report in reports] == ["match", "match", "mismatch"]
    assert reports[0]["statistics"][rule] == pytest.approx(plain, 1e-5)


@pytest.mark.parametrize("rules", [{"absolute": 0.1}, {"relative_l2": 0.1}, {"row_relative_l2": 0.1}])
@pytest.mark.parametrize("label", ["bfloat16", "float32"])
def test_what_passes_is_not_copied(rules, label, copied, monkeypatch):
    monkeypatch.setattr(devices, "PIECE", 1 << 18)
    expected, actual = map(on_device, noisy((2048, 512), (label, label)))

    assert json_regress.compare({"w": torch.nn.Parameter(expected)}, {"w": actual}, rules)
    assert 0 < sum(copied) < expected.numel() / 100


def test_only_the_tensor_that_fails_is_copied_for_its_finding(copied):
    same = torch.arange(3.0 * SIZE, device=DEVICE)

    report = json_regress.compare({"a": same, "b": same[:SIZE]}, {"a": same, "b": same[1 : SIZE + 1]})

    assert report["first_difference"]["location"]["tensor"] == "b"
    assert max(copied) == SIZE


def test_an_expanded_tensor_is_never_made_whole(copied):
    row = torch.ones(1, 1000, device=DEVICE)

    assert json_regress.compare(row.expand(200, 1000), row.expand(200, 1000))
    assert not copied


def test_a_tensor_opposite_an_array_is_copied(copied):
    expected, actual = noisy((SIZE,))

    assert compare(expected, on_device(actual), absolute=1) == compare(expected, actual, absolute=1)
    assert copied == [SIZE]


@pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU can be told to flush")
def test_a_device_that_flushes_subnormals_does_not_screen(copied):
    values = torch.ones(SIZE)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush")
    try:
        assert json_regress.compare(values, values)
    finally:
        torch.set_flush_denormal(False)
    assert copied == [SIZE, SIZE]


def test_a_device_that_is_full_does_not_screen(copied, monkeypatch):
    def empty(*_, **__):
        raise torch.OutOfMemoryError

    expected, actual = noisy((SIZE,))
    monkeypatch.setattr(torch, "empty", empty)

    assert compare(on_device(expected), on_device(actual), absolute=1) == compare(
        expected, actual, absolute=1
    )
    assert copied == [SIZE, SIZE]


def test_a_device_that_has_failed_is_named_as_the_cause(monkeypatch):
    def cpu(_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    expected, actual = map(on_device, noisy((SIZE,)))
    monkeypatch.setattr(torch.Tensor, "cpu", cpu)

    (finding,) = compare(expected, actual, absolute=1)["findings"]

    assert finding["code"] == "invalid_input"
    assert "device-side assert triggered" in finding["details"]["message"]

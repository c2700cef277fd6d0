"""Mode `tensor` on torch's tensors and files."""

import numpy as np
import pandas
import pytest
import torch
from safetensors.torch import save_file

import json_regress
from tests.mode_tensor.support import compare, compare_files, found, refusal

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_memory_torch_files_and_safetensors_agree(tmp_path, dtype):
    expected = {"w": torch.tensor([[1, 0, 2], [4, 1, 8]]).to(dtype), "scalar": torch.tensor(1).to(dtype)}
    actual = expected | {"w": torch.tensor([[1, 4], [1, 1], [2, 8]]).to(dtype).T}
    save_file(expected, tmp_path / "e.safetensors")
    torch.save(actual, tmp_path / "a.pt")

    report = compare(expected, actual)

    details = report["first_difference"]["details"]
    assert (details["actual_dtype"], details["max_absolute_error"]) == (str(dtype).removeprefix("torch."), 1)
    assert [sample["coordinate"] for sample in details["samples"]] == [[0, 1]]
    assert compare_files(tmp_path / "e.safetensors", tmp_path / "a.pt") == report


@pytest.mark.filterwarnings("ignore:.*quantized tensor")
def test_any_kind_of_tensor_gives_its_values():
    values = torch.tensor([[1.0, 0], [0, -2]])
    complex_values = torch.complex(values, values)

    for other in (torch.nn.Parameter(values), values.to_sparse(), (-complex_values).conj().imag):
        assert compare(values.numpy(), other)["status"] == "match"
    assert compare(np.conj(complex_values.numpy()), complex_values.conj())["status"] == "match"
    assert "cannot be read" in refusal(compare(values, values.to("meta")))
    assert "dequantize()" in refusal(compare(values, torch.empty(2, dtype=torch.qint8)))


@pytest.mark.parametrize(("name", "zipped"), [("a.pt", True), ("a.pth", False), ("pytorch_model.bin", True)])
def test_a_training_checkpoint_is_compared_whole(tmp_path, name, zipped):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3, "run": "first"}
    torch.save(state, tmp_path / "e.pt")
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    state["optimizer"]["param_groups"][0]["lr"] = 0.5
    torch.save(state | {"run": "other"}, tmp_path / name, _use_new_zipfile_serialization=zipped)

    report = compare_files(tmp_path / "e.pt", tmp_path / name)

    assert [name for _, name in found(report)] == ["optimizer.param_groups.0.lr", "run"]
    assert (
        compare_files(tmp_path / "weights.safetensors", tmp_path / name, pointer="/model")["status"]
        == "match"
    )


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_a_file_is_not_run(tmp_path):
    torch.save({"w": torch.ones(1), "x": Touches(tmp_path / "ran")}, tmp_path / "a.pt")

    assert "never loaded" in refusal(compare_files(tmp_path / "a.pt", tmp_path / "a.pt"))
    assert not (tmp_path / "ran").exists()


def test_cut_and_endless_files_are_refused(tmp_path):
    path = tmp_path / "a.pt"
    torch.save(torch.zeros(1000), path)
    whole = path.read_bytes()
    for content in (b"", b"text", whole[: len(whole) // 2], whole[:-1]):
        path.write_bytes(content)
        refusal(compare_files(path, path))

    torch.save(torch.ones(1).expand(10**14), path)
    assert "expand" in refusal(compare_files(path, path))
    repeated = [torch.ones(1)] * 2000
    torch.save([[repeated] * 2000] * 2000, path)
    assert "entries" in refusal(compare_files(path, path))


def test_the_fixture_takes_torch_tensors(pytester):
    source = """
    import os, torch

    def test_model(regress):
        weight = torch.ones(3, requires_grad=True) * float(os.environ["SCALE"])
        regress(weight, name="lone", absolute=0.1)
        regress({"half": weight.bfloat16(), "ids": torch.arange(3)}, name="several", absolute=0.1)
    """
    pytester.makepyfile(source)
    for scale, options, outcome in [
        (1, ["--regress-update"], "passed"),
        (1.05, [], "passed"),
        (2, [], "failed"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SCALE", str(scale))
            pytester.runpytest_subprocess(*options).assert_outcomes(**{outcome: 1})


def test_an_optimizers_state_in_memory_matches_its_file(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save(state := optimizer.state_dict(), tmp_path / "e.pt")
    for expected in (state, tmp_path / "e.pt"):
        assert json_regress.assert_matches(expected, state, absolute=1e-6).mode == "tensor"


def test_a_series_is_not_compared_without_its_labels():
    counts = [pandas.Series(list(text)).value_counts() for text in ("aab", "bba")]
    assert "labels" in refusal(json_regress.compare(*counts).to_dict())

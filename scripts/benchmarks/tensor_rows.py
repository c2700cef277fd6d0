"""Mode `tensor`: arrays in process, every reader, every kind of rule, and hostile shapes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import Case, Program, Row, command, in_process, script

TOLERANCE = ("--rule", "absolute=1e-4", "--rule", "relative=1e-5")
_ALLCLOSE = "np.testing.assert_allclose(a, e, rtol=1e-5, atol=1e-4)"


def _noisy_pair(size: int) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    expected = random.standard_normal(size, np.float32)
    return expected, expected + (random.random(size, np.float32) - 0.5) * 2e-5


def _load_and_assert(load: str, imports: str = "", fails: bool = False) -> Program:
    """The usual test. `load` is an expression of `side` that gives a mapping of arrays."""
    return script(
        "loading and assert_allclose",
        f"""
        import numpy as np
        {imports}
        expected, actual = ({load} for side in "ea")
        failed = False
        for name in expected:
            e, a = expected[name], actual[name]
            try:
                {_ALLCLOSE}
            except AssertionError:
                failed = True
        assert failed == {fails}
        """,
    )


def _safetensors_peer(fails: bool = False) -> Program:
    return _load_and_assert(
        "load_file(side + '.safetensors')", "from safetensors.numpy import load_file", fails
    )


def _ours(suffix: str, *options: str, exit_code: int = 0, creates: tuple[str, ...] = ()) -> Program:
    prints = "MISMATCH" if exit_code else "MATCH"
    return command(
        "compare", f"e{suffix}", f"a{suffix}", *options, exit_code=exit_code, prints=prints, creates=creates
    )


def _write_checkpoints(
    folder: Path, tensors: int, size: int, shards: int = 0, dtype: Any = np.float32
) -> None:
    for side, values in zip("ea", _noisy_pair(size), strict=True):
        named = dict.fromkeys((f"h.{index}.weight" for index in range(tensors)), values.astype(dtype))
        if not shards:
            save_file(named, folder / f"{side}.safetensors")
            continue
        weight_map = {name: f"{side}-{index % shards}.safetensors" for index, name in enumerate(named)}
        for shard in set(weight_map.values()):
            save_file({name: named[name] for name in named if weight_map[name] == shard}, folder / shard)
        (folder / f"{side}.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def arrays(folder: Path, scale: float) -> Iterator[Row]:
    for side, values in zip("ea", _noisy_pair(int(64e6 * scale)), strict=True):
        np.save(folder / side, values)
    load = "import numpy as np; e, a = np.load('e.npy'), np.load('a.npy')"

    def ours(rules: str, status: str = "match", change: str = "") -> Program:
        timed = f"assert json_regress.compare(e, a, mode='tensor', {rules}).status == {status!r}"
        return in_process("json-regress", f"import json_regress; {load}; {change}", timed)

    numpy_peer = in_process("numpy", load, _ALLCLOSE)
    torch_load = f"import torch; {load}; e, a = torch.from_numpy(e), torch.from_numpy(a)"
    torch_peer = in_process("torch", torch_load, "torch.testing.assert_close(a, e, rtol=1e-5, atol=1e-4)")
    name = "64 M float32 with noise, under a tolerance, in process"
    yield Row(name, ours("absolute=1e-4, relative=1e-5"), [numpy_peer, torch_peer], target=8)

    scaled = "a = e * np.float32(1 + 1e-6)"
    peer = in_process("numpy", f"{load}; {scaled}", "np.testing.assert_allclose(a, e, rtol=1e-5)")
    yield Row("the same, under `relative` alone", ours("relative=1e-5", change=scaled), [peer])
    peer = in_process("numpy", load, "assert np.linalg.norm(e - a) < 1e-4 * np.linalg.norm(e)")
    yield Row("the same, under `relative_l2`", ours("relative_l2=1e-4"), [peer], target=1)
    raises = f"with np.testing.assert_raises(AssertionError): {_ALLCLOSE}"
    failing = ours("absolute=1e-4, relative=1e-5", "mismatch", "a += 1")
    yield Row(
        "the same, every value wrong", failing, [in_process("numpy", f"{load}; a += 1", raises, repeat=1)]
    )


def gpu(folder: Path, scale: float) -> Iterator[Row]:
    """No rows on a machine without a GPU."""
    import torch

    if not torch.cuda.is_available():
        return
    setup = f"""
    import json_regress, torch
    torch.manual_seed(0)
    e = torch.randn({int(1e9 * scale)}, dtype=torch.bfloat16, device="cuda")
    a = e + 1e-3 * torch.rand_like(e)
    torch.cuda.synchronize()
    """
    ours = in_process(
        "json-regress", setup, "assert json_regress.compare(e, a, absolute=2e-3, relative=1e-2)"
    )
    peer = in_process("torch", setup, "torch.testing.assert_close(a, e, rtol=1e-2, atol=2e-3)")
    yield Row("1 G bfloat16 with noise on a GPU, in process", ours, [peer], target=2)


def safetensors(folder: Path, scale: float) -> Iterator[Row]:
    _write_checkpoints(folder, max(int(60 * scale), 1), 2048 * 2048)
    yield Row("two 1 GB safetensors files", _ours(".safetensors", *TOLERANCE), [_safetensors_peer()], 4, 300)
    calibrate = command(
        "calibrate", "e.safetensors", "a.safetensors", "--out", "rules.json", creates=["rules.json"]
    )
    yield Row("the same, `calibrate`", calibrate, max_mib=300)
    page = _ours(".safetensors", "--html", "page.html", exit_code=1, creates=("page.html",))
    yield Row("the same, every tensor failing, with `--html`", page, max_mib=300)


def shards(folder: Path, scale: float) -> Iterator[Row]:
    for gigabytes, tensors in ((0.4, 12), (4, 120)):
        _write_checkpoints(
            folder, max(int(tensors * scale), 1), 4096 * 4096, shards=4, dtype=ml_dtypes.bfloat16
        )
        ours = _ours(".safetensors.index.json", "--rule", "absolute=1e-4", "--rule", "relative=0.01")
        yield Row(f"two {gigabytes} GB bfloat16 checkpoints in shards", ours, max_mib=300)


def tiny_tensors(folder: Path, scale: float) -> Iterator[Row]:
    _write_checkpoints(folder, int(100_000 * scale), 8)
    yield Row("100,000 tiny tensors", _ours(".safetensors", *TOLERANCE), [_safetensors_peer()])
    rules = {
        "schema_version": 1,
        "mode": "tensor",
        "ignore": ["h.1?.*"],
        "overrides": [{"match": "h.*", "absolute": 1e-4}, {"match": "h.*5.weight", "relative_l2": 1e-3}],
        "rename": {"h.1.weight": "h.2.weight", "h.2.weight": "h.1.weight"},
    }
    (folder / "rules.json").write_text(json.dumps(rules))
    ours = _ours(".safetensors", "rules.json")
    yield Row("the same, with `overrides`, `ignore` and `rename`", ours, [_safetensors_peer()])
    yield Row("the same, every tensor failing", _ours(".safetensors", exit_code=1))


def json_tensor(folder: Path, scale: float) -> Iterator[Row]:
    for side, values in zip("ea", _noisy_pair(int(4e6 * scale)), strict=True):
        tensor = {"shape": [values.size], "dtype": "float32", "data": values.tolist()}
        (folder / f"{side}.json").write_text(json.dumps(tensor))
    peer = _load_and_assert("{'': np.array(json.load(open(side + '.json'))['data'])}", "import json")
    yield Row("a JSON tensor of 4 M values", _ours(".json", "--rule", "mode=tensor", *TOLERANCE), [peer], 2.5)


def numpy_files(folder: Path, scale: float) -> Iterator[Row]:
    pair = [values.reshape(-1, 4000) for values in _noisy_pair(4000 * int(16_000 * scale))]
    npy_peer, npz_peer = (
        _load_and_assert("{'': np.load(side + '.npy')}"),
        _load_and_assert("np.load(side + '.npz')"),
    )
    for order, name in (("C", "two 256 MB npy files"), ("F", "the same, in Fortran order")):
        for side, values in zip("ea", pair, strict=True):
            np.save(folder / side, np.asfortranarray(values) if order == "F" else values)
        yield Row(name, _ours(".npy", *TOLERANCE), [npy_peer])
    for save, rows, name in (
        (np.savez, None, "two 256 MB npz files"),
        (np.savez_compressed, 4, "two 64 MB npz files, compressed"),
    ):
        for side, values in zip("ea", pair, strict=True):
            save(folder / side, *np.array_split(values[::rows], 16))
        yield Row(name, _ours(".npz", *TOLERANCE), [npz_peer])
    for side, values in zip("ea", pair, strict=True):
        np.save(folder / side, values[0, :10])
    yield Row("two tiny npy files", _ours(".npy", *TOLERANCE), [npy_peer])


def torch_files(folder: Path, scale: float) -> Iterator[Row]:
    import torch

    for side, values in zip("ea", _noisy_pair(int(4e6 * scale)), strict=True):
        torch.save({f"h.{index}": torch.tensor(values) for index in range(16)}, folder / f"{side}.pt")
    code = """
        import torch
        torch.testing.assert_close(torch.load("a.pt"), torch.load("e.pt"), rtol=1e-5, atol=1e-4)
        """
    yield Row("two 256 MB .pt files", _ours(".pt", *TOLERANCE), [script("torch.load and assert_close", code)])


CASES: list[Case] = [arrays, gpu, safetensors, shards, tiny_tensors, json_tensor, numpy_files, torch_files]

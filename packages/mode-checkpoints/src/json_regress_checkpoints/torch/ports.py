"""Checks a port of a model against its reference, in one call."""

import contextlib
import inspect
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from json_regress.api import GivenRules, Report, compare, failure_report
from json_regress.outputs import check_new
from json_regress.plugin import Failure, Source
from json_regress_checkpoints.compare.by_value import pair_by_value
from json_regress_checkpoints.compare.partners import is_output
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.following.follower import Follower, read_rules
from json_regress_checkpoints.format.layouts import Partner
from json_regress_checkpoints.format.manifest import END_TO_END, OUTPUT, Place
from json_regress_checkpoints.format.padding import padding_of
from json_regress_checkpoints.format.reading import Recording, read_recording
from json_regress_checkpoints.format.redaction import is_ignored
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.rules import CheckpointRules, ignoring_nothing
from json_regress_checkpoints.torch.caches import cached_tensors, owes_cache
from json_regress_checkpoints.torch.capture import Options
from json_regress_checkpoints.torch.masks import Masks
from json_regress_checkpoints.torch.models import (
    choose_modules,
    compiled_parts,
    compute_dtype,
    describe,
    refuse_training,
    weights_digest,
)
from json_regress_checkpoints.torch.recording import as_globs, recording
from json_regress_checkpoints.torch.scripted import add_inner_layers
from json_regress_checkpoints.torch.state import copied, eager, undisturbed
from json_regress_checkpoints.torch.values import (
    arrays,
    as_arrays,
    is_plain_tensor,
    named_leaves,
)
from json_regress_tensor.api import Names

_MOST_ROUNDS = 4
"""How often the reference follows a port that is paired by value, while each round finds more pairs."""


def compare_models(
    reference: "torch.nn.Module",
    port: "torch.nn.Module | str | os.PathLike[str]",
    inputs: Any,
    rules: GivenRules = None,
    *,
    layers: str | Iterable[str] = "*",
    skip: str | Iterable[str] = (),
    save: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    **overrides: Any,
) -> Report:
    """Say whether a port computes what its reference does, and name every faulty layer.

    No run that is known to be good is needed: each layer's limit comes from the error that the reference
    itself makes there in the port's dtype. Both models and the random state are left as they were.

    Args:
        reference: The model that is trusted, in evaluation mode.
        port: A module in evaluation mode, the path of an ONNX file, or the path of a recording.
        inputs: The reference's keyword arguments as a dict, or its positional ones as a tuple. The port
            gets a copy on its own device, and in its own dtype.
        rules: A dict, or the path of a rules file.
        layers: Globs of the modules to check. The model's own output always is.
        skip: Globs of recorded names to leave out, as for `record`.
        save: A folder to keep `reference.safetensors` and `port.safetensors` in, which can be compared,
            shown and replayed without torch. A port that is a recording already stays where it is.
        jobs: How many cores the comparison of the two recordings may use.
        **overrides: Each sets one top-level rule, such as `pairing="values"`.

    Returns:
        The report, which is true only for a match. Bad rules or a bad recording give the status `error`.

    Raises:
        ValueError: If a model is in training mode, or none of the reference's output is recorded.

    Example:
        report = compare_models(model, copy.deepcopy(model).bfloat16(), {"input_ids": ids})
        print(report.summary())
        report["statistics"]["faulty_layers"]
    """
    refuse_training(reference, "reference")
    if isinstance(port, torch.nn.Module):
        refuse_training(port, "port")
    elif not isinstance(port, str | os.PathLike):
        raise TypeError(f"a port is a torch module or a path, and not a {type(port).__name__}")
    # What `torch.compile` wraps is the same model, under the names that its user knows.
    reference = getattr(reference, "_orig_mod", reference)
    run = _Run(_Arguments.of(inputs), [*as_globs(layers), OUTPUT], as_globs(skip), save is not None)
    with tempfile.TemporaryDirectory(prefix="json-regress-") as scratch, torch.inference_mode(False):
        folder = Path(scratch if save is None else save)
        folder.mkdir(parents=True, exist_ok=True)
        expected, actual = folder / "reference.safetensors", folder / "port.safetensors"
        check_new(expected)
        try:
            checked = read_rules(rules, overrides)
            if isinstance(port, torch.nn.Module):
                run.record_port(port, actual, compute_dtype(reference, run.arguments))
            elif Path(port).suffix.lower() == ".onnx":
                from json_regress_checkpoints import onnx

                onnx.record(port, actual, run.arguments.in_order_of(reference), module_inputs=True)
            else:
                actual = Path(port)
            recorded = _read(actual)
            known = None
            if checked.pairing == "values":
                known = run.pair_by_value(reference, recorded, checked, Path(scratch))
            follower = Follower(recorded, checked, known, judges_early=save is None)
            run.record_reference(reference, expected, follower)
            followed = replace(_read(expected, "expected"), passed=follower.passed)
        except Failure as failure:
            return failure_report(failure)
        return compare(followed, actual, rules, jobs=jobs, **{"mode": "checkpoints", **overrides})


class _Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, inputs: Any) -> "_Arguments":
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})

    def in_order_of(self, model: "torch.nn.Module") -> tuple[Any, ...] | dict[str, Any]:
        """A graph whose inputs have made-up names takes them in the order of the model's parameters."""
        parameters = inspect.signature(model.forward).parameters
        first = {name: self.kwargs[name] for name in parameters if name in self.kwargs}
        return self.args if self.args else first | self.kwargs


class _Run(NamedTuple):
    """How one call of `compare_models` records each model."""

    arguments: _Arguments
    layers: list[str]
    skip: list[str]
    is_saved: bool

    def record_port(self, port: "torch.nn.Module", path: Path, reference_dtype: "torch.dtype") -> None:
        """Compiled blocks are recorded whole. A model that is compiled whole has no layers to show, so
        its code is checked layer by layer as it was written, and its compiled output end to end."""
        dtypes = {reference_dtype: compute_dtype(port, self.arguments)}
        if isinstance(port, torch.jit.ScriptModule):
            return self._record_scripted(port, path, dtypes)
        compiled_output = None
        is_compiled_whole = _is_compiled_whole(port)
        if is_compiled_whole:
            with undisturbed(port):
                compiled_output = self._call(port, dtypes)
            port = getattr(port, "_orig_mod", port)
        hidden = _scripted_parts(port) if is_compiled_whole else compiled_parts(port)
        # The reference chooses the layers, since the port's may have other names.
        modules = {
            name: module for name, module in choose_modules(port, ["*"]).items() if module not in hidden
        }
        skip = [*self.skip, f"{END_TO_END}*"]  # The cache is added below: all of it, and as it was compiled.
        options = Options(modules, skip, module_inputs=True, is_temporary=not self.is_saved)
        with (
            undisturbed(port),
            eager() if is_compiled_whole else contextlib.nullcontext(),
            recording(port, path, options, {}) as (recorder, _),
        ):
            output = self._call(port, dtypes)
            recorder.step = 0
            deployed = compiled_output if is_compiled_whole else output
            is_due = owes_cache(port, deployed, self.arguments.kwargs.get("use_cache"), is_port=True)
            for layer, tensor in cached_tensors(deployed, is_due=is_due):
                recorder.add(layer, tensor)
            for layer, leaf in named_leaves(compiled_output, END_TO_END):
                if is_plain_tensor(leaf):
                    recorder.add(layer, leaf)

    def _record_scripted(
        self, port: "torch.jit.ScriptModule", path: Path, dtypes: "dict[torch.dtype, torch.dtype]"
    ) -> None:
        """Its output comes from the model as its user calls it, and its layers from copies of its graphs."""
        metadata = describe(port) | {
            "backend": f"torchscript-{torch.__version__}",
            "input_sha256": digest(*arrays(self.arguments)),
            "weights_sha256": weights_digest(port) if self.is_saved else digest(),
        }
        with Recorder(path, **metadata) as recorder:  # type: ignore[arg-type]
            with undisturbed(port):
                add_inner_layers(recorder, port, *self._copy_for(port, dtypes))
            with undisturbed(port):
                output = self._call(port, dtypes)
            for name, leaf in named_leaves(output, OUTPUT):
                for layer, values in as_arrays(name, leaf, self.skip):
                    recorder.add(layer, values)

    def record_reference(self, reference: "torch.nn.Module", path: Path, follower: Follower | None) -> None:
        hidden = _scripted_parts(reference)
        modules = {
            name: part for name, part in choose_modules(reference, self.layers).items() if part not in hidden
        }
        options = Options(
            modules, self.skip, self._masks(reference), follower=follower, is_temporary=not self.is_saved
        )
        with undisturbed(reference), eager(), recording(reference, path, options, {}) as (_, capture):
            self._call(reference, {})
            if not capture.has_recorded_output:
                raise ValueError(
                    "the reference returned no value, or `skip` left all out, so no result can be checked"
                )

    def pair_by_value(
        self, reference: "torch.nn.Module", port: Recording, rules: CheckpointRules, scratch: Path
    ) -> dict[Place, Partner]:
        """After a gross fault, later layers come close to the port's only once the reference follows it."""
        known: dict[Place, Partner] = {}
        for _ in range(_MOST_ROUNDS):
            path = scratch / "trial.safetensors"
            self.record_reference(reference, path, Follower(port, rules, known) if known else None)
            trial = _read(path)
            found = pair_by_value(trial, port, rules)
            if rules.ignores_values:
                found = _ignored_pairs(trial, port, rules) | found
            path.unlink()
            if found.keys() <= known.keys():
                break
            known |= found
        return known

    def _call(self, model: "torch.nn.Module", dtypes: "dict[torch.dtype, torch.dtype]") -> Any:
        args, kwargs = self._copy_for(model, dtypes)
        return model(*args, **kwargs)

    def _copy_for(self, model: "torch.nn.Module", dtypes: "dict[torch.dtype, torch.dtype]") -> Any:
        """Each call gets its own arguments, since a model may change them in place."""
        devices = {weight.device for weight in model.parameters() if not weight.is_meta}
        return copied(self.arguments, dtypes, devices.pop() if len(devices) == 1 else None)

    def _masks(self, reference: "torch.nn.Module") -> Masks | None:
        """Padding is left out where a mask plainly marks it. Otherwise it is compared like the rest."""
        mask = self.arguments.kwargs.get("attention_mask")
        try:
            return Masks(reference, "attention_mask") if padding_of(mask).any() else None
        except ValueError:
            return None


def _ignored_pairs(reference: Recording, port: Recording, rules: CheckpointRules) -> dict[Place, Partner]:
    """The pairs to follow though a side is ignored. One by position is a guess, which `ignore` takes back."""
    names = Names(rules)
    return {
        place: partner
        for place, partner in pair_by_value(reference, port, ignoring_nothing(rules)).items()
        if partner.by != "position"
        and not is_output(place[2])
        and (
            is_ignored(names, place[2])
            or any(is_ignored(names, layer, names.renamed(layer)) for layer in partner.layers)
        )
    }


def _read(path: Path, side: str = "actual") -> Recording:
    return read_recording(Source.from_path(side, os.fspath(path)))


def _scripted_parts(model: "torch.nn.Module") -> "set[torch.nn.Module]":
    return {part for part in compiled_parts(model) if isinstance(part, torch.jit.ScriptModule)}


def _is_compiled_whole(model: "torch.nn.Module") -> bool:
    """Whether `torch.compile` has taken in most of the modules in one piece."""
    compiled = compiled_parts(model) - _scripted_parts(model)
    pieces = ([part for part in module.modules() if part is not module] for module in model.modules())
    most = len(list(model.modules())) * 3 // 4
    return bool(compiled) and any(
        len(piece) >= max(most, 1) and compiled.issuperset(piece) for piece in pieces
    )

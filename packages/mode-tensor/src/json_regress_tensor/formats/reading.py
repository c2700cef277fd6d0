"""From an input to its tensors, through the reader of its format."""

import contextlib
from collections.abc import Collection, Mapping

import msgspec

from json_regress import canonical
from json_regress.executor import all_hold, can_fork
from json_regress.plugin import Failure, Source
from json_regress.values import DOCUMENT_KEY
from json_regress_tensor.compare.names import Names
from json_regress_tensor.formats import TensorFile, builtin
from json_regress_tensor.formats.json_document import read_json_tensor
from json_regress_tensor.formats.registry import InstalledFormat, format_of
from json_regress_tensor.formats.safetensors import METADATA
from json_regress_tensor.model.tensors import Setting, Tensor, Tensors
from json_regress_tensor.rules import TensorRules
from json_regress_tensor.values.named import (
    LONE_NAME,
    NestedTensors,
    at_pointer,
    read_value,
    reconcile,
    tensors_of,
)
from json_regress_tensor.values.stored import holds_tensors, tree_of

_WORTH_FORKING = 4 << 20


class Inputs(msgspec.Struct, frozen=True):
    """The two sides of a comparison. Metadata that both have is among the tensors, as settings."""

    expected: Tensors
    actual: Tensors
    passed_over: list[str]
    """The members beside a JSON tensor that are not compared, for the summary to name."""
    distribute: bool
    """Whether a side is sharded and both are safetensors, so that workers can share the reading."""
    follows_pointer: bool
    """Whether `pointer` chose a part of either side. A lone array and a flat file are read whole."""
    is_nested: bool
    """Whether either side is a nested value, in which the `0` of `w.0` may be an index."""


class _Side(msgspec.Struct, frozen=True):
    source: Source
    contents: TensorFile
    follows_pointer: bool
    is_sharded: bool = False
    other_members: Mapping[str, str] = {}


def read_pair(expected: Source, actual: Source, rules: TensorRules, cores: int) -> Inputs:
    """Read the headers of two inputs. Values in files are read later, a block at a time."""
    sides = _read_sides(expected, actual, rules, cores)
    other_members = sorted({*sides[0].other_members, *sides[1].other_members})
    sections = sides[0].contents.metadata.keys() & sides[1].contents.metadata.keys()
    settings = [_metadata_texts(side.contents, sections, Names(rules)) if sections else {} for side in sides]
    # Nobody asked for just the tensor of a file in a directory, so all of the file counts.
    if expected.member or rules.other_members == "compare":
        for side in sides:
            for name, text in side.other_members.items():
                Names(rules).refuse_within(name, text)
        settings = [{**texts, **side.other_members} for texts, side in zip(settings, sides, strict=True)]
        other_members = []
    tensors: list[Tensors]
    if any(settings):
        tensors = [_with_settings(side, texts, rules) for side, texts in zip(sides, settings, strict=True)]
    else:
        tensors = list(reconcile(sides[0].contents.tensors, sides[1].contents.tensors, rules))
    is_sharded = any(side.is_sharded for side in sides)
    distribute = is_sharded and METADATA in sections
    follows_pointer = any(side.follows_pointer for side in sides)
    is_nested = any(isinstance(side.contents.tensors, NestedTensors) for side in sides)
    return Inputs(tensors[0], tensors[1], other_members, distribute, follows_pointer, is_nested)


def read_file(source: Source, installed: InstalledFormat, steps: list[str]) -> tuple[TensorFile, list[str]]:
    """A file's contents as `Tensor`s, and the steps of the pointer, or none if the format is read whole."""
    with installed.guard():
        answer = installed.format.read(source)
    if isinstance(answer, Tensor):
        return TensorFile(answer), []
    if not isinstance(answer, TensorFile):
        return TensorFile(read_value(answer, steps, source)), steps
    if DOCUMENT_KEY in answer.metadata.get(METADATA, ()):
        tree = tree_of(answer.tensors, answer.metadata[METADATA], source, in_memory=False)
        return TensorFile(tensors_of(tree.root, source)), []
    members = answer.tensors.values() if isinstance(answer.tensors, dict) else [answer.tensors]
    if all(isinstance(member, Tensor) for member in members):
        return answer, []
    return TensorFile(read_value(answer.tensors, [], source), answer.metadata), []


def _read_sides(expected: Source, actual: Source, rules: TensorRules, cores: int) -> list[_Side]:
    """Parsing JSON holds the interpreter lock, so a copy of this process reads the second of two long files.

    If the copy fails for any reason, its side is read here, which raises the error that the user should see.
    """
    sides: list[_Side] = []
    if cores > 1 and _is_long_json(expected) and _is_long_json(actual) and can_fork():
        import pickle
        import tempfile

        with contextlib.suppress(OSError), tempfile.TemporaryFile() as handover:

            def read_here() -> bool:
                sides.append(_read_side(expected, rules))
                return True

            def read_in_copy() -> bool:
                pickle.dump(_read_side(actual, rules), handover, pickle.HIGHEST_PROTOCOL)
                handover.flush()
                return True

            if all_hold([read_here, read_in_copy]):
                handover.seek(0)
                sides.append(pickle.load(handover))
    return sides + [_read_side(source, rules) for source in (expected, actual)[len(sides) :]]


def _is_long_json(source: Source) -> bool:
    return source.has_text_suffix(".json") and source.size() >= _WORTH_FORKING and not format_of(source)


def _read_side(source: Source, rules: TensorRules) -> _Side:
    if source.in_memory:
        if holds_tensors(source):
            root = at_pointer(source.tree.root, rules.pointer_steps(), source)
            return _Side(
                source, TensorFile(tensors_of(root, source)), follows_pointer=root is not source.tree.root
            )
        if isinstance(source.value, list | tuple) and not rules.pointer_steps():
            raise source.failure("invalid_input", "this list has no single dtype: wrap it in numpy.asarray")
    elif installed := format_of(source):
        contents, steps = read_file(source, installed, rules.pointer_steps())
        is_sharded = isinstance(installed.format, builtin.ShardIndex)
        return _Side(source, contents, follows_pointer=bool(steps), is_sharded=is_sharded)
    tensor, other_members = read_json_tensor(source, rules)
    return _Side(source, TensorFile(tensor), follows_pointer=True, other_members=other_members)


def _metadata_texts(contents: TensorFile, sections: Collection[str], names: Names) -> dict[str, str]:
    return {
        f"{section}.{key}": canonical.dumps_line(names.without_ignored(f"{section}.{key}", value))
        for section in sections
        if not names.ignores(section)
        for key, value in contents.metadata[section].items()
    }


def _with_settings(side: _Side, settings: Mapping[str, str], rules: TensorRules) -> dict[str, Tensor]:
    """The side's tensors beside these JSON texts. A lone tensor gets the name that overrides know it by."""
    found = side.contents.tensors
    if isinstance(found, Tensor):
        name = side.source.member or LONE_NAME
        if Names(rules).ignores(name):
            raise Failure(
                "invalid_rules",
                f"ignore: the tensor {name!r} is left out, so only the members beside it would be compared; "
                "to leave out a file of a directory, use `ignore_files`",
            )
        found = {name: found}
    tensors = dict(found)
    for name, text in settings.items():
        if name in tensors:
            raise side.source.failure("invalid_input", f"two entries are both named {name!r}", tensor=name)
        tensors[name] = Setting(msgspec.Raw(text))
    return tensors

"""From an input to its tensors, through the reader of its format."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import msgspec

from json_regress import canonical
from json_regress.plugin import Source
from json_regress_tensor.formats import TensorFile, builtin, shards
from json_regress_tensor.formats.json_document import read_json_tensor
from json_regress_tensor.formats.memory import read_value
from json_regress_tensor.formats.registry import InstalledFormat, format_of
from json_regress_tensor.formats.safetensors import METADATA
from json_regress_tensor.formats.values import holds_array, number_label
from json_regress_tensor.model.tensors import Setting, Tensor
from json_regress_tensor.rules import TensorRules

Tensors = Tensor | dict[str, Tensor]
"""A lone tensor, or several by name."""


class Inputs(msgspec.Struct, frozen=True):
    """The two sides of a comparison. Metadata that both have is among the tensors, as settings."""

    expected: Tensors
    actual: Tensors
    passed_over: list[str]
    """The members beside a JSON tensor that are not compared, for the summary to name."""
    distribute: bool
    """Whether a side is sharded and both are safetensors, so that workers can share the reading."""


class _Side(msgspec.Struct, frozen=True):
    source: Source
    is_sharded: bool
    contents: TensorFile
    other_members: Mapping[str, str] = {}


def read_pair(expected: Source, actual: Source, rules: TensorRules) -> Inputs:
    """Read the headers of two inputs. Values in files are read later, a block at a time."""
    sides = _read_side(expected, rules), _read_side(actual, rules)
    other_members = sorted({*sides[0].other_members, *sides[1].other_members})
    sections = sides[0].contents.metadata.keys() & sides[1].contents.metadata.keys()
    settings = [_metadata_texts(side.contents, sections - set(rules.ignore)) for side in sides]
    if expected.member:
        # Nobody asked for just the tensor of a file in a directory, so all of the file counts.
        settings = [{**texts, **side.other_members} for texts, side in zip(settings, sides, strict=True)]
        other_members = []
    if any(settings):
        tensors = [_with_settings(side, texts) for side, texts in zip(sides, settings, strict=True)]
    else:
        tensors = [side.contents.tensors for side in sides]
    is_sharded = any(side.is_sharded for side in sides)
    return Inputs(tensors[0], tensors[1], other_members, distribute=is_sharded and METADATA in sections)


def read_input(source: Source, rules: TensorRules) -> Tensors:
    """The tensors of one input, without its metadata."""
    tensors: Tensors = _read_side(source, rules).contents.tensors
    return tensors


def read_file(source: Source, installed: InstalledFormat, steps: list[str]) -> tuple[TensorFile, list[str]]:
    """A file's contents as `Tensor`s, and the steps of the pointer, or none if the format is read whole."""
    with installed.guard():
        answer = installed.format.read(source)
    if not isinstance(answer, TensorFile):
        return TensorFile(read_value(answer, steps, source)), steps
    members = answer.tensors.values() if isinstance(answer.tensors, dict) else [answer.tensors]
    if all(isinstance(member, Tensor) for member in members):
        return answer, []
    return TensorFile(read_value(answer.tensors, [], source), answer.metadata), []


def read_shards(source: Source) -> TensorFile:
    """The tensors of all the shards. They and the index must agree both ways, or some would go uncompared."""
    index = shards.read_index(source)
    tensors: dict[str, Tensor] = {}
    metadata_of = {}
    for shard in index.files:
        contents = _read_shard(source.sibling(shard))
        for name in contents.tensors:
            if index.weight_map.get(name) != shard:
                cause = f"{shard} holds the tensor {name!r}, which the index does not put there"
                raise source.failure("invalid_input", cause, tensor=name)
        tensors |= contents.tensors
        metadata_of[shard] = contents.metadata
    for name, shard in index.weight_map.items():
        if name not in tensors:
            raise source.failure("invalid_input", f"{shard} does not hold the tensor {name!r}", tensor=name)
    return TensorFile(tensors, {**_merged_metadata(metadata_of), shards.SECTION: index.metadata})


def _read_shard(shard: Source) -> TensorFile:
    shard.head()  # A shard that is missing is reported as such, not as being of no known format.
    installed = format_of(shard)
    if installed and not isinstance(installed.format, builtin.ShardIndex):
        contents, _ = read_file(shard, installed, [])
        if isinstance(contents.tensors, dict):
            return contents
    raise shard.failure("invalid_input", "a shard must hold named tensors, in a format that this mode reads")


def _merged_metadata(
    metadata_of: Mapping[str, Mapping[str, Mapping[str, object]]],
) -> dict[str, dict[str, object]]:
    """The shards' metadata as one file would have it. A key on which they disagree has a value for each."""
    merged: dict[str, dict[str, object]] = {}
    values_of: dict[tuple[str, str], dict[str, object]] = defaultdict(dict)
    for shard, metadata in metadata_of.items():
        for section, entries in metadata.items():
            merged.setdefault(section, {})
            for key, value in entries.items():
                values_of[section, key][shard] = value
    for (section, key), by_shard in values_of.items():
        first, *others = by_shard.values()
        merged[section][key] = first if all(other == first for other in others) else by_shard
    return merged


def _read_side(source: Source, rules: TensorRules) -> _Side:
    if source.in_memory:
        if holds_array(source.value) or number_label(source.value):
            return _Side(source, False, TensorFile(read_value(source.value, rules.pointer_steps(), source)))
        if isinstance(source.value, list | tuple) and not rules.pointer_steps():
            raise source.failure("invalid_input", "this list has no single dtype: wrap it in numpy.asarray")
    elif installed := format_of(source):
        contents, _ = read_file(source, installed, rules.pointer_steps())
        return _Side(source, isinstance(installed.format, builtin.ShardIndex), contents)
    tensor, other_members = read_json_tensor(source, rules)
    return _Side(source, False, TensorFile(tensor), other_members)


def _metadata_texts(contents: TensorFile, sections: Collection[str]) -> dict[str, str]:
    return {
        f"{section}.{key}": canonical.dumps_line(value)
        for section in sections
        for key, value in contents.metadata[section].items()
    }


def _with_settings(side: _Side, settings: Mapping[str, str]) -> dict[str, Tensor]:
    """The side's tensors beside these JSON texts. A lone tensor gets the name that overrides know it by."""
    found = side.contents.tensors
    tensors = {side.source.member or "tensor": found} if isinstance(found, Tensor) else dict(found)
    for name, text in settings.items():
        if name in tensors:
            raise side.source.failure("invalid_input", f"two entries are both named {name!r}", tensor=name)
        tensors[name] = Setting(msgspec.Raw(text))
    return tensors

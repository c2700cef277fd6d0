"""A file again without what the rules leave out, for baselines and failure bundles.

With `"ignore": ["secret", "__metadata__.token"]`, the tensor `secret` becomes an empty one and the
metadata `token` a placeholder. Both keep their names, so the new file gives the same report. Under a
pointer, only what it leads to is kept.
"""

from json_regress.jsontext import REDACTED
from json_regress.plugin import Source, Stored
from json_regress_tensor.compare.names import Names
from json_regress_tensor.formats import Chunks, TensorFile
from json_regress_tensor.formats.json_document import holds_tensor, read_json_tensor, rewrite_json_tensor
from json_regress_tensor.formats.reading import read_file
from json_regress_tensor.formats.registry import InstalledFormat, format_of
from json_regress_tensor.model.tensors import PLACEHOLDER, Setting, Tensor, Unreadable
from json_regress_tensor.rules import TensorRules
from json_regress_tensor.values.named import collapsed, ignored_containers, showable
from json_regress_tensor.values.stored import redact_value

MAX_REDACTED_VALUES = 1 << 30
"""No bundle holds more, and a small file of sparse or repeated values must not be written out first."""


def redact(source: Source, matching: Source | None, rules: TensorRules) -> Stored | None:
    """The file without its ignored values, or None if it has none."""
    assert source.path is not None
    if stored := redact_value(source, matching, rules):
        return stored
    try:
        if installed := format_of(source):
            chunks = _redact_file(source, installed, rules)
        else:
            chunks = _redact_json(source, rules)
    except ValueError as error:
        raise source.failure("invalid_input", f"what the rules ignore cannot be taken out: {error}") from None
    return None if chunks is None else Stored(source.path.suffix, chunks)


def _is_ignored(name: str, names: Names, source: Source) -> bool:
    return any(map(names.ignores, names.known_as(name, source.side == "actual")))


def _redact_file(source: Source, installed: InstalledFormat, rules: TensorRules) -> Chunks | None:
    contents, steps = read_file(source, installed, rules.pointer_steps())
    is_lone = isinstance(contents.tensors, Tensor)
    tensors = {"": contents.tensors} if is_lone else contents.tensors
    tensors = collapsed(tensors, ignored_containers([tensors], rules))
    names = Names(rules)
    kept = dict(tensors)
    for name, tensor in tensors.items():
        if _is_ignored(name, names, source):
            kept[name] = PLACEHOLDER
        elif type(tensor) is Setting:
            kept[name] = showable(tensor, names, names.known_as(name, source.side == "actual"))
    metadata = {section: dict(entries) for section, entries in contents.metadata.items()}
    for section, entries in metadata.items():
        for key in entries:
            if _is_ignored(section, names, source) or _is_ignored(f"{section}.{key}", names, source):
                entries[key] = REDACTED
            else:
                entries[key] = names.without_ignored(f"{section}.{key}", entries[key])
    if not (steps or rules.ignores_values):
        return None
    # An entry that cannot be read, such as a structured array, may have an ignored field.
    for name, tensor in kept.items():
        if isinstance(tensor, Unreadable):
            raise ValueError(f"{name!r}: {tensor.cause}")
    if kept == tensors and metadata == contents.metadata and not steps:
        return None
    if sum(tensor.size for tensor in kept.values()) > MAX_REDACTED_VALUES:
        raise ValueError(f"the rest has more than {MAX_REDACTED_VALUES:,} values")
    return installed.format.write(source, TensorFile(kept[""] if is_lone else kept, metadata), steps)


def _redact_json(source: Source, rules: TensorRules) -> Chunks | None:
    if source.member and not holds_tensor(source, rules):
        return None
    _, other_members = read_json_tensor(source, rules)
    names = Names(rules)
    if _is_ignored(source.member if other_members else "", names, source):
        raise ValueError("the whole tensor is ignored; in a directory, name its file in `ignore_files`")
    hidden = [
        name
        for name, text in other_members.items()
        if _is_ignored(name, names, source) or names.ignores_within(name, text)
    ]
    return [rewrite_json_tensor(source, rules, hidden)] if hidden or rules.pointer else None

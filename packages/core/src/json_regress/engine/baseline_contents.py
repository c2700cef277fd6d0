"""Making the file that becomes a baseline. Each step gives a new file in a scratch folder:

a value or a file  --stored_value, given_file-->  a file that the mode reads
                   --changed_baseline---------->  the old baseline, changed where it no longer matches
                   --redacted------------------>  the same, less what the rules ignore
                   --with_line_endings_of------>  the same, with the old baseline's line endings
"""

import shutil
from pathlib import Path

import msgspec

from json_regress.config.resolve import Resolver
from json_regress.engine.comparison import Comparison
from json_regress.engine.moved_secrets import refuse_moved_in_update
from json_regress.engine.unapplied import refuse_misspelt_header, without_ignored
from json_regress.executor import Executor
from json_regress.inputs import COMPRESSED, JSON_LINES, Source, open_expanded
from json_regress.jsontext import nonfinite, read_data
from json_regress.plugins.hooks import Stored
from json_regress.plugins.manager import Plugin


def stored_value(value: Source, resolver: Resolver, scratch: Path) -> Source:
    """Write the value as its baseline would be, so that both sides are read alike."""
    # The resolver keeps this plan, so the file that the value becomes does not pick another mode.
    resolution = resolver.plan([value]).whole
    refuse_misspelt_header(value, resolution)
    plugin, rules = resolution.mode, resolution.rules
    stored = plugin.call("store", Stored, source=value, rules=rules)
    if stored is None:
        stored = Stored(".json", [nonfinite.with_words(msgspec.json.format(read_data(value))), b"\n"])
    path = _written(stored, plugin, scratch / "actual")
    return Source("actual", path.name, path)


def given_file(path: str, resolver: Resolver, scratch: Path) -> Source:
    """A file that the test wrote. A copy of it becomes the baseline."""
    file = Source.from_path("actual", path)
    if file.is_folder or resolver.plan([file]).whole.parts_of(file):
        raise file.failure(
            "usage_error", "a baseline is one file: check a folder or shards with compare_files"
        )
    file.head(1)  # so that a missing file is reported as that, and not as a missing baseline
    if not file.has_suffix(*COMPRESSED):
        return file
    # The baseline is kept expanded, so that a change to it can be reviewed.
    expanded = scratch / Path(path).stem
    with open_expanded(file) as stream, expanded.open("xb") as copy:
        shutil.copyfileobj(stream, copy)
    return Source("actual", file.name, expanded)


def changed_baseline(mismatch: Comparison, scratch: Path) -> Source | None:
    """The baseline with only the changes that the value needs, if the mode can make those."""
    if mismatch.report.status != "mismatch":
        return None
    expected, actual = mismatch.expected, mismatch.actual
    resolution = mismatch.resolver.plan([actual]).whole
    stored = resolution.mode.call("update", Stored, expected=expected, actual=actual, rules=resolution.rules)
    if stored is None or stored.suffix != suffix_of(actual):
        return None
    changed = Source("expected", expected.name, _written(stored, resolution.mode, scratch / "changed"))
    return changed if Comparison(changed, actual, mismatch.resolver, Executor(1)).report else None


def redacted(file: Source, resolver: Resolver, scratch: Path, matching: Source | None = None) -> Source:
    """The file with a placeholder for whatever the rules ignore, since a baseline gets committed."""
    resolution = resolver.plan([file]).whole
    # It will be read as the expected side, whichever side it comes from.
    expected = msgspec.structs.replace(file, side="expected")
    stored = without_ignored(expected, None, resolution, matching)
    if stored is None:
        return file
    return Source("expected", file.name, _written(stored, resolution.mode, scratch / "redacted"))


def refuse_storing_secrets(mismatch: Comparison, given: Source, scratch: Path) -> None:
    """Raise `Failure` if the value has changed so that the rules miss what the baseline hides."""
    baseline, actual, resolver = mismatch.expected, mismatch.actual, mismatch.resolver
    plan = resolver.plan([actual])
    if not plan.ignores_values:
        return
    (scratch / "old-names").mkdir(parents=True)
    content = redacted(actual, resolver, scratch)
    refuse_moved_in_update(baseline, [given, actual], content, plan.whole)
    # The baseline may hide a field of a named tuple, which the value now has in a plain one.
    by_old_names = redacted(content, resolver, scratch / "old-names", baseline)
    matches = (Comparison(file, actual, resolver, Executor(1)).report for file in (content, by_old_names))
    if by_old_names is not content and next(matches) and not next(matches):
        cause = (
            "it hides a field by its name, which the value no longer has, so an update would store that field"
        )
        advice = "ignore it by its index, or delete the baseline if it is no secret"
        raise baseline.failure("invalid_rules", f"{cause}; {advice}")


def with_line_endings_of(baseline: Source, content: Source, scratch: Path) -> Source:
    """Git may have checked a baseline out with CRLF. In JSON, a line ending is never part of a value."""
    if not baseline.has_suffix(".json", *JSON_LINES) or b"\r\n" not in baseline.read_bytes():
        return content
    path = scratch / f"crlf{suffix_of(content)}"
    path.write_bytes(content.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    return Source("expected", content.name, path)


def suffix_of(file: Source) -> str:
    """The suffix that says the file's format, and that its baseline gets."""
    assert file.path is not None
    return file.path.suffix


def _written(stored: Stored, mode: Plugin, stem: Path) -> Path:
    """Write what a mode has made to `stem` with its suffix. A fault in making the chunks is the mode's."""
    path = stem.with_name(stem.name + stored.suffix)
    with mode.guard():
        stored.write(path)
    return path

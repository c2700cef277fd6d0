"""Text for a terminal. Every line goes through `printable`, so that the data stays data."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from json_regress.blocks import Sample, Token
from json_regress.terminal import counted, paint, printable
from json_regress_sft.auditing.engine import Audit
from json_regress_sft.auditing.summary import MAX_SAMPLES, Finding
from json_regress_sft.checks import CODES
from json_regress_sft.checks.base import Place
from json_regress_sft.checks.conversations import remark_on
from json_regress_sft.render import wording
from json_regress_sft.render.views import revisit

_REACH = 8
_MAX_QUOTED = 16
_MAX_TOKEN_TEXT = 40
_MAX_LISTED = 5
_STATUS_STYLES = {"pass": "green", "fail": "red", "review": "yellow"}
_SEVERITY_STYLES = {"error": "red", "warning": "yellow", "unknown": "magenta", "accepted": "dim"}
_LABEL_STYLES = {
    "target": ("green",),
    "masked": (),
    "padding": ("dim",),
    "dropped": ("yellow",),
    "wrong": ("red",),
    "unknown": ("magenta",),
}


class Line(NamedTuple):
    text: str
    styles: tuple[str, ...] = ()


def render(lines: Iterable[Line], colour: bool = False) -> str:
    return "".join(paint(printable(text), *(styles if colour else ())) + "\n" for text, styles in lines)


class Excerpt(NamedTuple):
    """One finding in its row."""

    text: str = ""
    """The text around it, with the offending tokens in «»."""
    detail: str | None = None
    """What the tokens are, and what they should be."""
    length: int = 1
    """How many tokens in a row have the finding."""


def excerpts(audit: Audit, examples: Mapping[str, Finding]) -> dict[str, Excerpt]:
    """Read the samples of these findings, one for each code, a second time."""
    found = {}
    # What is wrong with a raw row's messages is already in words, and its tokens would not show it.
    examples = {
        code: at for code, at in examples.items() if not remark_on(CODES[code], audit.overview, at.sample)
    }
    tokenizer = audit.vocabulary.tokenizer
    for ordinal, view in revisit(audit, [example.sample for example in examples.values()]):
        for example in (example for example in examples.values() if example.sample == ordinal):
            code, detail = CODES[example.code], None
            if tokenizer and view.batch.tokens.audited[view.row]:
                position = int(view.batch.tokens.starts[view.row]) + max(example.token, 0)
                place = Place(view.batch, audit.plan, tokenizer, view.row, position)
                detail = code.check().detail(code, place)
            start, length = view.focus(example), view.run_length(example)
            around = view.sample([(start - _REACH, start + min(length, _MAX_QUOTED) + _REACH)])
            found[code.name] = Excerpt(_excerpt(around, code.name), detail, length)
    return found


def _excerpt(sample: Sample, code: str) -> str:
    def offends(token: Token) -> bool:
        if code == "LABELS_PRESHIFTED":
            return token.label == "wrong"
        return token.role is None if code == "ROLE_PROVENANCE_MISSING" else code in token.findings

    tokens = sample.tokens
    if not tokens:
        return ""
    is_text = any(token.text is not None for token in tokens)
    joint = "" if is_text else " "

    def word(token: Token) -> str:
        if token.text is not None:
            return token.text[:_MAX_TOKEN_TEXT]
        return f"<id {token.id}>" if is_text else str(token.id)

    parts = ["..."] if tokens[0].index > 0 else []
    for marked, run in itertools.groupby(tokens, offends):
        words = joint.join(map(word, run))
        parts.append(f"«{words}»" if marked else words)
    if tokens[-1].index + 1 < sample.length:
        parts.append("...")
    return joint.join(parts)


def _headline(report: Mapping[str, Any], text: str) -> Line:
    if skipped := report["checks_not_run"]:
        text += f"; {counted(len(skipped), 'check')} not run"
    return Line(f"{report['status'].upper()}  {text}", ("bold", _STATUS_STYLES[report["status"]]))


def _facts(report: Mapping[str, Any]) -> Iterator[Line]:
    return (Line(f"  {label}: {text}") for label, text in wording.facts(report))


def _cause(cause: wording.Cause, example: Mapping[str, Any] | None, excerpt: Excerpt) -> Iterator[Line]:
    yield Line("")
    yield Line(f"{cause.severity}  {cause.code}  {cause.extent}", ("bold", _SEVERITY_STYLES[cause.severity]))
    yield Line(f"  {example['message'] if example else CODES[cause.code].message}")
    if example and (example["sample_id"] or excerpt.text):
        yield Line(
            f"  in {wording.place(example, excerpt.length)}" + (f": {excerpt.text}" if excerpt.text else "")
        )
    if detail := excerpt.detail or (example and example.get("detail")):
        yield Line(f"  {detail}")
    if cause.severity != "accepted":
        yield Line(f"  fix: {CODES[cause.code].fix}", ("cyan",))


def audit_lines(report: Mapping[str, Any], excerpts: Mapping[str, Excerpt]) -> Iterator[Line]:
    counts = (counted(report[f"{kind}_count"], kind) for kind in ("error", "warning", "unknown"))
    size = f"{counted(report['sample_count'], 'sample')}, {counted(report['token_count'], 'token')}"
    yield _headline(
        report,
        f"sft audit  {size}: {', '.join(counts) if report['finding_counts'] else 'no findings'}",
    )
    roles = ", ".join(f"{role} {count:,}" for role, count in report.get("targets_by_role", {}).items())
    targets_text = (
        f"  declared labels: {report['supervised_tokens']:,}; prediction targets: {wording.targets(report)}"
    )
    yield Line(targets_text + (f" ({roles})" if roles else ""))
    yield from _facts(report)
    for cause in wording.causes(report["finding_counts"], report["sample_count"], report["accepted"]):
        yield from _cause(cause, report["examples"][cause.code][0], excerpts.get(cause.code, Excerpt()))
    yield Line("")
    yield from (Line(f"{label}: {text}", ("dim",)) for label, text in wording.reading(report))


def comparison_lines(report: Mapping[str, Any], excerpts: Mapping[str, Excerpt]) -> Iterator[Line]:
    new, resolved = report["new_findings_total"], report["resolved_findings_total"]
    yield _headline(report, f"sft compare  {counted(new, 'new finding')}, {resolved:,} resolved")
    yield Line(f"  audit: {report['before_status']} before, {report['after_status']} after")
    yield Line(
        f"  declared labels: {report['before_supervised']:,} before, {report['after_supervised']:,} after"
    )
    yield Line(f"  samples: {wording.changes(report)}")
    differing = (sample for sample in report["samples"] if sample["change"] != "stable")
    for sample in itertools.islice(differing, _MAX_LISTED):
        labels = f"{sample['before_supervised']:,} labels, then {sample['after_supervised']:,}"
        yield Line(f"    {sample['change']} {wording.place(sample)}: {labels}")
    counts = report["sample_counts"]
    total = sum(counts.values())
    if (more := total - counts["stable"] - _MAX_LISTED) > 0:
        yield Line(f"    and {more:,} more; --html lists up to {MAX_SAMPLES}")
    yield from _facts(report)
    for cause in wording.causes(report["new_finding_counts"], total - counts["removed"], report["accepted"]):
        yield from _cause(cause, report["new_examples"][cause.code], excerpts.get(cause.code, Excerpt()))
    notes = [
        f"resolved: {cause.code}  {cause.extent}"
        for cause in wording.causes(report["resolved_finding_counts"], total - counts["added"], [])
    ]
    if report["ids_generated"]:
        notes.append(f"note: {wording.GENERATED_IDS}")
    if notes:
        yield from map(Line, ["", *notes])


def sample_lines(sample: Sample) -> Iterator[Line]:
    """A line for each token."""
    yield Line(f"sample {sample.id}: {counted(sample.length, 'token')}", ("bold",))
    if sample.note:
        yield Line(f"findings about the whole sample: {sample.note}", ("yellow",))
    heads = ("index", "id", "label", "role", "source", "text", "findings")
    rows = [
        (
            str(token.index),
            str(token.id),
            token.label,
            printable(token.role or "unknown"),
            printable((token.source or "unknown")[:_MAX_TOKEN_TEXT]),
            "" if token.text is None else printable(f'"{token.text}"'),
            " ".join(token.findings),
        )
        for token in sample.tokens
    ]
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]

    def line(cells: tuple[str, ...], styles: tuple[str, ...]) -> Line:
        padded = (
            cell.rjust(width) if at < 2 else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return Line("  ".join(padded).rstrip(), styles)

    yield line(heads, ("dim",))
    for token, cells in zip(sample.tokens, rows, strict=True):
        yield line(cells, ("bold", "red") if token.findings else _LABEL_STYLES[token.label])

"""The Python interface."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from json_regress.errors import as_failure
from json_regress.inputs import is_url, open_inputs
from json_regress.plugin import Executor, Failure, Report
from json_regress_sft.auditing.comparison import Comparison, examples, run_comparison
from json_regress_sft.auditing.engine import Audit, run_audit
from json_regress_sft.auditing.export import as_document
from json_regress_sft.auditing.report import EXIT_CODES, build_report
from json_regress_sft.checks import require_acceptable
from json_regress_sft.contract import INTERACTIVE_TEXT_UNITS, LIMITS
from json_regress_sft.data import open_text
from json_regress_sft.options import Options, from_keywords
from json_regress_sft.plan import load_vocabulary
from json_regress_sft.render import text


def read_options(keywords: Mapping[str, Any]) -> Options:
    """The one way from a caller's keywords, or the command line's, to checked options."""
    options = from_keywords(keywords)
    require_acceptable(options.accept)
    return options


def audit_report(done: Audit, with_excerpts: bool = True) -> Report:
    """Excerpts cost a second reading of a few samples, and only the summary shows them."""
    fields = build_report(done)
    # The report holds the details, which only a tokenizer can give.
    reads_again = with_excerpts or done.plan.has_tokenizer
    excerpts = text.excerpts(done, done.summary.first_examples) if reads_again else {}
    for code, excerpt in excerpts.items():
        if excerpt.detail:
            fields["examples"][code][0]["detail"] = excerpt.detail
    return _report("report", fields, text.audit_lines(fields, excerpts))


def comparison_report(done: Comparison, with_excerpts: bool = True) -> Report:
    fields = done.to_report()
    excerpts = text.excerpts(done.after.audit, examples(done.new)) if with_excerpts else {}
    return _report("comparison", fields, text.comparison_lines(fields, excerpts))


def _report(key: str, fields: dict[str, Any], lines: Iterator[text.Line]) -> Report:
    summary = functools.partial(text.render, list(lines))
    return Report(fields, EXIT_CODES[fields["status"]], summary, {"ok": True, key: fields})


@contextlib.contextmanager
def executor_for(options: Options) -> Iterator[Executor]:
    try:
        with Executor(options.jobs, options.dask) as executor:
            yield executor
    except OSError as error:
        raise as_failure(error) from error


@contextlib.contextmanager
def _downloaded(options: Options, *sources: Any) -> Iterator[tuple[Options, list[Any]]]:
    """The same options and sources, with a local copy in place of each URL."""
    with contextlib.ExitStack() as cleanup:

        def local(source: Any) -> Any:
            if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
                return [local(path) for path in source]
            if isinstance(source, str) and is_url(source):
                return cleanup.enter_context(open_inputs([("data", source)]))[0]
            return source

        yield msgspec.structs.replace(options, overlap=local(options.overlap)), list(map(local, sources))


def audit(source: Any, **options: Any) -> Report:
    """Check every row of a tokenized dataset for label bugs.

    Args:
        source: A path or a URL, a list of them, a document, rows, an Arrow table or a `datasets.Dataset`.
        **options: The options of `json-regress sft audit`, such as `roles`, `tokenizer`, `accept` and
            `jobs`. `tokenizer` may also be a transformers tokenizer, and `overlap` anything that
            `source` may be.

    Returns:
        The report, which is true only on a pass. A bad input or option raises `Failure`.

    Example:
        >>> rows = [{"input_ids": [7, 8, 0], "labels": [-100, 8, 0], "attention_mask": [1, 1, 0]}]
        >>> report = audit(rows, roles="all", unpacked=True)
        >>> report.status, list(report["finding_counts"])
        ('fail', ['PADDING_SUPERVISED'])
    """
    chosen = read_options(options)
    with _downloaded(chosen, source) as (chosen, (source,)), executor_for(chosen) as executor:
        return audit_report(run_audit(source, chosen, load_vocabulary(chosen), executor))


def compare(before: Any, after: Any, **options: Any) -> Report:
    """Audit two versions of a dataset, and report the findings that came and went.

    Args:
        before: The earlier version, as `audit` takes it.
        after: The later one. Samples are paired by their `id`, or else by their row number.
        **options: Those of `audit`, for both.

    Returns:
        A report whose status is `fail` on a new finding, and otherwise `review` if a sample was removed.

    Example:
        >>> before = [{"input_ids": [7, 8], "labels": [-100, 8]}]
        >>> after = [{"input_ids": [7, 8], "labels": [-100, -100]}]
        >>> list(compare(before, after)["new_finding_counts"])
        ['NO_SUPERVISION']
    """
    chosen = read_options(options)
    with _downloaded(chosen, before, after) as (chosen, (before, after)), executor_for(chosen) as executor:
        return comparison_report(run_comparison({"before": before, "after": after}, chosen, executor))


def audit_jsonl(text: str, policy_text: str, limits: str = "interactive") -> dict[str, Any]:
    """Audit an upload. A bad input gives an answer, not an exception.

    Args:
        text: The rows, as JSON Lines.
        policy_text: A JSON array of the roles that may be trained.
        limits: `interactive` for text that is not trusted, or `default`.

    Returns:
        `{"ok": True, "document": ..., "report": ...}`, or `{"ok": False, "error": ...}`.

    Example:
        >>> audit_jsonl('{"input_ids": [7, 8], "labels": [-100, 8]}', '["assistant"]')["report"]["status"]
        'review'
    """
    try:
        options = read_options({"roles": _parse_policy(policy_text), "limits": limits})
        dataset = open_text(text, LIMITS[options.limits])
        result = run_audit(dataset, options, load_vocabulary(options), Executor(1))
    except Failure as failure:
        return {"ok": False, "error": failure.message}
    return {"ok": True, "document": as_document(result), "report": build_report(result)}


def _parse_policy(text: str) -> list[str]:
    if len(text) > INTERACTIVE_TEXT_UNITS:
        raise Failure("invalid_input", f"the policy exceeds {INTERACTIVE_TEXT_UNITS:,} characters")
    try:
        return msgspec.json.decode(text, type=list[str])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Failure("invalid_input", f"the policy must be a JSON array of roles: {error}") from None


def input_limit_utf16() -> int:
    """The most text that the interactive limits take, as JavaScript's `length` counts it.

    Example:
        >>> input_limit_utf16()
        1048576
    """
    return INTERACTIVE_TEXT_UNITS

"""A json-regress mode that compares CSV tables cell by cell, as text."""

import csv
import io
from itertools import zip_longest

from json_regress.plugin import Claim, Findings, Rules, Source, Stored, hookimpl


class CsvRules(Rules, frozen=True, kw_only=True):
    ignore_columns: tuple[str, ...] = ()


@hookimpl
def json_regress_rules() -> type[Rules]:
    return CsvRules


@hookimpl
def json_regress_claim(source: Source) -> Claim | None:
    return Claim.FORMAT if source.has_suffix(".csv") else None


@hookimpl
def json_regress_compare(expected: Source, actual: Source, rules: CsvRules, findings: Findings) -> None:
    ours, theirs = read(expected), read(actual)
    for row, cells in enumerate(zip_longest(ours, theirs, fillvalue=list[str]()), start=1):
        for column, was, now in zip_longest(ours[0] if ours else [], *cells):
            if was != now and (row == 1 or column not in rules.ignore_columns):
                findings.add(
                    "cell_mismatch", {"row": row, "column": column}, {"expected": was, "actual": now}
                )


@hookimpl
def json_regress_redact(source: Source, rules: CsvRules) -> Stored | None:
    """An ignored column may hold secrets, so baselines and bundles get the file without its cells."""
    header, *rows = read(source) or [[]]
    ignored = {at for at, column in enumerate(header) if column in rules.ignore_columns}
    if not ignored:
        return None
    rows = [["<ignored>" if at in ignored else cell for at, cell in enumerate(row)] for row in rows]
    text = io.StringIO()
    csv.writer(text).writerows([header, *rows])
    return Stored(".csv", [text.getvalue().encode()])


def read(source: Source) -> list[list[str]]:
    try:
        with io.TextIOWrapper(source.open(), "utf-8-sig", newline="") as text:
            return [row for row in csv.reader(text, strict=True) if row]
    except (UnicodeDecodeError, csv.Error) as error:
        raise source.failure("invalid_input", str(error)) from error

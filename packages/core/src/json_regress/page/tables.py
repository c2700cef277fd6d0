"""The blocks that are text: facts, paragraphs and tables."""

import re
from collections.abc import Sequence

from json_regress.blocks import MAX_ROWS, Facts, Row, Table, Text
from json_regress.page.markup import escape, section

_MAX_COLUMNS = 16
_MAX_FACTS = 24
_MAX_TABLE_LENGTH = 1 << 20
_FILTER_FROM = 8
_WRAP_FROM = 30
_NUMERIC = re.compile(r"[-+]?[\d,.]*(e[-+]?\d+)?[%x]?")


def facts(block: Facts) -> str:
    """A section of labelled figures."""
    items = "".join(
        f"<div><dt>{escape(label)}</dt><dd>{escape(value)}</dd></div>"
        for label, value in block.items[:_MAX_FACTS]
    )
    return section(block.title, f'<dl class="facts">{items}</dl>')


def text(block: Text) -> str:
    """A section of paragraphs, or of preformatted lines."""
    lines = [escape(line) for line in block.lines[:MAX_ROWS]]
    if len(block.lines) > MAX_ROWS:
        lines.append(f"and {len(block.lines) - MAX_ROWS:,} more lines")
    if block.preformatted:
        return section(block.title, '<pre tabindex="0">' + "\n".join(lines) + "</pre>")
    return section(block.title, "".join(f"<p>{line}</p>" for line in lines))


def table(block: Table) -> str:
    """A section with as many rows as fit, how many that leaves out, and a filter if they are many."""
    columns = block.columns[:_MAX_COLUMNS]
    rows = block.rows[:MAX_ROWS]
    alignments = [' class="number"' if _is_numeric(rows, index) else "" for index in range(len(columns))]
    body = _rows_that_fit(rows, alignments, block.lists_findings)
    shown, total = len(body), max(block.total or 0, len(block.rows))
    if not shown:
        remark = f"{total:,}, not listed." if total else "None."
        return section(block.title, f"<p>{remark}</p>", block.note)

    tools = ""
    if shown >= _FILTER_FROM or (block.lists_findings and shown > 1):
        tools += '<input type="search" placeholder="Filter" aria-label="Filter rows"><output></output>'
    if shown < total:
        tools += f"<span>the first {shown:,} of {total:,}</span>"
    bar = f'<div class="tools">{tools}</div>' if tools else ""
    head = ""
    if any(columns):
        names = (f"<th{align}>{escape(name)}</th>" for align, name in zip(alignments, columns, strict=True))
        head = f"<thead><tr>{''.join(names)}</tr></thead>"
    grid = f"<table>{head}<tbody>{''.join(body)}</tbody></table>"
    return section(block.title, f'{bar}<div class="scroll">{grid}</div>', block.note)


def _is_numeric(rows: Sequence[Row], column: int) -> bool:
    return all(_NUMERIC.fullmatch(row.cells[column]) for row in rows if column < len(row.cells))


def _rows_that_fit(rows: Sequence[Row], alignments: list[str], are_findings: bool) -> list[str]:
    """The markup of each row. One that starts a group also starts a table body, under the group's name."""
    body = []
    group = ""
    length = 0
    for row in rows:
        markup = _row(row, alignments, are_findings)
        if row.group != group:
            group = row.group
            if group:
                markup = (
                    f'<tr class="group"><th colspan="{len(alignments)}">{escape(group)}</th></tr>{markup}'
                )
            markup = f"</tbody><tbody>{markup}"
        length += len(markup)
        if length > _MAX_TABLE_LENGTH:
            break
        body.append(markup)
    return body


def _row(row: Row, alignments: list[str], is_finding: bool) -> str:
    classes = []
    if is_finding or row.token:
        classes.append("finding")
    if row.marked:
        classes.append("marked")
    attributes = f' class="{" ".join(classes)}"' if classes else ""
    if "finding" in classes:
        attributes += ' tabindex="0"'
    if row.token is not None:
        sample, index = row.token
        attributes += f' data-sample="{escape(sample)}" data-token="{"" if index is None else int(index)}"'
    cells = (f"<td{align}>{_cell(cell)}</td>" for align, cell in zip(alignments, row.cells, strict=False))
    return f"<tr{attributes}>{''.join(cells)}</tr>\n"


def _cell(text: str) -> str:
    return f'<div class="long">{escape(text)}</div>' if len(text) >= _WRAP_FROM else escape(text)

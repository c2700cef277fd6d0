"""The blocks that are text: facts, paragraphs and tables."""

import re

from json_regress.blocks import MAX_ROWS, Facts, Row, Table, Text
from json_regress.page.markup import escape, section

_MAX_COLUMNS = 16
_MAX_FACTS = 24
_MAX_TABLE_LENGTH = 1 << 20
_FILTER_FROM = 8
_WRAP_FROM = 30
_NUMERIC = re.compile(r"[-+]?[\d,.]*(e[-+]?\d+)?[%x]?")


def facts(block: Facts) -> str:
    items = "".join(
        f"<div><dt>{escape(label)}</dt><dd>{escape(value)}</dd></div>"
        for label, value in block.items[:_MAX_FACTS]
    )
    return section(block.title, f'<dl class="facts">{items}</dl>')


def text(block: Text) -> str:
    lines = [escape(line) for line in block.lines[:MAX_ROWS]]
    if len(block.lines) > MAX_ROWS:
        lines.append(f"and {len(block.lines) - MAX_ROWS:,} more lines")
    if block.preformatted:
        return section(block.title, '<pre tabindex="0">' + "\n".join(lines) + "</pre>")
    return section(block.title, "".join(f"<p>{line}</p>" for line in lines))


def table(block: Table) -> str:
    columns = block.columns[:_MAX_COLUMNS]
    rows = block.rows[:MAX_ROWS]
    numeric = [
        all(_NUMERIC.fullmatch(cell) for row in rows for cell in row.cells[index : index + 1])
        for index in range(len(columns))
    ]
    kinds = [' class="number"' if is_number else "" for is_number in numeric]
    body, group, length, shown = [], "", 0, 0
    for row in rows:
        markup = _row(row, kinds, block.lists_findings)
        if row.group != group:
            group = row.group
            heading = f'<tr class="group"><th colspan="{len(columns)}">{escape(group)}</th></tr>'
            markup = f"</tbody><tbody>{heading if group else ''}{markup}"
        if (length := length + len(markup)) > _MAX_TABLE_LENGTH:
            break
        body.append(markup)
        shown += 1
    total = max(block.total or 0, len(block.rows))
    if not shown:
        return section(
            block.title, "<p>None.</p>" if not total else f"<p>{total:,}, not listed.</p>", block.note
        )
    head = "".join(f"<th{kind}>{escape(name)}</th>" for kind, name in zip(kinds, columns, strict=True))
    tools = f"<span>the first {shown:,} of {total:,}</span>" if shown < total else ""
    if shown >= _FILTER_FROM or (block.lists_findings and shown > 1):
        tools = f'<input type="search" placeholder="Filter" aria-label="Filter rows"><output></output>{tools}'
    head = f"<thead><tr>{head}</tr></thead>" if any(columns) else ""
    grid = f"<table>{head}<tbody>{''.join(body)}</tbody></table>"
    bar = f'<div class="tools">{tools}</div>' if tools else ""
    return section(block.title, f'{bar}<div class="scroll">{grid}</div>', block.note)


def _row(row: Row, kinds: list[str], is_finding: bool) -> str:
    classes = [name for name, on in (("finding", is_finding or row.token), ("marked", row.marked)) if on]
    attributes = f' class="{" ".join(classes)}"' if classes else ""
    if "finding" in classes:
        attributes += ' tabindex="0"'
    if row.token is not None:
        sample, index = row.token
        attributes += f' data-sample="{escape(sample)}" data-token="{"" if index is None else int(index)}"'
    cells = "".join(f"<td{kind}>{_cell(cell)}</td>" for kind, cell in zip(kinds, row.cells, strict=False))
    return f"<tr{attributes}>{cells}</tr>\n"


def _cell(text: str) -> str:
    return f'<div class="long">{escape(text)}</div>' if len(text) >= _WRAP_FROM else escape(text)

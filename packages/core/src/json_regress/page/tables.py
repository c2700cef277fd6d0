"""The blocks that are text: facts, paragraphs and tables."""

import re
from collections.abc import Sequence

from json_regress import textdiff
from json_regress.blocks import MAX_ROWS, MAX_TEXT, Facts, Row, Table, Text
from json_regress.page.markup import escape, escape_counting, section, sentences

_MAX_COLUMNS = 16
_MAX_FACTS = 24
_MAX_TABLE_LENGTH = 1 << 20
_MAX_DIFF_LINES = 100
_DIFF_STYLES = {"-": "removed", "+": "added", "@": "place"}
_FILTER_FROM = 8
_WRAP_FROM = 30
_ROWS_IN_SIGHT = 12
_NUMERIC = re.compile(r"[-+]?[\d,.]*(e[-+]?\d+)?[%x]?")


def facts(block: Facts) -> str:
    """A section of labelled figures."""
    items = "".join(
        f"<div><dt>{escape(label)}</dt><dd>{escape(value)}</dd></div>"
        for label, value in block.items[:_MAX_FACTS]
    )
    note = f"The first {_MAX_FACTS} of {len(block.items):,} figures." if len(block.items) > _MAX_FACTS else ""
    return section(block.title, f'<dl class="facts">{items}</dl>', note)


def text(block: Text) -> str:
    """A section of paragraphs, or of preformatted lines."""
    lines = [escape_counting(line) for line in block.lines[:MAX_ROWS]]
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
    body = _rows_that_fit(rows, alignments, block)
    shown, total = len(body), max(block.total or 0, len(block.rows))
    if not shown:
        remark = f"{total:,}, not listed." if total else "None."
        return section(block.title, f"<p>{remark}</p>", block.note)

    tools = ""
    if shown >= _FILTER_FROM or (block.lists_findings and shown > 1):
        tools += '<input type="search" placeholder="Filter" aria-label="Filter rows"><output></output>'
    if shown < total:
        tools += f'<span class="part">{shown:,} of {total:,} listed</span>'
    note = block.note
    if shown < len(block.rows):
        note = sentences(note, f"The page has no room for {len(block.rows) - shown:,} rows: see --report.")
    if len(columns) < len(block.columns):
        note = sentences(note, f"These are the first {len(columns)} of {len(block.columns):,} columns.")
    bar = f'<div class="tools">{tools}</div>' if tools else ""
    if block.lists_findings and shown > _ROWS_IN_SIGHT:
        bar = _group_names(rows) + bar
    head = ""
    if any(columns):
        names = (f"<th{align}>{escape(name)}</th>" for align, name in zip(alignments, columns, strict=True))
        head = f"<thead><tr>{''.join(names)}</tr></thead>"
    grid = f"<table>{head}<tbody>{''.join(body)}</tbody></table>"
    return section(block.title, f'{bar}<div class="scroll">{grid}</div>', note)


def _group_names(rows: Sequence[Row]) -> str:
    """A small group would go unseen at the end of a long table, so they are all named above it."""
    names = list(dict.fromkeys(row.group for row in rows if row.group))
    if len(names) < 2:
        return ""
    items = [escape(name) for name in names[:_ROWS_IN_SIGHT]]
    if len(names) > len(items):
        items.append(f"and {len(names) - len(items):,} more groups in the table")
    return f'<ul class="groups">{"".join(f"<li>{item}</li>" for item in items)}</ul>'


def _is_numeric(rows: Sequence[Row], column: int) -> bool:
    return all(_NUMERIC.fullmatch(row.cells[column]) for row in rows if column < len(row.cells))


def _rows_that_fit(rows: Sequence[Row], alignments: list[str], block: Table) -> list[str]:
    """The markup of each row. One that starts a group also starts a table body, under the group's name."""
    body = []
    group = ""
    length = 0
    for row in rows:
        markup = _row(row, alignments, block)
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


def _row(row: Row, alignments: list[str], block: Table) -> str:
    classes = []
    if block.lists_findings or row.token:
        classes.append("finding")
    if row.marked:
        classes.append("marked")
    attributes = f' class="{" ".join(classes)}"' if classes else ""
    if "finding" in classes:
        attributes += ' tabindex="0"'
    if row.token is not None:
        sample, index = row.token
        attributes += f' data-sample="{escape(sample)}" data-token="{"" if index is None else int(index)}"'
    texts = list(map(escape_counting, row.cells[: len(alignments)]))
    if block.sides and max(block.sides) < len(texts):
        expected, actual = block.sides
        texts[expected], texts[actual] = _marked(row.cells[expected], row.cells[actual])
    cells = (
        f'<td{align}><div class="long">{text}</div></td>'
        if len(cell) >= _WRAP_FROM
        else f"<td{align}>{text}</td>"
        for align, cell, text in zip(alignments, row.cells, texts, strict=False)
    )
    markup = f"<tr{attributes}>{''.join(cells)}</tr>\n"
    if row.diff:
        markup += f'<tr class="diff"><td colspan="{len(alignments)}">{_diff(row.diff)}</td></tr>\n'
    return markup


def _marked(expected: str, actual: str) -> tuple[str, str]:
    """Two texts as markup, with the words that differ marked if they have any in common."""
    expected_words, actual_words = map(textdiff.words, textdiff.excerpts(expected, actual, MAX_TEXT))
    changes = textdiff.changes(expected_words, actual_words)
    changed = sum(len("".join(expected_words[removed])) for removed, _ in changes)
    if _NUMERIC.fullmatch(expected) or (len(expected) < _WRAP_FROM and 2 * changed > len(expected)):
        changes = []
    # Two excerpts that are cut off end at different words, which is no difference between the texts.
    is_cut = expected_words[-3:] == actual_words[-3:] == list("...")
    if is_cut and len(changes) > 1 and changes[-1][0].stop >= len(expected_words) - len('"...'):
        changes.pop()
    return (
        _with_marks(expected_words, [removed for removed, _ in changes], "del"),
        _with_marks(actual_words, [added for _, added in changes], "ins"),
    )


def _with_marks(words: list[str], runs: list[slice], tag: str) -> str:
    def markup(run: slice) -> str:
        return escape("".join(words[run]), 2 * MAX_TEXT)

    parts, end = [], 0
    for run in runs:
        if run.start < run.stop:
            parts += [markup(slice(end, run.start)), f"<{tag}>{markup(run)}</{tag}>"]
            end = run.stop
    return "".join([*parts, markup(slice(end, None))])


def _diff(lines: Sequence[str]) -> str:
    shown = lines[:_MAX_DIFF_LINES]
    texts = [escape(line[2:]) for line in shown]
    # The lines that are added stand for those that were removed just before them, in order.
    removed: list[int] = []
    for index, line in enumerate(shown):
        if line.startswith("-"):
            removed.append(index)
        elif not line.startswith("+"):
            removed.clear()
        elif removed:
            partner = removed.pop(0)
            texts[partner], texts[index] = _marked(shown[partner][2:], line[2:])
    parts = [
        f'<div class="{_DIFF_STYLES.get(line[:1], "same")}">{escape(line[:2])}{text}</div>'
        for line, text in zip(shown, texts, strict=True)
    ]
    if len(lines) > len(shown):
        parts.append(f'<div class="place">and {len(lines) - len(shown):,} more lines: see --all</div>')
    return "".join(parts)

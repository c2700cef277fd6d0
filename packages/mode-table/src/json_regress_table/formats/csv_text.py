"""The text of one CSV or TSV file: its header, and its rows a block of lines at a time.

Every cell is read as text, and an empty one as null. pyarrow takes a quotation mark that is never closed to
run to the end of its input, so each block gets one more row, of dashes. If that row does not come back, the
block ends inside a quoted cell: it needs more lines, or the file is cut.
"""

import codecs
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from json_regress.plugin import Failure, Source
from json_regress.terminal import counted
from json_regress_table.model.arrays import joined, mask_of
from json_regress_tensor.api import Array

_DELIMITERS = ",;\t|"
_MARK_BESIDE_DELIMITER = re.compile(f'"[{_DELIMITERS}]|[{_DELIMITERS}]"')
_LAST_CELL = "-\x1f-"
_ROWS_BELOW_A_TITLE = 20


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int
    """The line on which it ends."""
    size: int = 0
    """How many bytes of the file it takes, with any empty rows above it."""
    keeps_marks: bool = False
    """Whether the marks of `"Hello"`, which needs no quoting, are text. So they are in most TSV."""

    @property
    def width(self) -> int:
        """The columns up to the last that has a name. A spreadsheet may save empty ones after it."""
        return max(position for position, name in enumerate(self.names, start=1) if name)


def line_ends(block: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))) or block.count(b"\r")


def check_utf8(source: Source, block: bytes, lines_before: int) -> None:
    try:
        block.decode()
    except UnicodeDecodeError as error:
        line = lines_before + line_ends(block[: error.start]) + 1
        cause = f"line {line}: the text is not valid UTF-8; save the file as UTF-8"
        raise source.failure("invalid_input", cause, line=line) from None


def read_header(source: Source, block: bytes, delimiter: str | None) -> Header:
    """The first row that is not empty, under the delimiter that cuts it into the most names."""
    check_utf8(source, block, 0)
    is_tsv = source.has_text_suffix(".tsv")
    candidates = delimiter or ("\t" if is_tsv else _DELIMITERS)
    rows = {each: list(itertools.islice(_rows(block, each), _ROWS_BELOW_A_TITLE)) for each in candidates}
    if not any(rows.values()):
        raise source.failure("invalid_input", "there is no header: the file is empty, or is not CSV")
    text = block.decode()
    header = max(filter(None, rows.values()), key=lambda found: _fit(found, text))[0]
    # A title fills one cell. The rows below it have more, or a spreadsheet has padded it to their width.
    filled = [name for name in header.names if name]
    is_padded = (len(header.names) > 2 and header.names[0]) or header.names[0] == "sep="
    widths = [[len(row.names) for row in found[1:]] for found in rows.values()]
    is_narrow = len(header.names) == 1 and any(len(below) > 1 and min(below[-2:]) > 1 for below in widths)
    if len(filled) == 1 and (is_padded or is_narrow):
        cause = f"line {header.line}: {filled[0][:60]!r} seems to be a title above the header; remove it"
        advice = "" if delimiter or is_padded else ", or set `delimiter` if it is the name of the only column"
        raise source.failure("invalid_input", cause + advice, line=header.line)
    written = "".join(itertools.islice(io.StringIO(text, newline=""), header.line))
    # A writer that quotes all its text, as R and pyarrow do, quotes the names too.
    quotes_names = any(_quoted(name) in written for name in filled)
    keeps_marks = is_tsv and header.delimiter == "\t" and not quotes_names
    return header._replace(size=len(written.encode()), keeps_marks=keeps_marks)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _fit(rows: list[Header], text: str) -> tuple[bool, int, int]:
    """The header's width. Where two delimiters give the same, as in `price, EUR;count`, the rows decide.

    But a delimiter that cuts through quoted names, as the comma does in `"id";"a, b, c"`, comes last.
    """
    names = rows[0].names
    is_whole = not any(_MARK_BESIDE_DELIMITER.search(name) and _quoted(name) not in text for name in names)
    return is_whole, len(names), sum(len(row.names) == len(names) for row in rows)


def _rows(block: bytes, delimiter: str) -> Iterator[Header]:
    """Each row that is not empty, as it would be if it were the header."""
    # Under a wrong delimiter every line may need requoting, which is slow. Only the top matters here.
    rest = io.BytesIO(block)
    top = b"".join(itertools.islice(rest, 5 * _ROWS_BELOW_A_TITLE))
    lines = io.StringIO((_requoted(top, delimiter) + rest.read()).decode(), newline="")
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        for cells in reader:
            if any(cell.strip(_DELIMITERS + " ") for cell in cells):
                yield Header(cells, delimiter, reader.line_num)
    except csv.Error:
        # Then this is not the delimiter, or the fault lies below the header and is reported in its turn.
        return


def parse(block: bytes, header: Header) -> tuple[Any, list[Any]]:
    """The rows of a block, or None if it ends inside a quoted cell. Also the rows of another width."""
    line_end = b"" if block.endswith((b"\n", b"\r")) else b"\n"
    last_row = header.delimiter.join([_LAST_CELL] * len(header.names)).encode()
    block = _requoted(block, header.delimiter, header.keeps_marks)
    # pyarrow drops one byte-order mark from the start of its input, which must not be that of a cell.
    data = pa.py_buffer(b"".join([codecs.BOM_UTF8, block, line_end, last_row]))
    numbered = [str(position) for position in range(len(header.names))]
    ragged = []

    def note(row: Any) -> str:
        if row.text.strip(header.delimiter + " \t"):
            ragged.append(row)
        return "skip"

    def read(handler: Any) -> Any:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=data.size + 1, column_names=numbered),
            # In a table of one column, an empty line is how a null is written.
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=len(header.names) > 1,
                invalid_row_handler=handler,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(numbered, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    try:
        table = read(None)
    except pa.ArrowInvalid:
        table = read(note)
    is_closed = len(table) and table.column(len(header.names) - 1)[-1].as_py() == _LAST_CELL
    return (table.slice(0, len(table) - 1) if is_closed else None), ragged


def _requoted(block: bytes, delimiter: str, keeps_marks: bool = False) -> bytes:
    """Quote each cell whose opening mark is text, whole and as it is, since pyarrow would drop its marks.

    Such a cell goes on after a closing mark, as `"Stop" he said` does. Its writer quotes nothing, as many
    writers of TSV do, so it never runs into the next line.
    """
    if b'"' not in block or (not keeps_marks and _is_well_quoted(block, delimiter)):
        return block

    def whole(cell: re.Match[bytes]) -> bytes:
        return cell[0] if cell.lastgroup == "quoted" else b'"' + cell[0].replace(b'"', b'""') + b'"'

    escaped = re.escape(delimiter.encode())
    # `within` is a byte that does not end a cell. After a mark that opens a cell, `quoted` is the rest if the
    # closing mark ends the cell, and `text` is the rest otherwise.
    within = rb"[^%b\r\n]" % escaped
    quoted = rb'[^"]*+(?:""[^"]*+)*+(?:"(?!%b)|\Z)' % within
    if keeps_marks:
        # A cell that would need no marks, such as `"Hello"`, does not count as quoted.
        quoted = rb'(?![^"%b\r\n]++"(?!"))%b' % (escaped, quoted)
    text = rb'(?:[^"\r\n]*+(?:""[^"\r\n]*+)*+")?%b*' % within
    return re.sub(rb'"(?<!%b")(?:(?P<quoted>%b)|%b)' % (within, quoted, text), whole, block)


def _is_well_quoted(block: bytes, delimiter: str) -> bool:
    """Whether the marks open and close cells in turn. A doubled mark closes its cell and opens it again."""
    text = np.frombuffer(block, np.uint8)
    marks = np.flatnonzero(text == ord('"'))
    beside = [text.take(marks[::2] - 1, mode="clip"), text.take(marks[1::2] + 1, mode="clip")]
    return not np.concatenate(beside).tobytes().translate(None, b'"\r\n' + delimiter.encode())


def empty_rows(table: Any) -> Array | None:
    """A mask of the rows whose cells are all empty, or None if there are none."""
    if not all(column.null_count for column in table.columns):
        return None
    is_empty = functools.reduce(pc.and_, (column.is_null() for column in table.columns))
    mask = mask_of(joined(is_empty.chunks, pa.bool_()))
    return mask if mask.any() else None


def may_hold_rows(table: Any, position: int, header: Header) -> bool:
    """Whether a quoted cell of this column reads just as well as several rows of TSV that quotes nothing.

    Under the header `id, text, n`, these lines are one row if the marks are quoting, and two if not:

        1 <tab> "open  <tab> 5
        2 <tab> close" <tab> 6
    """
    last = len(header.names) - 1
    if not header.keeps_marks or not last:
        return False
    cells = table.column(position)
    for cell in cells.filter(pc.match_substring_regex(cells, r"(?s)\t.*[\r\n]|[\r\n].*\t")).to_pylist():
        row = "\t" * position + f'"{cell}"' + "\t" * (last - position)
        lines = re.split(r"[\r\n]+", row)
        if lines[0].count("\t") == lines[-1].count("\t") == last:
            return True
    return False


def unclosed_quote(source: Source, block: bytes, lines_before: int) -> Failure:
    # Inside a quoted cell the marks come in pairs, so the last one that stands alone opened it.
    opening = block.replace(b'""', b"  ").rfind(b'"')
    line = lines_before + line_ends(block[:opening]) + 1
    cause = f"line {line}: a quotation mark is never closed, so the file may be cut"
    return source.failure("invalid_input", cause, line=line)


def ragged_row(source: Source, block: bytes, lines_before: int, row: Any, header: Header) -> Failure:
    """The message leaves the row's text out, since it may hold an ignored cell."""
    lines = _requoted(block, header.delimiter, header.keeps_marks).splitlines()
    first = row.text.encode().splitlines()[0]
    line = lines_before + 1 + (lines.index(first) if first in lines else 0)
    cause = f"line {line} has {counted(row.actual_columns, 'cell')}, but the header has {len(header.names)}"
    if line <= header.line + 3 and row.actual_columns > len(header.names):
        cause += f"; if line {header.line} is a title, remove it"
    return source.failure("invalid_input", cause, line=line)

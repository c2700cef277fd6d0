"""Opening Parquet and Arrow files so that a damaged one is a `Failure`, and never ends the process.

Core does not depend on pyarrow: a package that imports this module does. Files are read and never mapped,
since a mapped file that shrinks kills the process.

    with opened(Snapshot(source), "Parquet") as native:
        footer = checked_footer(native)
"""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from json_regress.inputs import Snapshot

_SEARCH_BYTES = 1 << 20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextlib.contextmanager
def blaming(snapshot: Snapshot, kind: str, place: Callable[[], str]) -> Iterator[None]:
    """Turn whatever pyarrow raises in the block into a `Failure` that names the file and the `place`."""
    with snapshot:
        try:
            yield
        except (OSError, UnicodeError, pa.ArrowException) as error:
            detail = str(error).strip().partition("\n")[0]
            # A damaged length asks for more memory than there is, and so may a sound one.
            state = "damaged or too large for memory" if isinstance(error, MemoryError) else "cut or damaged"
            cause = f"the {kind} file is {state}, {place()}: {detail}"
            raise snapshot.source.failure("invalid_input", cause) from None


@contextlib.contextmanager
def opened(snapshot: Snapshot, kind: str, rows_read: Callable[[], int] = lambda: 0) -> Iterator[Any]:
    """Give the file as pyarrow's own kind of file. `kind` and `rows_read` go into the message of an error."""

    def place() -> str:
        return f"after row {rows_read()}" if rows_read() else "so that no row can be read"

    # Opening it here first tells a file that cannot be opened from one that is damaged.
    source = snapshot.source
    with source.open(), blaming(snapshot, kind, place), pa.OSFile(str(source.path)) as native:
        yield native


def parquet_file(native: Any, pre_buffer: bool = False, metadata: Any = None, int96_unit: str = "ns") -> Any:
    """A `ParquetFile` that reads a little at a time, and checks the checksums of pages that have one."""
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        native,
        metadata=metadata,
        buffer_size=1 << 20,
        pre_buffer=pre_buffer,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def checked_footer(native: Any, columns_of: Callable[[Any], list[str] | None] = lambda _: None) -> Any:
    """A closed `ParquetFile` whose `metadata` is safe to ask about the chunks of `columns_of(schema)`.

    Asking pyarrow for the footer's entry of a damaged chunk aborts the process. Its reader checks them
    all, and raises, when it plans what to pre-buffer. The file is closed so that it then stops at its
    first read. None stands for all the columns.
    """
    file = parquet_file(native, pre_buffer=True)
    metadata, data_end = file.metadata, 0
    with open(os.dup(native.fileno()), "rb") as stored:
        native.close()
        if metadata.num_row_groups:
            columns = columns_of(file.schema_arrow)
            with contextlib.suppress(pa.ArrowInvalid):
                next(file.iter_batches(columns=columns, use_threads=False), None)
            data_end = _end_of_columns(file, columns)
        _refuse_appended(stored, b"PAR1", metadata.serialized_size + max(data_end, 0))
    row_counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    if sum(row_counts) != metadata.num_rows or min(row_counts, default=0) < 0:
        raise OSError("its row counts disagree")
    return file


def chunk_start(entry: Any) -> int:
    """Where the column chunk of this entry of a Parquet footer starts: at its dictionary, if it has one."""
    dictionary, data = entry.dictionary_page_offset or 0, entry.data_page_offset
    return int(dictionary if 0 < dictionary < data else data)


def codec_of(closed: Any, group: int, leaf: int) -> str | None:
    """The compression of a column chunk, or None if the footer's entry for it is damaged.

    Asking pyarrow for an unknown codec aborts the process, and `checked_footer` does not get that far. So a
    read is tried first, on a closed `parquet_file`. It gets past the codec if it fails for being closed.
    """
    try:
        closed.reader.read_row_group(group, [leaf], False)
    except (OSError, pa.ArrowException) as error:
        if "closed file" in str(error):
            codec: str = closed.metadata.row_group(group).column(leaf).compression
            return codec
    return None


def arrow_reader(native: Any) -> Any:
    """pyarrow's reader for an Arrow file or stream, whichever this is. It has the `schema`."""
    is_file = native.read_at(6, 0) == b"ARROW1"
    native.seek(0)
    if not is_file:
        return pa.ipc.open_stream(native)
    reader = pa.ipc.open_file(native)
    length = int.from_bytes(native.read_at(4, native.size() - 10), "little")
    data_end = _end_of_batches(native.read_at(length, native.size() - 10 - length))
    _refuse_appended(native, b"ARROW1", length + max(data_end, 0))
    return reader


def _end_of_columns(file: Any, columns: list[str] | None) -> int:
    """Where the last chunk of these columns of a Parquet file ends. Only theirs are safe to ask about."""
    paths = file.reader.column_paths
    leaves = [leaf for leaf, path in enumerate(paths) if columns is None or path[0] in columns]
    if not leaves:
        return 0
    chunk = file.metadata.row_group(file.metadata.num_row_groups - 1).column(leaves[-1])
    return chunk_start(chunk) + int(chunk.total_compressed_size)


def _end_of_batches(footer: bytes) -> int:
    """Where an Arrow file's last record batch ends. pyarrow does not say, but has checked this footer.

    It is a flatbuffer: a table whose fourth field leads to a list of (offset, header size, body size).
    """

    def number(kind: str, at: int) -> int:
        return int(struct.unpack_from(f"<{kind}", footer, at)[0])

    table = number("I", 0)
    fields = table - number("i", table)
    if number("H", fields) < 12 or not (field := number("H", fields + 10)):
        return 0
    blocks = table + field + number("I", table + field)
    count = number("I", blocks)
    return sum(struct.unpack_from("<qi4xq", footer, blocks + 4 + 24 * (count - 1))) if count else 0


def _refuse_appended(file: Any, magic: bytes, explained: int) -> None:
    """Raise OSError if several files were saved one after another into this one.

    The last footer would then be read with the first file's data, and the rest never. A file starts and ends
    with its `magic`, so two of those meet where the last one starts. That one is at least as long as the
    bytes which its footer has `explained`: if those are 900 of 1,000, only the first 100 need be searched.
    """
    unexplained = file.seek(0, os.SEEK_END) - explained
    for start in range(0, unexplained, _SEARCH_BYTES):
        file.seek(start)
        if magic * 2 in file.read(min(_SEARCH_BYTES, unexplained - start) + 2 * len(magic)):
            raise OSError("several files were saved into it one after another; save them as one table")


def arrow_batches(native: Any) -> Iterator[Any]:
    """The record batches of an Arrow file or stream."""
    reader = arrow_reader(native)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return
    yield from reader
    # Arrow reads a stream that was cut between two batches as a shorter one.
    size = native.size()
    if native.tell() != size or native.read_at(8, size - 8) != _END_OF_STREAM:
        raise OSError("the stream does not end with its end marker")

"""Opening Parquet and Arrow files so that a damaged one is a `Failure`, and never ends the process.

Core does not depend on pyarrow: a package that imports this module does. Files are read and never mapped,
since a mapped file that shrinks kills the process.

    with opened(Snapshot(source), "Parquet") as native:
        footer = checked_footer(native)
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from json_regress.inputs import Snapshot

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
    native.close()
    metadata = file.metadata
    if metadata.num_row_groups:
        columns = columns_of(file.schema_arrow)
        with contextlib.suppress(pa.ArrowInvalid):
            next(file.iter_batches(columns=columns, use_threads=False), None)
    row_counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    if sum(row_counts) != metadata.num_rows or min(row_counts, default=0) < 0:
        raise OSError("its row counts disagree")
    return file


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
    return pa.ipc.open_file(native) if is_file else pa.ipc.open_stream(native)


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

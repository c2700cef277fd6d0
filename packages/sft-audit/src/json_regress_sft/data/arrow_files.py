"""Parquet and Arrow files. They are read, never mapped: a mapped file that shrinks kills the process."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from json_regress.plugin import Source
from json_regress_sft.data.arrow_rows import columns_to_read, read_batches
from json_regress_sft.data.rows import Needs, Piece, Rows
from json_regress_sft.data.streams import check_size

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BYTES_PER_VALUE = 2
"""How many bytes of JSON cost as much to read as one Parquet value."""
_ARROW_DISCOUNT = 8
"""How many bytes of Arrow cost as much to read as one byte of JSON."""
_MAX_PIECES = 64
_FEW_GROUPS = 4


class _Part(NamedTuple):
    groups: range
    rows: range
    tokens: int


@contextlib.contextmanager
def _opened(source: Source, size: int, kind: str, rows_read: Callable[[], int] = int) -> Iterator[Any]:
    with source.open() as file:
        try:
            with pa.OSFile(str(source.path)) as native:
                yield native
        except (OSError, UnicodeError, pa.ArrowException) as error:
            cause = str(error).strip().partition("\n")[0]
            where = f"after row {rows_read()}" if rows_read() else "so that no row can be read"
            raise source.failure(
                "invalid_input", f"the {kind} file is cut or damaged, {where}: {cause}"
            ) from None
        finally:
            check_size(source, file, size)


def _parquet(native: Any, pre_buffer: bool = False) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        native, buffer_size=1 << 20, pre_buffer=pre_buffer, page_checksum_verification=True
    )


def _check_chunks(closed: Any, columns: list[str]) -> None:
    """Raise OSError if the footer's entry for any chunk of these columns is damaged.

    Asking pyarrow for such an entry aborts the process. Its reader checks them all, and raises, when
    it plans what to pre-buffer. The file is closed so that it then stops at its first read.
    """
    with contextlib.suppress(pa.ArrowInvalid):
        next(closed.iter_batches(columns=columns, use_threads=False), None)


def parquet_pieces(source: Source, shard: int, needs: Needs, piece_bytes: int) -> list[Piece]:
    """A piece for every few row groups."""
    size = source.size()
    with _opened(source, size, "Parquet") as native:
        file = _parquet(native, pre_buffer=True)
        native.close()
        metadata = file.metadata
        if not metadata.num_row_groups:
            return []
        columns = columns_to_read(
            file.schema_arrow, needs, functools.partial(source.failure, "invalid_input")
        )
        _check_chunks(file, columns)
        paths = (metadata.schema.column(leaf).path for leaf in range(metadata.num_columns))
        leaves = [leaf for leaf, path in enumerate(paths) if path.partition(".")[0] in columns]
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        counts = [[group.column(leaf).num_values for leaf in leaves] for group in groups]
        first_rows = [0, *itertools.accumulate(group.num_rows for group in groups)]
    if first_rows[-1] != metadata.num_rows:
        raise source.failure("invalid_input", "the Parquet file is damaged: its row counts disagree")
    # Each piece parses the file's footer again, so a large file gets larger pieces and not more.
    piece_bytes = max(piece_bytes, sum(map(sum, counts)) * _BYTES_PER_VALUE // _MAX_PIECES)
    pieces = []
    start = work = 0
    for end, values in enumerate(counts, 1):
        work += sum(values) * _BYTES_PER_VALUE
        if work >= piece_bytes or end == len(counts):
            peaks = [max(group, default=0) for group in counts[start:end]]
            part = _Part(range(start, end), range(first_rows[start], first_rows[end]), sum(peaks))
            pieces.append(
                Piece(shard, work, functools.partial(_read_parquet, source, size, needs, part), max(peaks))
            )
            start, work = end, 0
    return pieces


def _read_parquet(source: Source, size: int, needs: Needs, part: _Part, batch_tokens: int) -> Iterator[Rows]:
    refuse = functools.partial(source.failure, "invalid_input")
    batch_rows = min(max(batch_tokens * len(part.rows) // max(part.tokens, 1), 1), 1 << 16)
    done = 0
    with _opened(source, size, "Parquet", lambda: part.rows.start + done) as native:
        file = _parquet(native)
        columns = columns_to_read(file.schema_arrow, needs, refuse)
        # Too few row groups to share among processes: share the columns among threads.
        threads = file.num_row_groups < _FEW_GROUPS
        batches = file.iter_batches(batch_rows, list(part.groups), columns, use_threads=threads)
        for batch in read_batches(batches, needs, refuse, batch_tokens, part.rows.start):
            done += len(batch)
            yield batch
    if done != len(part.rows):
        raise refuse(
            f"row {part.rows.start + done + 1}: the Parquet file does not hold the rows that it lists"
        )


def arrow_pieces(source: Source, shard: int, needs: Needs, piece_bytes: int) -> list[Piece]:
    """One piece for the file: reading it is so quick that sharing it out would not pay."""
    size = source.size()
    return [Piece(shard, size // _ARROW_DISCOUNT, functools.partial(_read_arrow, source, size, needs))]


def _read_arrow(source: Source, size: int, needs: Needs, batch_tokens: int) -> Iterator[Rows]:
    refuse = functools.partial(source.failure, "invalid_input")
    done = 0
    with _opened(source, size, "Arrow", lambda: done) as native:
        is_file = native.read(6) == b"ARROW1"
        native.seek(0)
        reader = pa.ipc.open_file(native) if is_file else pa.ipc.open_stream(native)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        for batch in read_batches(batches, needs, refuse, batch_tokens):
            done += len(batch)
            yield batch
        # Arrow reads a stream that was cut between two batches as a shorter one.
        if not is_file and (native.tell() != size or native.read_at(8, size - 8) != _END_OF_STREAM):
            raise refuse(f"the Arrow stream is cut or damaged after row {done}")

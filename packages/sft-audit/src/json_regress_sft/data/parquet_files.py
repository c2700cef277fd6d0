"""Parquet files, cut into pieces of rows."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from json_regress.arrowfiles import checked_footer, opened, parquet_file
from json_regress.executor import batched
from json_regress.inputs import Snapshot
from json_regress_sft.data.arrow_rows import MAX_BATCH_TOKENS, columns_to_read, read_batches
from json_regress_sft.data.records import MAX_ROW_TOKENS, stand_in_row
from json_regress_sft.data.rows import Needs, Piece, Rows

_BYTES_PER_VALUE = 2
"""How many bytes of JSON cost as much to read as one Parquet value."""
_MAX_PIECES = 64
_FEW_GROUPS = 4


class _Part(NamedTuple):
    """Consecutive row groups of a Parquet file."""

    groups: range
    rows: range
    tokens: int


def pieces(snapshot: Snapshot, shard: int, needs: Needs, piece_bytes: int) -> list[Piece]:
    """A piece for every few row groups, from the footer alone."""
    row_counts, value_counts = _read_footer(snapshot, needs)
    first_rows = [0, *itertools.accumulate(row_counts)]
    # The longest column of a row group is about as long as its tokens.
    tokens = [max(columns, default=0) for columns in value_counts]
    work = [sum(columns) * _BYTES_PER_VALUE for columns in value_counts]
    # Each piece parses the file's footer again, so a large file gets larger pieces and not more.
    piece_bytes = max(piece_bytes, sum(work) // _MAX_PIECES)

    def is_one_oversized_row(group: int) -> bool:
        return row_counts[group] == 1 and tokens[group] > MAX_ROW_TOKENS

    pieces = []
    for oversized, run in itertools.groupby(range(len(row_counts)), is_one_oversized_row):
        if oversized:
            pieces += [Piece(shard, 0, functools.partial(_stand_in, tokens[group])) for group in run]
            continue
        for groups in batched(run, piece_bytes, work.__getitem__):
            start, end = groups[0], groups[-1] + 1
            part = _Part(range(start, end), range(first_rows[start], first_rows[end]), sum(tokens[start:end]))
            read = functools.partial(_read_parquet, snapshot, needs, part)
            pieces.append(Piece(shard, sum(work[start:end]), read, max(tokens[start:end])))
    return pieces


def _read_footer(snapshot: Snapshot, needs: Needs) -> tuple[list[int], list[list[int]]]:
    """For each row group: how many rows it has, and how many values in each column that is read."""
    refuse = functools.partial(snapshot.source.failure, "invalid_input")
    with opened(snapshot, "Parquet") as native:
        file = checked_footer(native, lambda schema: columns_to_read(schema, needs, refuse))
        metadata = file.metadata
        if not metadata.num_row_groups:
            return [], []
        columns = columns_to_read(file.schema_arrow, needs, refuse)
        paths = (metadata.schema.column(leaf).path for leaf in range(metadata.num_columns))
        leaves = [leaf for leaf, path in enumerate(paths) if path.partition(".")[0] in columns]
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        row_counts = [group.num_rows for group in groups]
        value_counts = [[group.column(leaf).num_values for leaf in leaves] for group in groups]
    return row_counts, value_counts


def _stand_in(tokens: int, _batch_tokens: int) -> Iterator[Rows]:
    yield stand_in_row(tokens)


def _read_parquet(snapshot: Snapshot, needs: Needs, part: _Part, batch_tokens: int) -> Iterator[Rows]:
    refuse = functools.partial(snapshot.source.failure, "invalid_input")
    decoded_tokens = min(batch_tokens, MAX_BATCH_TOKENS)
    batch_rows = min(max(decoded_tokens * len(part.rows) // max(part.tokens, 1), 1), 1 << 16)
    done = 0
    with opened(snapshot, "Parquet", lambda: part.rows.start + done) as native:
        file = parquet_file(native)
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

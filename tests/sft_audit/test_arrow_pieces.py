"""One Arrow file, split among workers, gives what one reading from its start gives."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress_sft import Failure, audit, data
from json_regress_sft.contract import LIMITS
from tests.sft_audit.helpers import X

WRITERS = [pa.ipc.new_stream, pa.ipc.new_file]
WHOLE, SMALL = 1 << 30, 64


def write(path, writer, sizes, change=lambda table: table, **options):
    """Record batches of these sizes. Every third row has a wrong label."""
    ids = [list(range(7, 9 + row % 11)) for row in range(sum(sizes))]
    labels = [[X, *own[1:-1], own[-1] + (row % 3 == 2)] for row, own in enumerate(ids)]
    lists = pa.list_(pa.int32())
    table = change(pa.table({"input_ids": pa.array(ids, lists), "labels": pa.array(labels, lists)}))
    whole = pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)
    with writer(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
        for index, size in enumerate(sizes):
            file.write_batch(whole.slice(sum(sizes[:index]), size))
    return path


def outcome(path, piece_bytes, jobs=1):
    """The report or the error, and how many pieces were read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "PIECE_BYTES", piece_bytes)
        try:
            result = audit(path, roles="all", unpacked=True, duplicates=True, jobs=jobs)
            pieces = data.open_dataset(path, LIMITS["default"]).pieces
            return (result.to_json(), result.summary()), len(pieces)
        except Failure as failure:
            return failure.message, None


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}])
def test_workers_share_one_file(writer, options, tmp_path):
    path = write(tmp_path / "a.arrow", writer, [5] * 8, **options)
    report, pieces = outcome(path, SMALL, jobs=1 if options else 2)
    assert pieces == 8 and outcome(path, WHOLE) == (report, 1)


@settings(max_examples=25)
@given(st.sampled_from(WRITERS), st.lists(st.integers(0, 9), max_size=9), st.integers(1, 400))
def test_any_batches_in_any_pieces(tmp_path, writer, sizes, piece_bytes):
    path = write(tmp_path / "a.arrow", writer, sizes)
    assert outcome(path, piece_bytes)[0] == outcome(path, WHOLE)[0]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_column_with_a_dictionary(writer, tmp_path):
    def named(table):
        return table.append_column("id", pa.array([f"s{n}" for n in range(40)]).dictionary_encode())

    path = write(tmp_path / "a.arrow", writer, [5] * 8, named)
    assert outcome(path, SMALL)[0] == outcome(path, WHOLE)[0]
    assert '"s2"' in outcome(path, SMALL)[0][0]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_bad_row_has_its_number_in_the_file(writer, tmp_path):
    def spoiled(table):
        labels = table["labels"].to_pylist()
        return table.set_column(1, "labels", pa.array([*labels[:32], None, *labels[33:]]))

    path = write(tmp_path / "a.arrow", writer, [5] * 8, spoiled)
    assert outcome(path, SMALL)[0].endswith("row 33: labels is null")


@settings(max_examples=60)
@given(st.sampled_from(WRITERS), st.floats(0, 1), st.sampled_from(["cut", "twice", 0, 8, 255]))
def test_a_damaged_file_is_refused_alike(tmp_path, writer, share, damage):
    path = write(tmp_path / "a.arrow", writer, [2] * 4)
    content = bytearray(path.read_bytes())
    at = int(share * (len(content) - 1))
    if damage == "cut":
        del content[at // 8 * 8 :]
    elif damage == "twice":
        content *= 2
    else:
        content[at] = damage
    path.write_bytes(content)
    assert outcome(path, SMALL)[0] == outcome(path, WHOLE)[0]

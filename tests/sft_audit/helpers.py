import json

import pyarrow as pa
import pyarrow.parquet

from tests.conftest import ROOT

EXAMPLES = ROOT / "examples" / "sft"
CONTRACT = "causal-lm-unshifted-v1"
X = -100


def spans(*parts):
    return [{"start": start, "end": end, "role": role} for start, end, role in parts]


def segments(*parts):
    return [{"start": start, "end": end, "source_id": name} for start, end, name in parts]


def sample(id="a", **changes):
    """A healthy sample of four tokens."""
    return {
        "id": id,
        "input_ids": [7, 8, 9, 2],
        "labels": [X, X, 9, 2],
        "attention_mask": [1, 1, 1, 1],
        "spans": spans((0, 2, "user"), (2, 4, "assistant")),
        "segments": segments((0, 4, "chat")),
    } | changes


def document(*samples, roles=("assistant",), contract=CONTRACT):
    return {"contract": contract, "allowed_roles": list(roles), "samples": list(samples)}


def found(report):
    """Each listed finding as its code, or as (code, token index)."""
    return [(f["code"], f["token_index"]) if "token_index" in f else f["code"] for f in report["findings"]]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows):
    columns = dict.fromkeys(column for row in rows for column in row)
    return pa.table({column: [row.get(column) for row in rows] for column in columns})


def save(path, rows, group=3):
    """Write rows in the format that the suffix names, `group` to a row group or record batch."""
    if path.suffix == ".jsonl":
        path.write_text(lines(rows))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(table(rows), path, row_group_size=group)
    else:
        whole = table(rows)
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(
            path, whole.schema
        ) as writer:
            writer.write_table(whole, group)
    return path

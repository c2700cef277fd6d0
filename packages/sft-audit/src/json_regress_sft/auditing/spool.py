"""A copy of each audited batch on disk, so that `sft serve` can open any sample at once.

Reading the input again would not do. A gzip file, or a Parquet file of one row group, can be read only
from its start, and raw rows would have to be tokenized a second time.
"""

import os
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from json_regress_sft.batch import Batch
from json_regress_sft.checks.hits import Hits
from json_regress_sft.contract import ROLES
from json_regress_sft.data.rows import IDS, Rows
from json_regress_sft.runs import Bools, Ints

SPOOLED_BATCH_TOKENS = 1 << 18
"""A batch is read back whole, so it is smaller than usual."""


@dataclass(frozen=True)
class Spooled:
    """Where one batch lies, and what a list of samples needs of it."""

    path: str
    size: int
    """In bytes, once it is expanded."""
    hits: dict[str, Hits]
    lengths: Ints
    label_counts: Ints
    roles: Ints
    """For each row, a bit for each of the `ROLES` that some token has."""
    trained_roles: Ints
    """Likewise, of the tokens that the loss counts."""

    def rows(self) -> Rows:
        import pyarrow

        # Only this audit wrote the pickle, into a folder that no other user can enter.
        rows: Rows = pickle.loads(pyarrow.decompress(Path(self.path).read_bytes(), self.size, "zstd"))
        return rows


def spool(batch: Batch, hits: dict[str, Hits], folder: Path) -> Spooled:
    import pyarrow

    data = pickle.dumps(batch.rows, pickle.HIGHEST_PROTOCOL)
    descriptor, path = tempfile.mkstemp(dir=folder)
    with os.fdopen(descriptor, "wb") as file:
        file.write(pyarrow.compress(data, "zstd"))
    spans, tokens = batch.role_spans, batch.tokens

    def role_bits(chosen: Bools) -> Ints:
        chosen = chosen & (spans.roles < len(ROLES))
        bits = np.zeros(len(batch.rows), np.int8)
        np.bitwise_or.at(bits, tokens.row_of(spans.starts[chosen]), 1 << spans.roles[chosen].astype(np.int8))
        return bits

    roles = role_bits(spans.starts < spans.ends)
    trained_roles = role_bits(batch.targets.count(spans.starts, spans.ends) > 0)
    return Spooled(
        path, len(data), hits, batch.rows.arrays[IDS].lengths, tokens.label_counts, roles, trained_roles
    )

"""The file names that the audit knows. The plugin's hooks need them without importing a reader."""

from json_regress.plugin import JSON_LINES

DOCUMENT = (".json",)
PARQUET = (".parquet", ".pq")
ARROW = (".arrow", ".arrows", ".feather", ".ipc")
COMPRESSED = tuple(
    text + packing for text in (*JSON_LINES, *DOCUMENT) for packing in (".gz", ".bz2", ".xz", ".zst", ".zstd")
)
ROW_FILES = (*PARQUET, *ARROW, *JSON_LINES, *COMPRESSED)
ARRAY_FILES = (*DOCUMENT, *(suffix for suffix in COMPRESSED if suffix.startswith(".json.")))
"""These may hold one JSON array of raw rows."""
NAMED_FOREIGN = {
    "a Megatron indexed dataset": (".bin", ".idx"),
    "a MosaicML Streaming (MDS) shard": (".mds", ".mds.zstd", ".mds.zst", ".mds.gz", ".mds.bz2", ".mds.br"),
}
FOREIGN = (
    ".csv",
    ".tsv",
    ".npy",
    ".npz",
    ".orc",
    ".pickle",
    ".pkl",
    ".pt",
    ".tar",
    ".tar.gz",
    ".tgz",
    ".zip",
)
"""Formats that datasets come in, and that the audit does not read."""
STATE = "state.json"
"""The file in which `save_to_disk` names a dataset's shards."""

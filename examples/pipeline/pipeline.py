"""Write what an evaluation job writes: metrics, predictions, embeddings, a log and a picture.

Like a real job, no two runs write the same bytes. `--bug` drops a feature from the model.

    python pipeline.py FOLDER [--bug]
"""

import argparse
import gzip
import json
import struct
import time
import uuid
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROWS, FEATURES, SHARDS = 200, 8, 2


def run(folder: Path, has_bug: bool) -> None:
    """Score a fixed test set with a fixed linear model, and write the results into `folder`."""
    fixed, chance = np.random.default_rng(0), np.random.default_rng()
    features, weights = fixed.normal(size=(ROWS, FEATURES)), fixed.normal(size=FEATURES)
    labels = features @ weights + fixed.normal(size=ROWS) > 0
    if has_bug:
        weights[np.argmax(abs(weights))] = 0
    # Parallel sums are added in another order on each run, which moves the last digits.
    embeddings = features * weights * (1 + chance.normal(size=features.shape) * 1e-12)
    scores = 1 / (1 + np.exp(-embeddings.sum(axis=1)))

    (folder / "predictions").mkdir(parents=True)
    for shard, rows in enumerate(np.split(np.arange(ROWS), SHARDS)):
        with gzip.open(folder / f"predictions/part-{shard}.jsonl.gz", "wt") as file:
            for row in chance.permutation(rows):
                record = {"id": int(row), "score": float(scores[row]), "request_id": str(uuid.uuid4())}
                print(json.dumps(record), file=file)
    # No row is of the rare class, so its recall is 0/0.
    metrics = {"accuracy": float(np.mean((scores > 0.5) == labels)), "recall_rare": float("nan")}
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2))
    np.save(folder / "embeddings.npy", embeddings)
    (folder / "run.log").write_text(f"{time.time()} scored {ROWS} rows\n")
    (folder / "histogram.png").write_bytes(bar_chart(np.histogram(scores, bins=10, range=(0, 1))[0]))


def bar_chart(counts: NDArray[np.intp]) -> bytes:
    """A black and white PNG with one bar for each count."""
    is_white = np.arange(counts.max(), 0, -1)[:, None] > np.repeat(counts, 10)
    pixels = np.where(is_white, 255, 0).astype(np.uint8)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 0, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + line.tobytes() for line in pixels)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bug", action="store_true")
    arguments = parser.parse_args()
    run(arguments.folder, arguments.bug)

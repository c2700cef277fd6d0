"""Records named arrays from any framework as a checkpoint bundle."""

import contextlib
import operator
import shutil
import tempfile
import threading
from pathlib import Path
from typing import IO, Self

from json_regress.outputs import check_new, new_file
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.format.detect import SUFFIX
from json_regress_checkpoints.format.manifest import Position, Sequencer
from json_regress_checkpoints.format.writing import file_metadata
from json_regress_checkpoints.padding import blank_padding
from json_regress_tensor.api import (
    SAFETENSORS_DTYPES,
    as_array,
    label_of,
    safetensors_data,
    safetensors_header,
)
from json_regress_tensor.formats import MAX_HEADER_BYTES

__all__ = ["Recorder", "blank_padding", "digest"]

_ENTRY_BYTES = 170
"""About what a checkpoint takes in the header, beyond its names."""
_Layout = tuple[str, str, tuple[int, ...]]
"""A tensor's name, dtype and shape."""
_STORABLE = frozenset(SAFETENSORS_DTYPES.values())


class Recorder:
    """Writes the new `.safetensors` file `path` when its `with` block ends well, or on `save()`.

    `metadata` needs `model_id`, `backend`, `dtype`, and `input_sha256` and `weights_sha256`, which
    `digest` works out. Values go to disk as they are added, into files that have no name, so a run
    that stops early leaves nothing behind.
    """

    def __init__(self, path: str | Path, **metadata: object) -> None:
        self.metadata = {"generator": "json-regress", "randomness": "none", **metadata}
        self.episode_id = "main"
        self.step = 0
        self._path = Path(path).absolute()
        if self._path.suffix.lower() != SUFFIX:
            raise ValueError(f"{path}: a recording's name must end in {SUFFIX}")
        check_new(path)
        file_metadata(self.metadata, [])  # Bad metadata is refused now, and not after the run.
        self._positions: list[Position] = []
        self._sequencer = Sequencer()
        # One spool for each width of value. Joined widest first, they leave every tensor aligned.
        self._spools: dict[int, tuple[IO[bytes], list[_Layout]]] = {}
        self._header_bytes = 0
        self._lock = threading.Lock()
        self._ended = self._saved = False

    def add(self, layer: str, values: object) -> None:
        """Record an array or a tensor as it is now. Any error here ends the recording."""
        if self._ended:
            raise RuntimeError(f"the recording of {self._path} has ended")
        try:
            with self._lock:
                self._add(layer, values)
        except BaseException:
            self._end()
            raise

    def next_step(self) -> None:
        self.step += 1

    def start_episode(self, episode_id: str) -> None:
        """Go on at step 0 of another episode, such as the next prompt."""
        self.episode_id, self.step = episode_id, 0

    def save(self) -> None:
        if self._saved:
            return
        try:
            if self._ended or not self._positions:
                cause = "the recording failed" if self._ended else "nothing was recorded"
                raise RuntimeError(f"{cause}, so {self._path} is not written")
            spools = [self._spools[width] for width in sorted(self._spools, reverse=True)]
            layouts = (layout for _, layouts in spools for layout in layouts)
            with new_file(self._path) as file:
                file.write(safetensors_header(layouts, file_metadata(self.metadata, self._positions)))
                for spool, _ in spools:
                    spool.seek(0)
                    shutil.copyfileobj(spool, file, 1 << 20)
            self._saved = True
        finally:
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type is None:
            self.save()
        else:
            self._end()

    def _add(self, layer: str, values: object) -> None:
        episode, step = self.episode_id, operator.index(self.step)
        if not (isinstance(layer, str) and layer and isinstance(episode, str) and episode and step >= 0):
            raise ValueError("a layer and an episode need a non-empty name, and a step is 0 or more")
        self._header_bytes += 3 * (len(episode) + len(layer)) + _ENTRY_BYTES
        if self._header_bytes > MAX_HEADER_BYTES:  # Better to hear it now than when the run has ended.
            count = len(self._positions)
            raise ValueError(f"the safetensors header is full at {count:,} checkpoints: record fewer")
        try:
            array = as_array(values)
            if (label := label_of(array.dtype)) not in _STORABLE:
                raise ValueError(f"safetensors cannot hold {label}")
        except ValueError as error:
            raise ValueError(f"the layer {layer!r} cannot be recorded: {error}") from None
        position = Position(f"{episode}/{step}/{layer}", episode, step, layer)
        self._sequencer.admit(position)
        if array.itemsize not in self._spools:
            self._spools[array.itemsize] = tempfile.TemporaryFile(dir=self._path.parent), []  # noqa: SIM115
        spool, layouts = self._spools[array.itemsize]
        spool.write(safetensors_data(array))
        layouts.append((position.id, label, array.shape))
        self._positions.append(position)

    def _end(self) -> None:
        self._ended = True
        for spool, _ in self._spools.values():
            with contextlib.suppress(OSError):  # On a full disk, closing fails to flush again.
                spool.close()

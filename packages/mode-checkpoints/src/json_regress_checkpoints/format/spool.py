"""Writing a safetensors file whose tensors arrive one by one, while its header is not yet known.

The values go straight to disk, into a file that has no name, so a run that is killed leaves nothing.
That file starts with a gap. At the end the header goes into the gap and the file gets its name, so
the values are written only once:

    | gap for the header | tensor | tensor | ... | the tensors of odd sizes, widest values first |

Safetensors allows no bytes between tensors, and readers like each tensor to be aligned. A tensor whose
size is no multiple of 8 bytes would shift those after it, so it waits in a file for its width of value.

If the header outgrows the gap, if the gap would be much of the file, or if the system cannot name a
nameless file (only Linux can), the header and the values are copied into a new file instead.
"""

import contextlib
import math
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from json_regress.outputs import new_file
from json_regress_tensor.api import Array
from json_regress_tensor.formats.safetensors import safetensors_data, safetensors_header
from json_regress_tensor.model.dtypes import label_of

_GAP = 1 << 20
_WORTH_A_GAP = 16 * _GAP
_ALIGNED = 8
_COPY_BYTES = 1 << 20
_MOST_ROOM_AHEAD = 1 << 26
_WRITE_BACK_BYTES = 1 << 23


class Spool:
    """The tensors of the future file `path`. Call `close` whether or not it was published."""

    def __init__(self, path: Path) -> None:
        self.is_durable = True
        """Whether the file is kept. One that is deleted at once need never reach the disk."""
        self._path = path
        self._files: dict[int, IO[bytes]] = {}
        self._entries: dict[int, list[tuple[str, str, tuple[int, ...]]]] = {}
        self._stored: dict[str, tuple[IO[bytes], int, np.dtype[Any], tuple[int, ...]]] = {}
        self._room = self._written_back = _GAP
        """Up to where the main file has its blocks, and up to where it is on its way to the disk."""

    def add(self, name: str, array: Array, *, is_blank: bool = False) -> None:
        """With `is_blank`, only the dtype and the shape are kept, and the values are a hole in the file."""
        width = _ALIGNED if array.nbytes % _ALIGNED == 0 else array.itemsize
        file = self._file(width)
        start = file.tell()
        end = start + array.nbytes
        self._stored[name] = file, start, array.dtype, array.shape
        if width == _ALIGNED and is_blank:
            file.seek(end)
            self._room = sys.maxsize  # Room ahead would fill the holes that follow.
        else:
            if width == _ALIGNED and end > self._room:
                self._make_room(file, end)
            file.write(safetensors_data(array))
        self._entries[width].append((name, label_of(array.dtype), array.shape))
        if width == _ALIGNED and self.is_durable and end >= self._written_back + _WRITE_BACK_BYTES:
            self._write_back(file, self._written_back, end)
            self._written_back = end

    def read(self, name: str) -> Array:
        """A tensor that was added, as a view of the file. No one else can shorten a nameless file."""
        file, offset, dtype, shape = self._stored[name]
        if not (size := math.prod(shape) * dtype.itemsize):
            return np.empty(shape, dtype)
        file.flush()
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=offset - skipped)
        return np.ndarray(shape, dtype.newbyteorder("<"), mapped, skipped)

    def replace(self, name: str, array: Array) -> None:
        """Give a tensor that was added other values, of the same dtype and shape."""
        file, offset, dtype, shape = self._stored[name]
        end = file.tell()
        file.seek(offset)
        file.write(safetensors_data(array.astype(dtype).reshape(shape)))
        file.seek(end)

    def publish(self, metadata: Mapping[str, str]) -> None:
        """Make the whole file appear at `path`, which must not exist."""
        whole = self._file(_ALIGNED)
        widths = sorted(self._files, reverse=True)
        header = safetensors_header((entry for width in widths for entry in self._entries[width]), metadata)
        for width in widths[1:]:
            self._files[width].seek(0)
            shutil.copyfileobj(self._files[width], whole, _COPY_BYTES)
        whole.truncate()  # This gives back the room that was made ahead, or takes in a last hole.
        if len(header) <= _GAP and whole.tell() >= _WORTH_A_GAP and self._publish_in_place(whole, header):
            return
        with new_file(self._path) as file:
            file.write(header)
            whole.seek(_GAP)
            shutil.copyfileobj(whole, file, _COPY_BYTES)

    def close(self) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):  # On a full disk, closing fails to flush again.
                file.close()

    def _file(self, width: int) -> IO[bytes]:
        if width not in self._files:
            self._files[width], self._entries[width] = _nameless_file(self._path.parent), []
            if width == _ALIGNED:
                self._files[width].seek(_GAP)
        return self._files[width]

    def _make_room(self, file: IO[bytes], end: int) -> None:
        """Writing to blocks that a file has already takes two thirds of the time. It is only a hint."""
        start, self._room = self._room, end + min(end // 2, _MOST_ROOM_AHEAD)
        if end >= _WORTH_A_GAP and hasattr(os, "posix_fallocate"):
            with contextlib.suppress(OSError):
                os.posix_fallocate(file.fileno(), start, self._room - start)

    def _write_back(self, file: IO[bytes], start: int, end: int) -> None:
        """Make Linux start to write this range to the disk now, beside the model. It does not wait."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)

    def _publish_in_place(self, whole: IO[bytes], header: bytes) -> bool:
        if not hasattr(os, "O_TMPFILE"):
            return False
        # A header is its length in 8 bytes and then JSON, which the format allows to end in spaces.
        end = whole.tell()
        whole.seek(0)
        whole.write((_GAP - 8).to_bytes(8, "little") + header[8:].ljust(_GAP - 8))
        whole.flush()
        descriptor = whole.fileno()
        if self.is_durable:
            # A recording replaces no file, so the caller need not wait until the disk has the last of it.
            self._write_back(whole, self._written_back, end)
            self._write_back(whole, 0, _GAP)
        try:
            # Python follows the link in /proc only if it is given a descriptor, which Linux then ignores.
            os.link(f"/proc/self/fd/{descriptor}", self._path, src_dir_fd=descriptor)
        except OSError:
            return False
        return True


def _nameless_file(folder: Path) -> IO[bytes]:
    if hasattr(os, "O_TMPFILE"):
        # Unlike those of `tempfile`, this one can be given a name. Not every file system has them.
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    return tempfile.TemporaryFile(dir=folder)

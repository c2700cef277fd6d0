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
import os
import shutil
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


class Spool:
    """The tensors of the future file `path`. Call `close` whether or not it was published."""

    def __init__(self, path: Path) -> None:
        self.is_durable = True
        """Whether the file must survive a crash. One that is deleted at once need never reach the disk."""
        self._path = path
        self._files: dict[int, IO[bytes]] = {}
        self._entries: dict[int, list[tuple[str, str, tuple[int, ...]]]] = {}
        self._stored: dict[str, tuple[IO[bytes], int, np.dtype[Any], tuple[int, ...]]] = {}

    def add(self, name: str, array: Array) -> None:
        width = _ALIGNED if array.nbytes % _ALIGNED == 0 else array.itemsize
        file = self._file(width)
        self._stored[name] = file, file.tell(), array.dtype, array.shape
        file.write(safetensors_data(array))
        self._entries[width].append((name, label_of(array.dtype), array.shape))
        if self.is_durable and array.nbytes >= _COPY_BYTES // 2 and hasattr(os, "posix_fadvise"):
            # This makes Linux start on the disk now, beside the model, and not at the final fsync.
            os.posix_fadvise(file.fileno(), file.tell() - array.nbytes, array.nbytes, os.POSIX_FADV_DONTNEED)

    def read(self, name: str) -> Array:
        """A tensor that was added."""
        file, offset, dtype, shape = self._stored[name]
        array, end = np.empty(shape, dtype.newbyteorder("<")), file.tell()
        file.seek(offset)
        file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        file.seek(end)
        return array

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

    def _publish_in_place(self, whole: IO[bytes], header: bytes) -> bool:
        if not hasattr(os, "O_TMPFILE"):
            return False
        # A header is its length in 8 bytes and then JSON, which the format allows to end in spaces.
        whole.seek(0)
        whole.write((_GAP - 8).to_bytes(8, "little") + header[8:].ljust(_GAP - 8))
        whole.flush()
        descriptor = whole.fileno()
        if self.is_durable:
            os.fsync(descriptor)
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

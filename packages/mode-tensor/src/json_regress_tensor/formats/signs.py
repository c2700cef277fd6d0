"""What the first bytes of a file give away."""

from json_regress.plugin import Failure, Source

NPY = b"\x93NUMPY"
ZIP = (b"PK\x03\x04", b"PK\x05\x06")
TORCH_MAGIC = 0x1950A86A20F9469CFC6C
"""The number that is pickled first in the format that torch wrote until version 1.6."""

_MISTAKES = (
    (b"version http", "this is a Git LFS pointer: fetch the file with `git lfs pull`"),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "this looks like a pickle, which is never loaded"),
    (b"\x1f\x8b", "this looks like a gzip file: unpack it first"),
    (ZIP, "this is a zip archive: name it .npz, or .pt if torch wrote it"),
    (NPY, "this is a single array: name it .npy"),
)


def first_bytes(source: Source) -> bytes:
    """The start of a file, or nothing if it cannot be opened. The comparison then says why."""
    try:
        return source.head(512)
    except Failure:
        return b""


def starts_as_torch(start: bytes) -> bool:
    """Whether this is a zip archive whose first member is torch's pickle, or torch's older format."""
    if start.startswith(ZIP):
        return b"/data.pkl" in start
    return start.startswith(b"\x80") and TORCH_MAGIC.to_bytes(10, "little") in start[:32]


def hint(start: bytes) -> str:
    """A clause for the message that refuses a file, if it is a known thing of another kind."""
    if not start:
        return "; the file is empty"
    return next((f"; {advice}" for sign, advice in _MISTAKES if start.startswith(sign)), "")

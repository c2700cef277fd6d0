"""What the first bytes of a file give away."""

NPY = b"\x93NUMPY"
ZIP = (b"PK\x03\x04", b"PK\x05\x06")

_MISTAKES = (
    (b"version http", "this is a Git LFS pointer: fetch the file with `git lfs pull`"),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "this looks like a pickle, which is never loaded"),
    (b"\x1f\x8b", "this looks like a gzip file: unpack it first"),
    (ZIP, "this is a zip archive: name it .npz, or .pt if torch wrote it"),
    (NPY, "this is a single array: name it .npy"),
)


def hint(start: bytes) -> str:
    """A clause for the message that refuses a file, if it is a known thing of another kind."""
    if not start:
        return "; the file is empty"
    return next((f"; {advice}" for sign, advice in _MISTAKES if start.startswith(sign)), "")

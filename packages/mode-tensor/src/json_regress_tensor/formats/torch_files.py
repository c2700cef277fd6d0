"""Files that `torch.save` wrote. They are loaded whole, and no code in them is run."""

import re
import warnings

from json_regress.plugin import Source
from json_regress_tensor.formats.memory import read_value
from json_regress_tensor.formats.npz import open_archive
from json_regress_tensor.formats.signs import ZIP, hint
from json_regress_tensor.model.tensors import Tensor

_SAFE_VERSION = (2, 6)
"""Before it, a crafted file could run code in spite of `weights_only`."""
MAX_EXPANDED_VALUES = 1 << 32
"""How many more values than bytes a file may have: a stride of zero repeats one without end."""


def read_torch(source: Source, steps: list[str]) -> Tensor | dict[str, Tensor]:
    try:
        import torch
    except ImportError:
        raise source.failure("invalid_input", "reading a torch file needs torch: pip install torch") from None
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_VERSION:
        raise source.failure("invalid_input", "reading a torch file safely needs torch 2.6 or later")
    with source.open() as stream:
        start = stream.read(64)
        if start.startswith(ZIP):
            open_archive(source).close()
        stream.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"), torch.sparse.check_sparse_tensor_invariants():
                value = torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:  # an unpickler fails in every way there is
            advice = "; the rule `ignore_files` leaves the file out" * bool(source.member)
            raise source.failure("invalid_input", _cause(error, start) + advice) from None
    found = read_value(value, steps, source)
    tensors = [found] if isinstance(found, Tensor) else found.values()
    if sum(tensor.size for tensor in tensors) > source.size() + MAX_EXPANDED_VALUES:
        raise source.failure("invalid_input", "its tensors expand to far more values than the file holds")
    return found


def _cause(error: Exception, start: bytes) -> str:
    """torch's own message advises turning `weights_only` off, which is not on offer."""
    if forbidden := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it holds a pickled {forbidden[1]}, which is never loaded; save a state_dict instead"
    if "TorchScript" in str(error):
        return "it is a TorchScript program, which is never loaded; save its state_dict instead"
    advice = "" if start.startswith((*ZIP, b"\x80")) else hint(start)
    return f"torch cannot load it as weights: it is cut short, damaged or of another kind{advice}"

"""The file formats of mode `tensor`, and what a plugin needs to add one. Importing this costs no numpy.

`registry` finds the format of a file, `builtin` declares ours, and `reading` turns an input into tensors.
Each other module reads and writes one format.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from json_regress.plugin import Source

MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format."""

Chunks = Iterable[bytes | memoryview]
"""A file's bytes, in pieces."""


class TensorFile(msgspec.Struct, frozen=True):
    """All that a file holds."""

    tensors: Any
    """One array, or a dict of arrays by name. A `Tensor`, which is read in blocks, may stand for an array."""
    metadata: Mapping[str, Mapping[str, object]] = {}
    """JSON values by section and key. Where both sides have a section, each of its keys is compared
    exactly, under the name `SECTION.KEY`. Give a section that is empty too, so that a lost key is found."""


class TensorFormat:
    """A kind of file that holds tensors. A plugin subclasses this, and implements at least `read`.

    Example:
        class Text(TensorFormat):
            suffixes = (".mtx.txt",)

            def read(self, source):
                return numpy.loadtxt(source.path)
    """

    suffixes: tuple[str, ...] = ()
    """In lower case, each with its dot."""

    def claims(self, source: Source) -> bool:
        """Whether this path is a file in the format. Without rules every path is offered, so be quick."""
        return source.has_suffix(*self.suffixes)

    def recognises(self, start: bytes) -> bool:
        """Whether a file that no format claims, such as a pipe, starts as this format does."""
        return False

    def read(self, source: Source) -> object:
        """Read the whole file, or raise `source.failure("invalid_input", cause)`.

        Return a `TensorFile`, or else an array, or dicts and lists that nest arrays. The rule `pointer`
        applies to those. Whatever is left out is never compared, so refuse bytes that nothing uses.
        """
        raise NotImplementedError

    def parts(self, source: Source) -> list[str]:
        """The other files that this one stands for, as `source.sibling` takes them."""
        return []

    def write(self, source: Source, contents: TensorFile, steps: list[str]) -> Chunks:
        """Give `source` again with these contents, from which the ignored values have been taken out.

        The tensors are `Tensor`s, and `steps` is the pointer under which `read` must give them back.
        A format that cannot be written raises ValueError, and no failure bundle is written then.
        """
        raise ValueError("its format cannot be written")


def starts_as_safetensors(start: bytes) -> bool:
    """Whether these first bytes of a file are a 64-bit length and a brace."""
    return start[4:9] == b"\0\0\0\0{"

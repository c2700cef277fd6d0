"""A file of JSON Lines as a sequence of records, of which only the places and digests are held.

Workers check the file a block at a time, and say of each record where it is, what its text hashes to, and,
if the records are paired by key, what its key is. For `{"id":1}` and `{"id":2.0}` around a blank line:

    starts   0, 10       lines    1, 3
    lengths  9, 11       digests  hash of {"id":1}, hash of {"id":2.0}
                         keys     {"id":1}, {"id":2}

Lines with equal digests count as equal, so the hash is SHA-256, for which nobody can build a collision. A
seed does not give that to a quick hash such as XXH3, and reading each line again costs three times as much.

A file that cannot be read from the middle, as a compressed one, is copied to a temporary file on the way.
"""

import contextlib
import functools
import io
import os
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from itertools import accumulate, chain, pairwise, repeat
from typing import IO, Any, NamedTuple, TypedDict

import msgspec
from msgspec import DecodeError, Raw, ValidationError

from json_regress import jsontext
from json_regress.executor import batched
from json_regress.inputs import open_text
from json_regress.jsontext import nonfinite
from json_regress.plugin import Executor, Source
from json_regress.progress import Progress
from json_regress_json.arrays.candidates import StoredElements
from json_regress_json.compare import raw
from json_regress_json.compare.inputs import allowing_non_finite, compact, deep_recursion, may_be_empty
from json_regress_json.streams import blocks
from json_regress_json.streams.blocks import Block, lines_of, no_record, ranges_of, read_block
from json_regress_json.streams.joining import Keys, partitioned

_DIGEST_BYTES = 32
# A copy of up to this size stays in memory.
_HELD_BYTES = 8 << 20

_without_spaces: Callable[[bytes], Any] = functools.partial(msgspec.json.format, indent=-1)
_encode_keys = msgspec.json.Encoder(order="sorted", decimal_format="number").encode_lines


class _BlockIndex(NamedTuple):
    """What a worker tells of a block's records. Offsets and lines count from its start, and from 0."""

    size: int
    line_count: int
    starts: "array[int]"
    lengths: "array[int]"
    lines: Sequence[int]
    digests: bytes
    keys: list[bytes]
    """In partitions, or none if the records are not paired by key."""


class _Places(NamedTuple):
    """Where some records are in a file."""

    starts: list[int]
    lengths: list[int]

    def read(self, source: Source, file: IO[bytes]) -> bytes:
        """The records as a JSON array."""
        starts, lengths = self
        if not starts:
            return b"[]"
        size = sum(lengths)
        if starts == list(accumulate(lengths[:-1], initial=starts[0])):
            # They follow each other, as those of expected do when every record has changed.
            span = _read_at(file, [size], starts[:1])[0]
            texts = [span[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
        else:
            texts = _read_at(file, lengths, starts)
        # The last line may lack its line feed.
        if sum(map(len, texts)) < size - 1:
            raise source.changed()
        return b"[%b]" % b",".join(map(bytes.strip, texts))


def _read_at(file: IO[bytes], lengths: list[int], starts: list[int]) -> list[bytes]:
    if hasattr(os, "pread") and isinstance(file, io.BufferedReader):
        return list(map(os.pread, repeat(file.fileno()), lengths, starts))
    texts = []
    for start, length in zip(starts, lengths, strict=True):
        file.seek(start)
        texts.append(file.read(length))
    return texts


Excerpt = _Places | bytes
"""Some records: where they are in a plain file, which a worker reads for itself, or else their array."""


def values_in(source: Source, excerpt: Excerpt) -> list[Raw]:
    """The records of an excerpt, with stand-ins for NaN and infinity."""
    if isinstance(excerpt, _Places):
        with open_text(source) as file:
            excerpt = excerpt.read(source, file)
    return allowing_non_finite(lambda text: raw.open_array(compact(text)), excerpt)


class Records(StoredElements):
    """The records of a file that has passed every check. Each is read when it is asked for."""

    def __init__(self, source: Source, file: IO[bytes], is_copy: bool, executor: Executor) -> None:
        """`file` has the source's text. If it `is_copy`, no worker can open it."""
        self.lines = array("q")
        """The line of each record."""
        self.lengths = array("I")
        self.keys = Keys()
        self.size = file.tell()
        self._source = source
        self._file = file
        self._is_copy = is_copy
        self._executor = executor
        self._starts = array("q")
        self._digests = bytearray()
        self._next_line = 1

    def add(self, block: _BlockIndex) -> None:
        size, next_line = self.size, self._next_line
        self._starts.fromlist([size + start for start in block.starts])
        self.lines.fromlist([next_line + line for line in block.lines])
        self.lengths += block.lengths
        self._digests += block.digests
        if block.keys:
            self.keys.add(block.keys, len(block.lengths))
        self.size += block.size
        self._next_line += block.line_count

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: Any) -> Any:
        """The record without white space, and with stand-ins for NaN and infinity."""
        text = self._places([index]).read(self._source, self._file)[1:-1]
        return Raw(allowing_non_finite(_without_spaces, text))

    def excerpt(self, indices: list[int]) -> Excerpt:
        places = self._places(indices)
        return places.read(self._source, self._file) if self._is_copy else places

    def _places(self, indices: list[int]) -> _Places:
        return _Places([self._starts[at] for at in indices], [self.lengths[at] for at in indices])

    def digest(self, index: int) -> bytes:
        return bytes(self._digests[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES])

    def mapped(self, function: Callable[[list[Raw]], list[int]], indices: Sequence[int]) -> Iterator[int]:
        excerpts = map(self.excerpt, batched(indices, blocks.BLOCK_BYTES, self.lengths.__getitem__))
        task = functools.partial(_applied, function, self._source)
        return chain.from_iterable(self._executor.map(task, excerpts, self.size))


def _applied(function: Callable[[list[Raw]], list[int]], source: Source, excerpt: Excerpt) -> list[int]:
    with deep_recursion():
        return function(values_in(source, excerpt))


@contextlib.contextmanager
def indexed(
    source: Source, names: tuple[str, ...], executor: Executor, bar: Progress, checks_limits: bool = True
) -> Iterator[Records]:
    """Check a file, and give its records. `names` are the members that make a key, if there is one.

    Unless it `checks_limits`, the walk has to.
    """
    with contextlib.ExitStack() as cleanup:
        all_blocks = cleanup.enter_context(blocks.blocks(source))
        file: IO[bytes]
        is_copy = ranges_of(source) is None
        if is_copy:
            file = cleanup.enter_context(tempfile.SpooledTemporaryFile(_HELD_BYTES))
            all_blocks = _copied(source, all_blocks, file)
        else:
            file = cleanup.enter_context(open_text(source))
        records = Records(source, file, is_copy, executor)
        task = functools.partial(_index_block, source, names, checks_limits)
        for block in executor.map(task, all_blocks, source.size()):
            records.add(block)
            bar.advance(block.size)
        if not (records or may_be_empty(source)):
            raise no_record(source)
        yield records


def _copied(source: Source, all_blocks: Iterator[Block], copy: IO[bytes]) -> Iterator[Block]:
    for block in all_blocks:
        try:
            copy.write(read_block(source, block))
            copy.flush()
        except OSError as error:
            cause = f"cannot be unpacked into a temporary file: {error.strerror}; set TMPDIR elsewhere"
            raise source.failure("io_error", cause) from None
        yield block


def _index_block(source: Source, names: tuple[str, ...], checks_limits: bool, block: Block) -> _BlockIndex:
    text = read_block(source, block)
    lines = lines_of(text)
    lengths = array("I", list(map(len, lines.all)))
    starts = array("q", list(accumulate(lengths, initial=0)))
    size = starts.pop()
    if len(lines.records) < len(lines.all):
        starts = array("q", map(starts.__getitem__, lines.positions))
        lengths = array("I", map(len, lines.records))
    if checks_limits:
        jsontext.check_line_limits(text, source)
    # Either way of spelling a record checks its syntax too.
    spell = _key_speller(names) if names else _compact_texts
    with deep_recursion():
        try:
            spelled = spell(lines.records)
        except DecodeError:
            spelled = spell(lines_of(nonfinite.with_stand_ins(text)).records)
            spelled = nonfinite.with_words(b"\n".join(spelled)).split(b"\n")
    texts = map(bytes.strip, lines.records) if names else spelled
    digests = [sha256(record).digest() for record in texts]
    keys = []
    if names:
        # A key may be a long prompt. A short one stands for itself, and its length tells it from a digest.
        short = [key if len(key) < _DIGEST_BYTES else sha256(key).digest() for key in spelled]
        keys = partitioned(short, digests)
    return _BlockIndex(size, len(lines.all), starts, lengths, lines.positions, b"".join(digests), keys)


def _number_in_key(token: str) -> object:
    """One that is out of range makes no key. The search for why there is none then comes upon it."""
    if fault := jsontext.range_fault(token.encode()):
        raise ValueError(fault)
    return jsontext.canonical_number(token)


def _compact_texts(records: list[bytes]) -> list[bytes]:
    return list(map(_without_spaces, records))


def _key_type(names: tuple[str, ...]) -> Any:
    """A struct is quicker to decode, but not every name can be that of a field."""
    fields = [(f"field{number}", Any, msgspec.field(name=name)) for number, name in enumerate(names)]
    try:
        return msgspec.defstruct("Key", fields, gc=False)
    except ValueError:
        return TypedDict("Key", dict.fromkeys(names, Any))  # type: ignore[operator]


@functools.lru_cache(maxsize=4)
def _key_speller(names: tuple[str, ...]) -> Callable[[list[bytes]], list[bytes]]:
    """What gives the canonical text of each record's key, or no text for a record that lacks it."""
    decode = msgspec.json.Decoder(_key_type(names), float_hook=_number_in_key).decode

    def key_or_nothing(record: bytes) -> bytes:
        try:
            return _encode_keys([decode(record)]).rstrip()
        except ValidationError:
            raw.skip_value(record)
            return b""

    def spell(records: list[bytes]) -> list[bytes]:
        try:
            return _encode_keys(list(map(decode, records))).splitlines()
        except ValidationError:
            return list(map(key_or_nothing, records))

    return spell

"""A file of JSON Lines as a sequence of records, of which only the places and digests are held.

Workers check the file a block at a time, and say of each record where it is, what its text hashes to, and,
if the records are paired by key, what its key hashes to. For `{"id":1}` and `{"id":2.0}` around a blank line:

    starts  0, 10        digests  hash of {"id":1}, hash of {"id":2.0}
    lines   1, 3         keys     hash of {"id":1}, hash of {"id":2}

The hash has 128 bits, so among a trillion records the odds that two texts share one are below 1 in 10^14.
A file that cannot be read from the middle, as a compressed one, is copied to a temporary file on the way.
"""

import contextlib
import functools
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from itertools import accumulate
from typing import IO, Any, NamedTuple, TypedDict

import msgspec
from msgspec import DecodeError, Raw, ValidationError
from xxhash import xxh3_128_digest

from json_regress import jsontext
from json_regress.inputs import open_text
from json_regress.jsontext import nonfinite
from json_regress.plugin import Executor, Source
from json_regress.progress import Progress
from json_regress_json.compare import raw
from json_regress_json.compare.children import Couple
from json_regress_json.compare.inputs import deep_recursion
from json_regress_json.streams.blocks import Block, blocks, lines_of, no_record, ranges_of, read_block

_DIGEST_BYTES = 16
# A copy of up to this size stays in memory.
_HELD_BYTES = 8 << 20

_without_spaces: Callable[[bytes], Any] = functools.partial(msgspec.json.format, indent=-1)


class _BlockIndex(NamedTuple):
    """What a worker tells of a block's records. Offsets and lines count from its start, and from 0."""

    size: int
    line_count: int
    starts: "array[int]"
    lines: Sequence[int]
    digests: bytes
    keys: list[bytes | None]


class Records(Sequence[Raw]):
    """The records of a file that has passed every check. Each is read when it is asked for."""

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self.lines = array("q")
        """The line of each record."""
        self.keys: list[bytes | None] = []
        self.size = file.tell()
        self._source = source
        self._file = file
        self._starts = array("q")
        self._digests = bytearray()
        self._next_line = 1

    def add(self, block: _BlockIndex) -> None:
        self._starts.extend(map(self.size.__add__, block.starts))
        self.lines.extend(map(self._next_line.__add__, block.lines))
        self._digests += block.digests
        self.keys += block.keys
        self.size += block.size
        self._next_line += block.line_count

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: Any) -> Any:
        """The record without white space, and with stand-ins for NaN and infinity."""
        text = self.text(index)
        try:
            return Raw(_without_spaces(text))
        except DecodeError:
            return Raw(_without_spaces(nonfinite.with_stand_ins(text)))

    def text(self, index: int) -> bytes:
        """The record as the file has it, perhaps with blank lines after it."""
        start = self._starts[index]
        end = self._starts[index + 1] if index + 1 < len(self._starts) else self.size
        self._file.seek(start)
        text = self._file.read(end - start)
        # The last line may lack its line feed.
        if len(text) < end - start - 1:
            raise self._source.changed()
        return text

    def digest(self, index: int) -> bytes:
        return bytes(self._digests[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES])

    def without_equal(self, actual: "Records", pairing: Iterable[Couple], kept: Set[int]) -> Iterator[Couple]:
        """The pairing of expected's records, less the pairs of equal text whose index is not `kept`."""
        # This runs for every record, so it compares the halves of two digests where they lie.
        ours, theirs = (memoryview(digests).cast("Q") for digests in (self._digests, actual._digests))
        for i, j in pairing:
            if i is not None and j is not None and i not in kept:  # noqa: SIM102
                if ours[2 * i] == theirs[2 * j] and ours[2 * i + 1] == theirs[2 * j + 1]:
                    continue
            yield i, j


@contextlib.contextmanager
def indexed(source: Source, names: tuple[str, ...], executor: Executor, bar: Progress) -> Iterator[Records]:
    """Check a file, and give its records. `names` are the members that make a key, if there is one."""
    with contextlib.ExitStack() as cleanup:
        all_blocks = cleanup.enter_context(blocks(source))
        file: IO[bytes]
        if ranges_of(source) is not None:
            file = cleanup.enter_context(open_text(source))
        else:
            file = cleanup.enter_context(tempfile.SpooledTemporaryFile(_HELD_BYTES))
            all_blocks = _copied(source, all_blocks, file)
        records = Records(source, file)
        for block in executor.map(functools.partial(_index_block, source, names), all_blocks, source.size()):
            records.add(block)
            bar.advance(block.size)
        if not records:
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


def _index_block(source: Source, names: tuple[str, ...], block: Block) -> _BlockIndex:
    text = read_block(source, block)
    lines = lines_of(text)
    starts = array("q", accumulate(map(len, lines.all), initial=0))
    size = starts.pop()
    if len(lines.records) < len(lines.all):
        starts = array("q", map(starts.__getitem__, lines.positions))
    # This comes first, since no key can be made of a number that is out of range.
    jsontext.check_line_limits(text, source)
    # Either way of spelling a record checks its syntax too.
    spell = _key_speller(names) if names else _compact_texts
    with deep_recursion():
        try:
            spelled = spell(lines.records)
        except DecodeError:
            spelled = spell(lines_of(nonfinite.with_stand_ins(text)).records)
            spelled = nonfinite.with_words(b"\n".join(spelled)).split(b"\n")
    keys: list[bytes | None] = [xxh3_128_digest(key) if key else None for key in spelled] if names else []
    digests = b"".join(map(xxh3_128_digest, map(bytes.strip, lines.records) if names else spelled))
    return _BlockIndex(size, len(lines.all), starts, lines.positions, digests, keys)


def _compact_texts(records: list[bytes]) -> list[bytes]:
    return list(map(_without_spaces, records))


@functools.lru_cache(maxsize=4)
def _key_speller(names: tuple[str, ...]) -> Callable[[list[bytes]], list[bytes]]:
    """What gives the canonical text of each record's key, or no text for a record that lacks it."""
    key_type = TypedDict("Key", dict.fromkeys(names, Any))  # type: ignore[misc]
    decode = msgspec.json.Decoder(key_type, float_hook=jsontext.canonical_number).decode

    def key_or_nothing(record: bytes) -> bytes:
        try:
            return jsontext.encode_sorted(decode(record))
        except ValidationError:
            raw.skip_value(record)
            return b""

    def spell(records: list[bytes]) -> list[bytes]:
        try:
            return list(map(jsontext.encode_sorted, map(decode, records)))
        except ValidationError:
            return list(map(key_or_nothing, records))

    return spell

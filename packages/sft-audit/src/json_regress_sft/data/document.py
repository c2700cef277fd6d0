"""The JSON document, which carries its own contract and policy."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from json_regress import jsontext
from json_regress.executor import batched
from json_regress.inputs import unchanged
from json_regress.jsontext import nonfinite
from json_regress.plugin import Failure, Source
from json_regress_sft.contract import MAX_DOCUMENT_BYTES
from json_regress_sft.data.json_rows import BYTES_PER_TOKEN, RowDecoder, as_written, oversized_row
from json_regress_sft.data.others import field_texts
from json_regress_sft.data.records import MAX_ROW_TOKENS, Record, gather, read_objects
from json_regress_sft.data.rows import DOCUMENT_SAMPLE, Needs, Piece, Rows

_Sample = TypeVar("_Sample")
_HINT = (
    "a document has contract, allowed_roles and samples; rows go in a .jsonl file, one on each line, "
    "or in an array if they are raw (messages, conversations, instruction, completion or chosen)"
)


class Header(NamedTuple):
    contract: str
    roles: tuple[str, ...]
    others: Mapping[str, bytes] = {}
    """If asked for, the document's further fields as JSON text."""


class _Document(msgspec.Struct, Generic[_Sample]):
    contract: str
    allowed_roles: tuple[str, ...]
    samples: list[_Sample]


_FIELDS = frozenset(_Document.__struct_fields__)


def from_file(source: Source, needs: Needs) -> tuple[Header, Piece]:
    size = source.size()
    if size > MAX_DOCUMENT_BYTES:
        cause = f"a document may have {MAX_DOCUMENT_BYTES >> 30} GiB; JSON Lines has no such limit"
        raise source.failure("invalid_input", cause)
    with unchanged(source):
        text = jsontext.read_data(source)
    jsontext.check_json(text, source)
    jsontext.check_unique_keys(text, source)
    try:
        document = msgspec.json.decode(text, type=_Document[msgspec.Raw])
    except msgspec.ValidationError as error:
        raise source.failure("invalid_input", f"{error}; {_HINT}") from None
    if any(map(nonfinite.is_stand_in, (document.contract, *document.allowed_roles))):
        raise source.failure("invalid_input", "contract and allowed_roles must hold text, not a number")
    samples = as_written(document.samples, text)
    piece = Piece(
        0, size, functools.partial(_read, source, samples, needs._replace(groups=DOCUMENT_SAMPLE.groups))
    )
    further = {}
    if needs.others:
        members = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        for name in members.keys() - _FIELDS:
            written = nonfinite.with_words(bytes(members[name]))
            further[name] = jsontext.decode_data(written, jsontext.parse_number)
    return _header(document, further, needs), piece


def from_value(value: Mapping[str, Any], needs: Needs) -> tuple[Header, Piece]:
    try:
        document = msgspec.convert(dict(value), _Document[Any])
    except msgspec.ValidationError as error:
        raise Failure("invalid_input", f"the document: {error}; rows go in a list") from None
    needs = needs._replace(groups=DOCUMENT_SAMPLE.groups)
    piece = Piece(0, 0, functools.partial(read_objects, document.samples, needs, "sample"))
    further = {name: value[name] for name in value.keys() - _FIELDS} if needs.others else {}
    return _header(document, further, needs), piece


def _header(document: _Document[Any], further: Mapping[str, Any], needs: Needs) -> Header:
    try:
        others = field_texts(further, needs.ignored)
    except ValueError as error:
        raise Failure("invalid_input", f"a further field of the document: {error}") from None
    return Header(document.contract, document.allowed_roles, others)


def _read(source: Source, samples: Sequence[msgspec.Raw], needs: Needs, batch_tokens: int) -> Iterator[Rows]:
    decoder = RowDecoder(source, needs, "sample")
    done = 0

    def record(text: bytes) -> Record:
        nonlocal done
        done += 1
        return decoder.decode(text, lambda: done)

    batch_bytes = min(batch_tokens * BYTES_PER_TOKEN, 2 * MAX_ROW_TOKENS)
    for texts in batched(map(bytes, samples), batch_bytes, len):
        # A sample that is long enough to be oversized fills its batch, and so is the last in it.
        stand_in = oversized_row(texts[-1])
        if stand_in is not None:
            texts.pop()
        if texts:
            yield gather(map(record, texts))
        if stand_in is not None:
            done += 1
            yield stand_in

"""Reading one JSON document whole."""

import json
import os

import msgspec

from json_regress.jsontext.duplicates import check_unique_keys
from json_regress.jsontext.numbers import parse_number
from json_regress.jsontext.syntax import check_json
from json_regress.jsontext.values import encode_value
from json_regress.source import Source

MAX_DOCUMENT_BYTES = 4 << 30


def read_json(source: Source) -> bytes:
    """The source's text as UTF-8 without a byte-order mark. It is not yet checked: see `check_json`."""
    if source.in_memory:
        return encode_value(source.value, source)
    with source.open() as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_DOCUMENT_BYTES:
            limit = f"{MAX_DOCUMENT_BYTES >> 30} GiB"
            raise source.failure(
                "invalid_input", f"a JSON document may have {limit}; JSON Lines has no such limit"
            )
        data = file.read()
    if len(data) < size:
        raise source.failure("io_error", "the file shrank while it was read")
    return _as_utf8(data, source)


def parse_strict(text: bytes, source: Source) -> object:
    """Decode a small document, in any JSON encoding, with every check and no loss.

    Integers are exact. Other numbers are floats where `repr` gives the written value, else Decimals.
    """
    text = _as_utf8(text, source)
    check_json(text, source)
    check_unique_keys(text, source)
    return msgspec.json.Decoder(float_hook=parse_number).decode(text)


def _as_utf8(data: bytes, source: Source) -> bytes:
    encoding = json.detect_encoding(data)
    if encoding.startswith("utf-8"):
        return data if encoding == "utf-8" else data[3:]
    try:
        return data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        raise source.failure(
            "invalid_json", f"byte {error.start}: the text is not valid {encoding}"
        ) from None

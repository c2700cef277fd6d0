"""JSON reading for every mode.

Everything here works on UTF-8 `bytes` and builds as few Python objects as it can, since building
them is what makes JSON slow. Each refusal is a `Failure` of the source that the text came from.
No message quotes a value: the text may hold secrets under a path that the rules ignore.
"""

from json_regress.jsontext import nonfinite
from json_regress.jsontext.checks import (
    check_json,
    check_limits,
    check_line_limits,
    check_syntax,
    check_unique_keys,
)
from json_regress.jsontext.numbers import EXACT, canonical_number, exact_value, parse_number, range_fault
from json_regress.jsontext.reading import (
    MAX_DOCUMENT_BYTES,
    MAX_LINE_BYTES,
    LineBatch,
    check_line,
    check_lines,
    decode_data,
    parse_strict,
    read_data,
    read_json,
    read_lines,
)
from json_regress.jsontext.scanning import count_members, mask_escapes, nesting, paused_gc
from json_regress.jsontext.shown import MAX_SHOWN_BYTES, REDACTED, shown_apart, shown_briefly, shown_value
from json_regress.jsontext.values import encode_node, encode_sorted, encode_value, without_type
from json_regress.values import MAX_DEPTH, escape_key, pointer, pointer_steps

__all__ = [
    "EXACT",
    "MAX_DEPTH",
    "MAX_DOCUMENT_BYTES",
    "MAX_LINE_BYTES",
    "MAX_SHOWN_BYTES",
    "REDACTED",
    "LineBatch",
    "canonical_number",
    "check_json",
    "check_limits",
    "check_line",
    "check_line_limits",
    "check_lines",
    "check_syntax",
    "check_unique_keys",
    "count_members",
    "decode_data",
    "encode_node",
    "encode_sorted",
    "encode_value",
    "escape_key",
    "exact_value",
    "mask_escapes",
    "nesting",
    "nonfinite",
    "parse_number",
    "parse_strict",
    "paused_gc",
    "pointer",
    "pointer_steps",
    "range_fault",
    "read_data",
    "read_json",
    "read_lines",
    "shown_apart",
    "shown_briefly",
    "shown_value",
    "without_type",
]

"""From the rules as the caller gave them to a mode's checked struct."""

import contextlib
import functools
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from json_regress.config.layers import Fields, top_level
from json_regress.config.modes import load_mode, means_bytes, rules_type
from json_regress.config.rules import ExactTolerance, Rules
from json_regress.errors import Failure, suggestion
from json_regress.inputs import Source
from json_regress.jsontext import parse_strict, read_json
from json_regress.plugins.hooks import MODES
from json_regress.plugins.manager import Plugin

MAX_RULES_BYTES = 16 << 20
COMMON_FIELDS = frozenset(Rules.__struct_fields__)
_REMARKS = ("$schema", "description")
# What starts like JSON must parse, so that a list with a typing mistake is not taken for text.
_LOOKS_LIKE_JSON = re.compile(r'\s*([\[{"]|(true|false|null|-?[0-9][0-9.eE+-]*)\s*$)')


def read_rules(source: Source) -> dict[str, Any]:
    """Parse a rules file or a dict, without yet asking what its fields mean."""
    with _as_invalid_rules():
        if not source.in_memory:
            check_size(source)
        given = parse_strict(read_json(source), source)
    if not isinstance(given, dict):
        raise source.failure("invalid_rules", "rules must be a JSON object")
    return given


def check_size(file: Source) -> None:
    """Refuse a file that is too large to hold rules, before it is read."""
    if file.size() > MAX_RULES_BYTES:
        raise file.failure("invalid_rules", f"rules may take at most {MAX_RULES_BYTES >> 20} MiB")


def parse_overrides(options: list[str]) -> dict[str, Any]:
    """Read `--rule KEY=VALUE` options. A value that does not look like JSON is text.

    >>> parse_overrides(["mode=json", 'ignore_paths=["/at"]'])
    {'mode': 'json', 'ignore_paths': ['/at']}
    """
    overrides: dict[str, Any] = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not key or not equals:
            raise Failure("usage_error", f"--rule takes KEY=VALUE, not '{option}'")
        if key in overrides:
            raise Failure("usage_error", f"--rule sets '{key}' twice")
        overrides[key] = text
        if _LOOKS_LIKE_JSON.match(text):
            with _as_invalid_rules():
                source = Source("rules", f"--rule {key}")
                overrides[key] = parse_strict(text.encode(errors="surrogateescape"), source)
    return overrides


def mode_named(given: dict[str, Any]) -> str:
    """The `mode` of rules that have not been checked yet."""
    mode = given.get("mode")
    if not isinstance(mode, str):
        raise Failure("invalid_rules", '`mode` must be a name, as in {"schema_version": 1, "mode": "NAME"}')
    return mode


def check_rules(given: dict[str, Any], mode: Plugin, name: str) -> Rules:
    """Convert the `given` rules to the mode's struct. `name` says in a failure where they came from."""
    with mode.guard():
        try:
            return msgspec.convert(given, rules_type(mode), dec_hook=_exact_tolerance)
        except msgspec.ValidationError as error:
            raise Failure("invalid_rules", f"{name}: {_explain(str(error), mode)}") from error


@functools.cache
def fields_of(mode: Plugin) -> frozenset[str]:
    """The names of the mode's rules."""
    return frozenset(rules_type(mode).__struct_encode_fields__)


def share_of(shared: Fields, mode: Plugin) -> Fields:
    """The rules of this mode, out of some that are written for several."""
    return {field: value for field, value in shared.items() if field in fields_of(mode)} | {"mode": mode.name}


def without_remarks(given: Fields) -> Fields:
    """The rules less the fields that are there for editors and readers."""
    rules = {field: value for field, value in given.items() if field not in _REMARKS}
    if isinstance(entries := rules.get("files"), list):
        rules["files"] = [without_remarks(entry) if isinstance(entry, dict) else entry for entry in entries]
    return rules


def check_shared(given: Fields, name: str) -> None:
    """Check rules that are written for any mode. Each field must be valid for some installed one."""
    if "mode" in given:
        load_mode(mode_named(given))
    _check_for_some_mode(top_level(given), name)
    check_entries(given, name)


def check_entries(given: Fields, name: str) -> None:
    """Check the `files` list of these rules, if they have one."""
    entries = given.get("files", [])
    if not isinstance(entries, list):
        raise Failure("invalid_rules", f"{name}: `files` must be a list of entries, each with a `match`")
    for index, entry in enumerate(entries):
        place = f"{name}: files[{index}]"
        try:
            msgspec.convert(entry, _Entry)
        except msgspec.ValidationError as error:
            raise Failure("invalid_rules", f"{place}: {error}") from error
        if misplaced := sorted(entry.keys() & {*COMMON_FIELDS, "files"} - {"mode"}):
            raise Failure(
                "invalid_rules", f"{place}: `{misplaced[0]}` goes at the top level, not in an entry"
            )
        fields = {"schema_version": 1} | {field: value for field, value in entry.items() if field != "match"}
        if means_bytes(fields.get("mode")):
            if others := sorted(entry.keys() - {"match", "mode"}):
                raise Failure("invalid_rules", f"{place}: `{others[0]}` cannot apply to a file's bytes")
        elif "mode" in fields:
            check_rules(fields, load_mode(mode_named(fields)), place)
        else:
            _check_for_some_mode(fields, place)


class _Entry(msgspec.Struct):
    """What core reads of one entry of `files`."""

    match: str | list[str]


def _check_for_some_mode(fields: Fields, name: str) -> None:
    """Ask the modes in turn, until each field has been accepted by one of them."""
    try:
        msgspec.convert({key: fields[key] for key in fields.keys() & COMMON_FIELDS} | {"mode": ""}, Rules)
    except msgspec.ValidationError as error:
        raise Failure("invalid_rules", f"{name}: {error}") from error
    unproven = fields.keys() - COMMON_FIELDS
    refusals: dict[str, Failure] = {}
    known = {*COMMON_FIELDS, "files"}
    for mode_name in MODES.names():
        if not unproven:
            return
        try:
            mode = MODES.load(mode_name)
            own = fields_of(mode)
        except Failure:
            # A broken mode is reported where the modes are chosen.
            continue
        known |= own
        if unproven & own:
            try:
                check_rules(share_of(fields, mode), mode, name)
                unproven -= own
            except Failure as failure:
                refusals = dict.fromkeys(own, failure) | refusals
    if unproven - known:
        field = min(unproven - known)
        message = f"{name}: no installed mode has a rule `{field}`{suggestion(field, known)}"
        raise Failure("invalid_rules", message)
    if unproven:
        raise refusals[min(unproven)]


def rules_schema(mode: Plugin) -> dict[str, Any]:
    """The JSON Schema of a mode's rules."""
    with mode.guard():
        schema = msgspec.json.schema(rules_type(mode), schema_hook=_exact_tolerance_schema)
    # The root's own fields go at the top, where editors and people look first.
    root = schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    root["properties"]["mode"] = {"const": mode.name}
    globs = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
    entry = {"type": "object", "required": ["match"], "properties": {"match": globs}}
    beside_any_mode = {remark: {"type": "string"} for remark in _REMARKS}
    root["properties"] = beside_any_mode | {"files": {"type": "array", "items": entry}} | root["properties"]
    schema["$defs"] = {key: value for key, value in schema["$defs"].items() if value is not root}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, **root}


@contextlib.contextmanager
def _as_invalid_rules() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        if failure.code == "io_error":
            raise
        raise Failure("invalid_rules", failure.message, failure.location) from failure


def _exact_tolerance(wanted: type, value: object) -> ExactTolerance:
    if wanted is not ExactTolerance:
        raise NotImplementedError(wanted)
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or value < 0:
        raise ValueError("Expected a number >= 0")
    return ExactTolerance(str(value))


def _exact_tolerance_schema(wanted: type) -> dict[str, Any]:
    if wanted is not ExactTolerance:
        raise NotImplementedError(wanted)
    return {"type": "number", "minimum": 0}


def _explain(message: str, mode: Plugin) -> str:
    """Add the nearest valid name to msgspec's word on an unknown field or choice."""
    pattern = r"(?:Object contains unknown field `(.*?)`|Invalid enum value '(.*?)')(?: - at `\$(.*)`)?"
    match = re.fullmatch(pattern, message, re.DOTALL)
    if not match:
        return message
    field, choice, place = match.groups()
    found = _types_at(rules_type(mode), place or "")
    where = f" at `${place}`" if place else ""
    if field is not None:
        names = [known.encode_name for info in found for known in getattr(info, "fields", ())]
        return f"mode '{mode.name}' has no rule `{field}`{where}{suggestion(field, names)}"
    choices = [str(value) for info in found for value in getattr(info, "values", ())]
    return f"'{choice}' is not allowed{where}{suggestion(choice, choices)}"


def _types_at(root: type, place: str) -> list[Any]:
    """What msgspec expects at a place such as `.arrays[0].match`, with unions opened."""
    found: list[Any] = [msgspec.inspect.type_info(root)]
    # Each step is a field's name, or is empty for an index or a key in brackets.
    for field_name in re.findall(r"\.(\w+)|\[[^\]]*\]", place):
        found = [member for info in found for member in _types_below(info, field_name)]
    return found


def _types_below(info: Any, field_name: str) -> list[Any]:
    """The types that one field of a struct may have, or without a name, the items of a container."""
    if field_name:
        types = {field.encode_name: field.type for field in getattr(info, "fields", ())}
        below = types.get(field_name)
    else:
        below = getattr(info, "item_type", None) or getattr(info, "value_type", None)
    if isinstance(below, msgspec.inspect.Metadata):
        below = below.type
    return list(below.types) if isinstance(below, msgspec.inspect.UnionType) else [below]

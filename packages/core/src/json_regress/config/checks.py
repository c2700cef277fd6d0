"""From the rules as the caller gave them to a mode's checked struct."""

import contextlib
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from json_regress.config.modes import rules_type
from json_regress.config.rules import ExactTolerance, Rules
from json_regress.errors import Failure, suggestion
from json_regress.inputs import Source
from json_regress.jsontext import parse_strict, read_json
from json_regress.plugins.manager import Plugin

MAX_RULES_BYTES = 16 << 20


def read_rules(source: Source) -> dict[str, Any]:
    """Parse a rules file or a dict, without yet asking what its fields mean."""
    with _as_invalid_rules():
        if not source.in_memory and source.size() > MAX_RULES_BYTES:
            raise source.failure("invalid_rules", f"rules may take at most {MAX_RULES_BYTES >> 20} MiB")
        given = parse_strict(read_json(source), source)
    if not isinstance(given, dict):
        raise source.failure("invalid_rules", "rules must be a JSON object")
    return given


def parse_overrides(options: list[str]) -> dict[str, Any]:
    """Read `--rule KEY=VALUE` options. A value that is not JSON is text."""
    overrides: dict[str, Any] = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not key or not equals:
            raise Failure("usage_error", f"--rule takes KEY=VALUE, not '{option}'")
        if key in overrides:
            raise Failure("usage_error", f"--rule sets '{key}' twice")
        overrides[key] = text
        if re.match(r'\s*([\[{"]|(true|false|null|-?[0-9][0-9.eE+-]*)\s*$)', text):
            with _as_invalid_rules():
                source = Source("rules", f"--rule {key}")
                overrides[key] = parse_strict(text.encode(errors="surrogateescape"), source)
    return overrides


def mode_named(given: dict[str, Any]) -> str:
    mode = given.get("mode")
    if not isinstance(mode, str):
        raise Failure("invalid_rules", 'rules need `mode`, as in {"schema_version": 1, "mode": "NAME"}')
    return mode


def check_rules(given: dict[str, Any], plugin: Plugin, name: str) -> Rules:
    """`name` says in a message where the rules came from."""
    with plugin.guard():
        try:
            return msgspec.convert(given, rules_type(plugin), dec_hook=_exact_tolerance)
        except msgspec.ValidationError as error:
            raise Failure("invalid_rules", f"{name}: {_explain(str(error), plugin)}") from error


def rules_schema(plugin: Plugin) -> dict[str, Any]:
    """The JSON Schema of a mode's rules."""
    with plugin.guard():
        schema = msgspec.json.schema(rules_type(plugin), schema_hook=_exact_tolerance_schema)
    # The root's own fields go at the top, where editors and people look first.
    root = schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    root["properties"]["mode"] = {"const": plugin.name}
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


def _explain(message: str, plugin: Plugin) -> str:
    """Add the nearest valid name to msgspec's word on an unknown field or choice."""
    pattern = r"(?:Object contains unknown field `(.*?)`|Invalid enum value '(.*?)')(?: - at `\$(.*)`)?"
    match = re.fullmatch(pattern, message, re.DOTALL)
    if not match:
        return message
    field, choice, place = match.groups()
    found = _types_at(rules_type(plugin), place or "")
    where = f" at `${place}`" if place else ""
    if field is not None:
        names = [known.encode_name for info in found for known in getattr(info, "fields", ())]
        return f"mode '{plugin.name}' has no rule `{field}`{where}{suggestion(field, names)}"
    choices = [str(value) for info in found for value in getattr(info, "values", ())]
    return f"'{choice}' is not allowed{where}{suggestion(choice, choices)}"


def _types_at(root: type, place: str) -> list[Any]:
    """What msgspec expects at a place such as `.arrays[0].match`, with unions opened."""
    found: list[Any] = [msgspec.inspect.type_info(root)]
    for name in re.findall(r"\.(\w+)|\[[^\]]*\]", place):
        if name:
            found = [f.type for info in found for f in getattr(info, "fields", ()) if f.encode_name == name]
        else:
            found = [getattr(info, "item_type", None) or getattr(info, "value_type", None) for info in found]
        found = [getattr(info, "type", info) for info in found]
        found = [member for info in found for member in getattr(info, "types", (info,))]
    return found

"""The rules of mode `values`: those of mode `json`, and those of mode `tensor` for the arrays."""

from typing import Any

import msgspec

from json_regress.plugin import Failure
from json_regress_json.rules import JsonRules
from json_regress_json.values.kernel import load_kernel, restricted_to

_kernel = load_kernel()
if _kernel is None:
    raise Failure("invalid_rules", "rules for arrays need mode 'tensor': install json-regress-mode-tensor")
_ArrayRules = _kernel.call("array_rules", type)


def _check(rules: JsonRules) -> None:
    """Building each mode's own rules from these runs that mode's checks."""
    restricted_to(rules, JsonRules)
    restricted_to(rules, _ArrayRules)


def _default(field: msgspec.structs.FieldInfo) -> object:
    if field.default_factory is msgspec.NODEFAULT:
        return field.default
    return msgspec.field(default_factory=field.default_factory)


ValueRules: Any = msgspec.defstruct(
    "ValueRules",
    [
        (field.name, field.type, _default(field))
        for field in msgspec.structs.fields(_ArrayRules)
        if field.name not in JsonRules.__struct_fields__
    ],
    bases=(JsonRules,),
    module=__name__,
    namespace={
        "__doc__": "JSON rules go by a node's path, and tensor rules by an array's dotted name.",
        "__post_init__": _check,
    },
    frozen=True,
    kw_only=True,
)

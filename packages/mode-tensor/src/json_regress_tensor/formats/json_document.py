"""The one tensor of a JSON document."""

import re

import msgspec

from json_regress.jsontext import REDACTED, check_json, nonfinite, read_data
from json_regress.plugin import Source
from json_regress_tensor.formats.json_tensors import (
    BadTensor,
    BareJsonTensor,
    JsonTensor,
    check_around,
    other_members,
    parse_tensors,
)
from json_regress_tensor.model.tensors import Tensor
from json_regress_tensor.rules import TensorRules

_container: "msgspec.json.Decoder[dict[str, msgspec.Raw] | list[msgspec.Raw]]" = msgspec.json.Decoder(
    dict[str, msgspec.Raw] | list[msgspec.Raw]
)
_tensor = msgspec.json.Decoder(JsonTensor)
_bare_tensor = msgspec.json.Decoder(BareJsonTensor)
_TENSOR_KEYS = set(JsonTensor.__struct_fields__)


def read_json_tensor(source: Source, rules: TensorRules) -> tuple[Tensor, dict[str, str]]:
    """The tensor at the pointer, and the members beside its shape, dtype and data as canonical JSON."""
    text = read_data(source)
    try:
        tensor_text = _at_pointer(text, rules)
        tensor = _decode(tensor_text)
        check_around(text, [tensor], source)
        others = {} if isinstance(tensor, BareJsonTensor) else other_members(tensor_text)
        return parse_tensors([tensor])[0], others
    except BadTensor as bad:
        cause = bad.cause
    except LookupError:
        cause = "the pointer leads nowhere"
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = f"it is not a tensor of shape, dtype and data: {error}"
    check_json(text, source)
    raise source.failure("invalid_input", f"at {rules.pointer or 'the root'}: {cause}", path=rules.pointer)


def holds_tensor(source: Source, rules: TensorRules) -> bool:
    """Whether a JSON file has a tensor's members at the pointer, well formed or not."""
    try:
        members = _container.decode(_at_pointer(read_data(source), rules))
    except (LookupError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return isinstance(members, dict) and members.keys() >= _TENSOR_KEYS


def rewrite_json_tensor(source: Source, rules: TensorRules, hidden: list[str]) -> bytes:
    """A document that holds only the tensor at the pointer, with a placeholder for the `hidden` members."""
    members = msgspec.json.decode(_at_pointer(read_data(source), rules), type=dict[str, msgspec.Raw])
    document: dict[str, object] = {**members, **dict.fromkeys(hidden, REDACTED)}
    # A pointer reads the step "3" alike as a key and as an index, so an object can stand for a list.
    for step in reversed(rules.pointer_steps()):
        document = {step: document}
    return nonfinite.with_words(msgspec.json.encode(document))


def _decode(text: bytes | msgspec.Raw) -> JsonTensor:
    """Nearly every tensor has no other members, and this tells so without a second pass over its data."""
    try:
        return _bare_tensor.decode(text)
    except msgspec.ValidationError:
        return _tensor.decode(text)


def _at_pointer(text: bytes | msgspec.Raw, rules: TensorRules) -> bytes | msgspec.Raw:
    for step in rules.pointer_steps():
        try:
            members = _container.decode(text)
        except msgspec.ValidationError:
            raise LookupError(step) from None
        if isinstance(members, dict):
            text = members[step]
        elif re.fullmatch(r"0|[1-9][0-9]{0,17}", step):
            text = members[int(step)]
        else:
            raise LookupError(step)
    return text

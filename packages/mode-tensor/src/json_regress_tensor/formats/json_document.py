"""The one tensor of a JSON document."""

import re

import msgspec

from json_regress.jsontext import check_json, read_json
from json_regress.plugin import Source
from json_regress_tensor.formats.json_tensors import (
    BadTensor,
    JsonTensor,
    check_around,
    parse_tensors,
)
from json_regress_tensor.model.tensors import Tensor
from json_regress_tensor.rules import TensorRules

_container: "msgspec.json.Decoder[dict[str, msgspec.Raw] | list[msgspec.Raw]]" = msgspec.json.Decoder(
    dict[str, msgspec.Raw] | list[msgspec.Raw]
)
_tensor = msgspec.json.Decoder(JsonTensor)
_TENSOR_KEYS = {"shape", "dtype", "data"}


def read_json_tensor(source: Source, rules: TensorRules) -> Tensor:
    text = read_json(source)
    try:
        tensor = _tensor.decode(_at_pointer(text, rules))
        check_around(text, [tensor], source)
        return parse_tensors([tensor])[0]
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
        members = _container.decode(_at_pointer(read_json(source), rules))
    except (LookupError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return isinstance(members, dict) and members.keys() >= _TENSOR_KEYS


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

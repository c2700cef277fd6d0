"""What a mode that is built on this one imports. Its rules structs are in `rules`, without numpy."""

from json_regress_tensor.calibration import calibrate_names, worst_errors
from json_regress_tensor.details import rounded, spell
from json_regress_tensor.dtypes import Array, is_whole
from json_regress_tensor.formats import is_array
from json_regress_tensor.kernel.measures import Task, measure_rows
from json_regress_tensor.names import Names, natural_order
from json_regress_tensor.pairs import Outcome, Pair, compare_pairs
from json_regress_tensor.readers.json_numbers import parse_numbers
from json_regress_tensor.readers.json_tensors import (
    BadTensor,
    JsonTensor,
    Kind,
    TensorColumn,
    check_around,
    decode_json,
    numbered,
    parse_tensors,
)
from json_regress_tensor.readers.memory import as_array
from json_regress_tensor.readers.safetensors import (
    SAFETENSORS_DTYPES,
    read_safetensors,
    safetensors_data,
    safetensors_header,
)
from json_regress_tensor.rules import Limits
from json_regress_tensor.summary import describe, figure
from json_regress_tensor.tensors import BLOCK, ArrayTensor, Tensor, Unreadable
from json_regress_tensor.view import tensor_charts

__all__ = [
    "BLOCK",
    "SAFETENSORS_DTYPES",
    "Array",
    "ArrayTensor",
    "BadTensor",
    "JsonTensor",
    "Kind",
    "Limits",
    "Names",
    "Outcome",
    "Pair",
    "Task",
    "Tensor",
    "TensorColumn",
    "Unreadable",
    "as_array",
    "calibrate_names",
    "check_around",
    "compare_pairs",
    "decode_json",
    "describe",
    "figure",
    "is_array",
    "is_whole",
    "measure_rows",
    "natural_order",
    "numbered",
    "parse_numbers",
    "parse_tensors",
    "read_safetensors",
    "rounded",
    "safetensors_data",
    "safetensors_header",
    "spell",
    "tensor_charts",
    "worst_errors",
]

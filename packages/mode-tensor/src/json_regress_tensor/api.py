"""What a mode that is built on this one imports. Its rules structs are in `rules`, without numpy."""

from json_regress.values import is_array
from json_regress.values import number_dtype as number_label
from json_regress_tensor.compare.batch import Outcome, Pair, compare_pairs, finding_details
from json_regress_tensor.compare.calibration import Error, calibrate_names, worst_by_name, worst_errors
from json_regress_tensor.compare.findings import rounded, spell
from json_regress_tensor.compare.names import Names
from json_regress_tensor.formats.json_numbers import parse_numbers
from json_regress_tensor.formats.json_tensors import (
    BadTensor,
    BareJsonTensor,
    JsonTensor,
    Kind,
    TensorColumn,
    check_around,
    decode_json,
    other_members,
    parse_tensors,
)
from json_regress_tensor.formats.safetensors import (
    SAFETENSORS_DTYPES,
    read_safetensors,
    safetensors_data,
    safetensors_file,
    safetensors_header,
)
from json_regress_tensor.kernel.elementwise import as_doubles
from json_regress_tensor.kernel.measures import Measures, Task, measure_rows
from json_regress_tensor.model.dtypes import Array, is_whole, label_of
from json_regress_tensor.model.numbering import Numbering
from json_regress_tensor.model.tensors import BLOCK, ArrayTensor, Tensor, Unreadable
from json_regress_tensor.render.charts import tensor_charts
from json_regress_tensor.render.summary import describe, figure, format_distinct, one_line
from json_regress_tensor.rules import Tolerances
from json_regress_tensor.values.arrays import as_array
from json_regress_tensor.values.claims import is_json_tensor

__all__ = [
    "BLOCK",
    "SAFETENSORS_DTYPES",
    "Array",
    "ArrayTensor",
    "BadTensor",
    "BareJsonTensor",
    "Error",
    "JsonTensor",
    "Kind",
    "Measures",
    "Names",
    "Numbering",
    "Outcome",
    "Pair",
    "Task",
    "Tensor",
    "TensorColumn",
    "Tolerances",
    "Unreadable",
    "as_array",
    "as_doubles",
    "calibrate_names",
    "check_around",
    "compare_pairs",
    "decode_json",
    "describe",
    "figure",
    "finding_details",
    "format_distinct",
    "is_array",
    "is_json_tensor",
    "is_whole",
    "label_of",
    "measure_rows",
    "number_label",
    "one_line",
    "other_members",
    "parse_numbers",
    "parse_tensors",
    "read_safetensors",
    "rounded",
    "safetensors_data",
    "safetensors_file",
    "safetensors_header",
    "spell",
    "tensor_charts",
    "worst_by_name",
    "worst_errors",
]

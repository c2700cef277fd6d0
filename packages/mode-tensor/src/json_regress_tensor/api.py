"""What a mode that is built on tensors imports: see "Building a mode on tensors" in `docs/tensor.md`.

The rules structs are in `json_regress_tensor.rules`, which can be imported without numpy.
"""

from json_regress_tensor.compare.batch import Outcome, Pair, compare_pairs, finding_details
from json_regress_tensor.compare.calibration import WorstError, calibrate_names, worst_by_name, worst_errors
from json_regress_tensor.compare.findings import rounded, spell
from json_regress_tensor.compare.names import Names
from json_regress_tensor.compare.renaming import suggest_rename
from json_regress_tensor.kernel.elementwise import errors_of
from json_regress_tensor.kernel.measures import Measures, Task, measure_rows
from json_regress_tensor.kernel.scan import passing_relative
from json_regress_tensor.model.dtypes import Array
from json_regress_tensor.model.tensors import ArrayTensor, Tensor
from json_regress_tensor.render.charts import tensor_charts
from json_regress_tensor.render.summary import (
    describe,
    figure,
    format_distinct,
    one_line,
    upwards,
    what_would_pass,
    where_to_set,
)
from json_regress_tensor.rules import Tolerances
from json_regress_tensor.values.arrays import as_array

__all__ = [
    "Array",
    "ArrayTensor",
    "Measures",
    "Names",
    "Outcome",
    "Pair",
    "Task",
    "Tensor",
    "Tolerances",
    "WorstError",
    "as_array",
    "calibrate_names",
    "compare_pairs",
    "describe",
    "errors_of",
    "figure",
    "finding_details",
    "format_distinct",
    "measure_rows",
    "one_line",
    "passing_relative",
    "rounded",
    "spell",
    "suggest_rename",
    "tensor_charts",
    "upwards",
    "what_would_pass",
    "where_to_set",
    "worst_by_name",
    "worst_errors",
]

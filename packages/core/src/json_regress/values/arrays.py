"""Arrays of any library as nodes, without importing one."""

import sys
from collections.abc import Callable
from numbers import Number
from typing import Any

from json_regress.values.kinds import attributes, is_instance, is_tensor_mark, own_attributes
from json_regress.values.paths import Key
from json_regress.values.tree import Array, Node, Refused, Typed

# What an array of another library may carry beside its values, and `__array__` would drop.
_LABELS = ("unit", "units", "coords", "mask")
_PLAIN_SUBCLASSES = ("memmap", "matrix")
_DTYPE_NAMES: dict[Any, str] = {}


def is_array(value: object) -> bool:
    """Whether it is an array or a tensor of any framework. A table, which has column names, is not."""
    kind = type(value)
    return hasattr(kind, "__array__") and hasattr(value, "dtype") and not hasattr(kind, "keys")


def plain_array(value: Any) -> Array | None:
    """The node for a numpy array of numbers that is of no subclass. None for any other value."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) is not getattr(numpy, "ndarray", None) or value.dtype.kind not in "biufc":
        return None
    return Array(_name(value.dtype), value.shape, value)


def array_node(value: Any, walk: Callable[[object], Node]) -> Node | None:
    """The node for an array, or None if the value is none. `walk` converts elements that are no numbers."""
    try:
        return _array_node(value, walk)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a JAX key, or a nested torch tensor
        return Refused(f"the values of a {type(value).__name__} cannot be read: {error}", value)


def _array_node(value: Any, walk: Callable[[object], Node]) -> Node | None:
    if is_instance(value, "numpy", "ndarray") or is_instance(value, "numpy", "generic"):
        return _numpy(value, walk)
    if is_instance(value, "torch", "Tensor"):
        return _torch(value)
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value):
        return _sparse(value)
    if is_instance(value, "polars", "Series"):
        return _polars(value, walk)
    if is_instance(value, "pyarrow", "Array") or is_instance(value, "pyarrow", "ChunkedArray"):
        if "time64[ns]" in str(value.type):
            return Refused("Python's times end at microseconds: cast time64[ns] to int64", value)
        elements = _keyed(value.to_pylist()) if "map<" in str(value.type) else value.to_pylist()
        return Typed(str(value.type), walk(elements), (len(value),))
    if is_instance(value, "array", "array") or isinstance(value, memoryview):
        view = memoryview(value)
        return Typed(f"buffer of {view.format!r}", walk(value.tolist()), view.shape)
    if is_instance(value, "pandas", "Series"):
        return Refused("a Series has labels: pass its to_dict() or its tolist()", value)
    if is_instance(value, "pandas", "MultiIndex"):
        return Refused("a MultiIndex has named levels: pass a dict of them, or its tolist()", value)
    if not is_array(value):
        return None
    if type(value).__module__.startswith("pandas") and not is_instance(value.dtype, "numpy", "dtype"):
        return _pandas_extension(value, walk)
    return _foreign(value, walk)


def _keyed(value: object) -> object:
    """An Arrow map's entry `("token", 1)` becomes `{"token": 1}`, so that a rule can name it by its key."""
    if type(value) is tuple:
        key, member = value
        return {key: _keyed(member)} if type(key) is str else (key, _keyed(member))
    if type(value) is dict:
        return {key: _keyed(member) for key, member in value.items()}
    return list(map(_keyed, value)) if type(value) is list else value


def _torch(tensor: Any) -> Node:
    """A tensor may keep a part of its value in attributes, as a quantized weight keeps its scales."""
    kind = type(tensor)
    # A DTensor is refused later, with better advice.
    if (vars(tensor) or kind is not sys.modules["torch"].Tensor) and not hasattr(tensor, "full_tensor"):
        beside = [name for name, member in own_attributes(tensor).items() if not is_tensor_mark(name, member)]
        if beside:
            advice = f"pass its as_subclass(torch.Tensor), and its {', '.join(beside)}"
            return Refused(f"a {kind.__name__} holds more than its values: {advice}", tensor)
    return Array(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor)


def _numpy(value: Any, walk: Callable[[object], Node]) -> Node:
    numpy, dtype = sys.modules["numpy"], value.dtype
    if dtype.names:
        return Refused("a structured array has named fields: pass a dict of them", value)
    if type(value) is not numpy.ndarray:
        if isinstance(value, numpy.generic):
            if dtype.kind in "SUMm":
                return walk(_elements(value))
            return Array(_name(dtype), (), numpy.asarray(value), is_scalar=isinstance(value, Number))
        if is_instance(value, "numpy.ma", "MaskedArray"):
            return _masked(value, walk)
        if attributes(value) and type(value).__name__ not in _PLAIN_SUBCLASSES:
            return _more_than_values(value)
        value = numpy.asarray(value)
    if dtype.kind in "OSUTMm":
        return Typed(
            str(dtype.newbyteorder("=") if dtype.kind in "UMm" else dtype),
            walk(_elements(value)),
            value.shape,
        )
    return Array(_name(dtype), value.shape, value)


def _name(dtype: Any) -> str:
    """`dtype.name`, which numpy works out anew each time, and slowly."""
    if dtype not in _DTYPE_NAMES:
        _DTYPE_NAMES[dtype] = dtype.name
    return _DTYPE_NAMES[dtype]


def _elements(array: Any) -> object:
    if array.dtype.kind not in "Mm":
        return array.tolist()
    # As numbers, dates and durations would lose their unit.
    return [_elements(row) for row in array] if array.ndim else str(array)


def _masked(value: Any, walk: Callable[[object], Node]) -> Node:
    """What lies under the mask has no meaning, so it is set to zero."""
    numpy = sys.modules["numpy"]
    mask = numpy.ma.getmaskarray(value)
    if not mask.any():
        return _numpy(value.data, walk)
    data = value.data.copy()
    data[mask] = numpy.zeros((), data.dtype)
    parts = {Key("data", None): _numpy(data, walk), "mask": _numpy(mask, walk)}
    return Typed("masked", parts, value.shape)


def _sparse(value: Any) -> Node:
    """The values that are not zero and their coordinates, in row-major order, whatever the format."""
    entries = value.tocoo(copy=True)
    entries.has_canonical_format = False  # so that the next call sorts them
    entries.sum_duplicates()
    entries.eliminate_zeros()
    coordinates = sys.modules["numpy"].stack(entries.coords, axis=1).astype("int64")
    parts = {
        Key("values", None): Array(_name(value.dtype), entries.data.shape, entries.data),
        "coordinates": Array("int64", coordinates.shape, coordinates),
    }
    return Typed("sparse", parts, tuple(map(int, value.shape)))


def _polars(series: Any, walk: Callable[[object], Node]) -> Node:
    """numpy has no null and no field names, so only a Series of plain numbers becomes an array."""
    polars, dtype = sys.modules["polars"], series.dtype
    flat = series.reshape((-1,)) if dtype == polars.Array and not series.null_count() else series
    is_numeric = flat.dtype.is_integer() or flat.dtype.is_float() or flat.dtype == polars.Boolean
    if is_numeric and not flat.null_count() and "128" not in str(flat.dtype):
        return _numpy(series.to_numpy(), walk)
    # Python's dates and times end at microseconds.
    if "'ns'" in str(dtype) or "Time" in str(dtype):
        series = series.to_physical()
    return Typed(str(dtype), walk(series.to_list()), (len(series),))


def _pandas_extension(value: Any, walk: Callable[[object], Node]) -> Node:
    """An Index or an array of one of pandas' own dtypes, such as `Int64`, which can have missing values."""
    missing = value.isna()
    if value.dtype.kind in "biuf" and not missing.any():
        return _numpy(value.to_numpy(), walk)
    elements = [None if is_missing else element for element, is_missing in zip(value, missing, strict=True)]
    return Typed(repr(value.dtype), walk(elements), value.shape)


def _foreign(value: Any, walk: Callable[[object], Node]) -> Node:
    """An array of JAX, TensorFlow or another library is taken if numpy gets the dtype that it claims."""
    if any(getattr(value, label, None) is not None for label in _LABELS):
        return _more_than_values(value)
    array = value.__array__()
    claimed = str(getattr(value.dtype, "name", getattr(value.dtype, "__name__", value.dtype)))
    if claimed.rpartition(".")[2].lower() != array.dtype.name:
        cause = f"a {type(value).__name__} of {claimed} would become {array.dtype}: convert it yourself"
        return Refused(cause, value)
    return _numpy(array, walk)


def _more_than_values(value: object) -> Refused:
    cause = f"a {type(value).__name__} holds more than its values: pass numpy.asarray() of it, and the rest"
    return Refused(cause, value)

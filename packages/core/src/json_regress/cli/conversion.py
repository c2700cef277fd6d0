"""Sparing Typer the conversion of values that need none.

Newer Typers load pydantic to convert any parameter, even an absent one, and that takes a third of the
start-up. Most values are text, and stay text. Typer still converts and checks every other value.
"""

from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

_CONSTRAINTS = ("parser", "min_length", "max_length", "pattern")
"""The settings of a parameter by which Typer checks or changes text."""


class _Conversion:
    """Stands in for a parameter's converter, which is built only for a value that needs it."""

    def __init__(self, descriptor: Any, build_converter: Callable[[], Any]) -> None:
        self._build_converter = build_converter
        is_free = all(getattr(descriptor.parameter_info, name, None) is None for name in _CONSTRAINTS)
        self._kind: Any = descriptor.validation_annotation if is_free else None

    def coerce(self, value: Any, **context: Any) -> Any:
        choices = get_args(self._kind) if get_origin(self._kind) is Literal else ()
        if value is None or (type(value) is str and (self._kind is str or value in choices)):
            return value
        if self._kind == list[str] and isinstance(value, list | tuple) and set(map(type, value)) <= {str}:
            return list(value)
        return self._build_converter().coerce(value, **context)


def convert_lazily(command: Any) -> None:
    """Apply this to a command's parameters. One from a Typer that converts in another way is left alone."""
    get_parameters = command.get_params

    # Only this method gives `--help` too.
    def get_lazy_parameters(context: Any) -> Any:
        parameters = get_parameters(context)
        for parameter in parameters:
            _make_lazy(parameter)
        return parameters

    command.get_params = get_lazy_parameters


def _make_lazy(parameter: Any) -> None:
    descriptor = getattr(parameter, "type_descriptor", None)
    build = getattr(type(parameter), "get_runtime_param", None)
    if build is not None and hasattr(descriptor, "validation_annotation"):
        parameter.get_runtime_param = lambda: _Conversion(descriptor, lambda: build(parameter))

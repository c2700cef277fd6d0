"""Hears what a model's other methods return, such as `predict` or `encode`, since torch hooks none."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_LIBRARIES = ("torch.", "transformers.", "peft.")
"""Their methods, such as `to`, manage the model. Only `generate` has a result of its own."""
_SCORES = ("scores", "sequences_scores")


@contextlib.contextmanager
def hooked_methods(
    model: "torch.nn.Module", around: Callable[[str, Callable[[], Any]], Any]
) -> Iterator[None]:
    """A block in which each such call goes through `around`, which gets its name and makes the call."""

    def hooked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self is not model:
                return function(self, *args, **kwargs)
            return around(name, lambda: function(self, *args, **kwargs))

        # As a bound method, it goes with a copy of the model.
        return types.MethodType(method, model)

    methods = {name: hooked(name, function) for name, function in _own_methods(model)}
    vars(model).update(methods)
    try:
        yield
    finally:
        for name, method in methods.items():
            if vars(model).get(name) is method:
                del vars(model)[name]


def generated(result: object) -> Iterator[tuple[str, object]]:
    """What `generate` chose, by name. The rest of transformers' result is in the steps already."""
    if not (isinstance(result, Mapping) and "sequences" in result):
        yield "generate", result
        return
    yield "generate", result["sequences"]
    yield from ((f"generate:{key}", result.get(key)) for key in _SCORES)


def _own_methods(model: "torch.nn.Module") -> Iterator[tuple[str, Callable[..., Any]]]:
    kinds = [kind for kind in type(model).__mro__ if not kind.__module__.startswith(_LIBRARIES)]
    names = {name for kind in kinds for name in vars(kind) if not name.startswith("_")}
    for name in {*names, "generate"}.difference(dir(torch.nn.Module), vars(model)):
        if inspect.isfunction(function := inspect.getattr_static(model, name, None)):
            yield name, function

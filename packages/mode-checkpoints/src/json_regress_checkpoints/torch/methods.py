"""Hears what a model's other methods return, such as `predict` or `encode`, since torch hooks none."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch

from json_regress_checkpoints.torch.values import named_leaves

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


def hooked_generator(
    generator: Generator[Any, Any, Any], around: Callable[[Callable[[], Any]], Any]
) -> Generator[Any, Any, Any]:
    """The same generator, but `around` makes the call that gets each of its items, and its return value."""
    has_ended = False

    def resume(how: Callable[[Any], Any], given: object) -> Any:
        nonlocal has_ended
        try:
            return how(given)
        except StopIteration as end:
            has_ended = True
            return end.value

    with contextlib.closing(generator):
        item = around(functools.partial(resume, generator.send, None))
        while not has_ended:
            try:
                following = functools.partial(resume, generator.send, (yield item))
            except Exception as error:
                following = functools.partial(resume, generator.throw, error)
            item = around(following)
        return item


def generated(result: object) -> Iterator[tuple[str, object]]:
    """What `generate` chose, by name. The rest of transformers' result is in the steps already.

    A layer that only one recording has is passed over. So the layer `generate` is always there, and a
    result of several parts also lists their names, which shows a part that was lost.
    """
    tokens, scores = result, None
    if isinstance(result, Mapping) and "sequences" in result:
        tokens, scores = result["sequences"], {key: result.get(key) for key in _SCORES}
    yield "generate", tokens if isinstance(tokens, torch.Tensor) else _names_in(tokens)
    if not isinstance(tokens, torch.Tensor):
        yield "generate:result", tokens
    if scores is not None:
        yield "generate:parts", _names_in(scores)
        yield from ((f"generate:{key}", part) for key, part in scores.items())


def _names_in(value: object) -> str:
    return " ".join(["result", *(name for name, _ in named_leaves(value, ""))])


def _own_methods(model: "torch.nn.Module") -> Iterator[tuple[str, Callable[..., Any]]]:
    kinds = [kind for kind in type(model).__mro__ if not kind.__module__.startswith(_LIBRARIES)]
    names = {name for kind in kinds for name in vars(kind) if not name.startswith("_")}
    for name in {*names, "generate"}.difference(dir(torch.nn.Module), vars(model)):
        if inspect.isfunction(function := inspect.getattr_static(model, name, None)):
            yield name, function

"""Hears what a model's other methods return, such as `predict` or `encode`, since torch hooks none."""

import contextlib
import functools
import inspect
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping
from typing import Any

import torch

from json_regress_checkpoints.torch.values import named_leaves

_SCORES = ("scores", "sequences_scores")


@contextlib.contextmanager
def hooked_methods(
    model: "torch.nn.Module", around: Callable[[str, Callable[[], Any]], Any]
) -> Iterator[None]:
    """A block in which each such call goes through `around`, which gets its name and makes the call."""

    def hooked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self is not model:
                return function(self, *args, **kwargs)
            return around(name, lambda: function(self, *args, **kwargs))

        # As a bound method, it goes with a copy of the model.
        return types.MethodType(_disguised(method, function), model)

    functions = dict(_own_methods(model)) | dict(_forwarded_methods(model))
    methods = {name: hooked(name, function) for name, function in functions.items()}
    vars(model).update(methods)
    try:
        yield
    finally:
        for name, method in methods.items():
            if vars(model).get(name) is method:
                del vars(model)[name]


def has_own_call(model: "torch.nn.Module") -> bool:
    """Whether its class has a `__call__` around torch's, which may go on with what `forward` returned."""
    return "__call__" in _defined_outside_torch(model)


def call_again(model: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Repeat a call that a hook saw. A `__call__` of the model's own has prepared these arguments already."""
    return torch.nn.Module.__call__(model, *args, **kwargs) if has_own_call(model) else model(*args, **kwargs)


@contextlib.contextmanager
def hooked_call(model: "torch.nn.Module", note: Callable[[Any], None]) -> Iterator[None]:
    """A block in which `note` gets each result of the model's `__call__`, which Python finds in the class."""
    kind: Any = type(model)
    own, function = vars(kind).get("__call__"), kind.__call__
    models = [model]

    @functools.wraps(function)
    def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        result = function(self, *args, **kwargs)
        if not torch.compiler.is_compiling() and models and self is models[0]:
            note(result)
        return result

    kind.__call__ = call
    try:
        yield
    finally:
        models.clear()  # A recording that began later may hold this function, and put it back.
        if vars(kind).get("__call__") is call:
            del kind.__call__
            if own is not None:
                kind.__call__ = own


@contextlib.contextmanager
def replaced_forward(model: "torch.nn.Module", forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(model).get("forward")
    vars(model)["forward"] = forward
    try:
        yield
    finally:
        del vars(model)["forward"]
        if own is not None:
            vars(model)["forward"] = own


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


async def hooked_async_generator(
    generator: AsyncGenerator[Any, Any], around: Callable[[Awaitable[Any]], Awaitable[Any]]
) -> AsyncGenerator[Any, Any]:
    """The same generator, but `around` awaits each of its items."""
    async with contextlib.aclosing(generator):
        following: Awaitable[Any] = generator.asend(None)
        with contextlib.suppress(StopAsyncIteration):
            while True:
                item = await around(following)
                try:
                    following = generator.asend((yield item))
                except Exception as error:
                    following = generator.athrow(error)


def generated(result: object) -> Iterator[tuple[str, object]]:
    """What `generate` chose, by name. The rest of transformers' result is in the steps already.

    The layer `generate` is always there, so that a comparison knows that both runs generated.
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
    members = _defined_outside_torch(model)
    for name in set(members).difference(dir(torch.nn.Module), vars(model)):
        if not name.startswith("__") and inspect.isfunction(members[name]):
            yield name, members[name]


def _forwarded_methods(model: "torch.nn.Module") -> Iterator[tuple[str, Callable[..., Any]]]:
    """The methods of inner modules that a wrapper's `__getattr__` offers as its own, as PEFT's does."""
    if type(model).__getattr__ is torch.nn.Module.__getattr__:
        return
    one_of_each_class = {type(module): module for module in model.modules()}.values()
    functions = dict(pair for module in one_of_each_class for pair in _own_methods(module))
    for name in set(functions).difference(dir(type(model)), vars(model)):
        method = None
        with contextlib.suppress(Exception):  # A wrapper may refuse a name with any error.
            method = getattr(model, name)
        if inspect.ismethod(method) or inspect.isfunction(method):  # It may put a function around it.
            yield name, _forwarding(name, getattr(method, "__func__", functions[name]))


def _forwarding(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A method for the wrapper that asks its `__getattr__` at each call, so a copy gets its own module's."""

    def method(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper.__getattr__(name)(*args, **kwargs)

    return _disguised(method, function)


def _disguised(method: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`method` with the name and the signature of `function`, and `async` if that is."""

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await method(*args, **kwargs)

    return functools.wraps(function)(coroutine if inspect.iscoroutinefunction(function) else method)


def _defined_outside_torch(model: "torch.nn.Module") -> dict[str, Any]:
    """The members of the model's class. Torch's own methods, such as `to`, only manage a model."""
    found = {
        name: (kind, member) for kind in type(model).__mro__[::-1] for name, member in vars(kind).items()
    }
    return {
        name: member for name, (kind, member) in found.items() if not kind.__module__.startswith("torch.")
    }

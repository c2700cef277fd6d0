"""Puts hooks on a model's other methods, such as `predict` or `encode`, since torch has none for them."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping
from typing import Any

import torch

from json_regress_checkpoints.torch.models import is_compiled, is_compiled_in_place
from json_regress_checkpoints.torch.values import named_leaves

_SCORES = ("scores", "sequences_scores")

_outlived: "weakref.WeakKeyDictionary[Callable[..., Any], object]" = weakref.WeakKeyDictionary()
"""What each replacement had replaced, if another lay over it when its block ended."""


@contextlib.contextmanager
def hooked_methods(
    model: "torch.nn.Module", around: Callable[[str, Callable[[], Any], bool], Any]
) -> Iterator[None]:
    """A block in which each call of one of the model's methods goes through `around`.

    That gets the method's name, a function that makes the call, and whether the method is compiled.
    """

    def call(name: str, self: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self is not model:
            return function(*args, **kwargs)
        return around(name, functools.partial(function, *args, **kwargs), is_compiled(function))

    methods = dict(_own_methods(model)) | dict(_forwarded_methods(model))
    with contextlib.ExitStack() as replacements:
        for name, method in methods.items():
            # A copy of the model gets a copy of these arguments, and so calls its own method.
            hooked = functools.partial(_as_async_as(method, call), name, model, method)
            replacements.enter_context(replaced(model, name, functools.update_wrapper(hooked, method)))
        yield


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
def hooked_entries(
    module: "torch.nn.Module", around: Callable[..., Any], *, with_call: bool = True
) -> Iterator[None]:
    """A block in which the module's `forward`, and its call with all its hooks, go through `around`.

    That gets the module, the function that it must call, and the arguments.
    """
    names = ["forward"]
    if with_call:
        names.append("_compiled_call_impl" if is_compiled_in_place(module) else "_call_impl")
    with contextlib.ExitStack() as replacements:
        for name in names:
            function = getattr(module, name)
            hooked = functools.update_wrapper(functools.partial(around, module, function), function)
            replacements.enter_context(replaced(module, name, hooked))
        yield


@contextlib.contextmanager
def replaced(module: "torch.nn.Module", name: str, function: Callable[..., Any]) -> Iterator[None]:
    """A block in which the module has this attribute. Such blocks may end in any order."""
    members = vars(module)
    own, members[name] = members.get(name), function
    try:
        yield
    finally:
        while isinstance(own, functools.partial) and own in _outlived:
            own = _outlived.pop(own)
        if members.get(name) is not function:
            _outlived[function] = own
        elif own is None:
            del members[name]
        else:
            members[name] = own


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
    """Those of its class, as the instance has them, and any others that were bound to the instance."""
    names = {name for name, member in _defined_outside_torch(model).items() if inspect.isfunction(member)}
    names.update(name for name, v in vars(model).items() if inspect.ismethod(v) and v.__self__ is model)
    for name in names.difference(dir(torch.nn.Module)):
        if not name.startswith("__") and _is_method(method := getattr(model, name)):
            yield name, method


def _forwarded_methods(model: "torch.nn.Module") -> Iterator[tuple[str, Callable[..., Any]]]:
    """The methods of inner modules that a wrapper's `__getattr__` offers as its own, as PEFT's does."""
    if type(model).__getattr__ is torch.nn.Module.__getattr__:
        return
    one_of_each_class = {type(module): module for module in model.modules()}.values()
    names = {name for module in one_of_each_class for name, _ in _own_methods(module)}
    for name in names.difference(dir(type(model))):
        method: Any = None
        with contextlib.suppress(Exception):  # A wrapper may refuse a name with any error.
            method = getattr(model, name)
        if _is_method(method):
            yield name, method if name in vars(model) else _forwarding(model, name, method)


def _forwarding(wrapper: "torch.nn.Module", name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Asks the wrapper's `__getattr__` at each call, since the inner module may get another method."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__(name)(*args, **kwargs)

    return functools.update_wrapper(functools.partial(_as_async_as(method, call), wrapper), method)


def _is_method(value: object) -> bool:
    return callable(value) and not isinstance(value, torch.nn.Module)


def _as_async_as(method: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made `async` if `method` is, since servers look at that to know how to call it."""

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    return coroutine if inspect.iscoroutinefunction(method) else function


def _defined_outside_torch(model: "torch.nn.Module") -> dict[str, Any]:
    """The members of the model's class. Torch's own methods, such as `to`, only manage a model."""
    found = {
        name: (kind, member) for kind in type(model).__mro__[::-1] for name, member in vars(kind).items()
    }
    return {
        name: member for name, (kind, member) in found.items() if not kind.__module__.startswith("torch.")
    }

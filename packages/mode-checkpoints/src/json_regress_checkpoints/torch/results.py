"""Decides which results of a model's methods are recorded: those of an outermost call that ran the model.

    model.predict(x)        calls `model(x)`, or any module     recorded
      self.postprocess(y)   is called by another method         shows in the result of `predict`
    model.num_parameters()  runs no module                      not recorded

To tell that a method ran the model, every call of a module is counted.
"""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from json_regress.values import is_array
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.recorder import Recorder
from json_regress_checkpoints.torch.methods import (
    has_own_call,
    hooked_async_generator,
    hooked_call,
    hooked_entries,
    hooked_generator,
    hooked_methods,
)
from json_regress_checkpoints.torch.values import named_leaves


class _Capture(Protocol):
    """The part of `capture.Capture` that is used here."""

    @property
    def is_busy(self) -> bool: ...
    def begin_method(self) -> None: ...
    def add_result(
        self, method: str, result: object, *, has_own_step: bool, is_item: bool = False
    ) -> None: ...


class MethodResults:
    """Hands the results of a model's methods to its `Capture`, which says when each step begins and ends."""

    def __init__(
        self, capture: _Capture, model: "torch.nn.Module", recorder: Recorder, has_compiled_parts: bool
    ) -> None:
        self._capture = capture  # It comes first, so that a copy of a hooked module is refused at once.
        self._model = model
        self._recorder = recorder
        self.in_method = False
        self._is_attached = False
        self._calls = 0
        """How often the model or any of its modules has run."""
        self._has_compiled_parts = has_compiled_parts
        self._counters = contextlib.ExitStack()
        """Takes off what `_counting_compiled_calls` put on."""
        self._running_methods = 0
        self._has_own_call = has_own_call(model)
        self._output: list[tuple[str, str]] | None = None
        """What the present call's `forward` returned, if the model has a `__call__` of its own."""

    @contextlib.contextmanager
    def attached(self, unrecorded: "Iterable[torch.nn.Module]") -> Iterator[None]:
        """Keep the methods hooked for the length of the block. The capture counts the recorded modules."""
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(hooked_methods(self._model, self._call_method))
            if self._has_own_call:
                hooks.enter_context(hooked_call(self._model, self._after_own_call))
            for module in unrecorded:
                hooks.enter_context(module.register_forward_hook(self.count_call))
            hooks.enter_context(self._counters)
            self._is_attached = True
            try:
                yield
            finally:
                self._is_attached = False  # A generator may outlive the block.

    def count_call(self, *_: object) -> None:
        self._calls += 1

    def begin_step(self) -> None:
        self.count_call()
        self._counters.close()

    def end_step(self, output: object) -> None:
        self._output = _contents(output) if self._has_own_call else None

    def _call_method(self, name: str, call: Callable[[], Any], is_compiled: bool) -> Any:
        """Make the call, and record its result or all that it then yields."""
        calls_before, checkpoints_before = self._calls, self._recorder.checkpoints

        def add(result: Any, is_item: bool) -> Any:
            is_to_come = (
                inspect.isgenerator(result) or inspect.iscoroutine(result) or inspect.isasyncgen(result)
            )
            # Code that was compiled earlier skips our hooks, so it is taken to have run the model.
            has_run = (is_compiled or self._calls > calls_before) and self._is_attached
            if has_run and result is not self._model and not is_to_come:
                has_own_step = self._recorder.checkpoints > checkpoints_before
                self._capture.add_result(name, result, has_own_step=has_own_step, is_item=is_item)
            return result

        def run(part: Callable[[], Any], is_item: bool) -> Any:
            if self.in_method or self._capture.is_busy:
                return part()
            self.in_method = True
            self._capture.begin_method()
            try:
                with contextlib.nullcontext() if is_compiled else self._counting_compiled_calls():
                    result = part()
            finally:
                self.in_method = False
            return add(result, is_item)

        async def run_async(part: Awaitable[Any]) -> Any:
            # Other tasks run while it waits, so a method that they call is not taken to be within it.
            with self._counting_compiled_calls():
                result = await part
            return add(result, is_item=True)

        result = run(call, is_item=False)
        if inspect.isgenerator(result):
            return hooked_generator(result, lambda resume: run(resume, is_item=True))
        if inspect.iscoroutine(result):
            return run_async(result)
        if inspect.isasyncgen(result):
            return hooked_async_generator(result, run_async)
        return result

    @contextlib.contextmanager
    def _counting_compiled_calls(self) -> Iterator[None]:
        """Count the first call of any module in the block, if some are compiled and so have no hooks.

        A method may call those directly. The counters go at that call, before compiled code can meet them.
        """
        if self._has_compiled_parts and self._is_attached:
            for module in self._model.modules():
                self._counters.enter_context(hooked_entries(module, self._first_call))
        self._running_methods += 1
        try:
            yield
        finally:
            self._running_methods -= 1
            if not self._running_methods:
                self._counters.close()

    def _first_call(self, _module: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.count_call()
        if not torch.compiler.is_compiling():
            self._counters.close()
        return function(*args, **kwargs)

    def _after_own_call(self, result: object) -> None:
        """Record what the model's own `__call__` returned, unless it only passed on the step's output."""
        if not self._capture.is_busy and _contents(result) != self._output:
            has_own_step = self._output is not None and self._recorder.checkpoints > 0
            self._capture.add_result("__call__", result, has_own_step=has_own_step)
        self._output = None


def _contents(value: object) -> list[tuple[str, str]]:
    """A form in which two results are equal if the same would be recorded of them."""
    return [(name, digest(leaf) if is_array(leaf) else repr(leaf)) for name, leaf in named_leaves(value, "")]

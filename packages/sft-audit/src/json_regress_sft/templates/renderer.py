"""Renders conversations through a chat template, which is untrusted code, in the `sandbox` process."""

import contextlib
import datetime
import os
import pickle
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

_FRAME = struct.Struct("<?Q")
"""As in `sandbox`, which only its own process imports."""
_CLOCK_ALLOWANCE = 12


class Rendering(NamedTuple):
    text: str = ""
    error: str | None = None
    """What the template raised, in place of a text."""


class TemplateStopped(Exception):
    """The sandbox ended while it was rendering the conversation at `index`."""

    def __init__(self, cause: str, index: int) -> None:
        super().__init__(cause)
        self.index = index


class Renderer:
    """One sandbox process, which is started for the first conversation.

    Each conversation gets `seconds` of processor time, so that a busy machine does not change the
    result. `today` is the day that the template is told.

        with Renderer({"default": "{{ messages[0].content }}"}, datetime.datetime.now(), 5) as renderer:
            [rendering] = renderer.render([{"messages": [{"content": "Hi"}], "tools": None}])
    """

    def __init__(self, templates: Mapping[str, str], today: datetime.datetime, seconds: int) -> None:
        self._settings = dict(templates), today, seconds
        self._seconds = seconds
        self._cleanup = contextlib.ExitStack()
        self._process: Any = None

    def render(self, cases: Sequence[Mapping[str, Any] | None]) -> list[Rendering]:
        """A rendering for each set of the template's variables. Raises `TemplateStopped`.

        For None it is a JSON list of the texts that the blocks of the templates' source write.
        """
        if not cases:
            return []
        request = pickle.dumps(cases)
        if self._process is None:
            self._start()
            request = pickle.dumps(self._settings) + request
        # If the sandbox has ended, reading from it says so.
        with contextlib.suppress(OSError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        with self._deadline():
            return [self._receive(index) for index in range(len(cases))]

    def _start(self) -> None:
        # A new program, never a fork of this one, which may have threads.
        command = [sys.executable, "-P", os.fspath(Path(__file__).with_name("sandbox.py"))]
        self._errors = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
        )
        self._cleanup.enter_context(contextlib.suppress(BrokenPipeError))
        self._cleanup.enter_context(self._process)
        self._cleanup.callback(self._process.kill)

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        """Windows cannot limit processor time, so there the clock limits each batch."""
        timer = threading.Timer(self._seconds * _CLOCK_ALLOWANCE, self._process.kill)
        if not hasattr(signal, "setitimer"):
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _receive(self, index: int) -> Rendering:
        frame = self._process.stdout.read(_FRAME.size)
        if len(frame) == _FRAME.size:
            failed, size = _FRAME.unpack(frame)
            data = self._process.stdout.read(size)
            if len(data) == size:
                return Rendering(error=data.decode()) if failed else Rendering(data.decode())
        self._process.wait()
        self._errors.seek(0)
        if said := self._errors.read().decode(errors="replace").strip():
            raise TemplateStopped(f"the chat template could not be run: {said.splitlines()[-1]}", index)
        raise TemplateStopped(f"the chat template did not finish in {self._seconds} seconds", index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

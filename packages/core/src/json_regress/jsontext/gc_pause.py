"""Pausing the garbage collector, which would otherwise take most of the time of a large decode."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    """Decoded JSON has no cycles, so there is nothing for the collector to find in it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

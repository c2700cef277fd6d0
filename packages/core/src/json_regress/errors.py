"""The one exception that ends a run with exit code 2, and how any other exception becomes it."""

from collections.abc import Iterable
from typing import Any

ErrorCode = str
"""Why there is no verdict. Core has `usage_error`, `io_error`, `invalid_rules`, `invalid_json`,
`invalid_input`, `invalid_replay`, `replay_drift`, `plugin_error` and `internal_error`.
A mode may add its own."""


class Failure(Exception):
    """No verdict can be given.

    The message names the file, the place and the cause. `location` and `details` go into the
    report, where replay holds them to their recorded values: keep file paths in the message.

        raise Failure("invalid_input", "scores.csv: row 7 has 3 cells, not 4", {"row": 7})
    """

    def __init__(
        self,
        code: ErrorCode,
        message: str,
        location: dict[str, Any] | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        # Passing every argument on lets a failure be pickled back from a worker.
        super().__init__(code, message, location, details)
        self.code = code
        self.message = message
        self.location = location or {}
        self.details = details or {}

    def __str__(self) -> str:
        return self.message


def as_failure(error: BaseException, plugin: str | None = None) -> Failure:
    """The `Failure` that reports `error`. `plugin` names the plugin that was running, if one was.

    For example, `as_failure(FileNotFoundError(2, "No such file", "a.json"))` has the code `io_error`.
    """
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        return Failure("io_error", f"{error.filename}: {cause}" if error.filename else cause)
    if isinstance(error, KeyboardInterrupt):
        return Failure("internal_error", "interrupted before the work was finished")
    if isinstance(error, MemoryError):
        return Failure("internal_error", "ran out of memory")
    cause = f"{type(error).__name__}: {error}"
    if plugin is not None:
        return Failure("plugin_error", f"the plugin '{plugin}' failed with {cause}")
    return Failure("internal_error", cause)


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """The end of a sentence that rejects `wrong`: a valid name if one is close, and all of them."""
    import difflib

    names = sorted(valid)
    if not names:
        return "."
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(wrong[:100].lower(), by_lower_case, n=1, cutoff=0.7)
    if not close:
        return f"; the choices are {', '.join(names)}."
    return f"; the nearest is '{by_lower_case[close[0]]}' (of {', '.join(names)})."

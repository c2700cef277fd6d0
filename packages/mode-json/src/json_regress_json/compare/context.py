"""What all the walks of one comparison share: its inputs, and the limits on its work."""

import functools
import re
import time
from typing import Any

from json_regress.plugin import Failure, Source
from json_regress_json.compare.leaves import NO_LEAVES, Leaves
from json_regress_json.rules import MatcherRule

BASE_STEPS = 20_000_000
"""A step is about what it takes to compare one number of a candidate for an unordered element."""
STEPS_PER_BYTE = 4

PATTERN_SECONDS = 2.0
"""The processor time that the patterns of matchers may take, beyond an allowance for each value."""
_SECONDS_PER_VALUE = 5e-5
_SECONDS_PER_CHARACTER = 1e-6


class OutOfWork(Exception):
    """The search for a pairing of unordered elements is past its limit."""


class Context:
    def __init__(
        self, sources: tuple[Source, Source], input_bytes: int, leaves: Leaves = NO_LEAVES, cores: int = 1
    ) -> None:
        self.sources = sources
        self.leaves = leaves
        self.cores = cores
        """How many checks of one long array `all_hold` may run at once."""
        self.used_paths: set[str] = set()
        """Of the rules that a walk has seen select something."""
        self._steps_left = BASE_STEPS + STEPS_PER_BYTE * input_bytes
        self._seconds_left = PATTERN_SECONDS

    def spend(self, steps: int) -> None:
        """Pairing is counted, not timed, so the same inputs meet the limit on every machine or on none."""
        self._steps_left -= steps
        if self._steps_left < 0:
            raise OutOfWork

    def fits_pattern(self, rule: MatcherRule, text: str) -> bool:
        """Whether the rule's pattern, if it has one, matches all of `text`.

        A pattern such as `(a|aa)+` can take years to refuse a short string. All values share one
        allowance of time, so that many slow ones cannot add up to a hang either.
        """
        if rule.pattern is None:
            return True
        expression = _compiled(rule.pattern)
        self._seconds_left += _SECONDS_PER_VALUE + _SECONDS_PER_CHARACTER * len(text)
        started = time.thread_time()
        try:
            # To `regex`, a negative timeout means none.
            return expression.fullmatch(text, timeout=max(self._seconds_left, 1e-3)) is not None
        except (TimeoutError, MemoryError):
            message = (
                f"matchers: the pattern {rule.pattern!r} takes too long on the values at {rule.path!r}; "
                "a repeat inside a repeat, as in (a+)+, tries every way to split the text, so rewrite it"
            )
            raise Failure("invalid_rules", message) from None
        finally:
            self._seconds_left -= time.thread_time() - started


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> Any:
    """Patterns are written for `re`, but only `regex` can stop a match that is under way."""
    import regex

    # What is literal text to `re` must not become `regex`'s fuzzy match `{e}` or its class `[:alpha:]`.
    escaped = re.sub(
        r"(\\N\{[^}]*\}|\\.)|(\{(?!\d*,?\d*\})|(?<=\[):)",
        lambda found: found[1] or "\\" + found[2],
        pattern,
        flags=re.DOTALL,
    )
    return regex.compile(escaped, regex.VERSION0)

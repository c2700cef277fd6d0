"""The rules that go by a tensor's name: which are left out, and which tolerances each one gets."""

import fnmatch
import glob
import re
from collections.abc import Callable

from json_regress.plugin import Failure
from json_regress_tensor.model.dtypes import is_whole
from json_regress_tensor.rules import NumericRules, Override, Tolerances

_EXACT = Tolerances()
_WILDCARD = re.compile(r"[*?\[]")
_CHARACTER_CLASS = re.compile(r"\[(!?+\]?+[^\]]*)\]")
_ESCAPE = re.compile(r"\[([*?\[])\]")


class Names:
    def __init__(self, rules: NumericRules) -> None:
        self._default = rules.limits()
        self._ignored = set(rules.ignore)
        self._ignored_glob = _matcher(*filter(_WILDCARD.search, rules.ignore))
        self._exact: dict[str, Override] = {}
        self._globs = []
        for override in rules.overrides:
            # A name with its wildcards escaped, as `calibrate` writes it, is an exact name too.
            name = _ESCAPE.sub(r"\1", override.match)
            if glob.escape(name) == override.match:
                self._exact[name] = override
            else:
                self._globs.append((_literal_length(override.match), _matcher(override.match), override))
        self._exact |= {override.match: override for override in rules.overrides}
        self._chosen: dict[str, tuple[Tolerances, bool]] = {}

    def ignores(self, name: str) -> bool:
        return name in self._ignored or self._ignored_glob(name) is not None

    def limits(self, name: str, dtype: str, *, alone: bool = False) -> Tolerances:
        """The tolerances for a tensor.

        Unless it is `alone` in its input, one of whole numbers stays exact until an override names it,
        so that a tolerance meant for activations cannot pass a wrong token id.
        """
        limits, is_named = self._choose(name) if self._exact else (self._default, False)
        return limits if alone or is_named or not is_whole(dtype) else _EXACT

    def _choose(self, name: str) -> tuple[Tolerances, bool]:
        if name not in self._chosen:
            if name in self._exact:
                self._chosen[name] = self._exact[name].limits(), True
            else:
                self._chosen[name] = self._best_glob(name)
        return self._chosen[name]

    def _best_glob(self, name: str) -> tuple[Tolerances, bool]:
        matching = [(length, override) for length, matches, override in self._globs if matches(name)]
        if not matching:
            return self._default, False
        longest = max(length for length, _ in matching)
        first, *others = sorted((o for length, o in matching if length == longest), key=_pattern)
        for other in others:
            if other.limits() != first.limits():
                raise Failure(
                    "invalid_rules",
                    f"overrides: {first.match!r} and {other.match!r} fit {name!r} equally well and differ; "
                    "make one longer, or add the exact name",
                )
        return first.limits(), longest > 0


def _pattern(override: Override) -> str:
    return override.match


def _matcher(*globs: str) -> Callable[[str], object]:
    """Gives None for a name that matches none of the globs."""
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)").match


def _literal_length(pattern: str) -> int:
    """How many characters a glob spells out. A class of one, such as `[*]`, is an escape."""
    plain = _CHARACTER_CLASS.sub(lambda found: "_" * (len(found[1]) == 1), pattern)
    return len(plain) - plain.count("*") - plain.count("?")

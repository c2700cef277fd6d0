"""The rules that go by name: `rename`, `ignore` and `overrides`, for tensors, layers and fields alike.

With `absolute=1e-5`, `ignore=["*.inv_freq"]`, and the overrides `h.*` and `h.*.attn.*`:

    rope.inv_freq       is ignored
    h.0.attn.weight     gets the tolerances of `h.*.attn.*`, which spells out more characters than `h.*`
    logits              gets `absolute=1e-5`
    input_ids           is exact, because it holds integers and no override names it
    param_groups.0.lr   is exact, because it is an optimizer's setting and no override names it
"""

import fnmatch
import glob
import math
import re
from collections.abc import Collection, Iterable

from json_regress.plugin import Failure, UnusedRule
from json_regress_tensor.compare.renaming import Renamer
from json_regress_tensor.model.dtypes import is_floating
from json_regress_tensor.rules import NamedRules, NumericRules, Tolerances

_EXACT = Tolerances()
_CHARACTER_CLASS = re.compile(r"\[(!?+\]?+[^\]]*)\]")
_ESCAPE = re.compile(r"\[([*?\[])\]")
OPTIMIZER_SETTING = re.compile(r"(?<![^./])(?:param_groups|base_lrs|_last_lr)(?![^./])")
"""Where torch keeps an optimizer's settings, and a scheduler's copies of its learning rates."""
_WORD = re.compile(r"[^\W\d]\w*")


class _Patterns:
    """The entries of one rule. Each is a name or a glob, and thousands of names cost one look-up."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._by_name: dict[str, str] = {}
        self._globs: list[tuple[str, int, re.Pattern[str]]] = []
        for pattern in patterns:
            self._by_name[pattern] = pattern
            # A name with its wildcards escaped, as `calibrate` writes it, is an exact name too.
            name = _ESCAPE.sub(r"\1", pattern)
            if glob.escape(name) == pattern:
                self._by_name.setdefault(name, pattern)
            else:
                self._globs.append(
                    (pattern, _literal_length(pattern), re.compile(fnmatch.translate(pattern)))
                )
        self._any_glob = re.compile("|".join(regex.pattern for _, _, regex in self._globs) or "(?!)")

    def selects(self, name: str) -> bool:
        return name in self._by_name or self._any_glob.match(name) is not None

    def unused(self, names: Collection[str]) -> list[str]:
        """The entries that select none of the names."""
        used = {self._by_name[name] for name in names if name in self._by_name}
        used.update(pattern for pattern, _, regex in self._globs if any(map(regex.match, names)))
        return [pattern for pattern in dict.fromkeys(self._by_name.values()) if pattern not in used]

    def matching(self, name: str) -> dict[str, float]:
        """Each entry that selects the name, and how closely: by the characters that it spells out."""
        if name in self._by_name:
            return {self._by_name[name]: math.inf}
        return {pattern: length for pattern, length, regex in self._globs if regex.match(name)}


class Names:
    """What the rules say about each name.

    >>> names = Names(TensorRules(schema_version=1, mode="tensor", absolute=0.5, ignore=("*.bias",)))
    >>> names.ignores("h.0.bias"), str(names.tolerances("h.0.weight", "float32"))
    (True, 'absolute 0.5')
    """

    def __init__(self, rules: NumericRules) -> None:
        self._renamer = Renamer(rules.rename if isinstance(rules, NamedRules) else {})
        self._ignored = _Patterns(rules.ignore)
        self._default = rules.tolerances()
        self._overrides = {override.match: override.tolerances() for override in rules.overrides}
        self._overridden = _Patterns(self._overrides)

    def renamed(self, actual_name: str) -> str:
        """The name in `expected` with which a name in `actual` pairs."""
        return self._renamer.renamed(actual_name)

    def unused(self, names: Collection[str], actual_names: Collection[str] = ()) -> list[UnusedRule]:
        """The overrides and renames that selected nothing, for the statistics' `unused_rules`.

        Args:
            names: Those of both sides after renaming, which overrides go by.
            actual_names: Those of `actual` before renaming.
        """
        overrides = self._overridden.unused(names) if self._overrides else []
        unused = [UnusedRule("overrides", entry) for entry in overrides]
        return unused + [UnusedRule("rename", entry) for entry in self._renamer.unused(actual_names)]

    def ignores(self, name: str) -> bool:
        return self._ignored.selects(name)

    def is_overridden(self, name: str) -> bool:
        return self._overridden.selects(name)

    def tolerances(self, name: str, dtype: str, *, alone: bool = False) -> Tolerances:
        """The tolerances for the tensor of this name and dtype label.

        A tolerance meant for activations must not pass a wrong token id or learning rate. So a tensor that
        is not floating, unless it is `alone` in its input, and an optimizer's `param_groups` stay exact
        until an override names them.
        """
        # Few names hold either word, and looking for those is much quicker than the search.
        setting = ("param_groups" in name or "_lr" in name) and OPTIMIZER_SETTING.search(name)
        matching = self._overridden.matching(name) if self._overrides else {}
        if setting:
            matching = {
                pattern: rank for pattern, rank in matching.items() if _names_setting(pattern, setting)
            }
        tolerances, rank = self._closest(matching, name) if matching else (self._default, 0)
        if rank or (not setting and (alone or is_floating(dtype))):
            return tolerances
        return _EXACT

    def _closest(self, matching: dict[str, float], name: str) -> tuple[Tolerances, float]:
        best = max(matching.values())
        first, *others = sorted(pattern for pattern, rank in matching.items() if rank == best)
        for other in others:
            if self._overrides[other] != self._overrides[first]:
                raise Failure(
                    "invalid_rules",
                    f"overrides: {first!r} and {other!r} fit {name!r} equally well and differ; "
                    "make one longer, or add the exact name",
                )
        return self._overrides[first], best


def _names_setting(pattern: str, setting: re.Match[str]) -> bool:
    """Whether a pattern spells `param_groups` or a key below it. `optimizer.*` is meant for the tensors."""
    return not set(_WORD.findall(pattern)).isdisjoint(_WORD.findall(setting.string, setting.start()))


def _literal_length(pattern: str) -> int:
    """How many characters a glob spells out. A class of one, such as `[*]`, is an escape."""
    plain = _CHARACTER_CLASS.sub(lambda found: "_" if len(found[1]) == 1 else "", pattern)
    return len(plain) - plain.count("*") - plain.count("?")

"""The rules that go by name, such as `rename`, `ignore` and `overrides`, for tensors, layers and fields.

With `absolute=1e-5`, `ignore=["*.inv_freq"]`, and the overrides `h.*` and `h.*.attn.*`:

    rope.inv_freq       is ignored
    h.0.attn.weight     gets the tolerances of `h.*.attn.*`, which spells out more characters than `h.*`
    logits              gets `absolute=1e-5`
    input_ids           is exact, because it holds integers and no override names it
    param_groups.0.lr   is exact, because it is an optimizer's setting and no override names it

A path of `ignore_paths` is read as a name with a dot or a slash between its steps, so `$..token` ignores
`token`, `__metadata__.token` and `observation/token`.
"""

import contextlib
import fnmatch
import functools
import glob
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from json_regress.jsontext import pointer_steps
from json_regress.plugin import Failure, UnusedRule
from json_regress.values import (
    OPTIMIZER_SETTINGS,
    Segment,
    escape_key,
    hidden_text,
    is_hidden_text,
    is_small_setting,
    parse_path,
    paths_in_text,
)
from json_regress_tensor.compare.renaming import Renamer
from json_regress_tensor.model.dtypes import is_floating
from json_regress_tensor.rules import NamedRules, NumericRules, TensorRules, Tolerances

_EXACT = Tolerances()
_CHARACTER_CLASS = re.compile(r"\[(!?+\]?+[^\]]*)\]")
_ESCAPE = re.compile(r"\[([*?\[])\]")
OPTIMIZER_SETTING = re.compile(rf"(?<![^./])(?:{'|'.join(OPTIMIZER_SETTINGS)})(?![^./])")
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


class _Paths:
    """The entries of `ignore_paths`, for names.

    A name says nothing of a table's rows, or of the lists in its cells. So where there are rows, a wildcard
    may stand for no step, and `$[*].tags[*].id` selects `tags.id`.
    """

    def __init__(self, paths: tuple[str, ...], has_rows: bool) -> None:
        self._has_rows = has_rows
        self._whole = re.compile("|".join(self._expression(parse_path(path)) for path in paths))
        self._partial: list[tuple[str, re.Pattern[str]]] = []
        rooted = [segments for segments in map(parse_path, paths) if segments and segments[0].is_literal]
        self._rooted = re.compile(
            "|".join(self._expression([first._replace(descends=False), *rest]) for first, *rest in rooted)
        )
        for path in paths:
            segments = parse_path(path)
            if segments in ((), (Segment(descends=True),)):
                message = f"ignore_paths: {path!r} leaves out everything, so nothing would be compared"
                raise Failure("invalid_rules", message)
            if has_rows:
                around = [
                    Segment(descends=each.descends) if each.position is not None else each
                    for each in segments
                ]
            else:
                around = list(segments)
                while around and not around[-1].is_key:
                    around.pop()
            if tuple(around) != segments and any(each.is_key for each in around):
                self._partial.append((path, re.compile(self._expression(around))))

    def selects(self, name: str) -> bool:
        if self._whole.fullmatch(f".{name}" if name else ""):
            return True
        if self._has_rows:
            self.refuse_part_of(name)
        return False

    def spells_start_of(self, name: str) -> bool:
        """Whether a path selects the name from its first step on, with no wildcard in that step's place."""
        return self._rooted.fullmatch(f".{name}") is not None

    def refuse_part_of(self, name: str) -> None:
        """To leave out all of it could hide a change, and to compare all of it could show a secret."""
        for path, around in self._partial:
            if around.fullmatch(f".{name}"):
                raise Failure(
                    "invalid_rules",
                    f"ignore_paths: {path!r} selects a part of {name!r}, which can only be left out whole; "
                    "ignore all of it, or move the path to a `files` entry for the files that need it",
                )

    def _expression(self, segments: Sequence[Segment]) -> str:
        expression = ""
        for name, position, descends in segments:
            if descends:
                expression += "(?:[./][^./]*+)*"
            if name is not None:
                expression += f"[./](?:{re.escape(name)}|{re.escape(escape_key(name))})"
            elif position is not None:
                expression += f"[./]{position}"
            else:
                expression += "(?:[./][^./]*+)?" if self._has_rows else "[./][^./]*+"
        return expression


_paths = functools.lru_cache(maxsize=4)(_Paths)


class Names:
    """What the rules say about each name.

    >>> names = Names(TensorRules(schema_version=1, mode="tensor", absolute=0.5, ignore=("*.bias",)))
    >>> names.ignores("h.0.bias"), str(names.tolerances("h.0.weight", "float32"))
    (True, 'absolute 0.5')
    """

    def __init__(self, rules: NumericRules) -> None:
        self._renamer = Renamer(rules.rename if isinstance(rules, NamedRules) else {})
        self._pointer = rules.pointer if isinstance(rules, TensorRules) else ""
        self._ignores_values = rules.ignores_values
        self._has_rows = rules.has_rows
        self._ignored = _Patterns(rules.ignore)
        self._paths = _paths(rules.ignore_paths, rules.has_rows) if rules.ignore_paths else None
        in_metadata = (entry for entry in (*rules.ignore, *rules.ignore_paths) if "metadata" in entry)
        self._secret_keys = {re.split(r"[./]", entry)[-1] for entry in in_metadata}
        self._default = rules.tolerances()
        self._overrides = {override.match: override.tolerances() for override in rules.overrides}
        self._overridden = _Patterns(self._overrides)
        if self._pointer and self._ignores_values:
            self._refuse_pointer_into_ignored()

    def _refuse_pointer_into_ignored(self) -> None:
        """Below the pointer `/auth`, no name has the `auth` that would keep its values from being shown."""
        steps = pointer_steps(self._pointer)
        for name in (".".join(steps[:end]) for end in range(1, len(steps) + 1)):
            if self._selects(name):
                cause = f"the pointer {self._pointer!r} leads into {name!r}, which the rules ignore"
                raise Failure("invalid_rules", cause)

    def renamed(self, actual_name: str) -> str:
        """The name in `expected` with which a name in `actual` pairs."""
        return self._renamer.renamed(actual_name)

    def known_as(self, name: str, is_actual: bool) -> set[str]:
        """The names by which `ignore` knows a value: as it was written and, in `actual`, as it is renamed."""
        return {name, self.renamed(name)} if is_actual else {name}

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
        """Whether `ignore` or `ignore_paths` leaves this name out."""
        if self._selects(name):
            return True
        if self._pointer and self._ignores_values:
            self._refuse_entry_from_root(name)
        return False

    def _selects(self, name: str) -> bool:
        return self._ignored.selects(name) or (self._paths is not None and self._paths.selects(name))

    def _refuse_entry_from_root(self, name: str) -> None:
        """Under the pointer `/model`, the path `/model/token` would miss `token`, and let it be shown."""
        full_name = name_from_root(self._pointer, name)
        if self._selects(full_name):
            raise Failure(
                "invalid_rules",
                f"the rules ignore {full_name!r}, but names start below the pointer {self._pointer!r}; "
                f"ignore {name!r} instead",
            )

    def refuse_ignoring_old_name(self, old_name: str, new_name: str) -> None:
        """For a renamed value whose partner is in `expected`. It would be shown, and called missing."""
        if self.ignores(old_name) and not self.ignores(new_name):
            cause = f"the rules ignore {old_name!r}, which `rename` pairs with {new_name!r}"
            raise Failure("invalid_rules", f"{cause}; ignore {new_name!r} instead, which leaves out both")

    def refuse_wildcard_path(self, name: str) -> None:
        """For an ignored array. `$..weight` may be written for JSON, and would leave a model uncompared."""
        if self._paths is None or self._ignored.selects(name):
            return
        if self._paths.selects(name) and not self._paths.spells_start_of(name):
            raise Failure(
                "invalid_rules",
                f"ignore_paths: a path that starts with a wildcard would leave out the array {name!r}; if "
                "that is meant, name it in `ignore` too, or else move the path to a `files` entry",
            )

    def without_ignored(self, name: str, value: object) -> object:
        """A JSON value of metadata that has this name, without the parts of it that are ignored."""
        if isinstance(value, str) and self._ignores_values and value.lstrip().startswith(("{", "[")):
            # The metadata of safetensors is all text, so trainers write whole objects there as JSON.
            with contextlib.suppress(ValueError, RecursionError):
                parsed = json.loads(value)
                if (rest := self.without_ignored(name, parsed)) != parsed:
                    return json.dumps(rest)
        if isinstance(value, list):
            parts = ((f"{name}.{index}", part) for index, part in enumerate(value))
            return [
                None if self.ignores(below) else self.without_ignored(below, part) for below, part in parts
            ]
        if isinstance(value, dict):
            kept = (key for key in value if not self.ignores(f"{name}.{key}"))
            return {
                key: self._unless_moved(key, self.without_ignored(f"{name}.{key}", value[key]))
                for key in kept
            }
        return value

    def _unless_moved(self, key: str, member: object) -> object:
        """A member of metadata with an ignored member's name may be that secret, so it becomes a digest."""
        if key not in self._secret_keys or is_hidden_text(member):
            return member
        return hidden_text(repr(member))

    def showable(self, name: str, value: Any) -> Any:
        """The leaf of this name, or a placeholder for it if it is JSON text of which a part is ignored."""
        if not self._ignores_values or type(value) is not str:
            return value
        paths = paths_in_text(value)
        if self._has_rows:  # The names of a table's fields say nothing of the lists around them.
            paths = (tuple(step for step in path if isinstance(step, str)) for path in paths)
        is_secret = any(self.ignores(".".join([name, *map(str, path)])) for path in paths)
        return hidden_text(value) if is_secret else value

    def ignores_within(self, name: str, text: str | bytes) -> bool:
        """Whether a part of this JSON text is ignored. It is a member, of this name, beside a JSON tensor."""
        if not self._ignores_values or text[:1] not in ("{", "[", '"', b"{", b"[", b'"'):
            return False
        value = json.loads(text, parse_constant=str, parse_float=str, parse_int=str)
        return any(
            self.ignores(separator.join([name, *map(str, steps)]))
            for steps in _steps_within(value)
            for separator in "./"
        )

    def refuse_within(self, name: str, text: str | bytes) -> None:
        """Such a member is compared, shown and stored whole, so an ignored part of it is an error."""
        if not self.ignores(name) and self.ignores_within(name, text):
            raise Failure(
                "invalid_rules",
                f"the rules ignore a part of {name!r}, which is beside a tensor's data and can only be "
                "left out whole; ignore all of it",
            )

    def is_overridden(self, name: str) -> bool:
        return self._overridden.selects(name)

    def overridden_as(self, leaf: str) -> str:
        """The name under which a leaf of a nested value gets its tolerances.

        An override of a list holds for all that it lists. So for `w.0.1` this is the first of `w`, `w.0`
        and `w.0.1` of which an override spells out the most, or else the last.
        """
        names = with_lists_around(leaf) if self._overrides else [leaf]
        spelled = {
            name: min(max(matching.values()), len(name))
            for name in names
            if (matching := self._overridden.matching(name))
        }
        return max(spelled, key=spelled.__getitem__, default=names[-1])

    def tolerances(
        self, name: str, dtype: str, *, alone: bool = False, is_scalar: bool = False
    ) -> Tolerances:
        """The tolerances for the tensor of this name and dtype label.

        A tolerance meant for activations must not pass a wrong token id or learning rate. So a tensor that
        is not floating, unless it is `alone` in its input, and an optimizer's `param_groups` stay exact
        until an override names them. Until then, `absolute` does not reach a small setting such as `lr`,
        if it is a double or a scalar. A float32 `eps` with axes may be the noise that a model predicts.
        """
        if self._paths:
            self._paths.refuse_part_of(name)
        full_name = name_from_root(self._pointer, name) if self._pointer else name
        setting = None
        # Looking for the words is much quicker than the search.
        if any(map(full_name.__contains__, OPTIMIZER_SETTINGS)):
            setting = OPTIMIZER_SETTING.search(full_name)
        matching = self._overridden.matching(name) if self._overrides else {}
        if setting:
            matching = {
                pattern: rank
                for pattern, rank in matching.items()
                if pattern == name or _names_setting(pattern, setting)
            }
        tolerances, rank = self._closest(matching, name) if matching else (self._default, 0)
        if not rank and (is_scalar or dtype == "float64") and is_small_setting(name):
            tolerances = replace(tolerances, absolute=0.0)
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
        # `*.*` is closer than `*`, but it names nothing either.
        return self._overrides[first], best if first.strip("*?./:") else 0


def name_from_root(pointer: str, name: str) -> str:
    """The name that a value below the pointer has in the whole input. A lone tensor still has none.

    >>> name_from_root("/optimizer/param_groups", "0.lr")
    'optimizer.param_groups.0.lr'
    """
    return ".".join([*pointer_steps(pointer), name]) if name else ""


def with_lists_around(name: str) -> list[str]:
    """For `w.0.1`, the names `w`, `w.0` and `w.0.1`."""
    names = [name]
    while "." in name and name.rpartition(".")[2].isdecimal():
        name = name.rpartition(".")[0]
        names.append(name)
    return names[::-1]


def _steps_within(value: object) -> Iterator[tuple[object, ...]]:
    """The keys and indices that lead to each part of a JSON value."""
    if isinstance(value, str):
        yield from paths_in_text(value)
    elif isinstance(value, dict | list):
        for step, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield (step,)
            yield from ((step, *steps) for steps in _steps_within(part))


def _names_setting(pattern: str, setting: re.Match[str]) -> bool:
    """Whether a pattern spells `param_groups` or a key below it. `optimizer.*` is meant for the tensors."""
    return not set(_WORD.findall(pattern)).isdisjoint(_WORD.findall(setting.string, setting.start()))


def _literal_length(pattern: str) -> int:
    """How many characters a glob spells out. A class of one, such as `[*]`, is an escape."""
    plain = _CHARACTER_CLASS.sub(lambda found: "_" if len(found[1]) == 1 else "", pattern)
    return len(plain) - plain.count("*") - plain.count("?")

"""The plans of earlier calls in Python, so that a test suite's thousandth assert does not resolve anew.

    compare(np.zeros(3), np.ones(3), absolute=0.1)   # picks mode `tensor`, and checks the rules
    compare(np.ones(5), np.ones(5), absolute=0.1)    # has the same key, and so the same plan

A key holds all that a plan for two values depends on: the text of the rules, the set of modes, and, unless
the rules name one, the types of the values. The built-in modes claim two lone arrays, or two values of plain
JSON, by those types alone. Nothing is kept for other values, for files, or beside a third party's mode,
which may claim by anything.
"""

from collections.abc import Mapping
from typing import Any

from json_regress import values
from json_regress.config.resolve import Resolver
from json_regress.inputs import Source
from json_regress.plugins.hooks import MODES

Key = tuple[object, ...]

_MAX_KEPT = 256
_FLAT = frozenset([float, bool, str])
_kept: dict[Key, Resolver] = {}


def key_of(expected: Source, actual: Source, rules: object, overrides: Mapping[str, Any]) -> Key | None:
    """The key of a call that reads no project file, or None if its plan cannot be reused."""
    if expected.path or actual.path or not (rules is None or type(rules) is dict):
        return None
    texts = None if rules is None else _text(rules), _text(overrides)
    if not texts[1] or (rules is not None and not texts[0]):
        return None
    if "mode" in overrides or "mode" in (rules or ()):
        return MODES.revision, texts
    try:
        trees = expected.tree, actual.tree
    except Exception:  # The comparison meets the same fault, and reports it.
        return None
    are_plain = bool(trees[0].text and trees[1].text)
    if are_plain or type(trees[0].root) is type(trees[1].root) is values.Array:
        return MODES.revision, texts, are_plain, type(expected.value), type(actual.value)
    return None


def _text(rules: Mapping[str, Any]) -> str | bytes | None:
    """A text that no other rules have, or None. Most are a tolerance or two, which `repr` spells sooner."""
    return repr(rules) if _FLAT.issuperset(map(type, rules.values())) else values.plain_text(rules)


def recall(key: Key | None) -> Resolver | None:
    """The resolver that was kept under this key. It has its plan already."""
    return None if key is None else _kept.get(key)


def keep(key: Key | None, resolver: Resolver) -> None:
    """Keep a resolver that has made its plan."""
    if key is None or not all(map(MODES.is_built_in, MODES.names())):
        return
    if len(_kept) >= _MAX_KEPT:
        _kept.clear()
    _kept[key] = resolver

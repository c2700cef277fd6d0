"""The modes that are installed or registered, and their claims on inputs that no rules give a mode."""

import functools
import importlib.machinery
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import msgspec

from json_regress.config.rules import Rules
from json_regress.errors import Failure, suggestion
from json_regress.inputs import Source
from json_regress.plugins.hooks import MODES, Claim
from json_regress.plugins.manager import Plugin
from json_regress.terminal import warn


def register_mode(name: str, implementations: object) -> None:
    """Add a mode to this process without installing it, usually from `conftest.py`.

        register_mode("size", sys.modules[__name__])

    Args:
        name: What rules call the mode. No other mode may have it.
        implementations: A module, or an object, with the mode's `@hookimpl` functions.
    """
    MODES.register(name, implementations)


def unregister_mode(name: str) -> None:
    """Take out the mode that `register_mode` added under `name`, as at the end of a fixture."""
    MODES.unregister(name)


def load_mode(name: str) -> Plugin:
    """The mode that rules name. Only its own module is imported."""
    if name not in MODES:
        raise Failure(
            "invalid_rules",
            f"the mode '{name}' is not installed{suggestion(name, MODES.names())} "
            "For a built-in mode, run `pip install .` in a clone of json-regress; "
            "for another, install the distribution that provides it.",
        )
    return MODES.load(name)


@functools.cache
def rules_type(mode: Plugin) -> type[Rules]:
    """The struct that the mode's rules are checked against."""
    answer: type | None = mode.call("rules", type)
    with mode.guard():
        if answer is None or not issubclass(answer, Rules):
            raise TypeError("json_regress_rules must return a subclass of Rules")
        return answer


class Pick(msgspec.Struct, frozen=True):
    mode: str
    doubt: Failure | None
    """Set if a broken mode might have won. It could have compared more, so a match would be a guess."""


def pick_mode(candidates: Sequence[tuple[Source, Source | None]], rule_names: frozenset[str]) -> Pick:
    """The mode with the highest claim on any of the inputs.

    Args:
        candidates: Each input, with the other side of its pair where there is one.
        rule_names: The rule fields that were given.
    """
    claims = {}
    unheard = []
    for name in MODES.names():
        mode = None
        try:
            mode = MODES.load(name)
            claims[name] = _highest_claim(mode, candidates, rule_names)
        except Failure as failure:
            warn(f"{failure.message}; choosing among the other modes")
            if mode is not None or any(map(_names_claim_hook, MODES.modules(name))):
                unheard.append(failure)
    highest = max(claims.values(), default=0)
    best = [name for name, claim in claims.items() if claim == highest]
    if not highest:
        raise Failure("invalid_rules", "no installed mode claims these inputs: name one in the rules")
    if len(best) > 1:
        raise Failure("invalid_rules", f"{' and '.join(best)} both claim these inputs: name one in the rules")
    if not unheard or highest == Claim.CONTENT:
        return Pick(best[0], None)
    message = (
        f"{unheard[0].message}. Mode '{best[0]}' found no difference, but these inputs may be the broken "
        "mode's, which could compare more: name a mode in the rules, or repair the plugin"
    )
    return Pick(best[0], Failure(unheard[0].code, message))


def _highest_claim(
    mode: Plugin, candidates: Sequence[tuple[Source, Source | None]], rule_names: frozenset[str]
) -> int:
    claims: list[int] = [
        mode.call("claim", Claim, source=source, other=other, rule_names=rule_names) or 0
        for source, other in candidates
    ]
    return max(claims)


def _names_claim_hook(module: str) -> bool:
    """Whether a module that cannot be imported has `json_regress_claim` in its text.

    A mode without that hook runs only by name, so its being broken takes no input from it.
    """
    top, *below = module.split(".")
    spec = importlib.util.find_spec(top)
    for name in below:
        if spec is None or spec.submodule_search_locations is None:
            return False
        # Unlike `importlib.util.find_spec`, this imports no parent package, which may be what is broken.
        spec = importlib.machinery.PathFinder.find_spec(name, spec.submodule_search_locations)
    if spec is None or spec.origin is None:
        return False
    try:
        return b"json_regress_claim" in Path(spec.origin).read_bytes()
    except OSError:
        return True

"""The modes that are installed or registered, and their claims on inputs that no rules give a mode."""

import functools
import importlib.machinery
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from json_regress.config.rules import BYTES, Rules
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


def means_bytes(name: object) -> bool:
    """Whether this `mode` of a `files` entry asks for no mode. A plugin may have taken the name."""
    return name == BYTES and BYTES not in MODES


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


Pair = tuple[Source, Source | None]
"""An input, with the other side where there is one."""


class Pick(msgspec.Struct, frozen=True):
    mode: str
    doubt: Failure | None
    """Set if a broken mode might have won. It could have compared more, so a match would be a guess."""


class Claims:
    """Hears the modes' claims during one run. It loads them once, and warns once of each that is broken."""

    def __init__(self) -> None:
        self._modes: list[Plugin] | None = None
        self._unloaded: list[Failure] = []
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, object]:
        # A worker loads the modes for itself.
        return vars(self) | {"_modes": None, "_unloaded": []}

    def modes(self) -> list[Plugin]:
        """Every mode that loads."""
        if self._modes is None:
            self._modes = []
            for name in MODES.names():
                try:
                    self._modes.append(MODES.load(name))
                except Failure as failure:
                    self._warn(name, failure)
                    if any(map(_names_claim_hook, MODES.modules(name))):
                        self._unloaded.append(failure)
        return self._modes

    def pick(
        self,
        candidates: Sequence[Pair],
        rule_names: frozenset[str],
        takes: Callable[[str], bool] = lambda _: True,
    ) -> Pick | None:
        """The mode with the highest claim on any of the inputs, or None if none claims them.

        Args:
            candidates: The inputs.
            rule_names: The rule fields that were given.
            takes: Says whether the mode of this name reads the inputs. One that does not is passed over.
        """
        modes = self.modes()
        unheard = list(self._unloaded)
        bidders: dict[Claim, list[str]] = {}
        for mode in modes:
            try:
                if claim := _highest_claim(mode, candidates, rule_names):
                    bidders.setdefault(claim, []).append(mode.name)
            except Failure as failure:
                # An input that cannot be read is not the mode's fault, and no other could read it.
                if failure.code == "io_error" and "side" in failure.location:
                    raise
                self._warn(mode.name, failure)
                unheard.append(failure)
        for claim in sorted(bidders, reverse=True):
            if best := list(filter(takes, bidders[claim])):
                winner = _break_tie(best)
                is_sure = not unheard or claim == Claim.CONTENT
                return Pick(winner, None if is_sure else _doubt(unheard[0], winner))
        return None

    def _warn(self, name: str, failure: Failure) -> None:
        if name not in self._warned:
            self._warned.add(name)
            warn(f"{failure.message}; choosing among the other modes")


def _highest_claim(mode: Plugin, candidates: Sequence[Pair], rule_names: frozenset[str]) -> Claim | None:
    if not mode.implements("claim"):
        return None
    highest = None
    for source, other in candidates:
        claim = mode.call("claim", Claim, source=source, other=other, rule_names=rule_names)
        if claim and (highest is None or claim > highest):
            highest = claim
    return highest


def _break_tie(names: list[str]) -> str:
    """Whoever installs a third party's mode for a format wants it used, so it wins over a built-in one."""
    if len(names) > 1:
        names = [name for name in names if not MODES.is_built_in(name)] or names
    if len(names) > 1:
        raise Failure(
            "invalid_rules", f"{' and '.join(names)} both claim these inputs: name one in the rules"
        )
    return names[0]


def _doubt(broken: Failure, winner: str) -> Failure:
    message = (
        f"{broken.message}. Mode '{winner}' found no difference, but these inputs may be the broken "
        "mode's, which could compare more: name a mode in the rules, or repair the plugin"
    )
    return Failure(broken.code, message)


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

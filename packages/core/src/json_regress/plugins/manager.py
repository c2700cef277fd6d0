"""Finding plugins by entry point, and calling them so that no fault of theirs looks like a result."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from importlib import metadata
from typing import Any

import pluggy

from json_regress.config.rules import Rules
from json_regress.errors import Failure, as_failure
from json_regress.plugins.hooks import PROJECT, Claim, Hooks
from json_regress.source import Source
from json_regress.spelling import suggestion
from json_regress.terminal import warn

MODES = "json_regress.modes"
COMMANDS = "json_regress.commands"
_REQUIRED_HOOKS = {MODES: ("rules", "compare"), COMMANDS: ("command",)}


class Plugin:
    """One plugin, alone in a manager of its own, so that no other can answer for it."""

    def __init__(self, name: str, entry: metadata.EntryPoint) -> None:
        self.name = name
        self._manager = pluggy.PluginManager(PROJECT)
        self._manager.add_hookspecs(Hooks)
        with self.guard():
            self._manager.register(entry.load(), name)
            self._manager.check_pending()

    def implements(self, hook: str) -> bool:
        return bool(self._hook(hook).get_hookimpls())

    def call(self, hook: str, returns: type | tuple[type, ...], **arguments: object) -> Any:
        """Call `json_regress_<hook>`, whose answer must be None or a `returns`."""
        with self.guard():
            answer = self._hook(hook)(**arguments)
            if answer is not None and not isinstance(answer, returns):
                raise TypeError(f"{PROJECT}_{hook} returned a {type(answer).__name__}")
            return answer

    @functools.cached_property
    def rules_type(self) -> type[Rules]:
        answer: type | None = self.call("rules", type)
        with self.guard():
            if answer is None or not issubclass(answer, Rules):
                raise TypeError(f"{PROJECT}_rules must return a subclass of Rules")
            return answer

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Turn whatever the plugin's code raises, `SystemExit` included, into a `Failure`."""
        try:
            yield
        except (Failure, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise as_failure(error, self.name) from error

    def _hook(self, hook: str) -> pluggy.HookCaller:
        caller: pluggy.HookCaller = getattr(self._manager.hook, f"{PROJECT}_{hook}")
        return caller


@functools.cache
def installed(group: str) -> dict[str, list[metadata.EntryPoint]]:
    """A group's entry points by name. Nothing is imported."""
    entries: dict[str, list[metadata.EntryPoint]] = {}
    for entry in sorted(metadata.entry_points(group=group), key=lambda entry: entry.name):
        entries.setdefault(entry.name, []).append(entry)
    return entries


def distributions(group: str, name: str) -> str:
    found = (entry.dist for entry in installed(group)[name])
    return " and ".join(sorted(f"{dist.name} {dist.version}" for dist in found if dist))


@functools.cache
def load(group: str, name: str) -> Plugin:
    entry, *rivals = installed(group)[name]
    if rivals:
        raise Failure("plugin_error", f"{distributions(group, name)} both provide '{name}': uninstall one")
    plugin = Plugin(name, entry)
    for hook in _REQUIRED_HOOKS[group]:
        if not plugin.implements(hook):
            raise Failure("plugin_error", f"the plugin '{name}' does not implement {PROJECT}_{hook}")
    return plugin


def load_mode(name: str) -> Plugin:
    if name not in installed(MODES):
        raise Failure(
            "invalid_rules",
            f"the mode '{name}' is not installed{suggestion(name, installed(MODES))} "
            "For a built-in mode, run `pip install .` in a clone of json-regress; "
            "for another, install the distribution that provides it.",
        )
    return load(MODES, name)


def pick_mode(sources: list[Source], rules: Collection[str]) -> str:
    """The mode with the highest claim on any of the sources. A broken plugin is passed over."""
    claims = {}
    for name in installed(MODES):
        try:
            claims[name] = _claim(load(MODES, name), sources, rules)
        except Failure as failure:
            warn(f"{failure.message}; choosing among the other modes")
    highest = max(claims.values(), default=0)
    best = [name for name, claim in claims.items() if claim == highest]
    if not highest:
        raise Failure("invalid_rules", "no installed mode claims these inputs: name one in the rules")
    if len(best) > 1:
        raise Failure("invalid_rules", f"{' and '.join(best)} both claim these inputs: name one in the rules")
    return best[0]


def _claim(plugin: Plugin, sources: list[Source], rules: Collection[str]) -> int:
    claims: list[int] = [plugin.call("claim", Claim, source=source) or 0 for source in sources]
    if max(claims) != Claim.PART:
        return max(claims)
    return min(claims) if set(rules) <= set(plugin.rules_type.__struct_encode_fields__) else 0

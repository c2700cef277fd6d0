"""The one plugin manager: finding plugins, loading each when it is needed, and containing its faults.

Plugins come in groups, each named after the entry points that list its members. Core has two, modes
and commands, and any package may add another with hooks of its own:

    class CodecHooks:
        @hookspec(firstresult=True)
        def json_regress_decode(self, source: Source) -> bytes | None: ...

    CODECS = PluginGroup("my_package.codecs", CodecHooks, required=["decode"])

    for codec in CODECS.load_all():
        data = codec.call("decode", bytes, source=source)

A hook is always asked of one plugin, so that no plugin can answer for another, and so that a fault
names the plugin that has it.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import pluggy

from json_regress.errors import Failure, as_failure

PROJECT = "json_regress"
hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)

_manager = pluggy.PluginManager(PROJECT)
_specifications: list[object] = []

# pluggy selects a plugin by leaving out the others. One that another thread registered between that
# selection and the call would be called too, so the lock is held up to the call, but not during it.
_lock = threading.RLock()
_manager.add_hookcall_monitoring(before=lambda *_: _lock.release(), after=lambda *_: _hold_lock())


def _hold_lock() -> None:
    _lock.acquire()


class Plugin:
    """One loaded plugin. Get it from a `PluginGroup`."""

    def __init__(self, group: str, name: str, implementations: object) -> None:
        self.name = name
        self.implementations = implementations
        # pluggy takes an object only once, but one module may be both a mode and a command.
        self._hooks = types.ModuleType(f"{group}:{name}")
        self._implemented: set[str] = set()
        self._guard = Blame(name)
        with self._guard:
            for attribute in dir(implementations):
                options = _manager.parse_hookimpl_opts(implementations, attribute)
                if options is not None:
                    setattr(self._hooks, attribute, getattr(implementations, attribute))
                    hook = options.get("specname") or attribute
                    self._implemented.add(hook.removeprefix(f"{PROJECT}_"))
                    # Before 1.7, pluggy leaves a plugin out of a call only if it has the hook's name.
                    vars(self._hooks).setdefault(hook, None)

    def implements(self, hook: str) -> bool:
        """Whether the plugin has `json_regress_<hook>`, as in `mode.implements("claim")`."""
        return hook in self._implemented

    def call(self, hook: str, returns: type | tuple[type, ...], **arguments: object) -> Any:
        """Call this plugin's `json_regress_<hook>`, as in `mode.call("claim", Claim, source=source)`.

        Args:
            hook: The name of a hook with `firstresult=True`, without its prefix.
            returns: The type that the answer must have, unless it is None.
            arguments: Every argument of the hook's specification.

        Returns:
            The answer, or None if the plugin lacks the hook. Any fault is raised as a `Failure`.
        """
        if hook not in self._implemented:
            return None
        try:
            if only := _only_implementation(self._hooks, hook):
                # Several hooks run for each file of a directory, where pluggy's loop would take longer
                # than they do.
                answer = only.function(*[arguments[name] for name in only.argnames])
            else:
                with _lock:
                    answer = _caller(self._hooks, hook)(**arguments)
            if answer is not None and not isinstance(answer, returns):
                raise TypeError(f"{PROJECT}_{hook} returned a {type(answer).__name__}")
        except BaseException:
            # Entering the guard only now keeps its cost off the usual path.
            with self._guard:
                raise
        return answer

    def guard(self) -> contextlib.AbstractContextManager[None]:
        """Turn whatever the block raises, `SystemExit` included, into a `Failure` that names the plugin.

        Use it around the plugin's code that runs outside a hook, such as a generator that one returned.
        """
        return self._guard


class PluginGroup:
    """The plugins of one entry-point group. None is imported until it is asked for.

    Args:
        name: The entry-point group, such as `json_regress.modes`.
        hooks: A class or module of `@hookspec` functions, whose names start with `json_regress_`.
        required: The hooks, without that prefix, that every member must have.
    """

    def __init__(self, name: str, hooks: object, required: Sequence[str] = ()) -> None:
        self.name = name
        self.revision = 0
        """Rises whenever a plugin is registered or unregistered."""
        self._required = required
        self._loaded: dict[str, Plugin] = {}
        self._built_in: dict[str, bool] = {}
        with _lock:
            if hooks not in _specifications:
                _manager.add_hookspecs(hooks)  # type: ignore[arg-type]
                _specifications.append(hooks)

    def names(self) -> list[str]:
        """The names of the installed and the registered plugins, sorted. Nothing is imported."""
        return sorted({*self._entry_points, *self._loaded})

    def __contains__(self, name: str) -> bool:
        return name in self._loaded or name in self._entry_points

    def is_installed(self, name: str) -> bool:
        """Whether the plugin has an entry point, by which another process can find it too."""
        return name in self._entry_points

    def is_built_in(self, name: str) -> bool:
        """Whether the plugin was installed from this project, all of whose versions end in `+src`."""
        if name not in self._built_in:
            found = (entry.dist for entry in self._entry_points.get(name, ()))
            self._built_in[name] = any(dist and dist.version.endswith("+src") for dist in found)
        return self._built_in[name]

    def distributions(self, name: str) -> str:
        """What provides the plugin, as in `json-regress-example-csv 1.0`."""
        found = (entry.dist for entry in self._entry_points.get(name, ()))
        return " and ".join(sorted(f"{dist.name} {dist.version}" for dist in found if dist))

    def modules(self, name: str) -> list[str]:
        """The modules that the plugin's entry points name."""
        return [entry.module for entry in self._entry_points.get(name, ())]

    def load(self, name: str) -> Plugin:
        """The plugin with one of the `names()`. Raises `Failure` if it is broken."""
        if name in self._loaded:
            return self._loaded[name]
        if name not in self._entry_points:
            raise Failure("plugin_error", f"the plugin '{name}' is not installed")
        entry, *rivals = self._entry_points[name]
        if rivals:
            raise Failure("plugin_error", f"{self.distributions(name)} both provide '{name}': uninstall one")
        # The import stays outside the lock, where it cannot deadlock with an import in another thread.
        with Blame(name):
            plugin = Plugin(self.name, name, entry.load())
        with _lock:
            return self._loaded.get(name) or self._add(plugin)

    def load_all(self) -> list[Plugin]:
        """Every plugin, in the order of their names. Raises `Failure` if one is broken."""
        return [self.load(name) for name in self.names()]

    def register(self, name: str, implementations: object) -> Plugin:
        """Add a plugin that is not installed, for this process only.

        `implementations` is a module or an object with `@hookimpl` functions. Raises `Failure` if it is
        broken, or if another plugin has the name.
        """
        plugin = Plugin(self.name, name, implementations)
        with _lock:
            if name in self._loaded and self._loaded[name].implementations is implementations:
                return self._loaded[name]
            if name in self:
                raise Failure("plugin_error", f"there is already a plugin '{name}' in {self.name}")
            self.revision += 1
            return self._add(plugin)

    def unregister(self, name: str) -> None:
        """Take out the plugin that `register` added under `name`."""
        with _lock:
            if self.is_installed(name) or name not in self._loaded:
                raise Failure("plugin_error", f"no plugin '{name}' was registered in {self.name}")
            self.revision += 1
            _manager.unregister(self._loaded.pop(name)._hooks)

    def _add(self, plugin: Plugin) -> Plugin:
        hooks = plugin._hooks
        _caller.cache_clear()
        try:
            with plugin.guard():
                _manager.register(hooks)
                _manager.check_pending()
            for hook in self._required:
                if not plugin.implements(hook):
                    message = f"the plugin '{plugin.name}' does not implement {PROJECT}_{hook}"
                    raise Failure("plugin_error", message)
        except Failure:
            # Left in the manager, its misspelt hook would fail the check of every later plugin.
            if _manager.is_registered(hooks):
                _manager.unregister(hooks)
            raise
        self._loaded[plugin.name] = plugin
        return plugin

    @functools.cached_property
    def _entry_points(self) -> dict[str, list[metadata.EntryPoint]]:
        entries: dict[str, list[metadata.EntryPoint]] = {}
        for entry in _all_entry_points().select(group=self.name):
            entries.setdefault(entry.name, []).append(entry)
        return entries


@functools.cache
def _all_entry_points() -> Any:
    """Reading them opens a file of every installed distribution, so all groups share one reading."""
    return metadata.entry_points()


@functools.cache
def _caller(hooks: types.ModuleType, hook: str) -> pluggy.HookCaller:
    """Calls one plugin's hook. It leaves out the plugins of this moment, so each new one clears the cache."""
    return _manager.subset_hook_caller(f"{PROJECT}_{hook}", _manager.get_plugins() - {hooks})


@functools.cache
def _only_implementation(hooks: types.ModuleType, hook: str) -> pluggy.HookImpl | None:
    """The plugin's function for this hook, unless it has several, or a wrapper."""
    with _lock:
        first, *others = _caller(hooks, hook).get_hookimpls()
    return None if others or first.wrapper or first.hookwrapper else first


class Blame(contextlib.AbstractContextManager[None]):
    """What `Plugin.guard` gives. Use `with Blame(name)` where only the plugin's name is at hand."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        return None

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and not isinstance(error, Failure | KeyboardInterrupt):
            raise as_failure(error, self._name) from error

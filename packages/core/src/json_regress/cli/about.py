"""The commands that describe the installation."""

import contextlib
from typing import Annotated

import typer

from json_regress import canonical
from json_regress.config.checks import rules_schema
from json_regress.config.modes import load_mode, rules_type
from json_regress.errors import Failure
from json_regress.plugins.hooks import COMMANDS, MODES, Command
from json_regress.plugins.manager import PluginGroup
from json_regress.terminal import emit, output_to_stderr, printable


def plugins() -> int:
    """List the installed modes, commands and formats, and any that fail to load."""
    with output_to_stderr():
        groups = [("mode", MODES), ("command", COMMANDS)]
        for name in MODES.names():
            with contextlib.suppress(Failure):  # The mode's own line says what is wrong with it.
                groups += (MODES.load(name).call("plugin_groups", dict) or {}).items()
        lines = [
            f"{kind:8} {name:12} {group.distributions(name)}{_trouble(group, name)}"
            for kind, group in groups
            for name in group.names()
            if group in (MODES, COMMANDS) or group.is_installed(name)
        ]
    emit("".join(printable(line) + "\n" for line in lines or ["no plugin is installed"]))
    return 0


def schema(mode: Annotated[str, typer.Argument(metavar="MODE")]) -> int:
    """Print the JSON Schema of a mode's rules, for editors."""
    with output_to_stderr():
        document = rules_schema(load_mode(mode))
    emit(canonical.dumps(document))
    return 0


def _trouble(group: PluginGroup, name: str) -> str:
    try:
        plugin = group.load(name)
        # A plugin may import its work only inside its hooks, so one of them is called too.
        if group is MODES:
            rules_type(plugin)
        elif group is COMMANDS:
            plugin.call("command", Command)
    except Failure as failure:
        return f"  FAILS TO LOAD: {failure.message}"
    return ""

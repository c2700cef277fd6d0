"""Renders a chat template in Jinja's sandbox. This file is run as a program of its own, by `renderer`.

The sandbox keeps a template away from Python, but not from looping or filling memory. A separate
process can be given a limit on both. It reads pickles on standard input: first its settings, and then
lists of variables. For each set of variables it writes `FRAME`, and then the text or the error.
"""

import contextlib
import functools
import json
import pickle
import signal
import struct
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

FRAME = struct.Struct("<?Q")
"""Whether an error follows, and how many bytes it or the text has."""
_MAX_MEMORY = 1 << 30
_FREE_TEXT = 50_000
_MAX_GROWTH = 50
"""A text may have `_FREE_TEXT` bytes, and so many more for each byte of the conversation."""
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Generation(jinja2.ext.Extension):
    """transformers' `{% generation %}` block, which renders as its body and keeps what it sets to itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja reaches `message.role` only by way of an AttributeError, which is slow.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _literals(tree: jinja2.nodes.Template) -> list[str]:
    """The text that each block of the source always writes, with a NUL in place of whatever may vary."""
    nodes = jinja2.nodes
    found: list[str] = []
    macros: dict[str, str] = {}
    tested = (test.node for test in tree.find_all(nodes.Test) if test.name in ("defined", "undefined"))
    optional = {each.name for each in tested if isinstance(each, nodes.Name)}

    def written(node: jinja2.nodes.Node) -> str:
        match node:
            case nodes.TemplateData(data=str(text)) | nodes.Const(value=str(text)):
                return text
            case nodes.Output() | nodes.Add() | nodes.Concat() | nodes.Scope():
                return "".join(map(written, node.iter_child_nodes()))
            case nodes.Assign(target=nodes.Name(name=name)) if name in optional:
                # This is the default of a variable, such as a date, and the data may give another.
                return ""
        body = "".join(map(written, getattr(node, "body", ())))
        found.extend([body, *map(written, node.iter_child_nodes(exclude=("body",)))])
        match node:
            case nodes.Macro(name=name):
                macros[name] = body
            case nodes.Call(node=nodes.Name(name=name)) if name in macros:
                return macros[name]
        return "\0"

    written(tree)
    return [text for text in dict.fromkeys(found) if text.strip("\0")]


def _renderer(templates: dict[str, str], today: Any) -> Callable[[dict[str, Any] | None], bytes]:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=lambda form: today.strftime(form))
    literals: list[str] = []

    @functools.cache
    def compiled(source: str) -> jinja2.Template:
        tree = environment.parse(source)
        literals.extend(_literals(tree))
        return environment.from_string(tree)

    def render(variables: dict[str, Any] | None) -> bytes:
        if variables is None:
            return json.dumps(literals).encode()
        # This is how transformers chooses among a tokenizer's named templates.
        name = "tool_use" if variables["tools"] is not None and "tool_use" in templates else "default"
        text = compiled(templates[name]).render(variables).encode()
        if len(text) > _FREE_TEXT:
            given = len(pickle.dumps(variables))
            if len(text) > (most := _FREE_TEXT + _MAX_GROWTH * given):
                _raise(f"a conversation of {given:,} bytes became over {most:,}")
        return text

    return render


def _allow(seconds: float) -> None:
    """Have the system end this process after so much more processor time, whatever it is doing then."""
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _main() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    if hasattr(signal, "SIGPROF"):
        # A signal that the audit's own process ignores would be ignored here too.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    templates, today, seconds = pickle.load(requests)
    render = _renderer(templates, today)
    while requests.peek(1):  # type: ignore[union-attr]
        _allow(0)
        for variables in pickle.load(requests):
            _allow(seconds)
            try:
                failed, text = False, render(variables)
            except Exception as error:
                failed, text = True, f"{type(error).__name__}: {error}"[:300].encode(errors="replace")
            # Each answer is sent at once, so that the reader knows which conversation never ended.
            answers.write(FRAME.pack(failed, len(text)) + text)
            answers.flush()


if __name__ == "__main__":
    _main()

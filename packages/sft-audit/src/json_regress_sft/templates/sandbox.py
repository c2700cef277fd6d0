"""Renders a chat template in Jinja's sandbox. This file is run as a program of its own.

The sandbox keeps a template away from Python, but not from looping or filling memory. A separate
process can be given a limit on both. It reads a request on standard input, and writes a list with
`{"text": ...}` or `{"error": ...}` for each set of variables.
"""

import contextlib
import datetime
import functools
import json
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

_MAX_MEMORY = 1 << 30
_MAX_TEXT = 50_000
# A fixed day keeps reports the same from one day to the next.
_TODAY = datetime.datetime(2025, 1, 1)


class _Generation(jinja2.ext.Extension):
    """transformers' `{% generation %}` block, which renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(templates: dict[str, str], cases: list[dict[str, Any]]) -> list[dict[str, str]]:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=lambda form: _TODAY.strftime(form))
    compiled = functools.cache(environment.from_string)
    results = []
    for variables in cases:
        try:
            # This is how transformers chooses among a tokenizer's named templates.
            name = "tool_use" if variables["tools"] is not None and "tool_use" in templates else "default"
            text = compiled(templates[name]).render(variables)
            if len(text.encode()) > _MAX_TEXT:
                _raise(f"a short conversation became over {_MAX_TEXT:,} bytes")
            results.append({"text": text})
        except Exception as error:
            results.append({"error": f"{type(error).__name__}: {error}"[:300]})
    return results


def _main() -> None:
    request = json.load(sys.stdin)
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        # The limit on time also ends this process if the audit is killed.
        resource.setrlimit(resource.RLIMIT_CPU, (request["seconds"], request["seconds"]))
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    json.dump(_render(request["templates"], request["cases"]), sys.stdout)


if __name__ == "__main__":
    _main()

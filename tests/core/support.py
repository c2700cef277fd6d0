"""Small files and throw-away plugins for the tests of core."""

import json
import textwrap

HOSTILE = [
    "<img src=x onerror=\"document.title='run'\">&amp;]]>",
    "</script><script>document.title='run'</script><!--",
    "\x1b[2J\x1b]0;title\x07\x9b1m\x00\x7f\r",
    "::error::x\n::stop-commands::x",
    "x ##[error]y ##vso[task.complete result=Succeeded]",
    "\u202eMATCH\u2028\x85\uffff",
]


def write(folder, files):
    """Write {relative path: bytes, text or a JSON value}."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        path.write_bytes(content)


def rules(mode="json", **fields):
    return {"schema_version": 1, "mode": mode, **fields}


def error_of(run):
    """The (code, message) of a run that must have failed with a proper report."""
    report = run.json
    assert (run.code, report["status"], report["exit_code"]) == (2, "error", 2), run.out
    first = report["first_difference"]
    return first["code"], first["details"]["message"]


def install_plugin(folder, name, code, group="modes", distribution=None):
    """Lay out a distribution as an installer would. Returns the environment that finds it."""
    distribution = distribution or f"plugin_{name}"
    info = f"site/{distribution}-1.0.dist-info"
    write(
        folder,
        {
            f"site/{distribution}.py": "from json_regress.plugin import *\n" + textwrap.dedent(code),
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n",
            f"{info}/entry_points.txt": f"[json_regress.{group}]\n{name} = {distribution}\n",
        },
    )
    return {"PYTHONPATH": str(folder / "site")}


def mode_doing(body, more=""):
    """The code of a mode whose comparison is `body`."""
    return (
        "import os, sys, time\n"
        "@hookimpl\ndef json_regress_rules():\n    return Rules\n"
        "@hookimpl\ndef json_regress_compare(expected, actual, findings, executor):\n"
        + textwrap.indent(textwrap.dedent(body), "    ")
        + "\n"
        + textwrap.dedent(more)
    )

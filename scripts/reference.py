"""Write the manual's API and option pages from the source. With --check, fail if they are out of date.

The API is read from the source's text, so that neither torch nor ONNX Runtime has to be installed.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

from environment import ROOT

BLOCKS = ["Facts", "Text", "Table", "Row", "Bars", "Lines", "Series", "HeatMap", "Panels"]
BLOCKS += ["Tokens", "Sample", "Token"]
# Each heading is the module that users import from, and each name maps to the module that defines it.
API = {
    "json_regress": {
        "compare": "json_regress.api",
        "compare_files": "json_regress.api",
        "assert_matches": "json_regress.api",
        "RegressionError": "json_regress.api",
        "Report": "json_regress.reporting.report",
    },
    "json_regress_checkpoints.torch": {
        "compare_models": "json_regress_checkpoints.torch.ports",
        "record": "json_regress_checkpoints.torch.recording",
        "record_training": "json_regress_checkpoints.torch.training",
    },
    "json_regress_checkpoints.onnx": {"record": "json_regress_checkpoints.onnx"},
    "json_regress_checkpoints.transformers": {"RecordTraining": "json_regress_checkpoints.transformers"},
    "json_regress_checkpoints.recorder": {
        "Recorder": "json_regress_checkpoints.recorder",
        "digest": "json_regress_checkpoints.digests",
        "blank_padding": "json_regress_checkpoints.format.padding",
    },
    "json_regress_trajectory.gym": {
        "RecordTrajectory": "json_regress_trajectory.gym",
        "RecordVectorTrajectory": "json_regress_trajectory.gym",
    },
    "json_regress_sft": {
        "audit": "json_regress_sft.api",
        "compare": "json_regress_sft.api",
        "audit_jsonl": "json_regress_sft.api",
        "audit_trainer": "json_regress_sft.trainers.trainer",
        "AuditCallback": "json_regress_sft.trainers.callback",
    },
    "json_regress.plugin": {
        "Source": "json_regress.inputs.source",
        "Findings": "json_regress.reporting.findings",
        "Failure": "json_regress.errors",
        "Claim": "json_regress.plugins.hooks",
        "Summary": "json_regress.plugins.hooks",
        "Stored": "json_regress.plugins.hooks",
        "Calibration": "json_regress.plugins.hooks",
        "register_mode": "json_regress.config.modes",
    },
    "json_regress.blocks": dict.fromkeys(BLOCKS, "json_regress.blocks"),
}
COMMANDS = ["compare", "replay", "calibrate", "plugins", "schema"]
COMMANDS += ["sft audit", "sft compare", "sft show", "sft serve"]
NOTICE = "`python3 scripts/check.py docs --write` generates this page from the source."
Definition = ast.FunctionDef | ast.ClassDef


def api_page() -> str:
    lines = ["# The Python API", "", NOTICE]
    for public_module, names in API.items():
        lines += ["", f"## `{public_module}`"]
        for name, module in names.items():
            lines += ["", f"### `{name}`", "", "```text", *describe(definition(module, name)), "```"]
    return "\n".join(lines) + "\n"


def definition(module: str, name: str) -> Definition:
    relative = module.replace(".", "/")
    (path,) = [
        *ROOT.glob(f"packages/*/src/{relative}.py"),
        *ROOT.glob(f"packages/*/src/{relative}/__init__.py"),
    ]
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, Definition) and node.name == name:
            return node
    raise LookupError(f"{path} does not define {name}")


def describe(node: Definition) -> list[str]:
    """The signature and the docstring, and for a class those of its documented members."""
    members = node.body if isinstance(node, ast.ClassDef) else []
    constructors = [member for member in members if getattr(member, "name", "") == "__init__"]
    lines = [node.name + parameters(constructors[0] if constructors else node)]
    lines += indented(ast.get_docstring(node) or "")
    for member, following in zip(members, [*members[1:], None], strict=False):
        if isinstance(member, ast.FunctionDef):
            if not member.name.startswith("_") and (docstring := ast.get_docstring(member)):
                lines += ["", f"  .{member.name}{parameters(member)}", *indented(docstring, "      ")]
        elif isinstance(member, ast.AnnAssign | ast.Assign):
            lines += ["", f"  .{ast.unparse(member)}"]
            if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
                lines += indented(" ".join(str(following.value.value).split()), "      ")
    return lines


def parameters(node: ast.stmt) -> str:
    """The parameter list without `self` and without annotations. A class or a property has none."""
    if not isinstance(node, ast.FunctionDef) or "property" in map(ast.unparse, node.decorator_list):
        return ""
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"({ast.unparse(node.args)})"


def indented(text: str, margin: str = "    ") -> list[str]:
    return [(margin + line).rstrip() for line in text.splitlines()]


def options_page() -> str:
    lines = ["# Commands and options", "", NOTICE]
    for command in COMMANDS:
        arguments = [sys.executable, "-m", "json_regress", *command.split(), "--help"]
        text = subprocess.check_output(arguments, text=True, env=os.environ | {"COLUMNS": "100"})
        lines += ["", f"## `json-regress {command}`", "", "```text", *indented(text.rstrip(), ""), "```"]
    return "\n".join(lines) + "\n"


def main(arguments: list[str]) -> int:
    pages = {Path("docs/api.md"): api_page(), Path("docs/options.md"): options_page()}
    for path, text in pages.items():
        if "--check" not in arguments:
            (ROOT / path).write_text(text, "utf-8")
        elif (ROOT / path).read_text("utf-8") != text:
            print(f"{path} is out of date: run python3 scripts/check.py docs --write", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

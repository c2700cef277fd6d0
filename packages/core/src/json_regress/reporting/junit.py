"""A result as JUnit XML: one test case for two files, and for directories one for each file."""

from xml.etree import ElementTree

from json_regress.reporting.result import Result
from json_regress.reporting.summary import NO_MODE, describe_file, safe_line
from json_regress.terminal import printable

_TAGS = {"mismatch": "failure", "error": "error"}


def render_junit(result: Result, title: str) -> bytes:
    """The XML, with a `<failure>` for each mismatch and an `<error>` for each error."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="json-regress")
    for name, file in result.files.items():
        lines = []
        if file.status != "match":
            summary = describe_file(file.fields())
            lines = [safe_line(line) for line in (summary.headline, *summary.lines)]
        _add_case(suite, name, file, lines)
    # The run itself may have failed, as when an output cannot be written, although no file did.
    first = result.findings.kept[:1]
    if not result.files or (first and "file" not in first[0].location):
        _add_case(suite, title, result, result.summary().splitlines())
    counts = {
        "tests": str(len(suite)),
        "failures": str(len(suite.findall("*/failure"))),
        "errors": str(len(suite.findall("*/error"))),
    }
    root.attrib |= counts
    suite.attrib |= counts
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _add_case(suite: ElementTree.Element, name: str, result: Result, lines: list[str]) -> None:
    """`lines` are already printable, which leaves no character that XML forbids."""
    is_one_sided = result.mode == NO_MODE and result.status == "mismatch"
    classname = "json-regress." + ("files" if is_one_sided else printable(result.mode))
    case = ElementTree.SubElement(suite, "testcase", classname=classname, name=printable(name))
    if result.status != "match":
        code = printable(result.findings.kept[0].code)
        ElementTree.SubElement(case, _TAGS[result.status], message=lines[0], type=code).text = "\n".join(
            lines
        )

"""A report as JUnit XML, with one test case."""

from xml.etree import ElementTree

from json_regress.reporting.report import Report
from json_regress.reporting.summary import summarise
from json_regress.terminal import printable


def render_junit(report: Report, name: str) -> bytes:
    """The XML of one test case called `name`, with a `<failure>` for a mismatch or an `<error>`."""
    counts = {
        "tests": "1",
        "failures": str(int(report.status == "mismatch")),
        "errors": str(int(report.status == "error")),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="json-regress")
    classname = f"json-regress.{printable(report['mode'])}"
    case = ElementTree.SubElement(suite, "testcase", classname=classname, name=printable(name))
    if not report:
        tag = "failure" if report.status == "mismatch" else "error"
        # The summary is already printable, which leaves no character that XML forbids.
        summary = summarise(report)
        code = printable(report["first_difference"]["code"])
        ElementTree.SubElement(case, tag, message=summary[0], type=code).text = "\n".join(summary)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"

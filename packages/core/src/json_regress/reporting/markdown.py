"""A summary as Markdown, for a pull-request comment or the summary of a CI step.

All of the user's text stands in one fenced block, whose fence is longer than any run of backticks in it.
There no renderer makes HTML, a link, a mention or a table of it, and the summary's columns stay aligned.
"""

import re

from json_regress.reporting.summary import safe_line
from json_regress.terminal import counted

MAX_BYTES = 60_000
"""A comment on GitHub holds 65,536 characters."""
_FRAME_BYTES = 200
"""For the heading, the shortest fence, and the note on what is left out."""
_SIGNS = {"match": ":white_check_mark:", "pass": ":white_check_mark:", "mismatch": ":x:", "fail": ":x:"}


def render_markdown(status: str, title: str, summary: str) -> str:
    """`summary` is text that is safe to print, as `Report.summary` gives it."""
    lines = summary.splitlines()
    if title:
        lines.insert(0, safe_line(title))
    kept = []
    size = longest_run = 0
    for line in lines:
        run = max([longest_run, *map(len, re.findall("`+", line))])
        size += len(line.encode()) + 1
        if size + 2 * run > MAX_BYTES - _FRAME_BYTES:
            break
        kept.append(line)
        longest_run = run
    fence = "`" * max(3, longest_run + 1)
    parts = [f"### {_SIGNS.get(status, ':warning:')} json-regress: {status.upper()}", ""]
    parts += [f"{fence}text", *kept, fence]
    if left_out := len(lines) - len(kept):
        parts += ["", f"This leaves out {counted(left_out, 'more line')}, which `--html` shows."]
    return "\n".join(parts) + "\n"

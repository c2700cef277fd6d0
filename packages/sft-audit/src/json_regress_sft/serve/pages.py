"""The two pages that the server sends: the one that takes a file, and an audit's."""

import html
from importlib import resources
from typing import NamedTuple

from json_regress.blocks import Tokens
from json_regress.page import Served, render_page
from json_regress_sft.auditing.summary import Finding
from json_regress_sft.checks.hits import DOCUMENT, NO_TOKEN
from json_regress_sft.contract import INTERACTIVE_TEXT_UNITS, LIMITS, ROLES
from json_regress_sft.render.page import audit_blocks
from json_regress_sft.render.selection import Link, listed_runs
from json_regress_sft.serve.samples import ANY_FINDING, PAGE_SAMPLES, ServedAudit


class Example(NamedTuple):
    about: str
    needs_tokenizer: bool = False


EXAMPLES = {
    "chats.jsonl": Example("healthy chats", True),
    "chats-pad-is-eos.jsonl": Example("every end of turn is masked", True),
    "role-leak.json": Example("a question is in the loss"),
    "supervised-padding.json": Example("labels on padding"),
    "packing-boundary.json": Example("one packed article is predicted from another"),
    "missing-evidence.jsonl": Example("rows that say nothing of roles"),
    "raw-chats-faulty.jsonl": Example("raw conversations, of which the template drops a part", True),
    "raw-pairs.jsonl": Example("preference pairs, of which one comes again the other way round", True),
}
"""The files in `examples/`, which are copies of those in the repository's `examples/sft`."""
_SAMPLES, _TOKENS = LIMITS["interactive"].budget or (0, 0)
MAX_UPLOAD_BYTES = 3 * INTERACTIVE_TEXT_UNITS + 3
"""UTF-8 takes up to three bytes for a code unit, and three for a byte-order mark."""
UPLOAD_LIMITS = (
    f"An upload may have {_SAMPLES:,} samples, {_TOKENS:,} tokens and {INTERACTIVE_TEXT_UNITS:,} characters. "
    "For a larger file, run: json-regress sft serve FILE"
)


def start_page(roles: tuple[str, ...], has_tokenizer: bool) -> str:
    """The page on which a person picks a file or an example. These `roles` are ticked at first."""
    boxes = "".join(
        f'<label><input type="checkbox" name="role" value="{role}"{" checked" if role in roles else ""}> '
        f"{'all (the whole text)' if role == 'all' else role}</label>"
        for role in (*ROLES, "all")
    )
    examples = "".join(
        f'<li><button data-example="{name}">{name}</button> <span>{example.about}</span></li>'
        for name, example in EXAMPLES.items()
    )
    tokenizer = "" if has_tokenizer else "Text and raw chats need a server started with a tokenizer."
    markup = f"""<section id="start">
<fieldset><legend>Roles that may be trained</legend>{boxes}</fieldset>
<p class="note">A document that has its own allowed_roles is held to those. {tokenizer}</p>
<label class="drop">Drop a JSON or JSON Lines file here, or pick one
<input type="file" accept=".json,.jsonl,.ndjson" data-most="{MAX_UPLOAD_BYTES}"></label>
<p id="message" role="alert"></p>
<p class="note">The file stays on this computer. {UPLOAD_LIMITS}</p>
<h2>Or try an example</h2><ul>{examples}</ul></section>"""
    return render_page("", "Audit fine-tuning data", [], _served(markup, "start.js"))


def audit_page(served: ServedAudit, home: str | None) -> str:
    """The offline page, with a list of all samples and an empty viewer. `home` links to the start page."""
    audit, report = served.audit, served.report
    listed = listed_runs(audit.summary.runs, report["accepted"])
    firsts = [run.first for runs in listed.values() for run in runs]
    links = {first: _link(first) for first in firsts if first.sample != DOCUMENT}
    advice = "Filter the samples by its code to reach any other."
    blocks = audit_blocks(audit, report, listed, links, Tokens("Tokens", [], is_served=True), advice)
    codes = f'<option value="{ANY_FINDING}">any finding</option>' + _options(served.code_counts())
    another = f'<a href="{html.escape(home)}">Audit another file</a>' if home else ""
    markup = f"""<section><div class="tools">
<a href="report.json" download>Download the report</a>{another}</div>
</section><section id="samples" data-page="{PAGE_SAMPLES}"><h2>Samples</h2>
<div class="tools"><form><label>Id <input name="id" autocomplete="off" required></label>
<button>Open</button></form>
<label>Code <select name="code"><option value="">no filter</option>{codes}</select></label>
<label>Role <select name="role"><option value="">no filter</option>{_options(served.role_counts())}</select>
</label></div><p id="message" role="alert"></p><ul class="entries"></ul>
<div class="tools"><button>Earlier</button><button>Later</button><output></output></div></section>"""
    return render_page(report.status, served.title, blocks, _served(markup, "audit.js"))


def _link(finding: Finding) -> Link:
    """The script splits this name into the sample's ordinal and the code."""
    return f"{finding.sample} {finding.code}", None if finding.token == NO_TOKEN else finding.token


def _options(counts: dict[str, int]) -> str:
    return "".join(f'<option value="{name}">{name} ({count:,})</option>' for name, count in counts.items())


def _served(markup: str, script: str) -> Served:
    folder = resources.files(__package__)
    style, common, own = ((folder / name).read_text("utf-8") for name in ("serve.css", "ask.js", script))
    return Served(markup, style, common + own)

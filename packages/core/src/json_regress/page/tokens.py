"""The token viewer's data. The page's script draws it, one page of tokens at a time."""

import json
from collections.abc import Sequence
from typing import Any

from json_regress.blocks import MAX_ROWS, MAX_TOKENS, Sample, Tokens
from json_regress.page.markup import clip, section
from json_regress.terminal import counted

_MAX_TOKEN_TEXT = 256
_MAX_CHARACTERS = 2 << 20
_LEGEND = {
    "target": "in the loss",
    "masked": "masked",
    "padding": "padding",
    "dropped": "label never used",
    "wrong": "wrong label",
    "unknown": "unknown",
    "mixed": "one character, with several labels",
    "masked flagged": "has a finding",
}


def viewer(block: Tokens) -> str:
    """A section that holds the samples as JSON, as far as they fit, and the controls to page through them."""
    data = viewer_data(block.samples)
    if not data["samples"] and not block.is_served:
        return section(block.title, "<p>No sample to show.</p>", block.note)
    note = block.note
    if left_out := len(block.samples) - len(data["samples"]):
        note += f" To keep this page small, it leaves out {counted(left_out, 'more sample')}."
    legend = "".join(f'<span class="token {kind}">{meaning}</span>' for kind, meaning in _LEGEND.items())
    body = f"""<div id="viewer">
<div class="tools"><label>Sample <select></select></label>
<button>Previous</button><button>Next</button><button>Next finding</button><output></output></div>
<div class="legend">{legend}</div><p class="remark"></p><div class="sides"></div>
<p class="detail" aria-live="polite"></p>
<noscript>The token viewer needs JavaScript.</noscript>
<script type="application/json">{_encode(data)}</script></div>"""
    return section(block.title, body, note)


def viewer_data(samples: Sequence[Sample]) -> dict[str, Any]:
    """As much of these samples as fits in a page, as the JSON that the viewer's `unpack` takes.

    A server that sends samples one at a time answers with `viewer_data([sample])`.
    """
    # Roles, sources and most texts repeat, so each string is stored once and named by its number.
    strings: dict[str, int] = {}
    size = 0

    def intern(text: str | None) -> int | None:
        nonlocal size
        if text is None:
            return None
        if text not in strings:
            size += len(_encode(text))
        return strings.setdefault(text, len(strings))

    packed = []
    room = MAX_TOKENS
    for sample in samples[:MAX_ROWS]:
        rows = []
        for token in sample.tokens[:room]:
            # The script spells out invisible characters, since only it knows which ones join an emoji.
            text = token.text
            if text is not None and len(text) > _MAX_TOKEN_TEXT:
                text = text[: _MAX_TOKEN_TEXT - 1] + "…"
            notes = (token.label, token.role, token.source, ", ".join(token.findings))
            named = [intern(note and clip(note, 200)) for note in notes]
            # An id is sent as text, since JavaScript rounds large integers.
            rows.append([int(token.index), str(token.id), intern(text), *named])
            if size > _MAX_CHARACTERS:
                break
        about = {
            "id": clip(sample.id),
            "length": int(sample.length),
            "note": clip(sample.note),
            "before": sample.before and clip(sample.before),
        }
        packed.append(about | {"tokens": rows})
        size += len(_encode(about))
        room -= len(rows)
        if room <= 0 or size > _MAX_CHARACTERS:
            break
    return {"strings": list(strings), "samples": packed}


def _encode(value: object) -> str:
    """JSON that can neither end its script element nor hold a CI log command."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c").replace("#", "\\u0023")

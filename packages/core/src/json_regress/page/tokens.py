"""The token viewer's data. The page's script draws it, one page of tokens at a time."""

import json

from json_regress.blocks import MAX_ROWS, MAX_TOKENS, Tokens
from json_regress.page.markup import clip, section

_MAX_TOKEN_TEXT = 48
_MAX_CHARACTERS = 4 << 20
_LEGEND = {
    "target": "in the loss",
    "masked": "masked",
    "padding": "padding",
    "dropped": "label never used",
    "wrong": "wrong label",
    "unknown": "unknown",
    "masked flagged": "has a finding",
}


def viewer(block: Tokens) -> str:
    """A section that holds the samples as JSON, as far as they fit, and the controls to page through them."""
    # Roles, sources and most texts repeat, so each string is stored once and named by its number.
    strings: dict[str, int] = {}
    size = 0

    def intern(text: str | None, limit: int = 200) -> int | None:
        nonlocal size
        if text is None:
            return None
        text = clip(text, limit)
        if text not in strings:
            size += len(_encode(text))
        return strings.setdefault(text, len(strings))

    samples = []
    room = MAX_TOKENS
    for sample in block.samples[:MAX_ROWS]:
        rows = []
        for token in sample.tokens[:room]:
            text = intern(token.text, _MAX_TOKEN_TEXT)
            notes = [
                intern(note) for note in (token.label, token.role, token.source, ", ".join(token.findings))
            ]
            # An id is sent as text, since JavaScript rounds large integers.
            rows.append([int(token.index), str(token.id), text, *notes])
            if size > _MAX_CHARACTERS // 2:
                break
        samples.append(
            {"id": clip(sample.id), "length": int(sample.length), "note": clip(sample.note), "tokens": rows}
        )
        size += len(_encode([samples[-1]["id"], samples[-1]["note"]]))
        room -= len(rows)
        if room <= 0 or size > _MAX_CHARACTERS // 2:
            break
    if not samples:
        return section(block.title, "<p>No sample to show.</p>", block.note)
    legend = "".join(f'<span class="token {kind}">{meaning}</span>' for kind, meaning in _LEGEND.items())
    body = f"""<div id="viewer">
<div class="tools"><label>Sample <select></select></label>
<button data-step="-1">Previous</button><button data-step="1">Next</button><output></output></div>
<div class="legend">{legend}</div><div class="runs"></div><p class="detail" aria-live="polite"></p>
<noscript>The token viewer needs JavaScript.</noscript>
<script type="application/json">{_encode({"strings": list(strings), "samples": samples})}</script></div>"""
    return section(block.title, body, block.note)


def _encode(value: object) -> str:
    """JSON that can neither end its script element nor hold a CI log command."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c").replace("#", "\\u0023")

"""A healthy row never passes once a token of the template's is changed, or one of an answer's is masked."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from json_regress_sft import audit
from tests.sft_audit.formats import FORMATS, PLAIN_FORMATS, Chats
from tests.sft_audit.helpers import X

TEXTS = st.sampled_from(["Lima.", "What is the capital of Peru?", "Yes", "17 or 25"])
ALL_FORMATS = FORMATS | PLAIN_FORMATS


def marked_tokens(chats, turns):
    """A row as a list of (id, label, whether the template wrote it). A token with any of a message is its."""
    text, owners = chats.format.bos, [(True, False)] * len(chats.format.bos)
    for role, content in turns:
        header, _, ending = chats.format.turn(role, content)
        trained = ending.rstrip() if role == "assistant" else ""
        text += header + content + ending
        owners += [(True, False)] * len(header) + [(False, role == "assistant")] * len(content)
        owners += [(True, True)] * len(trained) + [(True, False)] * (len(ending) - len(trained))
    # Trainers do drop the white space that a row ends with.
    ids, offsets = chats.encode_with_offsets(text.rstrip())
    return [
        (id, id if owners[end - 1][1] else X, all(own for own, _ in owners[start:end]))
        for id, (start, end) in zip(ids, offsets, strict=True)
    ]


def changes(tokens, others):
    """Each way to delete, insert or replace one of the template's tokens, or to mask one of an answer's."""
    for at, (id, label, is_structural) in enumerate(tokens):
        before, after = tokens[:at], tokens[at + 1 :]
        if label != X:
            yield f"mask {at}", [*before, (id, X, True), *after]
        if not is_structural:
            continue
        yield f"delete {at}", before + after
        for other, other_is_structural in others:
            new = (other, X if label == X else other, True)
            if other != id:
                yield f"replace {at} by {other}", [*before, new, *after]
            # Text next to a message's own is only more of that message, and so is a doubled space.
            is_apart = (
                other_is_structural or not at or (tokens[at - 1][2] and other not in (id, tokens[at - 1][0]))
            )
            if is_apart:
                yield f"insert {other} at {at}", [*before, new, tokens[at], *after]


def as_row(name, tokens):
    return {"id": name, "input_ids": [id for id, _, _ in tokens], "labels": [label for _, label, _ in tokens]}


@pytest.mark.parametrize("name", ALL_FORMATS)
@settings(max_examples=2, phases=[Phase.generate], deadline=None, suppress_health_check=list(HealthCheck))
@given(texts=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=2))
def test_no_change_of_one_token_passes(name, texts, tmp_path):
    chats = Chats(tmp_path, ALL_FORMATS[name])
    turns = [turn for question, answer in texts for turn in (("user", question), ("assistant", answer))]
    tokens = marked_tokens(chats, turns)
    if name == "unterminated":
        tokens += [(id, id, False) for id in chats.encode(chats.format.eos)]
    added = {id for id, _, is_structural in tokens if is_structural and chats.is_added(id)}
    others = [(id, True) for id in sorted(added)] + [
        (chats.encode(text)[0], False) for text in ("\n", " ", "x")
    ]
    rows = [as_row("healthy", tokens), *(as_row(*change) for change in changes(tokens, others))]
    report = audit(rows, tokenizer=tmp_path, retokenize="all", max_findings=10**6)
    flagged = {finding["sample_id"] for finding in report["findings"]}
    unflagged = [row for row in rows if row["id"] not in flagged]
    # Some findings are about a dataset, so a row without any is tried as a dataset of its own.
    passing = [row for row in unflagged if audit([row], tokenizer=tmp_path).status == "pass"]
    assert passing == rows[:1], str([(row["id"], chats.decode(row["input_ids"])) for row in passing])

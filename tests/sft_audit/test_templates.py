"""Roles from chat templates: right where the evidence is there, and unknown where it is not."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from json_regress.plugin import Executor
from json_regress_sft import Failure, audit, plan
from json_regress_sft.auditing.engine import run_audit
from json_regress_sft.options import Options
from json_regress_sft.render import views
from json_regress_sft.templates import probes
from tests.sft_audit.formats import FORMATS, Chats
from tests.sft_audit.helpers import X, found, spans

NO_ROLE = "ROLE_PROVENANCE_MISSING"
TURNS = [
    ("system", "Be brief."),
    ("user", "\nWhat is the capital of Peru?"),
    ("assistant", '<think>Ask.</think><tool_call>{"name": "atlas", "arguments": {}}</tool_call>'),
    ("tool", '{"capital": "Lima"}'),
    ("assistant", "Lima."),
    ("user", "assistant\nuser"),
    ("assistant", "Yes."),
]


def roles_of(chats, row):
    viewer = views.find([row], Options(tokenizer=chats.folder), "row-1")
    return [token.role for token in viewer.sample().tokens]


@pytest.mark.parametrize(
    ("name", "model"),
    [(name, "bytes") for name in FORMATS]
    + [(name, model) for name in ("llama", "gemma") for model in ("pieces", "words")],
)
def test_every_token_gets_its_role(name, model, tmp_path):
    chats = Chats(tmp_path, FORMATS[name], model=model)
    row, roles = chats.chat(*TURNS[name == "gemma" :])
    assert roles_of(chats, row) == roles
    report = audit([chats.stopped(row)] * 2, tokenizer=tmp_path, unpacked=name == "chatml")
    # The vocabulary of a few words has no token for most of what the answers say.
    unknown = [
        at for at, id in enumerate(row["labels"]) if model == "words" and id == chats.encode("<unk>")[0]
    ]
    specials = [("SPECIAL_TOKEN_IN_ANSWER", at) for at in unknown]
    assert found(report) == specials * 2
    assert audit([row], tokenizer=tmp_path)["layout"]["role_coverage"] == 1

    leaky = chats.stopped(row | {"labels": [X, *row["input_ids"][1:]]})
    report = audit([leaky], tokenizer=tmp_path, roles="assistant,tool", unpacked=True)
    excluded = [
        ("ROLE_POLICY_VIOLATION", at) for at, role in enumerate(roles) if at and role in ("system", "user")
    ]
    # Where answers have no terminator, a trained marker after one is how the model stops.
    stops = [at for at in range(1, len(roles)) if name == "unterminated" and roles[at - 1] == "assistant"]
    wanted = [finding for finding in excluded if finding[1] not in stops] + specials
    assert found(report) == sorted(wanted, key=lambda finding: finding[1])


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_row_never_gets_a_wrong_role(name, tmp_path):
    chats = Chats(tmp_path, FORMATS[name])
    row, roles = chats.chat(*TURNS[name == "gemma" :])
    cuts = [slice(at, None) for at in range(1, len(roles))] + [slice(at) for at in range(1, len(roles))]
    rows = [{"input_ids": row["input_ids"][cut], "labels": row["labels"][cut]} for cut in cuts]
    options = Options(tokenizer=tmp_path, unpacked=True)
    done = views.revisit(run(rows, options), range(len(rows)))
    for cut, (_, viewer) in zip(cuts, done, strict=True):
        given = [token.role for token in viewer.sample().tokens]
        wrong = [
            (ours, real) for ours, real in zip(given, roles[cut], strict=True) if ours not in (real, None)
        ]
        # ChatML's tool turn is a user turn up to its first character.
        assert not wrong or (name == "chatml" and set(wrong) == {("user", "tool")} and len(wrong) <= 3)
        assert (NO_ROLE in viewer.hits) == (None in given)


def run(rows, options):
    return run_audit(rows, options, plan.load_vocabulary(options), Executor(1))


QUESTION = "<|im_start|>user\nHi<|im_end|>\n"
ANSWER = "<|im_start|>assistant\n«Lima<|im_end|>»\n"


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("Hi<|im_end|>\n" + ANSWER, None),
        (QUESTION + ANSWER + "<|im_start|>", None),
        (QUESTION + ANSWER + "<|im_start|>assistant", None),
        (QUESTION + ANSWER + "<|im_start|>user\n<tool", None),
        (QUESTION + ANSWER + "<|im_start|>critic\nNo<|im_end|>\n", "TEMPLATE_MISMATCH"),
        (QUESTION + "<|im_start|>assistants\n«Lima<|im_end|>»\n", "TEMPLATE_MISMATCH"),
        (QUESTION + "loose text" + ANSWER, "TEMPLATE_MISMATCH"),
        (QUESTION + ANSWER + "<|im_start|>assistant<|im_end|>", "TEMPLATE_MISMATCH"),
        (QUESTION + ANSWER + "<|im_start|>user\n<", None),
        (QUESTION + "\n \n" * 70 + ANSWER, "TEMPLATE_MISMATCH"),
        ("<|im_start|>user\nA quoted marker: " + ANSWER, "TEMPLATE_MISMATCH"),
        (QUESTION + "<|im_start|>assistant\n«Lima<pad>Peru<|im_end|>»\n", "SPECIAL_TOKEN_IN_ANSWER"),
    ],
)
@pytest.mark.parametrize("roles", ["assistant", "all"])
def test_what_the_template_does_not_explain_is_unknown(text, fault, roles, tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"])
    rows = [chats.marked(QUESTION + ANSWER), chats.marked(text)]
    report = audit(rows, tokenizer=tmp_path, roles=roles, unpacked=True)
    assert {finding["sample_id"] for finding in report["findings"]} == {"row-2"}
    assert list(report["finding_counts"].keys() - {NO_ROLE}) == ([fault] if fault else [])
    assert NO_ROLE in report["finding_counts"]
    assert 0 < report["layout"]["role_coverage"] < 1


def test_an_unlearnt_marker_does_not_continue_an_answer(tmp_path):
    chats = Chats(tmp_path, FORMATS["unterminated"])
    report = audit([chats.marked("<sop><|user|>Hi<|assistant|>«Lima<|other|>secret»")], tokenizer=tmp_path)
    assert found(report) == [NO_ROLE, ("SPECIAL_TOKEN_IN_ANSWER", 6)]
    assert report["checks_not_run"] == [
        "TOKEN_OUT_OF_VOCAB",
        "END_OF_TURN_NOT_SUPERVISED",
        "ANSWER_TRUNCATED",
        "ANSWER_CUT_AND_ENDED",
    ]


def test_system_text_in_a_user_turn_is_never_passed_as_the_users(tmp_path):
    chats = Chats(tmp_path, FORMATS["gemma"])
    rows = [
        chats.marked(
            "<bos><start_of_turn>user\n«Be\n\nHi<end_of_turn>\n<start_of_turn>model\nLima<end_of_turn>»\n"
        )
    ]
    assert found(audit(rows, tokenizer=tmp_path, roles="user,assistant")) == [NO_ROLE]
    report = audit(rows, tokenizer=tmp_path, roles="system,user,assistant")
    assert report.status == "pass"
    assert "puts system text in user turns" in report.summary()


def test_declared_spans_win(tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"])
    row = chats.marked(f"<|im_start|>user\n«Hi»<|im_end|>\n{ANSWER}")
    size = len(row["labels"])
    assert audit([row | {"spans": spans((0, size, "assistant"))}], tokenizer=tmp_path, unpacked=True)
    assert found(
        audit([row | {"spans": spans((1, size, "assistant"))}], tokenizer=tmp_path, unpacked=True)
    ) == [NO_ROLE]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('no chats') }}", "no chats"),
        ("{% for", "TemplateSyntaxError"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "did not finish"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        ("{{ 'x' * 200000 }}", "became over"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ messages[-1].content }}", "each message"),
        ("{% for m in messages %}### {{ m.content }}<|im_end|>{% endfor %}", "a question from an answer"),
        ("{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}", "do not tell"),
        ("{% for m in messages %}### {{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}", "did another"),
    ],
)
def test_a_template_that_gives_no_roles_says_why(template, message, tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "RENDER_SECONDS", 1)
    chats = Chats(tmp_path, FORMATS["chatml"], chat_template=template)
    report = audit([chats.marked(QUESTION + ANSWER)], tokenizer=tmp_path, roles="all", unpacked=True)
    assert (report.status, found(report)) == ("review", [NO_ROLE])
    assert message in report["findings"][0]["message"]
    assert message in report.summary()
    assert "END_OF_TURN_NOT_SUPERVISED" in report["checks_not_run"]


def test_the_wrong_tokenizer(tmp_path):
    row, _ = Chats(tmp_path / "right", FORMATS["chatml"]).chat(*TURNS)
    for name in ("llama", "gemma"):
        report = audit(
            [row], tokenizer=Chats(tmp_path / name, FORMATS[name]).folder, roles="all", unpacked=True
        )
        assert report.status != "pass"
        assert "another tokenizer or template" in report.summary()


def test_where_a_template_may_be(tmp_path):
    template = FORMATS["chatml"].template
    named = [{"name": "tool_use", "template": "?"}, {"name": "default", "template": template}]
    rows = [Chats(tmp_path, FORMATS["chatml"], chat_template=named).marked(QUESTION + ANSWER)]
    assert audit(rows, tokenizer=tmp_path, unpacked=True)
    (tmp_path / "chat_template.jinja").write_text("?")
    assert not audit(rows, tokenizer=tmp_path, unpacked=True)
    (tmp_path / "mine.jinja").write_bytes(template.replace("\n", "\r\n").encode("utf-8-sig"))
    assert audit(rows, tokenizer=tmp_path, unpacked=True, chat_template=tmp_path / "mine.jinja")


def test_the_vocabulary_size_is_the_models(tmp_path):
    row = Chats(tmp_path, FORMATS["chatml"]).marked(QUESTION + ANSWER)
    most = max(row["input_ids"])
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"vocab_size": most}}))
    assert "TOKEN_OUT_OF_VOCAB" in audit([row], tokenizer=tmp_path)["finding_counts"]
    assert audit([row], tokenizer=tmp_path, unpacked=True, vocab_size=most + 1)


def test_a_folder_that_is_no_tokenizer(tmp_path):
    for source, message in (
        (tmp_path, r"no tokenizer\.json"),
        (tmp_path / "gone", "must be a folder"),
        (3, "not a name"),
    ):
        with pytest.raises(Failure, match=message):
            audit([], tokenizer=source)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(Failure, match="not a tokenizer"):
        audit([], tokenizer=tmp_path)


def test_a_template_that_wants_its_content_in_parts(tmp_path):
    text = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    for template in (text, "{{ m.content[0]['text'] + '' }}"):
        chatml = FORMATS["chatml"].template.replace("{{ m.content }}", template)
        chats = Chats(tmp_path, FORMATS["chatml"], chat_template=chatml)
        row, roles = chats.chat(*TURNS)
        assert roles_of(chats, row) == roles


@pytest.mark.parametrize("in_files", [False, True])
def test_conversations_with_tools_are_written_by_the_tool_use_template(in_files, tmp_path):
    default = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    named = {"default": default, "tool_use": FORMATS["chatml"].template}
    listed = [{"name": name, "template": template} for name, template in named.items()]
    chats = Chats(tmp_path, FORMATS["chatml"], chat_template="?" if in_files else listed)
    if in_files:
        (tmp_path / "chat_template.jinja").write_text(default)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(named["tool_use"])
    row, roles = chats.chat(*TURNS)
    assert "tool" in roles and roles_of(chats, row) == roles


def test_bos_may_open_every_turn(tmp_path):
    format = FORMATS["chatml"]._replace(bos="<|im_start|>")
    chats = Chats(tmp_path, format)
    rows = [chats.marked(QUESTION + ANSWER), chats.marked("<|im_start|>" + QUESTION + ANSWER)]
    assert found(audit(rows, tokenizer=tmp_path, unpacked=True)) == [("DOUBLE_BOS", 1)]
    assert found(audit(rows[:1], tokenizer=tmp_path)) == []


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=4, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_rows_of_random_markers_do_not_reach_into_one_another(name, tmp_path, split, data):
    format = FORMATS[name]
    chats = Chats(tmp_path, format, data.draw(st.sampled_from(["<pad>", format.eos])))
    parts = [part for role, text in TURNS for part in format.turn(role, text[:4])]
    parts += [*format.markers.split(), format.bos, format.eos, "<pad>", "\n"]
    pieces = st.sampled_from([*parts, *(f"«{part}»" for part in parts)])
    # The first row shows that the template was learned, whatever the others are.
    rows = [chats.marked(f"«Lima{''.join(format.turn('user', 'Hi'))}»")]
    for _ in range(20):
        row = chats.marked("".join(data.draw(st.lists(pieces, min_size=8, max_size=8))))
        size = len(row["labels"])
        left, right = sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size))))
        mask = {"attention_mask": [int(left <= at < right) for at in range(size)]}
        packing = {"seq_lengths": [left, right - left, size - right]}
        rows.append(row | data.draw(st.sampled_from([{}, mask, packing])))
    for contract in ("causal-lm-unshifted-v1", "causal-lm-shifted-v1"):
        options = {"tokenizer": tmp_path, "contract": contract, "duplicates": True, "max_findings": 10**6}
        split(1 << 20)
        together = audit(rows, **options)
        split(1)
        assert audit(rows, **options).to_json() == together.to_json()
        assert {"ROLE_POLICY_VIOLATION", NO_ROLE} <= together["finding_counts"].keys()


def test_declared_spans_must_cover_padding_themselves(tmp_path):
    row = Chats(tmp_path, FORMATS["chatml"]).marked(ANSWER + "<pad>")
    row["spans"] = spans((0, len(row["labels"]) - 1, "assistant"))
    assert found(audit([row], tokenizer=tmp_path, unpacked=True)) == [NO_ROLE]


def test_eos_may_stand_for_bos(tmp_path):
    chats = Chats(tmp_path, FORMATS["mistral"]._replace(bos="</s>"))
    row, roles = chats.chat(*TURNS)
    assert roles_of(chats, row) == roles
    assert audit([row], tokenizer=tmp_path)
    assert roles_of(chats, chats.marked("Lima</s>[INST]")) == [None, None, "user"]
    assert roles_of(chats, chats.marked("[INST]Lima")) == ["user", "user"]


def test_bare_system_text_and_calls_that_follow_a_result_unmarked(tmp_path):
    """As in DeepSeek V3."""
    template = (
        "{{ bos_token }}{% for m in messages %}"
        "{% set after = loop.previtem and loop.previtem.role == 'tool' %}"
        "{% if m.role == 'user' %}<|user|>{% elif m.role == 'tool' %}<|result|>"
        "{% elif m.role == 'assistant' and not after %}<|assistant|>"
        "{% elif after and not m.tool_calls %}<|done|>{% endif %}"
        "{% for call in m.tool_calls or [] %}<|call|>{{ call.function | tojson }}{% endfor %}{{ m.content }}"
        "{% if m.role == 'assistant' %}{{ eos_token }}"
        "{% elif m.role == 'tool' and loop.last %}<|done|>{% endif %}{% endfor %}"
    )
    markers = "<|user|> <|assistant|> <|result|> <|done|> <|call|> <|image|>"
    chats = Chats(tmp_path, FORMATS["llama"]._replace(template=template, markers=markers, bos="<bos>"))
    parts = {
        "<bos>Be brief.": "system",
        "<|user|>Hi": "user",
        "<|assistant|><|call|>x<eos>": "assistant",
        "<|result|>1<|image|>": "tool",
        "<|call|>y<eos>": None,
        "<|result|>2<|done|>": "tool",
        "Lima<eos>": "assistant",
    }
    wanted = [role for text, role in parts.items() for _ in chats.encode(text)]
    assert roles_of(chats, chats.marked("".join(parts))) == wanted
    assert roles_of(chats, chats.marked("Lima<|user|>")) == [None, "user"]

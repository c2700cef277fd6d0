"""Raw conversations: the formats, what is reported of each row, and the sandbox that renders them."""

import gzip
import json
import math
import tracemalloc
from datetime import date

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from json_regress import compare_files
from json_regress_sft import Failure, audit, compare, raw
from tests.sft_audit.formats import FORMATS, PLAIN_FORMATS, Chats
from tests.sft_audit.helpers import found, lines, save, table

CHATML = FORMATS["chatml"].template
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Lima"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather."}}]
WITH_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}" + CHATML


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def talk(*texts):
    return [say(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]


def chat(*texts):
    return {"messages": talk(*texts)}


def each_turn(body):
    return "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n{% endfor %}"


def by_row(report):
    return [(finding["sample_id"], finding["code"]) for finding in report["findings"]]


def facts(report):
    return report.summary().partition("\n\n")[0]


HEALTHY = chat("Where is Lima?", "In Peru.")
CALLING = {
    "messages": [
        say("user", "The weather in Lima?"),
        say("assistant", "", tool_calls=[CALL]),
        say("tool", "Mild."),
        say("assistant", "It is mild."),
    ],
    "tools": TOOLS,
}


@pytest.fixture
def folder(tmp_path):
    def make(template=WITH_TOOLS):
        return Chats(tmp_path / "tokenizer", FORMATS["chatml"], chat_template=template).folder

    return make


@pytest.mark.parametrize("result", [[18, 21], ["mild", "dry"], [{"type": "text"}]])
def test_a_tools_result_may_be_any_list(result, folder):
    template = each_turn("{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}")
    messages = list(CALLING["messages"])
    messages[2] = say("tool", result, tool_call_id="call-1")
    report = audit([{"messages": messages}], tokenizer=folder(template))
    assert (report.status, by_row(report)) == ("pass", [])


ONLY_TEXT = "{{ m.content if m.content is string }}"
EACH_ITEM = "{% for x in ([m.content] if m.content is string else m.content) %}{{ ITEM }}{% endfor %}"
TEXT_PART = {"type": "text", "text": "Mild."}


@pytest.mark.parametrize(
    ("written", "result", "codes"),
    [
        (ONLY_TEXT, [{"city": "Lima", "degrees": 21}], ["CONTENT_DROPPED"]),
        (ONLY_TEXT, [{"city": "Lima", "image": "lima.jpg"}], ["CONTENT_DROPPED"]),
        (ONLY_TEXT, [{"type": "tool_result", "content": "Mild."}], ["CONTENT_DROPPED"]),
        (ONLY_TEXT, ["mild", "dry"], ["CONTENT_DROPPED"]),
        (ONLY_TEXT, [[18, 21]], ["CONTENT_DROPPED"]),
        *((ONLY_TEXT, result, ["CONTENT_DROPPED"]) for result in (42, 3.5, True, 0)),
        *(("{{ m.content }}", result, []) for result in (42, 3.5, True, 0)),
        (ONLY_TEXT, [{"type": "image", "image": "lima.jpg"}], []),
        (EACH_ITEM.replace("ITEM", "x if x is string"), ["mild", 21], ["CONTENT_DROPPED"]),
        (EACH_ITEM.replace("ITEM", "x.output or x"), [{"id": 7, "output": "Mild."}], []),
        (EACH_ITEM.replace("ITEM", "x.text or x"), [TEXT_PART], []),
        (EACH_ITEM.replace("ITEM", "x"), [TEXT_PART], ["CONTENT_MISPRINTED"]),
        ("{{ m.content }}", [TEXT_PART], ["CONTENT_MISPRINTED"]),
        ("{{ m.content }}", [{"text": "Mild.", "score": 1}], []),
    ],
)
def test_each_item_of_a_tools_result_must_be_written(written, result, codes, folder):
    messages = [*talk("Lima?", "weather()"), say("tool", result), say("assistant", "It is mild.")]
    report = audit([{"messages": messages}], tokenizer=folder(each_turn(written)))
    assert list(report["finding_counts"]) == codes


def test_an_answer_must_close_its_reasoning(folder):
    cut = ["<think>\nIt lies in the", "<think>Hm.</think>Peru.\n<think>\nOr", "[THINK]It lies in the"]
    whole = ["<think>\nHm.\n</think>\n\nPeru.", "Hm.\n</think>\nPeru.", "It starts with a `<think>` tag."]
    for make in (lambda text: chat("Lima?", text), lambda text: {"prompt": "Lima?", "completion": text}):
        report = audit(list(map(make, cut + whole)), tokenizer=folder())
        assert by_row(report) == [(f"row-{number}", "REASONING_NOT_CLOSED") for number in (1, 2, 3)]


def test_reasoning_alone_is_no_answer(folder):
    answers = [say("assistant", content, reasoning_content="Hm.") for content in ("", None)]
    answers += [say("assistant", text) for text in ("<think>\nHm.\n</think>\n\n", "Hm.</think>")]
    answers += [say("assistant", text) for text in ("Peru.<think>Yes.</think>", "<think></think>Peru.")]
    answers.append(say("assistant", "", reasoning_content="Hm.", tool_calls=[CALL]))
    template = each_turn("{{ m.reasoning_content }}{{ m.content or '' }}{{ m.tool_calls }}")
    report = audit(
        [{"messages": [say("user", "Lima?"), each]} for each in answers], tokenizer=folder(template)
    )
    assert by_row(report) == [(f"row-{number}", "EMPTY_MESSAGE") for number in (1, 2, 3, 4)]
    assert "message 2 (assistant) has only reasoning" in report.summary()


STOPPING_ROWS = [
    HEALTHY,
    {"chosen": talk("Lima?", "In Peru."), "rejected": talk("Lima?", "No.")},
    {"prompt": talk("Lima?"), "completion": [say("assistant", "In Peru.")], "label": True},
]


@pytest.mark.parametrize("row", STOPPING_ROWS)
def test_only_a_trainer_can_tell_whether_an_answer_with_no_terminator_stops(row, folder):
    assert "EOS_NOT_TRAINED" not in audit([row], tokenizer=folder())["checks_not_run"]
    report = audit([row], tokenizer=folder(CHATML.replace("<|im_end|>", "")))
    assert "EOS_NOT_TRAINED" in report["checks_not_run"]


@pytest.mark.parametrize("row", STOPPING_ROWS)
@pytest.mark.parametrize(("end", "codes"), [("<end>", ["EOS_NOT_TRAINED"]), ("{{ eos_token }}", [])])
def test_a_template_that_is_not_understood_must_still_end_an_answer(end, codes, row, folder):
    report = audit([row], tokenizer=folder("{% for m in messages %}{{ m.content }}" + end + "{% endfor %}"))
    assert "only each row's last answer" in report.summary()
    assert list(report["finding_counts"]) == codes


@pytest.mark.parametrize("kind", ["rows", "table", "jsonl", "parquet", "arrow"])
@pytest.mark.parametrize("row", [HEALTHY, {"prompt": "Where?", "completion": " Lima."}])
def test_a_length_limit_cannot_be_checked_beside_a_column_of_images(kind, row, folder, tmp_path):
    source = rows = [row | {"images": ["lima.jpg"]}]
    if kind == "table":
        source = pa.Table.from_pylist(rows)
    elif kind != "rows":
        source = tmp_path / f"rows.{kind}"
        if kind == "jsonl":
            source.write_text(json.dumps(rows[0]))
        else:
            write = parquet.write_table if kind == "parquet" else feather.write_feather
            write(pa.Table.from_pylist(rows), source)
    report = audit(source, tokenizer=folder(), max_length=500)
    assert by_row(report) == [("row-1", "MEDIA_LENGTH_UNKNOWN")]


@pytest.mark.parametrize("suffix", [None, ".parquet", ".arrow"])
@pytest.mark.parametrize(
    ("value", "is_media"),
    [
        ("photos/Lima 1.JPG", True),
        (["https://example.com/a.mp4?size=2"], True),
        ({"bytes": b"PNG", "path": None}, True),
        ({"url": "data:image/png;base64,AAAA", "width": 3}, True),
        ({"array": [0.5], "sampling_rate": 8}, True),
        ("notes.txt", False),
        ({"binary_label": 1, "day": date(2026, 1, 2), "note": "a.png is fine"}, False),
        ([0.5, 0.25], False),
    ],
)
def test_media_are_known_in_a_column_of_any_name(value, is_media, suffix, folder, tmp_path):
    source = [HEALTHY | {"attachment": value}]
    if suffix:
        source = save(tmp_path / f"rows{suffix}", source)
    report = audit(source, tokenizer=folder(), max_length=500)
    assert list(report["finding_counts"]) == (["MEDIA_LENGTH_UNKNOWN"] if is_media else [])


def test_media_beside_a_messages_content(folder):
    row = {"messages": [say("user", "Where?", images=["AAAA"]), say("assistant", "Lima.")]}
    assert by_row(audit([row], tokenizer=folder(), max_length=500)) == [("row-1", "MEDIA_LENGTH_UNKNOWN")]


@pytest.mark.parametrize(
    ("dropped", "messages"),
    [
        ("m.role == 'user'", talk("user", "Lima.")),
        (
            "m.role == 'system'",
            [
                say("system", "Answer in a few words."),
                *talk("Answer in a few words.", "Lima is the capital."),
            ],
        ),
    ],
)
def test_a_dropped_text_of_which_the_rendering_has_another_copy(dropped, messages, folder):
    tokenizer = folder(each_turn("{{ '' if " + dropped + " else m.content }}"))
    assert "CONTENT_DROPPED" in audit([{"messages": messages}], tokenizer=tokenizer)["finding_counts"]


def test_media_matter_only_in_the_rows_that_have_some_and_under_a_limit(folder):
    untyped = {"messages": [say("user", [{"video": "lima.mp4"}]), say("assistant", "Lima.")]}
    rows = [HEALTHY | {"images": []}, HEALTHY | {"image": None}, HEALTHY | {"audio": "a.wav"}, untyped]
    tokenizer = folder(each_turn("{{ m.content if m.content is string else 'A video.' }}"))
    assert audit(rows, tokenizer=tokenizer).status == "pass"
    assert by_row(audit(rows, tokenizer=tokenizer, max_length=500)) == [
        ("row-3", "MEDIA_LENGTH_UNKNOWN"),
        ("row-4", "MEDIA_LENGTH_UNKNOWN"),
    ]


def test_tools_among_the_templates_keywords_are_checked_as_the_column_is(folder):
    rows = [HEALTHY | {"chat_template_kwargs": {"tools": tools}} for tools in (TOOLS, 5, ["weather"])]
    assert by_row(audit(rows, tokenizer=folder())) == [("row-2", "MALFORMED_ROW"), ("row-3", "MALFORMED_ROW")]


@pytest.mark.parametrize("name", [*FORMATS, *PLAIN_FORMATS])
def test_healthy_chats_pass_with_the_templates_own_tokens(name, tmp_path):
    chats = Chats(tmp_path, (FORMATS | PLAIN_FORMATS)[name])
    messages = talk("Where is Lima?", "In Peru.", "And Quito?", "In Ecuador.")
    row, _ = chats.chat(*((message["role"], message["content"]) for message in messages))
    report = audit([{"messages": messages}], tokenizer=tmp_path, max_length=500)
    assert (report.status, report["token_count"]) == ("pass", len(row["input_ids"]))
    assert report["targets_by_role"].keys() == {"assistant"}
    assert "no trainer's labels were seen" in report.summary()


def test_every_format_gives_the_same_tokens(folder):
    question, answer = "Add.\n2, 2", "4"
    messages = [say("system", "Be brief."), *talk("Hi", "Hello", question, answer)]
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[each["role"]], "value": each["content"]} for each in messages]
    alpaca = {"instruction": "Add.", "input": "2, 2", "output": answer, "history": [["Hi", "Hello"]]}
    rows = [
        {"conversations": shared},
        {"conversations": shared[1:], "system": "Be brief."},
        alpaca | {"system": "Be brief."},
        {"prompt": messages[:-1], "completion": messages[-1:]},
    ]
    # A row has the same tokens as another if it is found in an evaluation set of that one.
    for row in rows:
        report = audit([row], tokenizer=folder(), overlap=[{"messages": messages}])
        assert found(report) == ["EVAL_OVERLAP"]


def test_sharegpts_function_calls_are_tool_calls(folder):
    values = ("The weather in Lima?", json.dumps(CALL["function"]), "Mild.", "It is mild.")
    turns = zip(("human", "function_call", "observation", "gpt"), values, strict=True)
    row = {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}
    row["tools"] = json.dumps([TOOLS[0]["function"]])
    assert found(audit([row], tokenizer=folder(), overlap=[CALLING])) == ["EVAL_OVERLAP"]


def test_text_gets_an_eos_and_no_template(tmp_path):
    chats = Chats(tmp_path, FORMATS["chatml"])
    rows = [{"prompt": "Lima is in", "completion": " Peru." + end} for end in ("", "<|im_end|>")]
    report = audit(rows, tokenizer=tmp_path)
    assert report.status == "pass"
    size, answer = len(chats.encode("Lima is in Peru.<|im_end|>")), len(chats.encode(" Peru.<|im_end|>"))
    assert [(each["tokens"], each["supervised_tokens"]) for each in report["samples"]] == [(size, answer)] * 2
    faulty = [{"prompt": "a", "completion": " "}, {"prompt": "a<|im_end|>", "completion": "b"}]
    assert found(audit(faulty, tokenizer=tmp_path)) == ["EMPTY_MESSAGE", "MARKER_IN_MESSAGE"]


def test_only_a_completions_answers_count(folder):
    messages = talk("Hi", "A long greeting, which is only a prompt.", "Lima?", "Peru.")
    whole, last = (
        audit([row], tokenizer=folder())["supervised_tokens"]
        for row in ({"prompt": messages[:3], "completion": messages[3:]}, chat("Lima?", "Peru."))
    )
    assert whole == last


def calling(arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"messages": [say("user", "The weather?"), say("assistant", "", tool_calls=[call])]}


def offering(*names):
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    return HEALTHY | {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize(
    "rows",
    [
        [calling({"city": "Lima", "days": 2}), calling({"city": "Oslo"})],
        [calling({"at": [{"city": "Lima", "days": 2}]}), calling({"at": [{"city": "Oslo"}]})],
        [offering("city", "days"), offering("city")],
    ],
)
def test_nulls_that_arrow_puts_into_calls_and_tools_are_found(rows, suffix, folder, tmp_path):
    assert audit(rows, tokenizer=folder())
    for source in (save(tmp_path / f"data{suffix}", rows), table(rows)):
        report = audit(source, tokenizer=folder())
        assert (report.status, by_row(report)) == ("review", [("row-2", "NULLS_FILLED_IN")])
        assert '"days" is null in this row' in report.summary()


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".arrow"])
def test_every_container_gives_the_same_report(suffix, folder, tmp_path, split):
    other_call = {"type": "function", "function": {"name": "time", "arguments": {"city": "Oslo"}}}
    other = {"messages": [say("user", "Time?"), say("assistant", "", tool_calls=[other_call])]}
    rows = [HEALTHY, CALLING, other, chat("a", "b", "c"), chat("a<|im_end|>", "b")] * 2
    expected = audit(rows, tokenizer=folder(), max_length=40).to_dict()
    split(400, 1600)
    if suffix in (".parquet", ".arrow"):
        # One row group is shared among several pieces.
        shared = audit(save(tmp_path / f"one{suffix}", rows, group=10), tokenizer=folder(), max_length=40)
        assert shared["findings"] == expected["findings"]
    for source in (save(tmp_path / f"data{suffix}", rows), table(rows), iter(rows))[
        : 3 if "q" in suffix else 1
    ]:
        actual = audit(source, tokenizer=folder(), max_length=40).to_dict()
        for key in ("status", "findings", "samples"):
            assert actual[key] == expected[key]


def test_json_that_holds_lines_and_an_array_in_gzip(folder, tmp_path):
    (tmp_path / "lines.json").write_text(lines([HEALTHY] * 2))
    (tmp_path / "array.json.gz").write_bytes(gzip.compress(json.dumps([HEALTHY] * 3, indent=2).encode()))
    (tmp_path / "empty.jsonl").write_text("\n")
    report = audit(
        [tmp_path / name for name in ("empty.jsonl", "lines.json", "array.json.gz")], tokenizer=folder()
    )
    assert (report.status, report["sample_count"]) == ("pass", 5)


def test_a_malformed_first_row_of_an_array_is_named(folder, tmp_path):
    path = save(tmp_path / "data.json", [{"messages": None}, HEALTHY])
    assert by_row(audit(path, tokenizer=folder())) == [("row-1", "MALFORMED_ROW")]


def test_messages_that_arrow_stores_as_json(folder):
    texts = pa.array([json.dumps(message) for message in CALLING["messages"]], pa.json_())
    columns = {"messages": pa.ListArray.from_arrays([0, 4], texts), "tools": [json.dumps(TOOLS)]}
    assert found(audit(pa.table(columns), tokenizer=folder(), overlap=[CALLING])) == ["EVAL_OVERLAP"]


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_the_report_does_not_depend_on_the_jobs(suffix, folder, tmp_path, split):
    rows = [HEALTHY, CALLING, {"messages": 3}, chat("a", "b " * 50), chat("a", "")] * 8
    path = save(tmp_path / f"data{suffix}", rows)
    whole = audit(path, tokenizer=folder(), max_length=60, jobs=1).to_dict()
    split(1000, 12_000)
    assert audit(path, tokenizer=folder(), max_length=60, jobs=2).to_dict() == whole


FAULTS = [
    ({"messages": "Hi"}, "MALFORMED_ROW", "messages must be a list"),
    ({"messages": []}, "MALFORMED_ROW", "messages is empty"),
    ({"messages": ["Hi"]}, "MALFORMED_ROW", "messages[0] must be an object"),
    ({"messages": [{"content": "Hi"}]}, "MALFORMED_ROW", "messages[0] has no role"),
    (chat("Hi", None), "MALFORMED_ROW", "messages[1] has no content"),
    (chat("Hi", 4), "MALFORMED_ROW", "has 4 for its content"),
    (chat(["Hi"], "a"), "MALFORMED_ROW", "a part of its content"),
    ({"messages": [say("assistant", "", tool_calls=[{}])]}, "MALFORMED_ROW", "no name"),
    (
        {"messages": [say("assistant", "", tool_calls=[{"name": "f", "arguments": "{"}])]},
        "MALFORMED_ROW",
        "not JSON",
    ),
    (HEALTHY | {"tools": "["}, "MALFORMED_ROW", "not JSON"),
    ({"text": "Hi"}, "MALFORMED_ROW", "has only: text"),
    (7, "MALFORMED_ROW", "must be an object"),
    ({"instruction": "a", "output": "b"}, "MIXED_FORMATS", "Alpaca"),
    ({"messages": [{"from": "human", "value": "a"}]}, "MIXED_FORMATS", "ShareGPT"),
    ({"input_ids": [1], "labels": [1]}, "MIXED_FORMATS", "tokenized"),
    (chat("refuse", "a"), "TEMPLATE_REFUSED", "not this one"),
    (chat("a", "b<|im_end|>"), "MARKER_IN_MESSAGE", 'message 2 (assistant) contains "<|im_end|>"'),
    (chat("<|im_start|>user\na", "b"), "MARKER_IN_MESSAGE", "message 1 (user)"),
    (chat("a"), "NO_ANSWER", "assistant"),
    (chat("a", "b", "c"), "LAST_MESSAGE_NOT_ANSWER", "message 3 (user)"),
    (chat(" ", "b"), "EMPTY_MESSAGE", "message 1"),
    (chat("a", ""), "EMPTY_MESSAGE", "message 2"),
    ({"messages": [say("user", "a"), *talk("a", "b")]}, "MESSAGE_ORDER", "follows message 1 (user)"),
    ({"messages": talk("a", "b", "c", "d")[1:]}, "MESSAGE_ORDER", "comes first"),
    ({"messages": [*talk("a", "b"), say("system", "c"), *talk("d", "e")]}, "MESSAGE_ORDER", "(system)"),
    (
        {"messages": [*talk("a", "b"), say("tool", "c"), say("assistant", "d")]},
        "MESSAGE_ORDER",
        "calls no tool",
    ),
    ({"messages": [say("narrator", "a"), *talk("a", "b")]}, "UNUSUAL_ROLE", "narrator"),
]


def test_each_faulty_row_is_named_with_its_cause(folder, tmp_path):
    template = "{{ raise_exception('not this one') if messages[0].content == 'refuse' }}" + CHATML
    rows = [row for fault in FAULTS for row in (HEALTHY, fault[0])]
    report = audit(save(tmp_path / "data.jsonl", rows), tokenizer=folder(template))
    assert by_row(report) == [(f"row-{2 * at + 2}", code) for at, (_, code, _) in enumerate(FAULTS)]
    for finding, (_, _, cause) in zip(report["findings"], FAULTS, strict=True):
        assert cause in finding["detail"]
    assert "messages must be a list" in report.summary()


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"messages": [', "line 3"), ('{"messages": [], "messages": []}', "line 3.*messages")],
)
def test_a_line_that_is_not_strict_json_is_refused(line, message, folder, tmp_path):
    (tmp_path / "data.jsonl").write_text(lines([HEALTHY]) + "\n" + line + "\n")
    with pytest.raises(Failure, match=message):
        audit(tmp_path / "data.jsonl", tokenizer=folder())


REASONED = {"messages": [say("user", "a"), say("assistant", "b", reasoning_content="Hm.")]}
INLINE = chat("a", "<think>Hm.</think>b")
THEN_MORE = [{"messages": [*row["messages"], *talk("c", "d")]} for row in (REASONED, INLINE)]
NULL_CONTENT = {"messages": [say("user", "None of it?"), say("assistant", None, tool_calls=[CALL])]}
CALLS_IF_NULL = "{% if m.content is none %}{{ m.tool_calls | tojson }}{% else %}{{ TEXT }}{% endif %}"
LAST_REASONING = each_turn(
    "{% if loop.last %}{{ m.reasoning_content }}{{ m.content }}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "rows", "codes"),
    [
        (each_turn("{{ m.content }}"), [CALLING], ["TOOL_CALL_DROPPED", "TOOLS_DROPPED"]),
        # The name alone is not the call, although the list of tools and the question have the rest.
        (
            WITH_TOOLS.replace("call.function | tojson", "call.function.name"),
            [CALLING],
            ["TOOL_CALL_DROPPED"],
        ),
        (
            WITH_TOOLS.replace("in messages", "in messages if m.role != 'tool'"),
            [CALLING],
            ["CONTENT_DROPPED"],
        ),
        (
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            [{"messages": [say("system", "user"), *talk("a", "b")]}],
            ["CONTENT_DROPPED"],
        ),
        (each_turn("{{ m.content[:30] }}"), [chat("a" * 31, "b")], ["CONTENT_DROPPED"]),
        (
            each_turn("{{ m.content.split('</think>')[-1] }}"),
            [REASONED, INLINE, *THEN_MORE],
            ["REASONING_DROPPED"] * 4,
        ),
        (WITH_TOOLS, [NULL_CONTENT, chat([{"type": "text", "text": "a"}], "b")], ["CONTENT_MISPRINTED"] * 2),
        (WITH_TOOLS.replace("m.content", "m.content or ''"), [NULL_CONTENT], []),
        # Recent transformers take the null out, and then these two templates lose the call or fail.
        (each_turn(CALLS_IF_NULL.replace("TEXT", "m.content")), [NULL_CONTENT], ["TOOL_CALL_DROPPED"]),
        (each_turn(CALLS_IF_NULL.replace("TEXT", "'' + m.content")), [NULL_CONTENT], ["TEMPLATE_REFUSED"]),
        (LAST_REASONING, [REASONED, INLINE, *THEN_MORE], []),
        (each_turn("{{ m.content | trim | replace('\r', '') }}"), [chat(" a\r\nb ", "c\n")], []),
        (each_turn("{{ m.content | tojson(ensure_ascii=true) }}"), [chat('"é"\n', "秘鲁")], []),
        ("<|im_start|>system\nBe kind.<|im_end|>\n" + WITH_TOOLS, [HEALTHY, CALLING, REASONED, INLINE], []),
    ],
)
def test_what_a_template_drops_and_what_it_may_change(template, rows, codes, folder):
    assert found(audit(rows, tokenizer=folder(template))) == codes


def test_a_template_that_never_ends_on_one_row_names_it(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "RENDER_SECONDS", 0.2)
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template = "{% if messages[0].content == 'loop' %}" + loop + "{% endif %}" + CHATML
    path = save(tmp_path / "data.jsonl", [HEALTHY, HEALTHY, chat("loop", "a"), HEALTHY])
    with pytest.raises(Failure, match=r"data\.jsonl: line 3: the chat template did not finish"):
        audit(path, tokenizer=folder(template))


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("'x' * 10**6", "became over"),
        ("'x' * 10**10", "MemoryError"),
        ("messages.__class__.mro()", "SecurityError"),
    ],
)
def test_the_sandboxs_limits_hold_for_each_row(code, error, folder):
    template = "{% if messages[0].content == 'now' %}{{ " + code + " }}{% endif %}" + CHATML
    report = audit([chat("now", "a"), chat("a long one " * 6000, "b")], tokenizer=folder(template))
    assert by_row(report) == [("row-1", "TEMPLATE_REFUSED")]
    assert error in report["findings"][0]["detail"]


@settings(max_examples=8, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 9), min_size=2, max_size=6), min_size=1, max_size=6), st.integers(1, 90)
)
def test_the_length_limit_against_a_plain_count(tmp_path_factory, sizes, limit):
    chats = Chats(tmp_path_factory.mktemp("tokenizer"), FORMATS["chatml"])
    conversations = [talk(*("x" + " y" * size for size in row[: len(row) // 2 * 2])) for row in sizes]
    expected, ends = [], []
    for number, messages in enumerate(conversations, 1):
        at, lost = 0, False
        for index, message in enumerate(messages):
            start = at + len(chats.encode(f"<|im_start|>{message['role']}\n"))
            end = start + len(chats.encode(message["content"])) + 1
            at = end + 1
            if message["role"] == "assistant":
                ends.append(end)
                if start >= limit and not lost:
                    lost = index == 1
                    expected.append((f"row-{number}", "ALL_ANSWERS_REMOVED" if lost else "ANSWER_REMOVED"))
                elif start < limit < end:
                    expected.append((f"row-{number}", "ANSWER_CUT"))
    report = audit([{"messages": each} for each in conversations], tokenizer=chats.folder, max_length=limit)
    assert by_row(report) == expected
    assert f"--max-length {sorted(ends)[math.ceil(0.99 * len(ends)) - 1]} keeps 99%" in facts(report)


def test_the_length_that_keeps_99_percent_leaves_out_the_longest(folder):
    rows = [HEALTHY] * 99 + [chat("a", "b " * 200)]
    report = audit(rows, tokenizer=folder())
    short, long = (report["samples"][at]["tokens"] - 1 for at in (0, 99))
    assert f"--max-length {short} keeps 99% of the 100 answers whole, and {long} keeps all" in facts(report)
    assert by_row(audit(rows, tokenizer=folder(), max_length=short)) == [("row-100", "ANSWER_CUT")]


def test_a_template_that_is_not_understood_still_shows_a_cut(folder):
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    report = audit([HEALTHY, chat("a", "b " * 40)], tokenizer=folder(template), max_length=30)
    assert by_row(report) == [("row-2", "ANSWER_CUT")]
    assert "only each row's last answer" in report.summary()


def test_memory_does_not_grow_with_the_tokens(folder, tmp_path, split):
    split(20_000)

    def peak(count):
        path = save(tmp_path / "data.jsonl", [chat("a b " * 300, "c d " * 300)] * count)
        tracemalloc.start()
        assert audit(path, tokenizer=folder(), jobs=1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # The engine's one large block, which it never touches, is the same for both.
    assert peak(150) - peak(30) < 300_000


def test_ids_name_rows_and_may_repeat_outside_a_comparison(folder):
    rows = [HEALTHY | {"id": "a"}, HEALTHY | {"id": "a"}, chat("a") | {"id": 7}]
    assert by_row(audit(rows, tokenizer=folder())) == [("7", "NO_ANSWER")]
    report = compare([HEALTHY], [chat("Where is Lima?", "")], tokenizer=folder())
    assert list(report["new_finding_counts"]) == ["EMPTY_MESSAGE"]


def test_show_prints_a_raw_row(cli, folder, tmp_path):
    save(tmp_path / "data.jsonl", [HEALTHY, chat("a", "b", "c")])
    shown = cli("sft", "show", "data.jsonl", "row-2", "--tokenizer", folder())
    assert "LAST_MESSAGE_NOT_ANSWER (the last is message 3 (user))" in shown.out
    assert [line.split()[2:4] for line in shown.out.splitlines() if '"b"' in line] == [
        ["target", "assistant"]
    ]


def test_what_raw_rows_cannot_be_audited_without(folder, tmp_path):
    with pytest.raises(Failure, match=r"raw \(messages\): pass --tokenizer"):
        audit([HEALTHY])
    with pytest.raises(Failure, match="no chat template"):
        audit([HEALTHY], tokenizer=folder(None))
    with pytest.raises(Failure, match="--contract is about labels"):
        audit([HEALTHY], tokenizer=folder(), contract="causal-lm-shifted-v1")
    path = save(tmp_path / "data.jsonl", [{"chosen_ids": [1, 2], "rejected_ids": [1, 3]}])
    assert "mode sft compares rows of input_ids" in compare_files(path, path, mode="sft").summary()


@pytest.mark.parametrize(
    ("names", "format"),
    [
        (["a_text_document.bin", "a_text_document.idx"], "Megatron"),
        (["shard.00000.mds", "index.json"], "MDS"),
    ],
)
def test_megatron_and_mds_are_refused_by_name(names, format, tmp_path):
    for name in names:
        (tmp_path / name).write_bytes(b"\x02\0\0\0")
    for source in (tmp_path, tmp_path / names[0]):
        with pytest.raises(Failure, match=format):
            audit(source)


@pytest.mark.parametrize(("name", "marker"), [("llama2", "[/INST]"), ("zephyr", "<|user|>")])
def test_a_plain_text_marker_in_a_message(name, marker, tmp_path):
    Chats(tmp_path, PLAIN_FORMATS[name])
    report = audit([chat("a [b] <c>", "d"), chat("a", f"b {marker} c")], tokenizer=tmp_path)
    assert by_row(report) == [("row-2", "MARKER_IN_MESSAGE")]


@pytest.mark.parametrize(
    ("written", "codes"),
    [("a | tojson", ["CONTENT_MISPRINTED"]), ("a if a is string else a | tojson", [])],
)
def test_arguments_that_are_json_text_must_not_be_quoted_again(written, codes, folder):
    calls = "{% for c in m.tool_calls or [] %}{% set a = c.function.arguments %}{{ c.function.name }}"
    tokenizer = folder(each_turn("{{ m.content }}" + calls + "{{ " + written + " }}{% endfor %}"))

    def calling(arguments):
        call = {"type": "function", "function": {"name": "run", "arguments": arguments}}
        return [{"messages": [say("user", "Go."), say("assistant", "", tool_calls=[call])]}]

    assert found(audit(calling('{"city": "Lima"}'), tokenizer=tokenizer)) == codes
    assert found(audit(calling("{}"), tokenizer=tokenizer)) == codes
    assert audit(calling({"code": "{}"}), tokenizer=tokenizer)
    assert audit(calling({"code": '{"city": "Lima"}'}), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("row", "is_unread"),
    [
        (HEALTHY | {"system": "Be brief."}, True),
        ({"prompt": "Where?", "completion": " Lima.", "system": "Be brief."}, True),
        (HEALTHY | {"functions": [TOOLS[0]["function"]]}, True),
        ({"messages": [say("user", "Where?"), say("assistant", "Lima.", weight=0)]}, True),
        ({"messages": [say("user", "Where?", weight=0), say("assistant", "Lima.", weight=1)]}, False),
        ({"messages": [say("system", "Be brief."), *HEALTHY["messages"]], "system": "Be brief.\n"}, False),
        (HEALTHY | {"system": "", "functions": "[]"}, False),
        (HEALTHY | {"functions": "null"}, False),
        (HEALTHY | {"tools": TOOLS, "functions": [TOOLS[0]["function"]]}, False),
    ],
)
def test_a_field_that_only_some_trainers_apply_is_reported(row, is_unread, folder, tmp_path):
    tokenizer = folder()
    for source in ([row], save(tmp_path / "rows.parquet", [row])):
        assert found(audit(source, tokenizer=tokenizer)) == ["FIELD_NOT_READ"] * is_unread


@pytest.mark.parametrize("content", [None, "", "Let me look."])
@pytest.mark.parametrize("key", ["function_calls", "action"])
def test_a_field_that_the_template_writes_may_be_an_answer_and_a_call(key, content, folder):
    template = each_turn("{{ m.content or '' }}{{ m." + key + " or '' }}")
    call = say("assistant", content, id=7, **{key: "weather(city='Lima')"})
    messages = [say("user", "The weather?"), call, say("environment", "Mild."), say("assistant", "Mild.")]
    report = audit([{"messages": messages}, {"messages": messages[:2]}], tokenizer=folder(template))
    assert report, report.summary()


@pytest.mark.parametrize(
    ("content", "fields", "codes"),
    [
        ("Let me look.", {"function_calls": "weather()"}, ["TOOL_CALL_DROPPED"]),
        (None, {"function_calls": "weather()"}, ["TOOL_CALL_DROPPED"]),
        ("Mild.", {"functions": '[{"name": "weather"}]'}, ["TOOLS_DROPPED"]),
        ("I call weather() now.", {"function_calls": "weather()"}, []),
        ("Mild.", {"functions": "[]", "function_calls": None, "language": "English"}, []),
        ("", {"language": "English"}, ["EMPTY_MESSAGE"]),
        (None, {"text": "Mild."}, ["MALFORMED_ROW"]),
    ],
)
def test_a_field_that_the_template_does_not_write(content, fields, codes, folder):
    row = {"messages": [say("user", "The weather?"), say("assistant", content, **fields)]}
    assert found(audit([row], tokenizer=folder(each_turn("{{ m.content or '' }}")))) == codes


@pytest.mark.parametrize(
    ("system", "codes"), [(json.dumps(TOOLS), []), ("Tell the weather.", ["TOOLS_DROPPED"])]
)
def test_tools_that_the_system_prompt_defines_are_not_dropped(system, codes, folder):
    row = {"messages": [say("system", system), *HEALTHY["messages"]], "tools": TOOLS}
    assert found(audit([row], tokenizer=folder(each_turn("{{ m.content }}")))) == codes

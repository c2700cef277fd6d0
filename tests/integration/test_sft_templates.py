"""Real chat templates and real vocabularies: what transformers renders passes."""

# DeepSeek's markers have full-width bars.
# ruff: noqa: RUF001

import functools
import itertools
import json
import re
import shutil

import pytest
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from json_regress_sft import Failure, audit, audit_trainer
from tests.integration.chat_templates import (
    CONVERSATIONS,
    PERU,
    TOOLS,
    TRL_TEMPLATES,
    healthy_rows,
    package,
    say,
    small_vocabulary,
)
from tests.sft_audit.helpers import X

_LOOP = (
    "{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('role') }}{% endif %}"
)
_ANSWER = "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
PLAIN_TEMPLATES = {
    "llama2": (
        _LOOP + "{% if m.role != 'assistant' and (loop.first or loop.previtem.role != 'system') %}"
        "{{ bos_token }}[INST] {% endif %}"
        "{% if m.role == 'system' %}<<SYS>>\n{{ m.content }}\n<</SYS>>\n\n"
        "{% elif m.role == 'user' %}{{ m.content | trim }} [/INST]"
        "{% else %}{% generation %} {{ m.content | trim }} {{ eos_token }}{% endgeneration %}"
        "{% endif %}{% endfor %}"
    ),
    "alpaca": (
        "{{ bos_token }}" + _LOOP + "{% if m.role == 'system' %}{{ m.content }}"
        "{% elif m.role == 'user' %}### Instruction:\n{{ m.content }}"
        "{% else %}### Response:\n" + _ANSWER + "{% endif %}{{ '\n\n' }}{% endfor %}"
        "{% if add_generation_prompt %}### Response:\n{% endif %}"
    ),
    "vicuna": (
        "{% if messages[0].role != 'system' %}A chat with an assistant. {% endif %}"
        + _LOOP
        + "{% if m.role == 'system' %}{{ m.content }} {% elif m.role == 'user' %}USER: {{ m.content }} "
        "{% else %}ASSISTANT: " + _ANSWER + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    ),
}
_INST = ("[INST]", "[/INST]")
PLAIN_MARKERS = dict.fromkeys(("llama2", "mistral", "mistral_v2", "mistral_v3", "llava_next"), _INST)
PLAIN_MARKERS["tinyllama"] = ("<|system|>", "<|user|>", "<|assistant|>")
"""What looks like an added token, and is plain text in the model's own tokenizer."""


@functools.cache
def vocabulary(name, scratch):
    """The text of a tokenizer.json."""
    if name == "small":
        return small_vocabulary()
    if name == "llama3":
        return (
            TikTokenConverter(str(package("llama_models") / "llama3" / "tokenizer.model"))
            .converted()
            .to_str()
        )
    folder = scratch / name
    folder.mkdir()
    shutil.copy(package("mistral_common") / "data" / "tokenizer.model.v1", folder / "tokenizer.model")
    # In the legacy way, a space is put before the text that follows each added token.
    converted = transformers.LlamaTokenizer.from_pretrained(folder, legacy=name == "legacy pieces")
    return converted.backend_tokenizer.to_str()


@pytest.fixture
def rows_of(tmp_path, tmp_path_factory):
    def build(name, vocabulary_name):
        template = PLAIN_TEMPLATES.get(name) or TRL_TEMPLATES[name].read_text("utf-8")
        plain = PLAIN_MARKERS.get(name.removesuffix("_training"), ())
        text = vocabulary(vocabulary_name, tmp_path_factory.getbasetemp())
        rows = healthy_rows(tmp_path, template, text, plain)
        assert rows.keys() >= {"single", "multi", "reasoning"}
        return rows

    return build


REAL = [
    *itertools.product(
        ("llama2", "alpaca", "vicuna", "tinyllama_training", "mistral_training"), ("pieces", "legacy pieces")
    ),
    *itertools.product(("mistral_7b_v0_3_training", "phi3_training"), ("pieces", "legacy pieces")),
    ("llama3_1_training", "llama3"),
    ("alpaca", "llama3"),
    ("qwen3_training", "llama3"),
]


@pytest.mark.parametrize(("name", "vocabulary_name"), [*((name, "small") for name in TRL_TEMPLATES), *REAL])
def test_what_transformers_renders_passes_with_no_flag(name, vocabulary_name, rows_of, tmp_path):
    report = audit(list(rows_of(name, vocabulary_name).values()), tokenizer=tmp_path)
    # GLM's own templates write nothing after the last answer, so their rows do not teach it to stop.
    never_stops = name.startswith("glm") and not name.endswith("_training")
    assert list(report["finding_counts"]) == (["EOS_NOT_TRAINED"] if never_stops else []), report.summary()
    assert report["layout"]["role_coverage"] == 1


def test_the_advice_for_sentencepiece_works(tmp_path):
    shutil.copy(package("mistral_common") / "data" / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.raises(Failure, match=r"AutoTokenizer\.from_pretrained"):
        audit([], tokenizer=tmp_path)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "new")
    assert "EMPTY_DATASET" in audit([], tokenizer=tmp_path / "new")["finding_counts"]


def _with_one_change(row, places, others):
    """The row with the token at each place deleted, or with each other one for it or before it."""
    ids, labels = row["input_ids"], row["labels"]
    for at in places:
        ways = [([], 1), *(([id], gone) for id in others for gone in (0, 1) if (id, gone) != (ids[at], 1))]
        for new, gone in ways:
            new_labels = new if labels[at] != X else [X] * len(new)
            yield {
                "id": f"{at} {new} {gone}",
                "input_ids": ids[:at] + new + ids[at + gone :],
                "labels": labels[:at] + new_labels + labels[at + gone :],
            }


@pytest.mark.parametrize(
    "family", ["gemma4", "glm4moe", "gptoss", "llama3_1", "mistral_nemo", "muse_glimmer", "qwen3"]
)
def test_no_change_of_a_trained_tag_passes(family, rows_of, tmp_path):
    rows = rows_of(f"{family}_training", "small")
    added = {
        each["id"] for each in json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))["added_tokens"]
    }
    row = rows.get("reasoned steps") or rows["two steps"]
    places = [at for at, id in enumerate(row["labels"]) if id in added]
    changed = list(_with_one_change(row, places, added & set(row["input_ids"])))
    changed += [
        row | {"id": f"mask {at}", "labels": [*row["labels"][:at], X, *row["labels"][at + 1 :]]}
        for at in places
        if row["labels"][at - 1] != X
    ]
    report = audit([row, *changed], tokenizer=tmp_path, retokenize="all", max_findings=10**6)
    flagged = {finding["sample_id"] for finding in report["findings"]}
    assert row["id"] not in flagged
    # Only such a row passes as the template writes for other reasoning, which names a tag as its last word.
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    healthy = tokenizer.decode(row["input_ids"], False)
    for text in (tokenizer.decode(each["input_ids"], False) for each in changed if each["id"] not in flagged):
        assert (healthy, 1) == re.subn(r"(?<=\.)</?tool_(call|response)>(?=</think>)", "", text)


@pytest.mark.parametrize("family", ["deepseekv3", "deepseekv3_v2", "mistral_nemo", "mistral_large_4"])
def test_no_change_of_a_marker_around_calls_and_results_passes(family, rows_of, tmp_path):
    row = rows_of(f"{family}_training", "small")["two calls"]
    # DeepSeek does not mark its tags as special.
    spec = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))
    for token in spec["added_tokens"]:
        token["special"] &= not token["content"].startswith("<｜tool")
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    added = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).get_added_tokens_decoder()
    first = next(at for at, label in enumerate(row["labels"]) if label != X)
    places = [at for at, id in enumerate(row["input_ids"]) if id in added and at >= first]
    changed = list(_with_one_change(row, places, added.keys() & set(row["input_ids"])))
    report = audit([row, *changed], tokenizer=tmp_path, retokenize="all", max_findings=10**6)
    flagged = {each["sample_id"] for each in report["findings"] if each["code"] != "DUPLICATE_SAMPLE"}
    assert flagged == {each["id"] for each in changed}


@pytest.mark.parametrize(
    ("family", "conversation", "old", "new"),
    [
        ("gptoss", "call", "<|call|>", "<|return|>"),
        ("gptoss", "single", "must be included", "must included"),
        ("gptoss", "single", "Reasoning: ", "Reason: "),
        ("gptoss", "call", "# Tools", "# Tool"),
        ("llama3_1", "system", "Knowledge Date:", "Knowledge Date"),
        ("llama3_1", "system", "2024\n\n", "2024\n"),
        ("llama3_1", "call", "Environment: ipython", "Environment: python"),
        ("mistral_large_4", "system", "[/SYSTEM_PROMPT]", "[/MODEL_SETTINGS]"),
        ("mistral_large_4", "call", "[AVAILABLE_TOOLS]", "[SYSTEM_PROMPT]"),
        ("deepseekv3", "tool", "<｜tool▁output▁begin｜>", "<｜tool▁output▁begin｜>" * 2),
        ("deepseekv3", "tool", "<｜tool▁outputs▁begin｜>", "<｜tool▁output▁begin｜>"),
        ("deepseekv3_v2", "system", "words.", "words.<｜end▁of▁sentence｜>"),
        ("gemma4", "multi", "🙂<turn|>\n", "🙂<turn|>\n<turn|>"),
        ("qwen3", "tool", "<tool_response>\n", "<tool_response>"),
        ("qwen3", "tool", "<tool_response>\n", "<tool_response> "),
        ("qwen3", "call", '<tool_call>\n{"name": "get', '<tool_call>{"name": "get'),
        ("qwen3", "call", '"name": "get_weather", "arguments"', '"name":"get_weather", "arguments"'),
        ("qwen3", "call", '", "arguments": {"city', '", "argument": {"city'),
        ("qwen3", "call", '"Quito",', '"Quito"'),
        ("qwen3", "call", '"required": ["city"]}}}', '"required": ["city"]}}'),
        ("qwen3", "call", '<tools>\n{"type"', '<tools>\ntype"'),
        ("gemma4", "call", "{city:{", "{city:"),
        ("gemma4", "call", "},required:", "}required:"),
        ("qwen3_8", "single", "</think>\n\n", "</think>\n"),
        ("qwen3_coder", "call", "Quito\n</parameter>", "Quito\n</parameter"),
        ("smollm3", "unused tools", "'description': 'A city.'", "'description' 'A city.'"),
        ("llama3_1", "call", '"type": "object",', '"type": "object"'),
        ("llama3_1", "call", '"type": "object",', '"type":"object",'),
        ("llama3_1", "call", "with its proper arguments", "with its arguments"),
        ("llama3_1", "call", '{"name": "get_weather"', 'name": "get_weather"'),
        ("llama3_1", "tool", '"days": 2}}', '"days": 2}'),
        ("llama3_1", "tool", '"days": 2}}', '"days": 2}}}'),
        ("mistral_nemo", "call", '"required": ["city"]', '"required": "city"]'),
        ("mistral_nemo", "two calls", 'h1"}, {', "h1}, {"),
        ("mistral_nemo", "two calls", "[/TOOL_RESULTS][TOOL", "[/TOOL_RESULTS]</s>[TOOL"),
        ("glm4moe", "tool", "<|observation|>\n", "<|observation|>"),
        ("glm4moe", "two calls", "</tool_response>\n", "</tool_response>"),
        ("glm4moe", "single", "</think>\n", "</think>"),
        ("glm4moe", "call", "<sop>", "<sop><think>"),
        ("glm4_7", "tool", "<|observation|>", "<|observation|><|user|>"),
        ("qwen3_6", "call", "<parameter=days>", "<parameter=days"),
        ("mistral_nemo", "two steps", "[TOOL_CALLS]", ""),
        ("mistral_nemo", "single", "is Lima", "is[TOOL_CALLS] Lima"),
        ("mistral_nemo", "single", "[/INST]", "[/INST][TOOL_CALLS]"),
        ("glm4moe", "single", "Lima.<|user|>", "Lima.<|observation|>"),
        ("glm4moe", "single", "Lima.<|user|>", "Lima.<|observation|><|user|>"),
        ("glm4moe", "system", "words.", "words.<|system|>"),
        ("glm5_3", "single", "Peru?", "<|system|>Peru?"),
        ("inkling", "single", "<|content_model_end_sampling|>", ""),
        ("gptoss", "system", "words.\n\n", "words."),
        ("smollm3", "system", "words.\n\n", "words.\n"),
    ],
)
def test_a_change_of_the_templates_own_text_is_found(family, conversation, old, new, rows_of, tmp_path):
    row = rows_of(f"{family}_training", "small")[conversation]
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    text = tokenizer.decode(row["input_ids"], skip_special_tokens=False)
    rows = []
    for each in (text, text.replace(old, new)):
        ids = tokenizer.encode(each, add_special_tokens=False).ids
        rows.append({"input_ids": ids, "labels": ids})
    report = audit(rows, tokenizer=tmp_path, roles="all", unpacked=True)
    assert {finding["sample_id"] for finding in report["findings"]} == {"row-2"}, report.summary()


def test_an_eos_may_end_a_conversation_that_has_no_terminator(rows_of, tmp_path):
    ids = rows_of("glm4moe", "small")["single"]["input_ids"]
    ids = [*ids, transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token_id]
    report = audit([{"input_ids": ids, "labels": ids}], tokenizer=tmp_path, roles="all", unpacked=True)
    assert report.status == "pass", report.summary()
    masked = [{"input_ids": ids, "labels": [*ids[:-1], X]}]
    assert (
        "EOS_NOT_TRAINED" in audit(masked, tokenizer=tmp_path, roles="all", unpacked=True)["finding_counts"]
    )


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("llama2", "<<SYS>>\n", "<<SYS>> "),
        ("llama2", "<<SYS>>\n", "<SYS>>\n"),
        ("llama2", "\n<</SYS>>\n\n", "\n<</SYS>>\n"),
        ("llama2", "\n<</SYS>>\n\n", "\n\n"),
        ("alpaca", "words.\n\n", "words.\n"),
        ("alpaca", "Lima.</s>\n\n", "Lima.</s>\n\n\n"),
        ("alpaca", 'Instruction:\n"Hi', 'Instruction:"Hi'),
        ("vicuna", "Lima.</s>", "Lima.</s>\n"),
        ("vicuna", "Lima.</s>", "Lima.</s></s>"),
    ],
)
def test_a_change_of_a_plain_templates_own_text_is_found(name, old, new, rows_of, tmp_path):
    row = rows_of(name, "small")["system multi"]
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    text = tokenizer.decode(row["input_ids"], skip_special_tokens=False)
    encoded = (
        tokenizer.encode(each, add_special_tokens=False).ids for each in (text, text.replace(old, new))
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in encoded]
    report = audit(rows, tokenizer=tmp_path, roles="all", unpacked=True)
    assert {finding["sample_id"] for finding in report["findings"]} == {"row-2"}, report.summary()


def _with_system(prompt):
    return [say("system", prompt), *PERU]


def _with_tool(result, arguments='{"city": "Quito"}'):
    question, asks, answered, answer = CONVERSATIONS["tool"]["conversation"][1:5]
    call = asks["tool_calls"][0] | {"function": {"name": "get_weather", "arguments": arguments}}
    return [question, asks | {"tool_calls": [call]}, answered | {"content": result}, answer]


def _with_written_call(text, end="", start=""):
    return [PERU[0], say("assistant", f"{start}<tool_call>{text}</tool_call>{end}")]


_CALL = '\n{"name": "f", "arguments": {"city": "Quito"}}\n'
_META_PROMPT = (
    "Given the following functions, please respond with a JSON for a function call with its proper arguments "
    'that best answers the given prompt.\n\nRespond in the format {"name": function name, "parameters": '
    "dictionary of argument name and its value}. Do not use variables.\n\nWhat is the capital of Peru?"
)
_XML = '<parameter name="a">\n1\n</parameter>\n<parameter name="b">\n2\n</parameter>\n</parameters>'


@pytest.mark.parametrize(
    ("family", "messages"),
    [
        (
            "qwen2_5",
            _with_system("You are Qwen, created by Alibaba Cloud. You are a helpful coder."),
        ),
        ("smollm2", _with_system("You are a helpful AI assistant named SmolLM, trained by Acme")),
        (
            "gptoss",
            _with_system("You are ChatGPT.\nKnowledge cutoff: 2023-10\nCurrent date: 2024-01-01"),
        ),
        ("llama3_1", _with_system("Environment: production\nBe kind.")),
        ("llama3_1", _with_tool({"rain": 0}, {"city": "Quito"})),
        ("gptoss", _with_tool([17, 25], {"city": "Quito"})),
        ("qwen2_5", _with_tool("", {"city": "Quito"})),
        ("qwen3", _with_tool("sunny", '{\n  "city": "Quito"\n}\n')),
        ("qwen3", _with_written_call('\n{"arguments": {"city": "Quito"}, "name": "f"}\n', end="\n")),
        ("qwen2_5", _with_written_call("\n{'arguments': {'city': 'Quito'}, 'name': 'f'}\n")),
        ("qwen2_5", _with_written_call('{"name":"f","arguments":{"city":"Quito"}}')),
        ("qwen2_5", _with_written_call(_CALL, start="Let me see. ", end="\nOne moment.")),
        ("qwen3", _with_written_call(_CALL, end=f" and <tool_call>{_CALL}</tool_call>")),
        ("qwen3_coder", _with_written_call("\n<function=f>\n</function>\n", start="So: ", end=" Done.")),
        ("qwen3", [PERU[0], PERU[1] | {"reasoning_content": "No <tool_call>, so no <tool_response>."}]),
        ("qwen3", _with_written_call(_CALL, start="<think>\nUse <tool_call></tool_call>.\n</think>\n\n")),
        ("qwen3_coder", _with_tool("done", {"text": _XML, "city": "Quito"})),
        ("qwen3_coder", _with_tool("done", {"text": "1\n</parameter>\n</config>", "city": "Quito"})),
        ("llama3_1", _with_system("Cutting Knowledge Date: December 2023\nToday Date: 1 May 2025\nBe kind.")),
        ("llama3_1", [say("user", _META_PROMPT), PERU[1]]),
        (
            "gptoss",
            _with_system(
                "# Tools\n\n## search\nCalls to these tools go to the commentary channel: 'functions'."
            ),
        ),
        ("gemma3", _with_system("")),
        ("gemma3", _with_system(" Be kind.")),
        ("gemma3", _with_system("\nBe kind.\n")),
        ("smollm3", [*_with_written_call(_CALL), say("tool", ""), say("tool", "\n"), PERU[1]]),
        ("llama3_1", [PERU[0], say("assistant", '{"name": "f", "parameters": {}}; {"name": "g"}')]),
        ("llama3_1", [PERU[0], say("assistant", "{'name': 'f', 'parameters': {'a': \"it's\"}}")]),
        ("llama3_1", [PERU[0], say("assistant", "name: f, parameters: none")]),
        ("qwen3", [PERU[0], PERU[1] | {"reasoning_content": "They want <think> tags."}]),
        ("qwen3", _with_written_call(_CALL, start="I use the `<tool_call>` tag.\n")),
        ("glm4moe", [PERU[0], PERU[1] | {"reasoning_content": "No <tool_response> or `<tool_response>`."}]),
        ("glm4moe", _with_tool("sunny", {"city": "Quito"})[:-1]),
    ],
)
def test_data_that_is_much_like_the_templates_own_text_passes(family, messages, rows_of, tmp_path):
    rows_of(f"{family}_training", "small")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    row = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    report = audit([dict(row)], tokenizer=tmp_path, loss_mask="assistant_masks")
    assert report.status == "pass", report.summary()


@pytest.mark.parametrize(
    ("family", "old", "new", "code"),
    [
        ("gemma3", "user\n", "user\n\n", "TEMPLATE_MISMATCH"),
        ("gemma3", "user\n", "user\n ", "TEMPLATE_MISMATCH"),
        ("smollm3", "17 + 25?", "", "EMPTY_QUESTION"),
        ("llama3_1", "2024\n\n", "2024\nBe kind.\n\nBe brief.", "TEMPLATE_TEXT_CHANGED"),
    ],
)
def test_what_no_system_prompt_or_result_explains_is_still_found(family, old, new, code, rows_of, tmp_path):
    rows = rows_of(f"{family}_training", "small")
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    text = tokenizer.decode(rows["single" if family == "gemma3" else "multi"]["input_ids"], False)
    ids = tokenizer.encode(text.replace(old, new), add_special_tokens=False).ids
    assert (
        code in audit([{"input_ids": ids, "labels": ids}], tokenizer=tmp_path, roles="all")["finding_counts"]
    )


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_coder", "glm4moe"])
def test_a_changed_copy_of_the_instructions_on_tools_is_a_system_prompt(family, rows_of, tmp_path):
    """The row with one changed word is byte for byte that of a conversation with no tools, so it passes."""
    rows_of(f"{family}_training", "small")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    changed = tokenizer.apply_chat_template(PERU, TOOLS, tokenize=False).replace("You ", "We ")
    prompt = re.search(r"system\|?>?\n(.*?)<\|(im_end|user)\|>", changed, re.DOTALL)[1]
    assert tokenizer.apply_chat_template(_with_system(prompt), tokenize=False) == changed
    row = tokenizer.apply_chat_template(_with_system(prompt), return_assistant_tokens_mask=True)
    report = audit([dict(row)], tokenizer=tmp_path, loss_mask="assistant_masks")
    assert report.status == "pass", report.summary()


@pytest.mark.parametrize(
    "family", ["llama3_1", "mistral_nemo", "mistral_large_4", "qwen3", "smollm3", "gemma4"]
)
def test_any_definitions_that_the_template_is_given_pass(family, rows_of, tmp_path):
    rows_of(f"{family}_training", "small")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    function = TOOLS[0]["function"] | {"description": 'It\'s "naïve":\n{"a": "b"} \\d </tools> ]'}
    untyped = {"properties": {"page[size]": {"type": "array", "items": {"enum": [1, None]}}}}
    tools = [
        *TOOLS,
        *({"type": "function", "function": function | more} for more in ({}, {"parameters": untyped})),
    ]
    messages = [say("user", '{"a" 1} is what?'), PERU[1]]
    row = tokenizer.apply_chat_template(messages, tools, return_assistant_tokens_mask=True)
    report = audit([dict(row)], tokenizer=tmp_path, loss_mask="assistant_masks")
    assert report.status == "pass", report.summary()


@pytest.fixture
def tokenizer_of(tmp_path):
    """Llama 3's real vocabulary with a family's template, and with no token for the tags in `plain`."""

    def build(family, plain=()):
        template = TRL_TEMPLATES[f"{family}_training"].read_text("utf-8")
        healthy_rows(tmp_path, template, vocabulary("llama3", tmp_path.parent), plain)
        return transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)

    return build


def _codes(tokenizer, *chats):
    """The codes of each chat, as TRL labels it. A token of the last message that touches «this» is masked."""
    rows = []
    for index, (*earlier, last) in enumerate(chats):
        messages = [*earlier, last | {"content": re.sub("[«»]", "", last["content"])}]
        row = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        masks = row["assistant_masks"]
        if "«" in last["content"]:
            _, masked, rest = re.split("[«»]", last["content"])
            first = text.rindex(masked + rest)
            masks = [
                0 if start < first + len(masked) and end > first else mask
                for mask, (start, end) in zip(masks, offsets, strict=True)
            ]
        rows.append({"id": str(index), "input_ids": row["input_ids"], "assistant_masks": masks})
    findings = audit(rows, tokenizer=tokenizer, loss_mask="assistant_masks")["findings"]
    return [sorted({each["code"] for each in findings if each["sample_id"] == row["id"]}) for row in rows]


def _answers(*texts):
    return [[PERU[0], say("assistant", text)] for text in texts]


def test_any_white_space_may_merge_with_the_end_of_a_header(tokenizer_of):
    chats = [
        chat
        for space in ("    \n", "\n    \n", "\n\t\t\t\n")
        for chat in (_with_system(space + "Be kind."), [say("user", space + "Hi"), PERU[1]])
    ]
    chats += _answers("\n    \nLima", "«\n    \n»Lima", "Lima")
    assert _codes(tokenizer_of("qwen2_5"), *chats) == [[]] * 7 + [["ANSWER_START_MASKED"], []]


def test_a_token_that_ends_the_generation_prompt_and_starts_the_answer_is_content(tokenizer_of):
    tokenizer = tokenizer_of("olmo3_think", plain=("<think>", "</think>"))
    chats = _answers(
        "<think>\nHm.\n</think>\nLima", "<think>Hm.</think>Lima", "<think>«\n»Hm.\n</think>\nLima"
    )
    assert _codes(tokenizer, *chats) == [[], [], ["ANSWER_START_MASKED"]]


@pytest.mark.parametrize("family", ["qwen3", "glm4_7"])
def test_an_answer_that_is_only_reasoning_is_empty(family, rows_of, tmp_path):
    rows_of(f"{family}_training", "small")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for text, codes in (("", ["EMPTY_ANSWER"]), ("Four.", [])):
        answer = {"role": "assistant", "content": text, "reasoning_content": "Add them."}
        ids = tokenizer.apply_chat_template([{"role": "user", "content": "Two and two?"}, answer])[
            "input_ids"
        ]
        report = audit([{"input_ids": ids, "labels": ids}], tokenizer=tmp_path, roles="all")
        assert list(report["finding_counts"]) == codes


def test_indentation_after_reasoning_is_content(tokenizer_of):
    chats = _answers(
        "«<think>\n\n</think>\n\n»    return x",
        "«<think>\nHm\n</think>\n\n»    return x",
        "«<think>\n\n</think>\n\n   » return x",
        "«<think>\n\n</think>\n\n »42",
        "«<think>\nHm\n</think>\n\n\t»\treturn x",
        "«<think>»\n\n</think>\n\nLima",
    )
    assert _codes(tokenizer_of("qwen3"), *chats) == [[], []] + [["ANSWER_START_MASKED"]] * 4


def test_a_blank_text_beside_a_call(tokenizer_of):
    question, asks = CONVERSATIONS["call"]["conversation"]
    chats = [[question, asks | {"content": text}] for text in ("\n", "\n\n")]
    assert _codes(tokenizer_of("qwen3"), *chats) == [[], []]


@pytest.mark.parametrize("plain", [(), ("<tool_response>", "</tool_response>")])
@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_result_right_after_its_call_passes_only_if_masked(family, plain, tokenizer_of):
    call = f"<tool_call>{_CALL}</tool_call>"
    masked = [
        f"{call}{space}«<tool_response>{result}</tool_response>»{space}It is Lima."
        for space in ("\n", " ", "")
        for result in ("\nLima\n", " Lima is it. ", '"Lima"')
    ]
    trained = [re.sub("[«»]", "", text) for text in masked]
    code = [
        'Use\nre.search(r"<tool_response>(.*?)</tool_response>", s)',
        "Use\nf'<tool_response>\\n{x}\\n</tool_response>'",
    ]
    found = _codes(tokenizer_of(family, plain), *_answers(*masked, *trained, *code))
    assert found == [[]] * 9 + [["TOOL_RESULT_TRAINED"]] * 9 + [[]] * 2


def test_a_lost_mask_on_plain_text_does_not_ask_for_roles(rows_of, tmp_path):
    rows_of("qwen2_5", "small")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = tokenizer("Question: 1 + 1? Answer: 2</s>")["input_ids"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    trainer = transformers.Trainer(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)),
        transformers.TrainingArguments(str(tmp_path / "out"), use_cpu=True, report_to=[]),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [{"input_ids": ids, "labels": [X] * 4 + ids[4:]}],
    )
    report = audit_trainer(trainer)
    assert report["finding_counts"].keys() == {"FIRST_TOKEN_NOT_PREDICTED", "ROLE_POLICY_VIOLATION"}
    assert "use a collator that keeps the mask" in report.summary()

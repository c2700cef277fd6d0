"""A tokenizer's folder gives the audit what it gives transformers."""

import json
import shutil

import pytest
import transformers

from json_regress_sft import audit
from json_regress_sft.templates import loading
from tests.sft_audit.helpers import EXAMPLES

NEW = {"content": "<|new|>", "special": True, "normalized": False}
OLDER = {"eos_token": {"content": "<|im_start|>"}, "pad_token": "<|pad|>"}
FOLDERS = {
    "the older map wins": ({}, {"special_tokens_map.json": OLDER}),
    "the older map is passed over": ({"added_tokens_decoder": {}}, {"special_tokens_map.json": OLDER}),
    "only in the decoder": ({"added_tokens_decoder": {"9000": NEW}, "pad_token": "<|new|>"}, {}),
    "only in added_tokens.json": ({}, {"added_tokens.json": {"<|pad|>": 9001, "<|new|>": 9000}}),
    "named extras": ({"extra_special_tokens": {"image_token": "<|new|>"}}, {}),
    "listed extras": ({"additional_special_tokens": ["<|new|>", "<|pad|>"]}, {}),
    "a null beside the model's id": ({"bos_token": None}, {"config.json": {"bos_token_id": 1}}),
}


def read_both_ways(name):
    folder = loading.find_folder(str(name))
    return loading.load(folder, loading.read_settings(folder)), transformers.AutoTokenizer.from_pretrained(
        name
    )


@pytest.mark.parametrize("case", FOLDERS)
def test_special_tokens_in_every_file(case, tmp_path):
    folder = shutil.copytree(EXAMPLES / "tokenizer", tmp_path / "tokenizer")
    (folder / "config.json").unlink()
    settings, files = FOLDERS[case]
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
    for name, content in (files | {"tokenizer_config.json": config}).items():
        (folder / name).write_text(json.dumps(content))
    loaded, real = read_both_ways(folder)
    assert loaded.named_tokens == real.special_tokens_map
    assert loaded.special_ids == (real.bos_token_id, real.eos_token_id, real.pad_token_id)
    text = "<|im_start|>Lima<|new|><|pad|><|im_end|>"
    assert list(loaded.encode(text)) == real.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "FacebookAI/roberta-base"])
def test_ids_that_only_the_models_config_has(name):
    loaded, real = read_both_ways(name)
    assert loaded.special_ids == (real.bos_token_id, real.eos_token_id, real.pad_token_id)


def test_gpt2s_trained_padding_fails():
    ids = [15496, 995, 13] + [50256] * 7
    options = {"roles": "all", "unpacked": True, "accept": ["ROLE_PROVENANCE_MISSING"]}
    report = audit(
        [{"input_ids": ids, "labels": [-100, *ids[1:]]}], tokenizer="openai-community/gpt2@main", **options
    )
    assert report["finding_counts"]["PADDING_SUPERVISED"]["findings"] == 6

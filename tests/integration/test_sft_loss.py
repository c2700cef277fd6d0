"""`prediction_targets` against the real loss of a tiny, randomly initialised causal model."""

import pytest
import torch
import transformers

from json_regress_sft import audit

X = -100
IDS = [3, 4, 5, 6, 7, 8, 9, 2]
ANSWER = [X, X, X, X, 7, 8, 9, 2]
CASES = {
    "a label at position 0": ({"labels": IDS}, [1, 2, 3, 4, 5, 6, 7], []),
    "only position 0": (
        {"labels": [3] + [X] * 7},
        [],
        ["NO_PREDICTION_TARGETS"],
    ),
    "assistant only": ({"labels": ANSWER}, [4, 5, 6, 7], []),
    "supervised padding": (
        {"labels": ANSWER, "attention_mask": [1] * 6 + [0] * 2},
        [4, 5, 6, 7],
        ["PADDING_SUPERVISED"],
    ),
    "a packed boundary": (
        {"labels": ANSWER, "position_ids": [0, 1, 2, 3, 4, 5, 0, 1]},
        [4, 5, 6, 7],
        ["PACKING_CROSS_SOURCE_TARGET"],
    ),
    "a masked boundary": (
        {"labels": [X, X, X, X, 7, 8, X, 2], "position_ids": [0, 1, 2, 3, 4, 5, 0, 1]},
        [4, 5, 7],
        [],
    ),
    "right truncation": (
        {"input_ids": IDS[:6], "labels": ANSWER[:6], "original_supervised_tokens": 4},
        [4, 5],
        ["SUPERVISION_REDUCED"],
    ),
    "left truncation": (
        {"input_ids": IDS[5:], "labels": ANSWER[5:], "original_supervised_tokens": 4},
        [1, 2],
        ["SUPERVISION_REDUCED"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_targets_are_the_terms_of_the_loss(case):
    changes, targets, codes = CASES[case]
    row = {"input_ids": IDS} | changes
    report = audit([row], roles="all", unpacked=True)
    assert list(report["finding_counts"]) == codes

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    inputs = {name: torch.tensor([value]) for name, value in row.items() if isinstance(value, list)}
    # With a divisor of one the loss is the sum of its terms, and the default's is their mean.
    output = model(**inputs, num_items_in_batch=1)
    output.logits.retain_grad()
    output.loss.backward()
    reached = output.logits.grad[0].abs().sum(-1).nonzero().flatten().tolist()
    assert [position + 1 for position in reached] == targets
    assert report["prediction_targets"] == len(targets)
    if targets:
        assert (output.loss / model(**inputs).loss).item() == pytest.approx(report["prediction_targets"])

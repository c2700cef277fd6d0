"""Every finding's severity, meaning and usual fix. Findings at one token are listed in this order."""

from typing import Literal, NamedTuple

from json_regress_sft.contract import CONTRACTS, ROLES


class Cause(NamedTuple):
    severity: Literal["error", "warning", "unknown"]
    message: str
    fix: str


_ROLES = ", ".join(ROLES)
_AFTER_TRUNCATION = "compute the intervals after truncation and padding, as token indices [start, end)"

CAUSES = {
    "UNSUPPORTED_CONTRACT": Cause(
        "error", "the contract is not supported, so no sample was audited", f"use {' or '.join(CONTRACTS)}"
    ),
    "EMPTY_POLICY": Cause("error", "the policy allows no role", "allow at least one, such as assistant"),
    "INVALID_POLICY_ROLE": Cause("error", "the policy names a role that does not exist", f"use {_ROLES}"),
    "EMPTY_DATASET": Cause("error", "the dataset has no samples", "check the filter or export that made it"),
    "RESOURCE_LIMIT": Cause(
        "error", "a limit was exceeded", "split the input; for data that you trust, use --limits default"
    ),
    "INVALID_SAMPLE_ID": Cause(
        "error", "the id is empty, or an earlier sample has it", "give each sample its own id, or give none"
    ),
    "EMPTY_SAMPLE": Cause("error", "the sample has no tokens", "filter out empty rows"),
    "LENGTH_MISMATCH": Cause(
        "error", "the ids, labels and mask differ in length", "truncate and pad all the columns together"
    ),
    "INVALID_TOKEN_ID": Cause(
        "error", "the token id is negative", "copy input_ids before writing -100 into the labels"
    ),
    "TOKEN_OUT_OF_VOCAB": Cause(
        "error",
        "the token id is beyond the model's vocabulary",
        "call model.resize_token_embeddings(len(tokenizer)) and pass --vocab-size, or pad with a known token",
    ),
    "INVALID_ATTENTION": Cause(
        "error", "the mask is neither 0 nor 1", "if it numbers packed sources, pass --mask-segments"
    ),
    "LABELS_PRESHIFTED": Cause(
        "error",
        "each label is the next token, and the model will shift the labels again",
        "do not shift them; if your loss does not shift, pass --contract causal-lm-shifted-v1",
    ),
    "LABEL_TOKEN_MISMATCH": Cause(
        "error", "the label is neither the token nor -100", "copy the labels from input_ids, then mask"
    ),
    "PADDING_SUPERVISED": Cause(
        "error", "padding has a label", "set labels to -100 on padding, or leave padding to the collator"
    ),
    "DOUBLE_BOS": Cause(
        "error", "the source starts with two BOS ids", "tokenize rendered chats with add_special_tokens=False"
    ),
    "SPAN_OUT_OF_BOUNDS": Cause("error", "a span is not 0 <= start < end <= length", _AFTER_TRUNCATION),
    "UNKNOWN_ROLE": Cause("error", "the span that starts here has no valid role", f"use {_ROLES}"),
    "ROLE_OVERLAP": Cause("error", "the token is in more than one span", "end each span before the next"),
    "SEGMENT_INVALID": Cause(
        "error",
        "a segment is out of bounds or has no source_id, or the columns disagree on the boundaries",
        _AFTER_TRUNCATION,
    ),
    "SOURCE_OVERLAP": Cause(
        "error", "the token is in more than one segment", "end each segment before the next"
    ),
    "ROLE_POLICY_VIOLATION": Cause(
        "error",
        "the token is supervised in a role that the policy excludes",
        "mask it (TRL: assistant_only_loss=True); if it is meant to be trained, widen --roles",
    ),
    "PACKING_CROSS_SOURCE_TARGET": Cause(
        "error",
        "a packed source's first token is a target, so it is predicted from another source",
        "set the label of each source's first token to -100",
    ),
    "END_OF_TURN_NOT_SUPERVISED": Cause(
        "error",
        "an answer is trained but its terminator is not, so the model does not learn to stop",
        "use a pad token that is not the terminator, or mask padding by position and not by id",
    ),
    "INVALID_BASELINE": Cause(
        "error",
        "original_supervised_tokens is negative, or below the present count",
        "record the number of labels before truncation",
    ),
    "SUPERVISION_REDUCED": Cause(
        "warning",
        "the sample has fewer labels than original_supervised_tokens",
        "if truncation removed them, raise max_length",
    ),
    "NO_SUPERVISION": Cause(
        "warning",
        "every label is -100",
        "check that the response marker is the template's own, and that max_length reaches the answer",
    ),
    "NO_PREDICTION_TARGETS": Cause(
        "warning", "only position 0 has a label, so the sample adds nothing to the loss", "drop the sample"
    ),
    "FIRST_TOKEN_NOT_PREDICTED": Cause(
        "warning",
        "position 0 has a label, which the shift drops",
        "this is usual when every token is trained: pass --accept FIRST_TOKEN_NOT_PREDICTED",
    ),
    "SOURCE_NOT_SUPERVISED": Cause(
        "warning", "a packed source has no target", "drop sources with no labels before packing"
    ),
    "ANSWER_TRUNCATED": Cause(
        "warning", "the source ends inside an answer", "raise max_length, or drop samples that exceed it"
    ),
    "ANSWER_START_MASKED": Cause(
        "warning",
        "a trained answer's first token is masked",
        "measure the prompt with the same add_special_tokens setting as the full text",
    ),
    "EMPTY_ANSWER": Cause(
        "warning",
        "a trained answer has no content",
        "use a chat template that renders tool_calls, or drop empty answers",
    ),
    "DUPLICATE_SAMPLE": Cause(
        "warning", "an earlier source has the same tokens", "deduplicate after concatenating datasets"
    ),
    "EVAL_OVERLAP": Cause(
        "warning", "the evaluation set has a source with the same tokens", "deduplicate before splitting"
    ),
    "ROLE_PROVENANCE_MISSING": Cause(
        "unknown",
        "some token has no known role",
        "pass the --tokenizer and --chat-template that made the data, or declare spans; "
        "rows that start mid-turn or end inside a header have it too",
    ),
    "SOURCE_PROVENANCE_MISSING": Cause(
        "unknown",
        "some token has no known source",
        "pass --unpacked if each row is one source; otherwise keep seq_lengths or position_ids",
    ),
}
CODES = tuple(CAUSES)
ACCEPTABLE = tuple(code for code, cause in CAUSES.items() if cause.severity != "error")
RANK = {code: rank for rank, code in enumerate(CODES)}

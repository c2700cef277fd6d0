"""The constants of the audit: label contracts, roles and resource limits.

A *contract* says how the labels line up with the ids. For the ids `7 8 9`:

    causal-lm-unshifted-v1    labels -100 8 9     the model shifts them, as those of transformers do
    causal-lm-shifted-v1      labels 8 9 -100     each label is the next token already
"""

from typing import NamedTuple

UNSHIFTED = "causal-lm-unshifted-v1"
SHIFTED = "causal-lm-shifted-v1"
CONTRACTS = (UNSHIFTED, SHIFTED)

IGNORE = -100
"""The label of a token that is not supervised."""

IMAGE_PLACEHOLDER = -200
"""The id that LLaVA puts where an image's embeddings will go."""

ROLES = ("system", "user", "assistant", "tool", "text")
SYSTEM, USER, ASSISTANT, TOOL, TEXT, UNKNOWN = range(6)
"""A role as its place in `ROLES`."""


class ResourceLimits(NamedTuple):
    sample_tokens: int
    sample_intervals: int
    """Spans in one sample; likewise segments."""
    sample_interval_tokens: int
    """The summed lengths of one sample's spans and segments."""
    budget: tuple[int, int] | None = None
    """Samples and tokens in the whole dataset."""
    text_units: int | None = None
    """UTF-16 code units of text in the whole dataset."""


INTERACTIVE_TEXT_UNITS = 1 << 20
LIMITS = {
    "default": ResourceLimits(
        sample_tokens=16 << 20, sample_intervals=1 << 20, sample_interval_tokens=64 << 20
    ),
    "interactive": ResourceLimits(
        sample_tokens=10_000,
        sample_intervals=10_000,
        sample_interval_tokens=100_000,
        budget=(200, 100_000),
        text_units=INTERACTIVE_TEXT_UNITS,
    ),
}
MAX_DOCUMENT_BYTES = 2 << 30
MAX_LINE_BYTES = 512 << 20

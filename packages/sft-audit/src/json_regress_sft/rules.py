"""The rules of the `sft` comparison mode.

There is no tokenizer among them: a failure bundle must replay from what it holds.
"""

from typing import Annotated, Literal

import msgspec

from json_regress.plugin import Rules
from json_regress_sft.codes import ACCEPTABLE

Role = Literal["system", "user", "assistant", "tool", "text", "all"]


class SftRules(Rules, frozen=True, kw_only=True):
    roles: Annotated[tuple[Role, ...], msgspec.Meta(min_length=1)] | None = None
    contract: Literal["causal-lm-unshifted-v1", "causal-lm-shifted-v1"] | None = None
    unpacked: bool = False
    mask_segments: bool = False
    vocab_size: Annotated[int, msgspec.Meta(ge=1, le=(1 << 63) - 1)] | None = None
    accept: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.roles and "all" in self.roles and len(self.roles) > 1:
            raise ValueError("roles: all stands alone")
        for code in self.accept:
            if code not in ACCEPTABLE:
                raise ValueError(f"accept: {code} is not the code of a warning or of missing evidence")

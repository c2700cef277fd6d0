"""The rules of mode `checkpoints`."""

from collections import Counter
from typing import Literal

from msgspec.structs import replace

from json_regress_tensor.rules import NamedRules


class CheckpointRules(NamedRules, frozen=True, kw_only=True):
    """Compare two runs of a model layer by layer. `overrides`, `ignore` and `rename` go by layer."""

    variable_metadata: tuple[str, ...] = ()
    unpaired: Literal["stop", "report", "allow"] | None = None
    """What a layer on one side only does. Unless it is given, that depends on how layers pair."""
    pairing: Literal["names", "values"] = "names"
    align: Literal["steps", "tokens"] = "steps"

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, count in Counter(self.variable_metadata).items():
            if count > 1:
                raise ValueError(f"variable_metadata: {key!r} is listed {count} times")


def ignoring_nothing(rules: CheckpointRules) -> CheckpointRules:
    """The rules by which a reference finds the ignored layers of a port, which it follows like any other."""
    return replace(rules, ignore=(), ignore_paths=())


def metadata_name(key: str) -> str:
    """The name by which `ignore` knows a member of a safetensors file's `__metadata__`."""
    return f"__metadata__.{key}"


def member_name(layer: str, member: str) -> str:
    """The name by which `ignore` knows a member beside a JSON tensor's shape, dtype and data."""
    return f"{layer}/{member}"

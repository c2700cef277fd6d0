"""A recording without its tensors: where the run came from, and the position of each checkpoint.

The readers and the recorder all hold a recording to the contract here.
"""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Generic, Literal, TypeVar

import msgspec

from json_regress import values
from json_regress_checkpoints.format.layouts import Partner

DIGESTS = ("input_sha256", "weights_sha256")
REQUIRED_METADATA = ("model_id", *DIGESTS, "generator", "backend", "dtype", "randomness")
ARGUMENTS = "argument_sha256"
"""The metadata field with a digest for each argument, since `input_sha256` is the same in any order."""

OUTPUT = "(output)"
"""The layer name of the model itself, which no module of its own is likely to have."""
INPUT = ":(input)"
"""What follows a module's name in the layer that holds its input."""
EPSILON = f":epsilon{INPUT}"
"""What follows a norm's name in the layer that holds its epsilon, which is an input of sorts."""
WITH_NORM = ":~norm"
"""What follows a convolution's name in the layer that holds its output after a folded batch norm."""
GRAD_NORM = "(grad norm)"
"""The layer for the norm of a training step's gradients from before they were clipped. No loop is likely
to add a value of its own under this name."""
END_TO_END = "(end to end)"
"""What starts the name of a layer that a run has only if it asked: a cache, what `generate` returned, or,
in a recording that follows a port, the model's output in a run that follows nothing."""
NEW_TOKENS = ":new"
"""What follows the name of a cache's keys or values, in a layer that has only those which its call added."""
FLOAT32_BUFFERS = "float32_buffers"
"""The metadata field that lists the buffers which a 16-bit port keeps in float32, as its yardstick does."""
IDENTITIES = "identities"
"""The metadata field that lists a port's `nn.Identity` modules, which fusing leaves where others were."""
_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.)*base_model\.model\.|(?<![^.])_(?:orig_mod|(?:fsdp|checkpoint)_wrapped_module)\."
)

Name = Annotated[str, msgspec.Meta(min_length=1)]
Place = tuple[str, int, str]
"""An episode, a step and a layer."""
Mask = list[list[Literal[0, 1]]]
"""An attention mask: a list for each row of the batch, with 1 at tokens and 0 at padding."""


class PaddingEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    """A `Padding` as a file has it. Many checkpoints share a mask, so `mask` is an index into `masks`."""

    mask: Annotated[int, msgspec.Meta(ge=0)]
    token_axis: int
    batch_axis: int | None = 0


class Position(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """A checkpoint without its tensor."""

    id: Name
    episode_id: Name
    step: Annotated[int, msgspec.Meta(ge=0)]
    layer: Name
    padding: PaddingEntry | None = None
    feeds: tuple[Name, ...] = ()
    """The input layers of this step that hold this very tensor, and so are not stored again."""
    limit: Annotated[float, msgspec.Meta(ge=0)] | None = None
    """If this checkpoint followed one of a port, the `row_relative_l2` that is allowed between them."""
    partner: Partner | None = None
    """The port's layer that it followed, unless that has the same name and layout."""
    module: Name | None = None
    """The module that computed it, unless that is the one in the layer's name."""
    whole: bool = False
    """Whether `limit` is for the `relative_l2` of the whole tensor instead."""

    @property
    def place(self) -> Place:
        return self.episode_id, self.step, self.layer


Entry = TypeVar("Entry", bound=Position)


class Manifest(msgspec.Struct, Generic[Entry], forbid_unknown_fields=True, omit_defaults=True):
    schema_version: float
    metadata: msgspec.Raw
    checkpoints: list[Entry]
    masks: list[Mask] = []
    followed: bool = False

    def __post_init__(self) -> None:
        if self.schema_version != 1:
            raise ValueError(f"its schema_version is {self.schema_version:g}, and this release reads 1")


def is_result(layer: str) -> bool:
    """Whether the layer is of the model as a whole: its output, or what a run from end to end gave."""
    return layer.startswith((OUTPUT, END_TO_END))


def without_wrappers(layer: str) -> str:
    """A layer's name without what `torch.compile`, PEFT, FSDP and activation checkpointing add to it.

    >>> without_wrappers("_orig_mod.h.0._checkpoint_wrapped_module.mlp")
    'h.0.mlp'
    """
    return _WRAPPERS.sub("", layer)


def shared_prefixes(layers: Iterable[str]) -> list[str]:
    """What all the inner modules' names start with, by whole words. A user's own wrapper adds one of these.

    >>> shared_prefixes(["model.a", "model.b:0", "(output)"])
    ['', 'model.']
    """
    modules = {layer.partition(":")[0] for layer in layers}
    columns = zip(*(module.split(".")[:-1] for module in modules if "." in module), strict=False)
    words = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    return ["".join(f"{word}." for word in words[:count]) for count in range(len(words) + 1)]


def check_convertible(metadata: object) -> None:
    """Raise ValueError if the metadata, as JSON, would lose what a comparison or a rule needs.

    An array would lose its dtype. A named tuple would lose its field names, by which a rule finds a secret.
    """
    tree = values.walk(metadata)
    if tree.has_fields:
        raise ValueError("the metadata holds a named tuple, which would lose its names: pass its `_asdict()`")
    if tree.has_arrays:
        raise ValueError(
            "the metadata holds an array, which would lose its dtype: pass its `tolist()` or its `digest`, "
            "or record it as a layer"
        )


def check_metadata(metadata: Mapping[str, object]) -> None:
    """Raise ValueError unless the required fields are there, and well formed."""
    for key in REQUIRED_METADATA:
        value = metadata.get(key)
        if not isinstance(value, str) or not value:
            raise ValueError(f"the metadata needs '{key}', a non-empty string")
        if key in DIGESTS and not re.fullmatch("[0-9a-f]{64}", value):
            raise ValueError(f"the metadata's '{key}' must be 64 lowercase hex digits")


class OrderChecker:
    """Checks positions one at a time, in recorded order."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._episodes: set[str] = set()
        self._episode = ""
        self._step = 0
        self._layers: set[str] = set()

    def admit(self, position: Position) -> None:
        """Raise ValueError, and change nothing, if this position may not come next."""
        episode, step, layer = position.episode_id, position.step, position.layer
        same_episode = episode == self._episode
        same_step = same_episode and step == self._step
        if same_step and layer in self._layers:
            raise ValueError(f"the layer {layer!r} comes twice in step {step} of episode {episode!r}")
        if same_episode and step < self._step:
            raise ValueError(f"step {step} follows step {self._step} in episode {episode!r}")
        if not same_episode and episode in self._episodes:
            raise ValueError(f"episode {episode!r} comes back after another one")
        if position.id in self._ids:
            raise ValueError(f"the id {position.id!r} is used twice")
        if not same_step:
            self._episodes.add(episode)
            self._episode, self._step, self._layers = episode, step, set()
        self._ids.add(position.id)
        self._layers.add(layer)

"""Records named arrays from any framework. The PyTorch recorder is built on this one."""

import contextlib
import operator
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from json_regress.outputs import check_new
from json_regress_checkpoints.digests import digest
from json_regress_checkpoints.format.detect import SUFFIX
from json_regress_checkpoints.format.manifest import (
    FLOAT32_BUFFERS,
    Mask,
    OrderChecker,
    PaddingEntry,
    Place,
    Position,
)
from json_regress_checkpoints.format.padding import Padding, blank_padding, stated_padding
from json_regress_checkpoints.format.spool import Spool
from json_regress_checkpoints.format.writing import manifest_metadata
from json_regress_tensor.api import Array, as_array
from json_regress_tensor.formats import MAX_HEADER_BYTES
from json_regress_tensor.formats.safetensors import SAFETENSORS_DTYPES
from json_regress_tensor.model.dtypes import label_of

if TYPE_CHECKING:
    from json_regress.api import GivenRules
    from json_regress_checkpoints.following.follower import Followed, Follower

__all__ = ["Recorder", "blank_padding", "digest"]

_ENTRY_BYTES = 170
"""About what a checkpoint takes in the header, beyond its names."""
_PADDING_BYTES = 70
_FOLLOWING_BYTES = 150
_FEEDS_BYTES = 20
_STORABLE = frozenset(SAFETENSORS_DTYPES.values())


class Recorder:
    """Writes a recording when its `with` block ends well, or on `save()`.

    Values go to disk as they are added, and a run that stops early leaves nothing behind.

    Args:
        path: The new `.safetensors` file.
        follow: The recording of a port. `add` then returns the port's value to go on with, and the new
            recording carries the limits to compare the two by: see `yardstick`.
        rules: With `follow`, the rules that pair the layers, such as `rename`.
        **metadata: Where the run came from. It needs `model_id`, `backend`, `dtype`, and `input_sha256`
            and `weights_sha256`, which `digest` works out.

    Example:
        with Recorder(
            "run.safetensors", model_id="linear", backend="numpy", dtype="float32",
            input_sha256=digest(x), weights_sha256=digest(w),
        ) as recorder:
            recorder.add("hidden", x @ w)
    """

    def __init__(
        self,
        path: str | Path,
        *,
        follow: "str | os.PathLike[str] | Follower | None" = None,
        rules: "GivenRules" = None,
        **metadata: object,
    ) -> None:
        self.metadata = {"generator": "json-regress", "randomness": "none", **metadata}
        self.episode_id = "main"
        self.step = 0
        self._path = Path(path).absolute()
        if self._path.suffix.lower() != SUFFIX:
            raise ValueError(f"{path}: a recording's name must end in {SUFFIX}")
        check_new(path)
        manifest_metadata(self.metadata, [], [])  # Bad metadata is refused now, and not after the run.
        if isinstance(follow, str | os.PathLike):
            from json_regress_checkpoints.following.follower import Follower

            follow = Follower.open(follow, rules)
        if follow is not None and FLOAT32_BUFFERS in follow.port.metadata:
            self.metadata[FLOAT32_BUFFERS] = follow.port.metadata[FLOAT32_BUFFERS]
        self._follower = follow
        self._is_yardstick = False
        self._positions: list[Position] = []
        self._masks: list[Mask] = []
        self._mask_indices: dict[tuple[tuple[int, ...], bytes], int] = {}
        self._order = OrderChecker()
        self._spool = Spool(self._path)
        self._header_bytes = 0
        self._lock = threading.Lock()
        self._ended = self._saved = False

    def add(
        self,
        layer: str,
        values: object,
        *,
        attention_mask: object = None,
        token_axis: int | None = None,
        batch_axis: int | None = 0,
    ) -> Any:
        """Record an array or a tensor as it is now. Any error here ends the recording.

        Args:
            layer: Its name, which may come once in a step.
            values: A torch tensor, or anything that numpy can read.
            attention_mask: Of shape (batch, tokens), with 0 at padding. The values there are recorded
                too, but a comparison lets them differ as long as they are finite.
            token_axis: The axis of `values` that runs over the tokens. A mask needs it.
            batch_axis: The axis that runs over the batch. The same axis as `token_axis` means that the
                two are flattened into one, and None that all rows share the tensor.

        Returns:
            The value to go on with: `values`, unless the recorder follows a port that has this layer.
            Then it is the port's value in the dtype of `values`, as a torch, JAX or numpy array.

        Example:
            recorder.add("block.0", hidden, attention_mask=mask, token_axis=1)
        """
        padding = None
        if attention_mask is not None:
            with self._ending_on_error():
                padding = stated_padding(attention_mask, token_axis, batch_axis)
        followed = self.add_with_padding(layer, values, padding)
        return values if followed is None else _like(values, followed.values)

    def add_with_padding(
        self, layer: str, values: object, padding: Padding | None, module: str | None = None
    ) -> "Followed | None":
        """As `add`, for a recorder that has worked out the padding, and which `module` computed the value."""
        if self._ended:
            raise RuntimeError(f"the recording of {self._path} has ended")
        with self._ending_on_error(), self._lock:
            episode, step = self.episode_id, operator.index(self.step)
            if not (isinstance(layer, str) and layer and isinstance(episode, str) and episode and step >= 0):
                raise ValueError("a layer and an episode need a non-empty name, and a step is 0 or more")
            try:
                array = as_array(values)
                if (label := label_of(array.dtype)) not in _STORABLE:
                    raise ValueError(f"safetensors cannot hold {label}")
                if self._is_yardstick and self._follower:
                    return self._measure(self._follower, (episode, step, layer), array, padding)
                entry = None if padding is None else self._padding_entry(padding, array.shape)
            except ValueError as error:
                raise ValueError(f"the layer {layer!r} cannot be recorded: {error}") from None
            self._reserve_header(3 * (len(episode) + len(layer)) + _ENTRY_BYTES)
            position = Position(f"{episode}/{step}/{layer}", episode, step, layer, entry, module=module)
            self._order.admit(position)
            to_go_on_with = None
            if self._follower:
                self._reserve_header(2 * len(layer) + _FOLLOWING_BYTES)
                if followed := self._follower.pair(position, array):
                    to_go_on_with = followed.fitted_to(array)
                    array = followed.masked_alike(followed.with_room_for_mask(array), layer)
                    at_padding = None if padding is None else padding.positions(array.shape)
                    self._follower.judge_early(position, array, followed.values, at_padding)
            is_blank = self._follower is not None and not self._follower.needs_values(position)
            self._spool.add(position.id, array, is_blank=is_blank)
            self._positions.append(position)
            return to_go_on_with

    def note_input(self, layer: str, checkpoint: int) -> None:
        """Say that an input layer holds the very tensor of an earlier checkpoint, by that one's index."""
        with self._ending_on_error(), self._lock:
            self._reserve_header(len(layer) + _FEEDS_BYTES)
            self._positions[checkpoint].feeds += (layer,)

    def make_temporary(self) -> None:
        """Say that the file will be deleted soon, so that no time goes into getting it safely on disk."""
        self._spool.is_durable = False

    @property
    def checkpoints(self) -> int:
        """How many have been recorded."""
        return len(self._positions)

    @property
    def last_step(self) -> tuple[str, int]:
        """The episode and the step of the last checkpoint."""
        return self._positions[-1].place[:2]

    @contextlib.contextmanager
    def yardstick(self) -> Iterator[None]:
        """Set the limits of a recorder that follows, by running the reference again in this block.

        Run it in the port's dtype, or in float64 if both are float32. The block starts at step 0 of the
        episode `main`. In it `add` records nothing: it measures the error that rounding alone makes.
        Without a yardstick, each layer gets the least limit of the port's dtype.

        Example:
            with Recorder("reference.safetensors", follow="port.safetensors", **metadata) as recorder:
                run(recorder, np.float32)
                with recorder.yardstick():
                    run(recorder, np.float64)
        """
        if self._follower is None:
            raise RuntimeError("only a recorder that follows a port has a yardstick")
        place = self.episode_id, self.step
        self.start_episode("main")
        self._is_yardstick = True
        try:
            with self._ending_on_error():
                yield
        finally:
            self._is_yardstick = False
            self.episode_id, self.step = place

    def next_step(self) -> None:
        """Go on to the next step of this episode, such as the next token."""
        self.step += 1

    def start_episode(self, episode_id: str) -> None:
        """Go on at step 0 of another episode, such as the next prompt."""
        self.episode_id, self.step = episode_id, 0

    def save(self) -> None:
        """Write the file and end the recording. A `with` block does this by itself."""
        if self._saved:
            return
        try:
            if self._ended or not self._positions:
                cause = "the recording failed" if self._ended else "nothing was recorded"
                raise RuntimeError(f"{cause}, so {self._path} is not written")
            followed = self._follower is not None
            self._spool.publish(manifest_metadata(self.metadata, self._positions, self._masks, followed))
            self._saved = True
        finally:
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type is None:
            self.save()
        else:
            self._end()

    def _measure(
        self, follower: "Follower", place: Place, array: Array, padding: Padding | None
    ) -> "Followed | None":
        """Within `yardstick`, set the limit of the checkpoint at this place from the yardstick's `array`."""
        paired = follower.paired(place)
        if paired is None or paired[1].values.shape != array.shape:
            return None
        position, followed = paired
        if position.id in follower.passed:
            return followed
        at_padding = None if padding is None else padding.positions(array.shape)
        expected = self._spool.read(position.id)
        follower.measure(
            position, expected, followed.masked_alike(array, position.layer), followed.values, at_padding
        )
        if (tie_broken := followed.with_ties_broken_alike(position.layer, expected, array)) is not None:
            self._spool.replace(position.id, tie_broken)
        return followed

    def _padding_entry(self, padding: Padding, shape: tuple[int, ...]) -> PaddingEntry | None:
        if not padding.positions(shape).any():
            return None
        key = padding.is_padding.shape, padding.is_padding.tobytes()
        if key not in self._mask_indices:
            self._reserve_header(2 * padding.is_padding.size + 3 * len(padding.is_padding))
            self._mask_indices[key] = len(self._masks)
            self._masks.append((~padding.is_padding).astype(int).tolist())
        self._reserve_header(_PADDING_BYTES)
        batch_axis = None if padding.batch_axis is None else operator.index(padding.batch_axis)
        return PaddingEntry(self._mask_indices[key], operator.index(padding.token_axis), batch_axis)

    def _reserve_header(self, size: int) -> None:
        """It is better to hear of a full header now than when the run has ended."""
        self._header_bytes += size
        if self._header_bytes > MAX_HEADER_BYTES:
            count = len(self._positions)
            raise ValueError(f"the safetensors header is full at {count:,} checkpoints: record fewer")

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """The caller may catch the error, and a recording with a hole in it must not be written."""
        try:
            yield
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        self._ended = True
        self._spool.close()
        if self._follower:
            self._follower.close()


def _like(own: Any, port: Array) -> Any:
    """The port's values in the dtype and the framework of `own`, and on its device if that is torch."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(own, torch.Tensor):
        from json_regress_checkpoints.torch.values import tensor_like

        return tensor_like(own, port)
    values = port.astype(as_array(own).dtype)
    return jax.numpy.asarray(values) if jax and isinstance(own, jax.Array) else values

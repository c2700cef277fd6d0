"""Writes the steps of environments that run side by side as one valid trajectory file."""

import contextlib
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from json_regress.outputs import check_new, new_file
from json_regress.plugin import JSON_LINES

_BUFFER_BYTES = 1 << 16


class _Step(msgspec.Struct):
    episode_id: str
    step: int
    observation: msgspec.Raw
    action: msgspec.Raw
    reward: float | msgspec.Raw
    next_observation: msgspec.Raw
    terminated: bool
    truncated: bool
    cut: bool | msgspec.UnsetType = msgspec.UNSET


@dataclass
class Lane:
    """One environment's progress, and the lines that it has written."""

    prefix: str
    running: bool = False
    """Whether an episode has begun and not ended."""
    latest: bytes = b""
    """The latest observation, as JSON."""
    episodes: int = 0
    held: _Step | None = None
    """The running episode's newest step, held back since a reset may yet cut the episode there."""
    lines: bytearray = field(default_factory=bytearray)
    spooled: list[tuple[int, int]] = field(default_factory=list)
    """The offset and length of each earlier run of lines in the spool."""


class TrajectoryWriter:
    """Steps wait in a nameless file, and the trajectory appears whole on `finish` or not at all.

    It lists one lane after another. In order of time, an episode that ended a step later in one run
    would shuffle the rows of every other environment.
    """

    def __init__(self, path: str | Path, prefixes: list[str]) -> None:
        self._path = Path(path).absolute()
        if self._path.suffix.lower() not in (".json", *JSON_LINES):
            raise ValueError(f"{path}: a trajectory's name must end in .jsonl, .ndjson or .json")
        check_new(path)
        self.lanes = [Lane(prefix) for prefix in prefixes]
        self._spool = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115
        self._encoder = msgspec.json.Encoder()
        self._earlier_exception = sys.exception()

    def start(self, lane: Lane, observation: bytes) -> None:
        """Begin an episode. One that was still running ends as truncated."""
        self._check_open()
        self._end_episode(lane, cut=True)
        lane.running, lane.latest = True, observation

    def step(
        self, lane: Lane, action: bytes, reward: float, observation: bytes, terminated: bool, truncated: bool
    ) -> None:
        self._check_open()
        if not lane.running:
            raise RuntimeError("step() was called outside an episode: call reset() first")
        if lane.held is not None:
            self._write(lane, lane.held)
        lane.held = _Step(
            f"{lane.prefix}ep{lane.episodes}",
            0 if lane.held is None else lane.held.step + 1,
            msgspec.Raw(lane.latest),
            msgspec.Raw(action),
            reward if math.isfinite(reward) else msgspec.Raw(json.dumps(float(reward))),
            msgspec.Raw(observation),
            terminated,
            truncated,
        )
        lane.latest = observation
        if terminated or truncated:
            self._end_episode(lane, cut=False)

    def finish(self) -> None:
        """Write the file, unless an exception is on its way out, as through `with` or `finally`."""
        try:
            if self._spool.closed or sys.exception() not in (None, self._earlier_exception):
                return
            for lane in self.lanes:
                # Only a file's last episode may be unfinished.
                self._end_episode(lane, cut=len(self.lanes) > 1)
            if not any(lane.episodes for lane in self.lanes):
                raise RuntimeError(f"no step was recorded, so {self._path} is not written")
            as_array = self._path.suffix.lower() == ".json"
            with new_file(self._path) as file:
                file.writelines(_as_array(self._lines()) if as_array else self._lines())
        finally:
            self.abandon()

    def abandon(self) -> None:
        with contextlib.suppress(OSError):  # On a full disk, closing fails to flush again.
            self._spool.close()

    def _check_open(self) -> None:
        if self._spool.closed:
            raise RuntimeError(f"the recording of {self._path} has ended, by close() or by an error")

    def _end_episode(self, lane: Lane, *, cut: bool) -> None:
        if lane.held is not None:
            lane.held.truncated |= cut
            if lane.held.truncated:
                # Without this, a reset would hide that a time limit on the same step is gone.
                lane.held.cut = cut
            self._write(lane, lane.held)
            lane.episodes += 1
        lane.running, lane.held = False, None

    def _write(self, lane: Lane, step: _Step) -> None:
        self._encoder.encode_into(step, lane.lines, -1)
        lane.lines += b"\n"
        if len(lane.lines) >= _BUFFER_BYTES:
            lane.spooled.append((self._spool.tell(), self._spool.write(lane.lines)))
            lane.lines.clear()

    def _lines(self) -> Iterator[bytes]:
        """Yield the file in non-empty runs of whole lines."""
        for lane in self.lanes:
            for offset, length in lane.spooled:
                self._spool.seek(offset)
                yield self._spool.read(length)
            if lane.lines:
                yield bytes(lane.lines)


def _as_array(runs: Iterator[bytes]) -> Iterator[bytes]:
    for index, lines in enumerate(runs):
        yield b",\n" if index else b"[\n"
        yield lines[:-1].replace(b"\n", b",\n")
    yield b"\n]\n"

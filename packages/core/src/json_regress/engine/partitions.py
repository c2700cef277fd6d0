"""Keeping an ignored column's values out of the file names in a report.

A partitioned table spells a column in the names of its folders. With `user` ignored:

    user=ann/day=1/0.csv    is reported as    user=<ignored 1>/day=1/0.csv
    user=bob/day=1/0.csv                      user=<ignored 2>/day=1/0.csv
"""

import os
import re
from collections.abc import Callable, Iterable

import msgspec

from json_regress.config.plan import Plan
from json_regress.engine.pairing import FilePair, resolution_if_any
from json_regress.errors import Failure
from json_regress.inputs import Source


def ignored_partitions(files: Iterable[Source], plan: Plan) -> set[str]:
    """The keys of the `key=value` folders above these files whose values the rules ignore."""
    keys: set[str] = set()
    for file in files if plan.ignores_values else ():
        if "=" in file.member and (resolution := resolution_if_any(file, None, plan)):
            keys.update(
                resolution.mode.call("ignored_partitions", list, source=file, rules=resolution.rules) or ()
            )
    return keys


def with_partitions_hidden(pairs: list[FilePair], keys: set[str]) -> list[FilePair]:
    """The pairs under names that spell no value of these keys: `user=<ignored 1>/0.csv`."""
    numbers: dict[str, int] = {}

    def hidden(path: str) -> str:
        return with_values_replaced(
            path, keys, lambda step: f"<ignored {numbers.setdefault(step, len(numbers) + 1)}>"
        )

    def renamed(side: Source | None) -> Source | None:
        return side and msgspec.structs.replace(side, name=hidden(side.name))

    return [
        FilePair(hidden(pair.name), renamed(pair.expected), renamed(pair.actual), pair.parts, pair.size)
        for pair in pairs
    ]


def with_values_replaced(path: str, keys: set[str], replacement: Callable[[str], str]) -> str:
    """The path with another value in each `key=value` step that has one of these keys."""
    steps = (step.partition("=") for step in path.replace(os.sep, "/").split("/"))
    return "/".join(
        key + sign + (replacement(key + sign + value) if sign and key in keys else value)
        for key, sign, value in steps
    )


def without_partition_values(failure: Failure, expected: Source, actual: Source) -> Failure:
    """The failure with `*` for every value in the path that it names below an input.

    A folder that cannot be listed fails before anyone knows which `key=value` above it is ignored.
    """
    root = (expected if failure.location.get("side") == "expected" else actual).name
    if failure.code != "io_error" or not failure.message.startswith(root):
        return failure
    below, colon, cause = failure.message.removeprefix(root).rpartition(": ")
    message = root + re.sub(r"=[^/\\]*", "=*", below) + colon + cause
    return Failure(failure.code, message, failure.location, failure.details)

"""The rule fields that every mode has, and the field types that modes share."""

import posixpath
import sys
from decimal import Decimal
from typing import Annotated, Literal

import msgspec

from json_regress.config.listing import is_listed
from json_regress.inputs import Source

MAX_FINDINGS = 100
"""How many a report lists, unless the rules say otherwise."""

BYTES = "bytes"
"""What a `files` entry gives as its `mode` so that none runs, and that of a report in which none did."""

Bound = Annotated[int, msgspec.Meta(ge=0, le=1000)]
"""How many of something a report shows."""

Tolerance = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
"""A finite, non-negative number."""


class ExactTolerance(Decimal):
    """A finite, non-negative number that keeps every digit with which it was written.

    For a default of zero write `msgspec.field(default_factory=ExactTolerance)`.
    """


class Strict(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The base of any struct inside rules: a misspelt field is an error.

    msgspec does not inherit `kw_only`, so subclasses repeat `frozen=True, kw_only=True`.
    """


class Rules(Strict, frozen=True, kw_only=True):
    """The base of a mode's rules. Raise ValueError in `__post_init__` for a check across fields.

    class SizeRules(Rules, frozen=True, kw_only=True):
        slack: int = 0
    """

    schema_version: Literal[1]
    mode: str
    max_findings: Bound = MAX_FINDINGS
    ignore_files: tuple[str, ...] = ()

    def ignores_file(self, folder: Source, relative: str) -> bool:
        """Whether `ignore_files` lists this file of a folder that the mode reads as one input."""
        return is_listed(self.ignore_files, posixpath.join(folder.member, relative))

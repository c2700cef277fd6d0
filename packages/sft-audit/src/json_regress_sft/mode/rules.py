"""The rules of the `sft` mode: what to ignore, and the audit's options that are marked `in_rules`."""

from typing import Any

import msgspec

from json_regress.plugin import Failure, Rules
from json_regress.values import parse_path
from json_regress_sft.contract import CONTRACTS, ROLES
from json_regress_sft.data.ignored import Ignored
from json_regress_sft.options import Options, declared

_OPTIONS = [option for option in declared().values() if option.about.in_rules]
_Fields: Any = msgspec.defstruct(
    "_Fields",
    [(option.name, option.type, option.default) for option in _OPTIONS],
    bases=(Rules,),
    frozen=True,
    kw_only=True,
)


class SftRules(_Fields, frozen=True, kw_only=True):  # type: ignore[misc, call-arg]
    ignore: tuple[str, ...] = ()
    ignore_paths: tuple[str, ...] = ()

    @property
    def ignored(self) -> Ignored:
        return Ignored(self.ignore, self.ignore_paths)

    def __post_init__(self) -> None:
        for path in self.ignore_paths:
            try:
                parse_path(path)
            except ValueError as error:
                raise ValueError(f"ignore_paths: {error}") from None
        # An audit reports a bad policy or contract as a finding. Both sides of a comparison would have
        # that finding, and match, so here they are errors in the rules.
        if self.roles not in (None, ("all",)) and not (self.roles and set(self.roles) <= set(ROLES)):
            raise ValueError(f"roles: give some of {', '.join(ROLES)}, or all alone")
        if self.contract not in (None, *CONTRACTS):
            raise ValueError(f"contract: give {' or '.join(CONTRACTS)}")
        if self.accept:
            from json_regress_sft.checks import require_acceptable

            try:
                require_acceptable(self.accept)
            except Failure as failure:
                raise ValueError(f"accept: {failure.message}") from None

    def to_options(self) -> Options:
        chosen = {option.name: getattr(self, option.name) for option in _OPTIONS}
        return Options(**chosen, max_findings=self.max_findings)

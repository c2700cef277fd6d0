"""Giving every kind of finding a share of a short list, so that one cause does not hide the others.

A report lists its first findings, in a fixed order. With 500 at `/items` and 2 at `/users`, those are all
at `/items`. So a mode adds the statistic `finding_groups`, with each group's full count and a few findings
that the report does not list. Of ten lines, `shares` then gives eight to `/items` and two to `/users`.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from json_regress.reporting.findings import FindingGroup, listed_findings, listed_statistic

FINDING_GROUPS = "finding_groups"
_HIGHEST_BOUND = 1000


class Share(NamedTuple):
    """The findings to show of one group."""

    code: str
    place: str
    total: int
    findings: list[dict[str, Any]]

    @property
    def left_out(self) -> int:
        return self.total - len(self.findings)

    @property
    def name(self) -> str:
        """Such as `missing at $.users[*]`."""
        return f"{self.code} at {self.place}" if self.place else self.code

    @property
    def heading(self) -> str:
        """The name with the count, to stand above the findings in a table."""
        listed = f"{len(self.findings):,} of {self.total:,} listed" if self.left_out else f"{self.total:,}"
        return f"{self.name}: {listed}"


def examples_for_each(groups: int, max_findings: int) -> int:
    """How many findings each of so many groups is sure to have in a report: `(2, 100)` gives 20."""
    return max(max_findings // max(groups, 5), 1) if max_findings else 0


def shares(
    report: Mapping[str, Any],
    most: int | None = None,
    place_of: Callable[[dict[str, Any]], str] = lambda finding: "",
    codes: Collection[str] | None = None,
) -> list[Share]:
    """Deal out `most` findings, or all that the report has, one to each group in turn.

    Args:
        report: Of one pair of inputs.
        most: How many there is room for. If there are more groups, the last get none.
        place_of: A finding's `FindingGroup.place`. By default, findings are grouped by their code alone.
        codes: Those of the groups that are wanted, if not all are.

    Returns:
        Every group, in the order in which the report first lists it.
    """
    known: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for finding in listed_findings(report):
        known.setdefault((finding["code"], place_of(finding)), []).append(finding)
    totals = {}
    for group in listed_statistic(report["statistics"], FINDING_GROUPS, FindingGroup):
        key = group["code"], group["place"]
        known.setdefault(key, []).extend(group["examples"])
        totals[key] = group["count"]
    known = {key: found for key, found in known.items() if codes is None or key[0] in codes}
    turns = sorted((turn, index) for index, found in enumerate(known.values()) for turn in range(len(found)))
    dealt = {index: turn + 1 for turn, index in turns[:most]}
    return [
        Share(*key, max(totals.get(key, 0), len(found)), found[: dealt.get(index, 0)])
        for index, (key, found) in enumerate(known.items())
    ]


def left_out_lines(
    report: Mapping[str, Any], dealt: list[Share], in_full: bool, total: int | None = None
) -> list[str]:
    """The lines that end a list of findings: how many of each group are left out, and how to see them.

    `total` is how many findings the list is about, if it is not about all of the report's.
    """
    more = (report["findings_total"] if total is None else total) - sum(
        len(share.findings) for share in dealt
    )
    if more <= 0:
        return []
    lines = [f"and {more:,} more: {how_to_list_more(report, in_full)}"]
    if len(dealt) > 1:
        cut = [share for share in dealt if share.left_out]
        named = cut if in_full else cut[:10]
        several = [share for share in named if share.total > 1]
        lines += [f"  {share.left_out:,} of the {share.total:,} x {share.name}" for share in several]
        if single := [share.name for share in named if share.total == 1]:
            lines.append(f"  1 x {', '.join(single)}")
        if rest := more - sum(share.left_out for share in named):
            lines.append(f"  {rest:,} of other kinds")
    return lines


def how_to_list_more(report: Mapping[str, Any], in_full: bool = True) -> str:
    """What to do to see findings that are left out, of a short list or of one that is `in_full`."""
    total, bound = report["findings_total"], (report["rules"] or {}).get("max_findings", 0)
    if total <= len(report["findings"]):
        return "--report lists them" if in_full else "--all or --html lists them"
    if not in_full:
        return "--all or --html lists more"
    if bound >= _HIGHEST_BOUND:
        return "to list others, mend or ignore these"
    wanted = min(total, _HIGHEST_BOUND)
    return f"--rule max_findings={wanted} lists {'them all' if wanted == total else 'more'}"


def left_out_note(report: Mapping[str, Any], listed: int) -> str:
    """The note for a page's table that lists so many of the findings. Empty if those are all."""
    more = report["findings_total"] - listed
    return f"This leaves out {more:,}: {how_to_list_more(report)}." if more > 0 else ""

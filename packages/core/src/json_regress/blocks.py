"""What a page is made of. A mode supplies the data; core draws, escapes and bounds it.

All text is plain text. The constants are what a page shows of one block, so sending more is wasted.

    @hookimpl
    def json_regress_view(report):
        return [Facts([("findings", str(report["findings_total"]))]), Bars("Errors", ["a", "b"], [3, 1])]
"""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

MAX_BLOCKS = 60
MAX_ROWS = 1000
MAX_TEXT = 600
MAX_SERIES = 12
MAX_POINTS = 1000
MAX_CELLS = 64
"""Bars of a bar chart. A heat map with more rows or columns than this has them merged."""
MAX_TOKENS = 50_000


class Facts(msgspec.Struct, frozen=True):
    """A few headline figures, each a (label, value)."""

    items: Sequence[tuple[str, str]]
    title: str = ""


class Text(msgspec.Struct, frozen=True):
    """Paragraphs, or with `preformatted` lines in a fixed-width font."""

    lines: Sequence[str]
    title: str = ""
    preformatted: bool = False


class Row(msgspec.Struct, frozen=True):
    """One row of a `Table`."""

    cells: Sequence[str]
    group: str = ""
    """Consecutive rows of one group stand under its name."""
    marked: bool = False
    """Draws the eye, as to the first divergence."""
    token: tuple[str, int | None] | None = None
    """A (sample id, token index) in the page's `Tokens`, to which a click goes."""
    diff: Sequence[str] = ()
    """Lines to show below the cells. Each starts with `-`, `+`, `@` or a space, and then a space."""


class Table(msgspec.Struct, frozen=True):
    """A table, which gets a filter once it is long."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Row]
    total: int | None = None
    """How many rows there are in all, if more than those given."""
    note: str = ""
    lists_findings: bool = False
    """Whether this takes the place of core's own table of the findings."""
    sides: tuple[int, int] | None = None
    """The columns of the expected and the actual value, in which the parts that differ get marked."""


class Bars(msgspec.Struct, frozen=True):
    """A bar chart or histogram, with one label for each bar."""

    title: str
    labels: Sequence[str]
    values: Sequence[float]
    x_label: str = ""
    y_label: str = ""
    log: bool = False
    limit: tuple[int, str] | None = None
    """(index, label) of a line before that bar. The bars from there on are drawn as failing."""
    note: str = ""


class Series(msgspec.Struct, frozen=True):
    """Points in rising x. A y of None is a gap. NaN and infinity are marked in a band above the axis."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    is_limit: bool = False


class Lines(msgspec.Struct, frozen=True):
    """A line chart. Long series are thinned so that peaks survive. On a log scale zero is the floor."""

    title: str
    series: Sequence[Series]
    x_label: str = ""
    y_label: str = ""
    log: bool = False
    x_names: Sequence[str] = ()
    """Names for x = 0, 1, 2, ..., such as layers."""
    marker: tuple[float, str] | None = None
    """(x, label) of a vertical line, such as the first divergence."""
    note: str = ""


class HeatMap(msgspec.Struct, frozen=True):
    """A grid of non-negative values, in which zero is drawn empty."""

    title: str
    cells: Sequence[Sequence[float]]
    row_names: Sequence[str]
    column_names: Sequence[str]
    x_label: str = ""
    y_label: str = ""
    unit: str = ""
    """What a value is: `mismatched values`."""
    note: str = ""


class Token(msgspec.Struct, frozen=True, array_like=True):
    """One token of a `Sample`."""

    index: int
    id: int
    text: str | None
    """None without a tokenizer: the id is shown. If empty, the token starts the next one's character."""
    label: Literal["target", "masked", "padding", "dropped", "wrong", "unknown"]
    """`dropped` is a label that the loss never sees; `wrong` is one that is not the token."""
    role: str | None
    """None, here and in `source`, is drawn as unknown."""
    source: str | None
    findings: Sequence[str] = ()
    """The codes found at this token."""


class Sample(msgspec.Struct, frozen=True):
    """One sequence in the token viewer."""

    id: str
    length: int
    tokens: Sequence[Token]
    """In rising index. A long sample may give only stretches, such as those around findings."""
    note: str = ""
    before: str | None = None
    """The id of an earlier version of it among the samples. The two are drawn side by side."""


class Tokens(msgspec.Struct, frozen=True):
    """A paged token viewer. A page has at most one."""

    title: str
    samples: Sequence[Sample]
    note: str = ""
    is_served: bool = False
    """The viewer is drawn even with no samples, since a server will send them."""


class Panels(msgspec.Struct, frozen=True):
    """Like sections for each of many things, such as episodes, of which the reader picks one."""

    title: str
    panels: "Iterable[tuple[str, Sequence[Block]]]"
    """Each a (name, blocks). It may be a generator, which is run only as far as the page has room."""
    total: int
    """How many things there are in all."""
    how_to_see_others: str = ""
    """A sentence, which is shown if some are left out."""


Block = Facts | Text | Table | Bars | Lines | HeatMap | Tokens | Panels

"""Counts percentage robustness (PR) from rows, and lays the counts out with ε by perturbation.

PR is defined by Pal and Johnson, "Formal Verification of Long Short-Term Memory based Audio
Classifiers: A Star based Approach", FMAS 2023. Every table, plot and gate counts through here.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from starreach.reports.names import Names, kind_order
from starreach.reports.tables import Table
from starreach.results.rows import (
    COUNTEREXAMPLE_AT,
    PROOF_AT,
    VERDICTS,
    AnyRow,
    Row,
)
from starreach.results.steps import STEP_LETTERS

#: What a line of the table is about: a perturbation's name, its options and ε.
LineKey = tuple[str, str, float]


@dataclass(frozen=True, kw_only=True)
class PRCell:
    """The verdicts for one perturbation and ε. The true PR lies between `pr` and `pr_upper`."""

    perturbation: str
    options: str
    eps: float
    verified: int
    falsified: int
    unknown: int
    error: int
    misclassified: int
    seconds: float
    #: The rows that the answer at another ε settled, so that they were not run.
    implied: int = 0
    #: Of all the samples together, where steps are counted.
    steps_verified: int = 0
    steps_falsified: int = 0
    steps_unknown: int = 0
    steps_misclassified: int = 0
    #: Whether the model's answers were compared with labels or targets.
    has_accuracy: bool = True

    @property
    def key(self) -> LineKey:
        return self.perturbation, self.options, self.eps

    @property
    def correct(self) -> int:
        """The number of samples that meet the goal without noise."""
        return self.verified + self.falsified + self.unknown + self.error

    @property
    def pr(self) -> float:
        """The percentage of the correct samples that are verified, or NaN if there are none."""
        return self._percent(self.verified)

    @property
    def pr_upper(self) -> float:
        """The percentage of the correct samples that are not refuted."""
        return self._percent(self.correct - self.falsified)

    @property
    def certified_accuracy(self) -> float | None:
        """The percentage of all samples that are verified, or None without labels or targets."""
        if not self.has_accuracy:
            return None
        return 100 * self.verified / (self.correct + self.misclassified)

    @property
    def runtime(self) -> float:
        """The total seconds, or NaN if no query ran because all were implied or misclassified."""
        return self.seconds if self.implied < self.correct else math.nan

    @property
    def seconds_text(self) -> str:
        """The runtime for a table. It says how many rows it leaves out as implied."""
        if math.isnan(self.runtime):
            return "implied" if self.implied else "n/a"
        total = f"{self.seconds:.3f}" if self.seconds >= 0.001 else "<0.001"
        return f"{total} ({self.implied} implied)" if self.implied else total

    def _percent(self, count: int) -> float:
        return 100 * count / self.correct if self.correct else math.nan


def line_key(row: Row) -> LineKey:
    return row.perturbation, row.options, row.eps


def is_implied(row: Row) -> bool:
    """Tell whether another ε settled a row. One that was first left open keeps its own time."""
    return not row.seconds and row.stage.startswith((PROOF_AT, COUNTEREXAMPLE_AT))


def as_counted(row: AnyRow) -> AnyRow:
    """Return a row as PR and the gates count it: a proof that awaits a new check is open."""
    if not row.is_unchecked:
        return row
    opened = row.unproved()
    return replace(opened, verdict="unknown") if row.verdict in ("verified", "tight") else opened


def count_cells(rows: Iterable[Row], has_accuracy: bool) -> list[PRCell]:
    """Count the verdicts of each perturbation and ε, in the order of the table."""
    groups: defaultdict[LineKey, list[Row]] = defaultdict(list)
    for row in rows:
        groups[line_key(row)].append(as_counted(row))
    cells = []
    for key in sorted(groups, key=lambda key: (kind_order(key[0]), key)):
        verdicts = Counter(row.verdict for row in groups[key])
        letters = Counter("".join(row.steps for row in groups[key]))
        cells.append(
            PRCell(
                perturbation=key[0],
                options=key[1],
                eps=key[2],
                seconds=math.fsum(row.seconds for row in groups[key]),
                implied=sum(map(is_implied, groups[key])),
                has_accuracy=has_accuracy,
                **{verdict: verdicts[verdict] for verdict in VERDICTS},
                **{f"steps_{verdict}": letters[k] for verdict, k in STEP_LETTERS.items()},
            )
        )
    return cells


def percent_text(percent: float | None, sign: str = "%") -> str:
    """Write a percentage with two decimals. Only all of the samples read as 100."""
    if percent is None or math.isnan(percent):
        return "n/a"
    return f"{percent if percent >= 100 else min(percent, 99.99):.2f}{sign}"


def by_eps(blocks: Mapping[tuple[str, ...], Mapping[LineKey, str]], names: Names) -> Table:
    """Lay values out as the FMAS paper does, with a row for each ε and a column for each kind.

    Args:
        blocks: The blocks of columns, from left to right. Each has its headings, from the top
            down, and the text of its cells. Cells that a block lacks stay empty.
        names: Gives the kinds' titles and units.
    """
    keys = sorted(
        {key for block in blocks.values() for key in block}, key=lambda k: (kind_order(k[0]), k)
    )
    level = {key: names.size(key[0], key[2]) for key in keys}
    # The sizes of kinds that share a unit go together, in rising order.
    unit = {kind: (names[kind].unit, names[kind].snr) for kind, _, _ in keys}
    units = list(dict.fromkeys(unit.values()))
    levels = map(level.get, sorted(keys, key=lambda k: (units.index(unit[k[0]]), k[2])))
    columns: dict[tuple[tuple[str, ...], str], dict[str | None, str]] = {}
    for headings, block in blocks.items():
        for key in filter(block.__contains__, keys):
            columns.setdefault((headings, names.title(*key[:2])), {})[level[key]] = block[key]
    rows = [
        [str(size), *(column.get(size, "") for column in columns.values())]
        for size in dict.fromkeys(levels)
    ]
    groups = (("",) * len(next(iter(blocks))), *(headings for headings, _ in columns))
    return Table(["ε", *(title for _, title in columns)], rows, groups=groups)

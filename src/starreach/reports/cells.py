"""Percentage robustness (PR), counted from rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from starreach.reports.names import kind_order
from starreach.results.rows import COUNTEREXAMPLE_AT, PROOF_AT, STEP_LETTERS, VERDICTS, Row


@dataclass(frozen=True, kw_only=True)
class Cell:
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
    #: The rows that the answer at another ε settled, which took no time.
    implied: int = 0
    #: Of all the samples together, where steps are counted.
    steps_verified: int = 0
    steps_falsified: int = 0
    steps_unknown: int = 0
    steps_misclassified: int = 0

    @property
    def correct(self) -> int:
        """The samples that are right without noise."""
        return self.verified + self.falsified + self.unknown + self.error

    @property
    def pr(self) -> float:
        """The percentage of those that are verified; NaN if there are none."""
        return self._percent(self.verified)

    @property
    def pr_upper(self) -> float:
        """The percentage of those that are not refuted."""
        return self._percent(self.correct - self.falsified)

    @property
    def certified_accuracy(self) -> float:
        """The percentage of all samples that are verified, which a misclassified one is not."""
        return 100 * self.verified / (self.correct + self.misclassified)

    @property
    def seconds_text(self) -> str:
        if self.implied and self.implied == self.correct:
            return "implied"
        return f"{self.seconds:.3f}" if self.seconds >= 0.001 else "<0.001"

    def _percent(self, count: int) -> float:
        return 100 * count / self.correct if self.correct else math.nan


def count_cells(rows: Iterable[Row]) -> list[Cell]:
    groups: defaultdict[tuple[str, str, float], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.perturbation, row.options, row.eps].append(row)
    cells = []
    for key in sorted(groups, key=lambda key: (kind_order(key[0]), key)):
        counts = Counter(row.verdict for row in groups[key])
        seconds = math.fsum(row.seconds for row in groups[key])
        verdicts = {verdict: counts[verdict] for verdict in VERDICTS}
        letters = Counter("".join(row.steps for row in groups[key]))
        verdicts |= {f"steps_{verdict}": letters[k] for verdict, k in STEP_LETTERS.items()}
        # A row that was left open, and settled later, keeps the time that it took.
        stages = [row.stage for row in groups[key] if not row.seconds]
        verdicts["implied"] = sum(s.startswith((PROOF_AT, COUNTEREXAMPLE_AT)) for s in stages)
        cells.append(
            Cell(perturbation=key[0], options=key[1], eps=key[2], seconds=seconds, **verdicts)
        )
    return cells


def percent_text(percent: float) -> str:
    return "n/a" if math.isnan(percent) else f"{percent:.2f}%"

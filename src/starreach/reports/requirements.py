"""Requirements, and the one rule that says whether verdicts meet one.

A gate holds a share of the samples to a floor. Open queries make that share a bracket, so a gate
has three outcomes. `starreach verify` and `starreach signoff` both judge through here.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from starreach.claims.options import SHARES
from starreach.reports.cells import PRCell, percent_text

MET, FAILED, UNDECIDED = "met", "failed", "undecided"


def worst(outcomes: Iterable[str]) -> str:
    """Return the outcome of several requirements that must all hold."""
    return max(outcomes, key=(MET, UNDECIDED, FAILED).index, default=MET)


@dataclass(frozen=True)
class Gate:
    """A floor on one line of a report's table.

    Attributes:
        share: A key of `SHARES`.
        required: The floor, as a percentage.
        cell: The line's verdicts.
        heading: The line's perturbation and ε, in words.
        counts_all: Whether the share is of all samples, or of those that meet the goal without
            noise.
    """

    share: str
    required: float
    cell: PRCell
    heading: str
    counts_all: bool

    @property
    def total(self) -> int:
        return self.cell.correct + self.cell.misclassified * self.counts_all

    @property
    def open(self) -> int:
        """The queries that are neither proved nor refuted, which includes any errors."""
        return self.cell.unknown + self.cell.error

    @property
    def proved(self) -> float:
        """The percentage that is proved, or NaN if no sample counts."""
        return 100 * self.cell.verified / self.total if self.total else math.nan

    @property
    def possible(self) -> float:
        """The percentage if every open query were proved, or NaN if no sample counts."""
        return 100 * (self.cell.verified + self.open) / self.total if self.total else math.nan

    @property
    def outcome(self) -> str:
        """`MET`, `FAILED` or `UNDECIDED`. A share of no samples fails."""
        if self.proved >= self.required:
            return MET
        return UNDECIDED if self.possible >= self.required else FAILED

    def __str__(self) -> str:
        reached = f"the {SHARES[self.share]} of {self.heading} is {percent_text(self.proved)}"
        if self.outcome == MET:
            return f"{reached}, and {self.required:g}% is required"
        if not self.total:
            why = "no sample meets the goal without noise"
        elif self.outcome == UNDECIDED:
            why = f"{tally(self.cell)}; proofs of the open queries would meet it"
        else:
            why = tally(self.cell) + "; no proof of the open queries can meet it" * bool(self.open)
        return f"{reached}, not the required {self.required:g}%: {why}"


def counts(cell: PRCell) -> dict[str, int]:
    """Return how many samples have each verdict, under the words that a reviewer reads."""
    return {
        "proved": cell.verified,
        "open": cell.unknown,
        "ended in an error": cell.error,
        "refuted": cell.falsified,
        "wrong without noise": cell.misclassified,
    }


def tally(cell: PRCell) -> str:
    """Put a line's verdicts into words, as in "17 of 20 proved, 2 open, 1 refuted"."""
    _, *others = (f"{count} {word}" if count else "" for word, count in counts(cell).items())
    proved = f"{cell.verified} of {cell.correct + cell.misclassified} proved"
    return ", ".join(filter(None, [proved, *others]))


def gates(report: Any, floors: Mapping[str, float]) -> list[Gate]:
    """Hold every line of a `Report` to each floor.

    PR leaves out the samples that the model misclassifies anyway. Where there are no labels, a
    sample that breaks the goal without noise is no such sample, but the very failure that the gate
    forbids, such as a false wake in a clean recording. So it counts.

    Args:
        report: The verdicts.
        floors: Percentages, by the keys of `SHARES`.
    """
    names, counts_all = report.names, not report.claim.has_accuracy
    return [
        Gate(share, floor, cell, names.heading(*cell.key), counts_all or share == "accuracy")
        for cell in report.cells
        for share, floor in floors.items()
    ]


@dataclass(frozen=True)
class Requirement:
    """One requirement of a plan, with the verdicts that decide it.

    Attributes:
        name: Its name in the plan.
        report: The `Report` of its queries.
        floors: The percentages that it requires, under "pr" or "accuracy".
        files: The names of its "model" and its "data", as the plan gives them.
    """

    name: str
    report: Any = field(repr=False)
    floors: Mapping[str, float] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def gates(self) -> list[Gate]:
        """Each floor on each line of the report."""
        return gates(self.report, self.floors) if self.floors else []

    @property
    def outcome(self) -> str:
        """One of "met", "failed" and "undecided"."""
        return worst(gate.outcome for gate in self.gates)

    @property
    def reasons(self) -> list[str]:
        """A sentence for each gate that is not met, the failed ones first."""
        return [
            str(g) for outcome in (FAILED, UNDECIDED) for g in self.gates if g.outcome == outcome
        ]

"""The rows of a study: a `Row` for each query of `verify`, a `RadiusRow` and a `ProbabilityRow`.

A row's fields are the columns of its table, which docs/results.md explains. To add a column, add a
field with a default, so that tables from before it still open. To add a kind of row, subclass
`BaseRow`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from starreach import __version__
from starreach.base.arrays import Array
from starreach.results.steps import STEP_LETTERS, count_wakes, encoded, joined, runs

VERDICTS = ("verified", "falsified", "unknown", "error", "misclassified")
#: The stage of a row starts with one of these if the outcome at another ε settled it.
PROOF_AT, COUNTEREXAMPLE_AT = "proof at eps", "counterexample at eps"
#: This release had no runtime cross-check, and could misread a model or its output.
UNCHECKED = "0.1.0"
#: A row's note has this if a fault of the release that wrote it may have made its proof false.
COUNTS_AS_OPEN = "it counts as open until the same command is run again"

#: What identifies a row in its table: the sample, the perturbation, its options and any ε.
Key = tuple[Any, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class BaseRow(ABC):
    """What every kind of row says about one sample under one perturbation."""

    #: The name of its table in a results folder, and the verdicts that it may have.
    file: ClassVar[str]
    verdicts: ClassVar[tuple[str, ...]]
    #: The columns that start its table, and that every stored table has. Other fields follow.
    leading: ClassVar[str]

    sample: int
    perturbation: str
    options: str
    label: int | None
    predicted: int | None
    verdict: str
    seconds: float = 0.0
    counterexample: str = ""
    timeout: float
    name: str
    class_name: str
    note: str = ""
    parameters: str = ""
    becomes: str = ""
    #: Where the stored counterexample and its original start in the sample, if they are excerpts.
    excerpt_start: int | None = None
    version: str = __version__

    @property
    def key(self) -> Key:
        return self.sample, self.perturbation, self.options

    @property
    @abstractmethod
    def has_proof(self) -> bool: ...

    @property
    def is_unchecked(self) -> bool:
        """Whether its proof is from a release that could get it wrong, and so counts as open."""
        return COUNTS_AS_OPEN in self.note or (self.has_proof and self.version == UNCHECKED)

    @property
    def is_open(self) -> bool:
        """Whether something is left to decide."""
        return self.verdict == "unknown"

    @property
    def needs_time(self) -> bool:
        """Whether a longer time-out could decide more."""
        return self.is_open

    @abstractmethod
    def unproved(self) -> Self:
        """This row without what it has proved."""

    @abstractmethod
    def after(self, old: Self) -> Self:
        """This row joined with an older one for the same key, whose findings still hold."""

    def _refutation(self) -> dict[str, Any]:
        names = "counterexample", "parameters", "becomes", "excerpt_start", "moment"
        return {name: getattr(self, name) for name in names if hasattr(self, name)}


@dataclass(frozen=True, slots=True, kw_only=True)
class Row(BaseRow):
    """The verdict for one sample, perturbation and ε."""

    file = "results.csv"
    verdicts = VERDICTS
    leading = (
        "sample perturbation eps label predicted verdict margin_lower seconds counterexample stage "
        "options timeout name class_name note"
    )

    eps: float
    margin_lower: float = -math.inf
    stage: str = ""
    steps_verified: int | None = None
    steps_falsified: int | None = None
    steps_unknown: int | None = None
    steps: str = ""
    #: For an open row: 1 if the time ran out, and 0 if the method came to its end before.
    timed_out: int | None = None
    #: Only an `unknown` row has these two, which grade its answer.
    proved_share: float | None = None
    draws: int | None = None
    #: The rest is for a stream on audio. Step k is decided at step_start + k·step_hop seconds.
    step_start: float | None = None
    step_hop: float | None = None
    duration: float | None = None
    #: When the stored counterexample first fails, in seconds.
    moment: float | None = None
    #: Under `never`, the false wakes an hour that were found, and those that are not excluded.
    wakes_found: float | None = None
    wakes_possible: float | None = None

    def __post_init__(self) -> None:
        for name in ("proved_share", "draws") if self.verdict != "unknown" else ():
            object.__setattr__(self, name, None)
        for verdict in ("verified", "falsified", "unknown"):
            count = self.steps.count(STEP_LETTERS[verdict]) if self.steps else None
            object.__setattr__(self, f"steps_{verdict}", count)
        if not self.is_open:
            object.__setattr__(self, "timed_out", None)

    @property
    def key(self) -> Key:
        return self.sample, self.perturbation, self.options, self.eps

    @property
    def has_proof(self) -> bool:
        return self.verdict == "verified"

    @property
    def is_open(self) -> bool:
        return self.verdict == "unknown" or bool(self.steps_unknown)

    @property
    def needs_time(self) -> bool:
        # Another release's methods may go further.
        return self.is_open and (self.timed_out != 0 or self.version != __version__)

    def unproved(self) -> Self:
        steps = self.steps.replace(STEP_LETTERS["verified"], STEP_LETTERS["unknown"])
        return replace(self, margin_lower=-math.inf, proved_share=None, steps=steps)

    def after(self, old: Self) -> Self:
        row = replace(self, margin_lower=max(self.margin_lower, old.margin_lower))
        for name in ("proved_share", "draws"):  # Draws are seeded, so they do not add up.
            if (value := getattr(old, name)) is not None:
                row = replace(row, **{name: max(value, getattr(self, name) or value)})
        if old.verdict == "falsified" and self.verdict not in ("falsified", "misclassified"):
            row = replace(row, verdict=old.verdict, stage=old.stage, **old._refutation())
        elif old.parameters and not self.parameters:  # The counterexample is the earlier one.
            row = replace(row, **old._refutation())
        return replace(row, steps=joined(self.steps, old.steps), timed_out=self.timed_out)

    def timed(self, start: float, hop: float, duration: float, *, wakes: bool) -> Self:
        """This row with the times of its steps and, if `wakes`, its failures counted as those."""
        found = possible = None
        if wakes and self.steps:
            found, possible = (
                round(count_wakes(self.steps, letters, hop) * 3600 / duration, 6)
                for letters in ("mf", "mfu")
            )
        row = replace(self, step_start=start, step_hop=hop, duration=duration)
        return replace(row, wakes_found=found, wakes_possible=possible)

    def failures(self) -> list[tuple[float, float, str]]:
        """List each run of failing steps: when its first and its last are decided, and its verdict.

        The times are in seconds, so a row that has none gives an empty list.
        """
        if self.step_start is None or self.step_hop is None:
            return []
        start, hop = self.step_start, self.step_hop
        return sorted(
            (round(start + first * hop, 9), round(start + (end - 1) * hop, 9), verdict)
            for verdict in ("falsified", "misclassified")
            for first, end in runs(self.steps, STEP_LETTERS[verdict])
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class RadiusRow(BaseRow):
    """The largest ε proved and the smallest refuted, for one sample and perturbation."""

    file = "radii.csv"
    verdicts = ("tight", "unknown", "error", "misclassified")
    leading = (
        "sample perturbation proved refuted label predicted verdict seconds counterexample "
        "options timeout name class_name note"
    )

    proved: float = -math.inf
    refuted: float = math.inf

    @property
    def has_proof(self) -> bool:
        return self.proved > -math.inf

    def unproved(self) -> Self:
        return replace(self, proved=-math.inf)

    def after(self, old: Self) -> Self:
        row = replace(self, proved=max(self.proved, old.proved))
        if old.refuted < self.refuted:
            return replace(row, refuted=old.refuted, **old._refutation())
        return row


@dataclass(frozen=True, slots=True, kw_only=True)
class ProbabilityRow(BaseRow):
    """How likely the goal is to fail, for one sample, perturbation and ε.

    `low` and `high` are proved. The estimate is the share of the draws that failed, and lies in a
    Clopper-Pearson interval.
    """

    file = "probabilities.csv"
    verdicts = RadiusRow.verdicts
    leading = (
        "sample perturbation eps low high estimate estimate_low estimate_high draws failed_draws "
        "label predicted verdict seconds counterexample options timeout name class_name note"
    )

    eps: float
    low: float = 0.0
    high: float = 1.0
    estimate: float | None = None
    estimate_low: float = 0.0
    estimate_high: float = 1.0
    draws: int = 0
    failed_draws: int = 0

    @property
    def key(self) -> Key:
        return self.sample, self.perturbation, self.options, self.eps

    @property
    def has_proof(self) -> bool:
        return self.low > 0 or self.high < 1

    def unproved(self) -> Self:
        return replace(self, low=0.0, high=1.0)

    def after(self, old: Self) -> Self:
        row = replace(self, low=max(self.low, old.low), high=min(self.high, old.high))
        if old.draws <= self.draws:
            return row
        names = "estimate", "estimate_low", "estimate_high", "draws", "failed_draws"
        return replace(row, **{name: getattr(old, name) for name in names})


ROW_KINDS: tuple[type[BaseRow], ...] = Row, RadiusRow, ProbabilityRow
AnyRow = TypeVar("AnyRow", bound=BaseRow)


class Result(NamedTuple, Generic[AnyRow]):
    """A row, with any counterexample and the sample that it came from, in the model's shape."""

    row: AnyRow
    counterexample: Array | None = None
    original: Array | None = None
    #: For an excerpt or under noise on the weights, the further arrays that reproduce it, by name.
    details: dict[str, Array] | None = None
    #: Under noise on the weights, the ONNX file that fails.
    model_file: bytes | None = None


@cache
def _columns(kind: Any) -> tuple[str, ...]:
    names = dict.fromkeys([*kind.leading.split(), *(field.name for field in fields(kind))])
    return *(name for name in names if name != "version"), "version"


def columns(kind: type[BaseRow]) -> list[str]:
    """The columns of a kind's table. `version` is last, so that a line that ends in it is whole."""
    return list(_columns(kind))


def cells(row: BaseRow) -> list[Any]:
    """A row's values, in the order of its columns."""
    values = ((name, getattr(row, name)) for name in columns(type(row)))
    return [encoded(value) if name == "steps" else value for name, value in values]

"""The rows of a study: a `Row` for each query of `verify`, and a `RadiusRow` for `radius`.

A row's fields are the columns of its table, which docs/results.md explains. To add a column, add a
field with a default, so that tables from before it still open. To add a kind of row, subclass
`BaseRow`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import zip_longest
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from starreach import __version__
from starreach.base.arrays import Array

VERDICTS = ("verified", "falsified", "unknown", "error", "misclassified")
#: The stage of a row starts with one of these if the outcome at another ε settled it.
PROOF_AT, COUNTEREXAMPLE_AT = "proof at eps", "counterexample at eps"
#: The letter for each verdict in a row's `steps`.
STEP_LETTERS = {"verified": "v", "falsified": "f", "unknown": "u", "misclassified": "m"}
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
        """Whether more time could decide more."""
        return self.verdict == "unknown"

    @abstractmethod
    def unproved(self) -> Self:
        """This row without what it has proved."""

    @abstractmethod
    def after(self, old: Self) -> Self:
        """This row joined with an older one for the same key, whose findings still hold."""

    def _refutation(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("counterexample", "parameters", "becomes")}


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
    #: Only an `unknown` row has these two, which grade its answer.
    proved_share: float | None = None
    draws: int | None = None

    def __post_init__(self) -> None:
        for name in ("proved_share", "draws") if self.verdict != "unknown" else ():
            object.__setattr__(self, name, None)
        for verdict in ("verified", "falsified", "unknown"):
            count = self.steps.count(STEP_LETTERS[verdict]) if self.steps else None
            object.__setattr__(self, f"steps_{verdict}", count)

    @property
    def key(self) -> Key:
        return self.sample, self.perturbation, self.options, self.eps

    @property
    def has_proof(self) -> bool:
        return self.verdict == "verified"

    @property
    def is_open(self) -> bool:
        return self.verdict == "unknown" or bool(self.steps_unknown)

    def unproved(self) -> Self:
        steps = self.steps.replace(STEP_LETTERS["verified"], STEP_LETTERS["unknown"])
        return replace(self, margin_lower=-math.inf, proved_share=None, steps=steps)

    def after(self, old: Self) -> Self:
        row = replace(self, margin_lower=max(self.margin_lower, old.margin_lower))
        for name in ("proved_share", "draws"):  # Draws are seeded, so they do not add up.
            if (value := getattr(old, name)) is not None:
                row = replace(row, **{name: max(value, getattr(self, name) or value)})
        if old.verdict == "falsified" and self.verdict != "falsified":
            row = replace(row, verdict=old.verdict, stage=old.stage, **old._refutation())
        pairs = zip_longest(self.steps, old.steps, fillvalue="u")
        return replace(row, steps="".join(min(pair, key="mfvu".find) for pair in pairs))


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


AnyRow = TypeVar("AnyRow", bound=BaseRow)


class Result(NamedTuple, Generic[AnyRow]):
    """A row, with any counterexample and the sample that it came from, in the model's shape."""

    row: AnyRow
    counterexample: Array | None = None
    original: Array | None = None


@cache
def _columns(kind: Any) -> tuple[str, ...]:
    names = dict.fromkeys([*kind.leading.split(), *(field.name for field in fields(kind))])
    return *(name for name in names if name != "version"), "version"


def columns(kind: type[BaseRow]) -> list[str]:
    """The columns of a kind's table. `version` is last, so that a line that ends in it is whole."""
    return list(_columns(kind))


def cells(row: BaseRow) -> list[Any]:
    """A row's values, in the order of its columns."""
    return [getattr(row, name) for name in columns(type(row))]

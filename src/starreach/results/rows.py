"""The rows of results.csv and radii.csv, and their text form: one line a row."""

import csv
import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from itertools import zip_longest
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from starreach import __version__
from starreach.base.arrays import Array

VERDICTS = ("verified", "falsified", "unknown", "error", "misclassified")
#: How the stage of a row starts when the answer at another ε settled it.
PROOF_AT, COUNTEREXAMPLE_AT = "proof at eps", "counterexample at eps"
#: The letter for each verdict in a row's `steps`.
STEP_LETTERS = {"verified": "v", "falsified": "f", "unknown": "u", "misclassified": "m"}
#: The release whose proofs had no second opinion, and which could misread a model or its output.
UNCHECKED = "0.1.0"
_FORMULA = re.compile(r"\s*[=+\-@']")


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """The answer for one sample, perturbation and ε. docs/results.md explains each column."""

    file: ClassVar[str] = "results.csv"
    verdicts: ClassVar[tuple[str, ...]] = VERDICTS

    sample: int
    perturbation: str
    eps: float
    label: int | None
    predicted: int | None
    verdict: str
    margin_lower: float = -math.inf
    seconds: float = 0.0
    counterexample: str = ""
    stage: str = ""
    options: str
    timeout: float
    name: str
    class_name: str
    note: str = ""
    parameters: str = ""
    becomes: str = ""
    steps_verified: int | None = None
    steps_falsified: int | None = None
    steps_unknown: int | None = None
    steps: str = ""
    #: Last, so that a line that ends in it is whole.
    version: str = __version__

    def __post_init__(self) -> None:
        for verdict in ("verified", "falsified", "unknown"):
            count = self.steps.count(STEP_LETTERS[verdict]) if self.steps else None
            object.__setattr__(self, f"steps_{verdict}", count)

    @property
    def key(self) -> tuple[Any, ...]:
        return self.sample, self.perturbation, self.options, self.eps

    @property
    def has_proof(self) -> bool:
        return self.verdict == "verified"

    @property
    def is_open(self) -> bool:
        """Whether more time could decide more."""
        return self.verdict == "unknown" or bool(self.steps_unknown)

    def unproved(self) -> "Row":
        return replace(self, margin_lower=-math.inf)

    def after(self, old: "Row") -> "Row":
        """This row, in place of an older one whose bounds and counterexample still hold."""
        row = replace(self, margin_lower=max(self.margin_lower, old.margin_lower))
        if old.verdict == "falsified" and self.verdict != "falsified":
            row = replace(row, verdict=old.verdict, stage=old.stage, **_refutation(old))
        pairs = zip_longest(self.steps, old.steps, fillvalue="u")
        return replace(row, steps="".join(min(pair, key="mfvu".find) for pair in pairs))


@dataclass(frozen=True, slots=True, kw_only=True)
class RadiusRow:
    """The largest ε proved and the smallest refuted, for one sample and perturbation."""

    file: ClassVar[str] = "radii.csv"
    verdicts: ClassVar[tuple[str, ...]] = ("tight", "unknown", "error", "misclassified")

    sample: int
    perturbation: str
    proved: float = -math.inf
    refuted: float = math.inf
    label: int | None
    predicted: int | None
    verdict: str
    seconds: float = 0.0
    counterexample: str = ""
    options: str
    timeout: float
    name: str
    class_name: str
    note: str = ""
    parameters: str = ""
    becomes: str = ""
    version: str = __version__

    @property
    def key(self) -> tuple[Any, ...]:
        return self.sample, self.perturbation, self.options

    @property
    def has_proof(self) -> bool:
        return self.proved > -math.inf

    @property
    def is_open(self) -> bool:
        return self.verdict == "unknown"

    def unproved(self) -> "RadiusRow":
        return replace(self, proved=-math.inf)

    def after(self, old: "RadiusRow") -> "RadiusRow":
        """This row, in place of an older one whose radii still hold."""
        row = replace(self, proved=max(self.proved, old.proved))
        if old.refuted < self.refuted:
            return replace(row, refuted=old.refuted, **_refutation(old))
        return row


def _refutation(row: Row | RadiusRow) -> dict[str, Any]:
    return {name: getattr(row, name) for name in ("counterexample", "parameters", "becomes")}


AnyRow = TypeVar("AnyRow", Row, RadiusRow)


class Result(NamedTuple, Generic[AnyRow]):
    """A row, with any counterexample and the sample that it came from, in the model's shape."""

    row: AnyRow
    counterexample: Array | None = None
    original: Array | None = None


def one_line(text: str) -> str:
    """Text with no line breaks or control characters, and nothing that UTF-8 cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text.encode(errors="backslashreplace").decode())


def csv_line(values: Iterable[object]) -> str:
    """One line of CSV. Text that a spreadsheet would run as a formula gets a leading '."""
    cells = ["'" + v if isinstance(v, str) and _FORMULA.match(v) else v for v in values]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def columns(kind: type[AnyRow]) -> list[str]:
    return [field.name for field in fields(kind)]


def to_line(row: AnyRow) -> str:
    return csv_line(getattr(row, field.name) for field in fields(row))

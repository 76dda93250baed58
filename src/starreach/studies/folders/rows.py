"""The rows of results.csv and radii.csv, and their text form: one line a row."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from starreach.base.arrays import Array
from starreach.base.errors import InputError

VERDICTS = ("verified", "falsified", "unknown", "error", "misclassified")
#: How the stage of a row starts when the answer at another ε settled it.
PROOF_AT, COUNTEREXAMPLE_AT = "proof at eps", "counterexample at eps"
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

    @property
    def key(self) -> tuple[Any, ...]:
        return self.sample, self.perturbation, self.options, self.eps

    def after(self, old: "Row") -> "Row":
        """This row, in place of an older one whose bound still holds."""
        return replace(self, margin_lower=max(self.margin_lower, old.margin_lower))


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

    @property
    def key(self) -> tuple[Any, ...]:
        return self.sample, self.perturbation, self.options

    def after(self, old: "RadiusRow") -> "RadiusRow":
        """This row, in place of an older one whose radii still hold."""
        row = replace(self, proved=max(self.proved, old.proved))
        if old.refuted < self.refuted:
            return replace(row, refuted=old.refuted, counterexample=old.counterexample)
        return row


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


_PARSERS: dict[object, Callable[[str], object]] = {
    int: int,
    float: float,
    int | None: lambda text: int(text) if text else None,
    str: lambda text: text.removeprefix("'"),
}


def from_lines(kind: type[AnyRow], lines: list[str], source: str) -> list[AnyRow]:
    """The rows under a header line. Of those with one key, the last stands."""
    parsers = {field.name: _PARSERS[field.type] for field in fields(kind)}
    rows: dict[tuple[Any, ...], AnyRow] = {}
    reader = csv.reader(lines)
    try:
        if next(reader, list(parsers)) != list(parsers):
            raise ValueError("these are not the columns that starreach writes")
        for cells in filter(None, reader):
            if len(cells) != len(parsers):
                raise ValueError(f"it has {len(cells)} cells, not {len(parsers)}")
            values: dict[str, Any] = {n: parsers[n](c) for n, c in zip(parsers, cells, strict=True)}
            row = kind(**values)
            if row.verdict not in kind.verdicts:
                raise ValueError(f"{row.verdict!r} is not a verdict")
            rows[row.key] = row
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"line {reader.line_num} of {source} is damaged ({error}); restore the file, or "
            "choose another folder"
        ) from None
    return list(rows.values())

"""What `verify` and `radius` return, and what a results folder opens as."""

import html
import math
import statistics
import textwrap
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.reports.cells import Cell, count_cells, percent_text
from starreach.reports.names import Names, finding, kind_order, refuted_at
from starreach.reports.tables import Table
from starreach.results.folder import load_array, original_path, time_first
from starreach.results.manifest import read_manifest
from starreach.results.reading import read_rows
from starreach.results.rows import (
    AnyRow,
    RadiusRow,
    Result,
    Row,
    columns,
    csv_line,
    one_line,
    to_line,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_NOTES = 8
_STEP_COLUMNS = {
    "steps_verified": "steps proved",
    "steps_falsified": "refuted",
    "steps_unknown": "open",
    "steps_misclassified": "wrong",
}


class Rows(ABC, Generic[AnyRow]):
    """Rows in order of sample, with the manifest of their run and any folder that holds them.

    Each `to_…` method that gives text also writes it, if given a path.
    """

    kind: type[AnyRow]

    def __init__(
        self,
        rows: Iterable[AnyRow],
        manifest: Mapping[str, Any],
        folder: Path | None = None,
        found: Mapping[tuple[Any, ...], Result[AnyRow]] | None = None,
    ) -> None:
        self.rows: list[AnyRow] = sorted(rows, key=lambda row: row.key)
        self.manifest, self.folder = dict(manifest), folder
        self._found: Mapping[tuple[Any, ...], Result[AnyRow]] = found or {}

    @property
    def names(self) -> Names:
        return Names(self.manifest, ((row.perturbation, row.options) for row in self.rows))

    @abstractmethod
    def table(self) -> Table: ...

    @property
    def notes(self) -> list[str]:
        """The rows' notes, most frequent first, and a note if some samples have no rows."""
        notes = []
        counts = Counter(row.key[1:] for row in self.rows)
        if (fewest := min(counts.values(), default=0)) < self.manifest.get("samples", 0):
            which = "the table counts" if len(set(counts.values())) <= 1 else "some lines count"
            notes.append(f"{which} only {fewest} of {self.manifest['samples']} samples")
        # Errors first: they must not be crowded out.
        texts = Counter((row.verdict != "error", row.note) for row in self.rows if row.note)
        for (fine, text), count in sorted(texts.items(), key=lambda item: (item[0][0], -item[1])):
            notes.append(f"{'' if fine else 'error in '}{_count(count)}: {text}")
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES} more notes are in the note column"]
        return notes

    def has_counterexample(self, row: AnyRow) -> bool:
        return bool(row.counterexample) or row.key in self._found

    def mildest(self) -> list[AnyRow]:
        """For each perturbation that has counterexamples, the row of one at the smallest ε."""
        rows: dict[tuple[str, str], AnyRow] = {}
        for row in sorted(filter(self.has_counterexample, self.rows), key=refuted_at):
            rows.setdefault((row.perturbation, row.options), row)
        return sorted(rows.values(), key=lambda row: kind_order(row.perturbation))

    def in_words(self, row: AnyRow) -> str:
        """A line that says what a row's counterexample is."""
        name = "" if row.name == str(row.sample) else f" ({row.name})"
        what = finding(row) or self.names.heading(row.perturbation, row.options, refuted_at(row))
        return f"sample {row.sample}{name}: {what}"

    def counterexample(self, row: AnyRow) -> Array:
        """A row's counterexample, in the model's input shape."""
        return self._pair(row)[0]

    def _pair(self, row: AnyRow | None) -> tuple[Array, Array, AnyRow]:
        """The counterexample and the original, of this row or the first with one."""
        row = row or next(filter(self.has_counterexample, self.rows), None)
        if row is None or not self.has_counterexample(row):
            raise InputError("there is no counterexample to show")
        if row.key in self._found:
            _, counterexample, original = self._found[row.key]
            return np.asarray(counterexample), np.asarray(original), row
        return self._load(row.counterexample), self._load(original_path(row.sample)), row

    def _load(self, name: str) -> Array:
        return load_array(Path(self.folder or ""), name)

    def plot_counterexample(self, row: AnyRow | None = None) -> "Figure":
        """A counterexample over its original: that of `row`, or the first."""
        from starreach.reports import plots

        found, original, heading = self.along_time(row)
        return plots.counterexample(found, original, self.manifest.get("sample_rate"), heading)

    def plot_spectrograms(self, row: AnyRow | None = None) -> "Figure":
        """The spectrograms of a clean clip, of its counterexample and of their difference."""
        from starreach.reports import sound

        if not (rate := self.manifest.get("sample_rate")):
            raise InputError("spectrograms need audio with a sample rate")
        found, original, heading = self.along_time(row)
        return sound.spectrograms(found, original, rate, heading)

    def along_time(self, row: AnyRow | None) -> tuple[Array, Array, str]:
        """A counterexample and its original as [time, feature], and a heading of two lines."""
        *pair, row = self._pair(row)
        found, original = (time_first(x, self.manifest["layout"]) for x in pair)
        what = self.names.heading(row.perturbation, row.options, refuted_at(row))
        return found, original, f"{what}\n{textwrap.shorten(self.in_words(row), 200)}"

    def to_frame(self) -> "pd.DataFrame":
        """Every row, with the columns of the CSV file."""
        import pandas as pd

        return pd.DataFrame(map(astuple, self.rows), columns=columns(self.kind))

    def to_csv(self, path: str | Path | None = None) -> str:
        """Every row, as in a results folder."""
        return _written(csv_line(columns(self.kind)) + "".join(map(to_line, self.rows)), path)

    def to_markdown(self, path: str | Path | None = None) -> str:
        """The table, in Markdown."""
        return _written(self.table().to_markdown(), path)

    def to_latex(self, path: str | Path | None = None) -> str:
        """The table, as a LaTeX tabular that needs no package."""
        return _written(self.table().to_latex(), path)

    def to_html(self, path: str | Path | None = None) -> str:
        """One self-contained page, with the tables and plots."""
        from starreach.reports.page import page

        return _written(page(self), path)

    def __repr__(self) -> str:
        return "\n".join([self.table().to_text(), *self._small_print()])

    def _small_print(self) -> list[str]:
        notes: list[str] = [f"note: {note}" for note in self.notes]
        return [one_line(str(line)) for line in self.manifest.get("remarks", []) + notes]

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, self._small_print()))
        return f"{self.table().to_html()}<small>{lines}</small>"


def _count(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows} rows"


def _written(text: str, path: str | Path | None) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8", newline="")
    return text


class Report(Rows[Row]):
    """The verdicts of `verify`. It prints as the table of PR and runtime.

    `rows` has a row for each sample, perturbation and ε, with the columns of `results.csv` as
    attributes. `manifest` says what was run, and `folder` is the results folder, if there is one.
    Each `to_…` method that gives text also writes it, if given a path.

    >>> import starreach as sr
    >>> model, data = sr.Dense([[1.0, -1.0]]), sr.Dataset([[3.0, 1.0], [1.0, 2.0]], [1, 0])
    >>> report = sr.verify(model, data, sr.Linf(0.75))
    >>> report.cells[0].pr, report.rows[1].verdict
    (50.0, 'falsified')
    >>> bool(model(report.counterexample(report.rows[1])).item() >= 0)
    True
    """

    kind = Row

    @property
    def cells(self) -> list[Cell]:
        """The counts, PR and total runtime of each perturbation and ε."""
        return count_cells(self.rows)

    @property
    def notes(self) -> list[str]:
        """The notes under the table."""
        notes = super().notes
        if implied := sum(cell.implied for cell in self.cells):
            notes.append(
                f"{_count(implied)}: implied, at no cost, by a proof at a larger eps or a "
                "counterexample at a smaller one"
            )
        return notes

    def summary(self) -> "pd.DataFrame":
        """The cells as a data frame."""
        import pandas as pd

        shares = "pr", "pr_upper", "certified_accuracy"
        return pd.DataFrame(asdict(c) | {s: getattr(c, s) for s in shares} for c in self.cells)

    def table(self, *, by_class: bool = False) -> Table:
        """The cells as text, over all samples or for each class. It has the same exports."""
        groups: defaultdict[tuple[int | None, str], list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[(row.label, row.class_name) if by_class else (None, "")].append(row)
        verdicts = ["verified", "falsified", "unknown", "misclassified"]
        verdicts += ["error"] * any(row.verdict == "error" for row in self.rows)
        steps = _STEP_COLUMNS if any(row.steps for row in self.rows) else {}
        names = self.names
        lines = [
            [name] * by_class
            + [
                names.title(cell.perturbation, cell.options),
                names[cell.perturbation].text(cell.eps),
            ]
            + [percent_text(cell.pr), percent_text(cell.pr_upper)]
            + [str(getattr(cell, verdict)) for verdict in verdicts]
            + [percent_text(cell.certified_accuracy)]
            + [str(getattr(cell, count)) for count in steps]
            + [cell.seconds_text]
            for (_, name), rows in sorted(groups.items(), key=lambda group: group[0][0] or 0)
            for cell in count_cells(rows)
        ]
        header = ["perturbation", "eps", "PR proved", "not refuted", *verdicts]
        header += ["certified accuracy", *steps.values(), "seconds"]
        return Table(["class"] * by_class + header, lines, labels=1 + by_class)

    def plot_pr(self, ax: "Axes | None" = None) -> "Figure":
        """Proved PR against ε, under a band that reaches up to the PR not refuted."""
        from starreach.reports import plots

        return plots.pr(self.cells, self.names, ax)

    def plot_runtime(self, ax: "Axes | None" = None) -> "Figure":
        """Total runtime against ε."""
        from starreach.reports import plots

        return plots.runtime(self.cells, self.names, ax)

    def plot_steps(self, ax: "Axes | None" = None) -> "Figure":
        """Each step's verdict over time, after a run with `every_step`."""
        from starreach.reports.step_plots import plot_steps

        return plot_steps(self.rows, self.names, self.manifest.get("step_seconds"), ax)


class Radii(Rows[RadiusRow]):
    """The brackets that `radius` found. It prints as their medians.

    `rows` has a row for each sample and perturbation, with the columns of `radii.csv` as
    attributes. The true radius lies between a row's `proved` and `refuted`. The exports are those
    of a `Report`.

    >>> import starreach as sr
    >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
    >>> (row,) = sr.radius(model, data, sr.Linf).rows
    >>> row.verdict, round(row.proved, 1), round(row.refuted, 1)
    ('tight', 1.0, 1.0)
    """

    kind = RadiusRow

    def _groups(self) -> dict[tuple[str, str], list[RadiusRow]]:
        groups: dict[tuple[str, str], list[RadiusRow]] = {}
        for row in sorted(self.rows, key=lambda row: kind_order(row.perturbation)):
            group = groups.setdefault((row.perturbation, row.options), [])
            if row.verdict != "misclassified":
                group.append(row)
        return groups

    def _bracket(self, row: RadiusRow) -> str:
        if row.verdict == "misclassified":
            return ""
        return self.names[row.perturbation].bracket(row.proved, row.refuted)

    @property
    def notes(self) -> list[str]:
        """First what holds for all samples together, for each perturbation."""
        notes = []
        for (kind, options), rows in self._groups().items():
            if rows:
                weakest = min(row.proved for row in rows), min(row.refuted for row in rows)
                over = f", the weakest of {len(rows)} samples" if len(rows) > 1 else ""
                words = self.names[kind].bracket(*weakest)
                notes.append(f"{self.names.title(kind, options)}{over}: {words}")
        return notes[:_MOST_NOTES] + super().notes

    def table(self, *, by_sample: bool = False) -> Table:
        """The medians over the samples that are right without noise, or each sample's radii."""
        names = self.names
        if by_sample:
            lines = [
                [
                    *(row.name, names.title(row.perturbation, row.options), row.verdict),
                    *names.radii(row.perturbation, row.proved, row.refuted),
                    "; ".join(filter(None, [self._bracket(row), finding(row)])),
                ]
                for row in self.rows
            ]
            header = ["sample", "perturbation", "verdict", "proved", "refuted", "in words"]
            return Table(header, lines, labels=3, remarks=1)
        lines = []
        for (kind, options), rows in self._groups().items():
            proved = [row.proved for row in rows] or [-math.inf]
            refuted = [row.refuted for row in rows] or [math.inf]
            least, _ = names.radii(kind, min(proved), math.inf)
            medians = names.radii(kind, *map(statistics.median_low, (proved, refuted)))
            counts = len(rows), sum(row.verdict == "tight" for row in rows)
            seconds = f"{sum(row.seconds for row in rows):.2f}"
            lines.append([names.title(kind, options), least, *medians, *map(str, counts), seconds])
        header = ["least proved", "median proved", "median refuted", "correct", "tight", "seconds"]
        return Table(["perturbation", *header], lines)

    def plot_pr(self, ax: "Axes | None" = None) -> "Figure":
        """Proved PR at every ε, under a band that reaches up to the PR not refuted."""
        from starreach.reports import plots

        return plots.radii(self._groups(), self.names, ax)


def load_report(folder: str | Path) -> Report | Radii:
    """Open a results folder, finished or not: a `Report` from `verify`, or `Radii` from `radius`.

    >>> import tempfile, starreach as sr
    >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = sr.verify(model, data, sr.Linf(0.5), out=folder)
    ...     sr.load_report(folder).rows[0].verdict
    'verified'
    """
    folder = Path(folder)
    manifest = read_manifest(folder)
    if manifest["kind"] == "radius":
        return Radii(read_rows(folder, RadiusRow), manifest, folder)
    return Report(read_rows(folder, Row), manifest, folder)

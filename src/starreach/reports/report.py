"""What `verify`, `radius` and `probability` return, and what a results folder opens as.

A report holds rows and the manifest of their run. It prints as its claim and its table, and hands
plots and the HTML page to the modules beside this one, which are imported only when asked for.
"""

import html
import math
import statistics
import textwrap
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic
from zipfile import BadZipFile

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.base.files import check_replaceable, head, write_atomically
from starreach.base.text import one_line
from starreach.claims.claim import Claim, claim_lines
from starreach.reports.cells import PRCell, as_counted, count_cells, percent_text
from starreach.reports.markup import written_page
from starreach.reports.names import (
    PROBABILITY_COLUMNS,
    Names,
    finding,
    grade,
    kind_order,
    moves_weights,
    probability_cells,
    probability_text,
    refuted_at,
)
from starreach.reports.tables import Table
from starreach.results.folder import MANIFEST, load_array, original_path, read_manifest, time_first
from starreach.results.rows import (
    ROW_KINDS,
    AnyRow,
    ProbabilityRow,
    RadiusRow,
    Result,
    Row,
    cells,
    columns,
)
from starreach.results.steps import wakes_an_hour
from starreach.results.tables import read_rows, to_csv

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


class BaseReport(ABC, Generic[AnyRow]):
    """What `Report`, `Radii` and `Probabilities` share.

    Each `to_…` method that gives text also writes it, if it is given a path. It raises `InputError`
    rather than replace any file but an earlier export of the same kind.

    Args:
        rows: The rows, in any order.
        manifest: What was run, as a results folder stores it.
        folder: The results folder that holds the counterexamples, if there is one.
        found: The counterexamples by the key of their row, if there is no folder.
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
        return Names([self.manifest], ((row.perturbation, row.options) for row in self.rows))

    @property
    def claim(self) -> Claim:
        """Everything that the verdicts depend on."""
        return Claim.from_json(self.manifest)

    @property
    @abstractmethod
    def legend(self) -> list[str]:
        """Sentences that define the table's columns."""

    @abstractmethod
    def table(self) -> Table: ...

    @property
    def notes(self) -> list[str]:
        """What the table leaves out, and then the rows' notes, the most frequent first."""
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

    @property
    def grades(self) -> list[str]:
        """A line for each of the first open queries, which says how far it came."""
        lines = [
            f"sample {row.sample}, {self.names.heading(*row.key[1:])}: {words}"
            for row in self.rows
            if isinstance(row, Row) and (words := grade(row))
        ]
        if len(lines) > _MOST_NOTES:
            more = len(lines) - _MOST_NOTES
            lines[_MOST_NOTES:] = [f"{more} more are in the columns proved_share and draws"]
        return [f"open: {line}" for line in lines]

    @property
    def false_wakes(self) -> list[str]:
        """Under `never` on a stream, a line for each set with its bracket on false wakes."""
        return []

    def has_counterexample(self, row: AnyRow) -> bool:
        stored = bool(row.counterexample) and Path(self.folder or "", row.counterexample).is_file()
        return stored or row.key in self._found

    def mildest(self) -> list[AnyRow]:
        """Return the row of a counterexample at the smallest ε, for each perturbation with any."""
        rows: dict[tuple[str, str], AnyRow] = {}
        for row in sorted(filter(self.has_counterexample, self.rows), key=refuted_at):
            rows.setdefault((row.perturbation, row.options), row)
        return sorted(rows.values(), key=lambda row: kind_order(row.perturbation))

    def in_words(self, row: AnyRow) -> str:
        """Say in one line what a row's counterexample is."""
        name = "" if row.name == str(row.sample) else f" ({row.name})"
        what = finding(row) or self.names.heading(row.perturbation, row.options, refuted_at(row))
        return one_line(f"sample {row.sample}{name}: {what}")

    def counterexample(self, row: AnyRow) -> Array:
        """Return a row's counterexample, in the model's input shape."""
        return self._pair(row)[0]

    def model_file(self, row: AnyRow) -> bytes:
        """Return the ONNX file that fails on a row's counterexample, under `WeightNoise`."""
        content = self._found[row.key].model_file if row.key in self._found else None
        if not (content := content or self._beside(row, ".onnx")):
            raise InputError("the row has no counterexample that is an ONNX file")
        return content

    def weights(self, row: AnyRow) -> dict[str, Array]:
        """Return the tensors with which a row's counterexample fails, under `WeightNoise`."""
        if not (moves_weights(row) and self.has_counterexample(row)):
            raise InputError("the row has no counterexample with changed weights")
        if row.key in self._found:
            return dict(self._found[row.key].details or {})
        try:
            return dict(np.load(BytesIO(self._beside(row, ".npz"))))
        except (ValueError, EOFError, TypeError, BadZipFile) as error:
            raise InputError(f"the weights of {row.counterexample} are lost or damaged") from error

    def _beside(self, row: AnyRow, suffix: str) -> bytes:
        """Read a file that the folder keeps beside a counterexample. It is empty if none is."""
        if not (self.folder and row.counterexample):
            return b""
        path = Path(self.folder, row.counterexample).with_suffix(suffix).resolve()
        is_kept = path.is_relative_to(Path(self.folder).resolve()) and path.is_file()
        return path.read_bytes() if is_kept else b""

    def _pair(self, row: AnyRow | None) -> tuple[Array, Array, AnyRow]:
        """Return the counterexample, the original and the row: this one, or the first with any."""
        row = row or next(filter(self.has_counterexample, self.rows), None)
        if row is None or not self.has_counterexample(row):
            raise InputError("there is no counterexample to show")
        if row.key in self._found:
            _, counterexample, original, *_ = self._found[row.key]
            return np.asarray(counterexample), np.asarray(original), row
        return self._load(row.counterexample), self._load(original_path(row)), row

    def _load(self, name: str) -> Array:
        return load_array(Path(self.folder or ""), name)

    def plot_counterexample(self, row: AnyRow | None = None) -> "Figure":
        """Draw a counterexample over its original: that of `row`, or the first."""
        from starreach.reports import plots

        found, original, heading = self.along_time(row)
        return plots.counterexample(found, original, self.manifest.get("sample_rate"), heading)

    def plot_spectrograms(self, row: AnyRow | None = None) -> "Figure":
        """Draw the spectrograms of a clean clip, of its counterexample and of their difference."""
        from starreach.reports import plots

        if not (rate := self.manifest.get("sample_rate")):
            raise InputError("spectrograms need audio with a sample rate")
        found, original, heading = self.along_time(row)
        return plots.spectrograms(found, original, rate, heading)

    def along_time(self, row: AnyRow | None) -> tuple[Array, Array, str]:
        """Return a counterexample and its original as [time, feature], and a heading for them."""
        *pair, row = self._pair(row)
        found, original = (time_first(x, self.manifest["layout"]) for x in pair)
        what = self.names.heading(row.perturbation, row.options, refuted_at(row))
        return found, original, f"{what}\n{textwrap.shorten(self.in_words(row), 200)}"

    def to_frame(self) -> "pd.DataFrame":
        """Return every row, with the columns of the CSV file."""
        import pandas as pd

        return pd.DataFrame(map(cells, self.rows), columns=columns(self.kind))

    def to_csv(self, path: str | Path | None = None) -> str:
        """Return every row, as in a results folder."""
        text = to_csv(self.kind, self.rows)
        if path is not None:
            check_replaceable(path, "a CSV export by starreach", _is_export)
            write_atomically(path, text)
        return text

    def to_markdown(self, path: str | Path | None = None) -> str:
        """Return the table in Markdown."""
        return self.table().to_markdown(path)

    def to_latex(self, path: str | Path | None = None, *, booktabs: bool = False) -> str:
        """Return the table as a LaTeX tabular, which needs no package unless `booktabs` is set."""
        return self.table().to_latex(path, booktabs=booktabs)

    def to_html(self, path: str | Path | None = None) -> str:
        """Return one self-contained page, with the results, the claim and the failures."""
        from starreach.reports.page import report_page

        return written_page(lambda: report_page(self), path)

    def _large_print(self) -> list[str]:
        claim = self.claim
        return claim_lines(claim.sentences(), claim.not_covered())

    def _small_print(self) -> list[str]:
        lines = [*self.legend, *self.manifest.get("remarks", [])]
        lines += [*(f"note: {note}" for note in self.notes), *self.grades, *self.false_wakes]
        return [one_line(str(line)) for line in lines]

    def __repr__(self) -> str:
        return "\n".join(
            [*self._large_print(), "", self.table().to_text(), "", *self._small_print()]
        )

    def _repr_html_(self) -> str:
        above, below = (
            "<br>".join(map(html.escape, lines))
            for lines in (self._large_print(), self._small_print())
        )
        return f"<p>{above}</p>{self.table().to_html()}<small>{below}</small>"


def _count(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows} rows"


def _is_export(path: Path) -> bool:
    """Tell whether a file holds rows with none but our columns, and is no folder's own record."""
    real = path.resolve()
    if real.name in [kind.file for kind in ROW_KINDS] and real.with_name(MANIFEST).exists():
        return False
    header = head(path).partition(b"\n")[0].decode().strip().split(",")
    known = {name for kind in ROW_KINDS for name in columns(kind)}
    return {"sample", "perturbation", "verdict", "timeout"} <= set(header) <= known


class Report(BaseReport[Row]):
    """The verdicts of `verify`. It prints as its claim and the table of PR and runtime.

    `rows` has a row for each sample, perturbation and ε, with the columns of `results.csv` as
    attributes. `manifest` says what was run, and `folder` is the results folder, if there is one.
    Each `to_…` method that gives text also writes it, if it is given a path. It raises `InputError`
    rather than replace any file but an earlier export of the same kind.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, -1.0]]), sr.Dataset([[3.0, 1.0], [1.0, 2.0]], [1, 0])
        >>> report = sr.verify(model, data, sr.Linf(0.75), threshold=0)
        >>> report.cells[0].pr, report.rows[1].verdict
        (50.0, 'falsified')
        >>> bool(model(report.counterexample(report.rows[1])).item() >= 0)
        True
    """

    kind = Row

    @property
    def cells(self) -> list[PRCell]:
        """The counts, PR and total runtime of each perturbation and ε."""
        return count_cells(self.rows, self.claim.has_accuracy)

    @property
    def legend(self) -> list[str]:
        """Sentences that define the table's columns."""
        lines = [
            "PR is percentage robustness: the share of samples that meet the goal under every "
            "disturbance, of those that meet it with none.",
            'The true PR lies between "PR proved" and "not refuted".',
        ]
        accuracy = "Certified accuracy is the proved share of all samples, misclassified or not."
        return lines + [accuracy] * self.claim.has_accuracy

    @property
    def notes(self) -> list[str]:
        """The notes under the table."""
        notes = super().notes
        if implied := sum(cell.implied for cell in self.cells):
            notes.append(
                f"{_count(implied)}: not run, but implied by a proof at a larger eps or a "
                "counterexample at a smaller one"
            )
        return notes

    @property
    def false_wakes(self) -> list[str]:
        groups: defaultdict[tuple[Any, ...], list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[row.key[1:]].append(row)
        brackets = {self.names.heading(*key): wakes_an_hour(rows) for key, rows in groups.items()}
        return [
            f"false wakes an hour, {what}: {ends[0]:.4g} found, {ends[1]:.4g} not excluded"
            for what, ends in brackets.items()
            if ends
        ]

    def summary(self) -> "pd.DataFrame":
        """Return the cells as a data frame. A line on which no query ran has NaN seconds."""
        import pandas as pd

        shares = "pr", "pr_upper", "certified_accuracy"
        return pd.DataFrame(
            asdict(cell) | {"seconds": cell.runtime} | {s: getattr(cell, s) for s in shares}
            for cell in self.cells
        )

    def table(self, *, by_class: bool = False) -> Table:
        """Return the cells as a table of text, over all samples or for each class."""
        groups: defaultdict[tuple[int | None, str], list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[(row.label, row.class_name) if by_class else (None, "")].append(row)
        accuracy = self.claim.has_accuracy
        verdicts = ["verified", "falsified", "unknown"]
        verdicts += ["misclassified"] * (accuracy or any(c.misclassified for c in self.cells))
        verdicts += ["error"] * any(row.verdict == "error" for row in self.rows)
        steps = _STEP_COLUMNS if any(row.steps for row in self.rows) else {}
        names = self.names
        lines = [
            [name] * by_class
            + [
                names.title(cell.perturbation, cell.options),
                names.size(cell.perturbation, cell.eps),
            ]
            + [percent_text(cell.pr), percent_text(cell.pr_upper)]
            + [str(getattr(cell, verdict)) for verdict in verdicts]
            + [percent_text(cell.certified_accuracy)] * accuracy
            + [str(getattr(cell, count)) for count in steps]
            + [cell.seconds_text]
            for (_, name), rows in sorted(groups.items(), key=lambda group: group[0][0] or 0)
            for cell in count_cells(rows, accuracy)
        ]
        header = ["perturbation", "eps", "PR proved", "not refuted", *verdicts]
        header += [*["certified accuracy"] * accuracy, *steps.values(), "seconds"]
        return Table(["class"] * by_class + header, lines, labels=1 + by_class)

    def plot_pr(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the proved PR at each ε, with a bar that reaches up to the PR not refuted."""
        from starreach.reports import plots

        return plots.pr(self.cells, self.names, ax)

    def plot_runtime(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the total runtime against ε. An ε that others settled has no mark."""
        from starreach.reports import plots

        return plots.runtime(self.cells, self.names, ax)

    def plot_steps(self, ax: "Axes | None" = None) -> "Figure":
        """Draw each step's verdict over time, after a run with `every_step`."""
        from starreach.reports import plots

        return plots.steps(self.rows, self.names, self.manifest.get("step_seconds"), ax)


class Radii(BaseReport[RadiusRow]):
    """The brackets that `radius` found. It prints as their medians.

    `rows` has a row for each sample and perturbation, with the columns of `radii.csv` as
    attributes. The true radius lies between a row's `proved` and `refuted`. The exports are those
    of a `Report`.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
        >>> (row,) = sr.radius(model, data, sr.Linf).rows
        >>> row.verdict, round(row.proved, 1), round(row.refuted, 1)
        ('tight', 1.0, 1.0)
    """

    kind = RadiusRow

    def _groups(self) -> dict[tuple[str, str], list[RadiusRow]]:
        groups: dict[tuple[str, str], list[RadiusRow]] = {}
        for row in sorted(map(as_counted, self.rows), key=lambda row: kind_order(row.perturbation)):
            group = groups.setdefault((row.perturbation, row.options), [])
            if row.verdict != "misclassified":
                group.append(row)
        return groups

    def _bracket(self, row: RadiusRow) -> str:
        if row.verdict == "misclassified":
            return ""
        return self.names[row.perturbation].bracket(row.proved, row.refuted)

    @property
    def legend(self) -> list[str]:
        """Sentences that define the table's columns."""
        return [
            "A sample is proved robust up to one eps, and has a counterexample at a larger one.",
            "Its true radius lies between the two, and is tight if they agree to the precision.",
        ]

    @property
    def notes(self) -> list[str]:
        """What holds for all samples together, for each perturbation, and then the rows' notes."""
        notes = []
        for (kind, options), rows in self._groups().items():
            if rows:
                weakest = min(row.proved for row in rows), min(row.refuted for row in rows)
                over = f", the weakest of {len(rows)} samples" if len(rows) > 1 else ""
                words = self.names[kind].bracket(*weakest)
                notes.append(f"{self.names.title(kind, options)}{over}: {words}")
        return notes[:_MOST_NOTES] + super().notes

    def table(self, *, by_sample: bool = False) -> Table:
        """Return the medians over the samples that meet the goal without noise, or all radii."""
        names = self.names
        if by_sample:
            lines = [
                [
                    *(row.name, names.title(row.perturbation, row.options), row.verdict),
                    *names.radii(row.perturbation, row.proved, row.refuted),
                    "; ".join(filter(None, [self._bracket(row), finding(row)])),
                ]
                for row in map(as_counted, self.rows)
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
        header = ["least proved", "median proved", "median refuted", "samples", "tight", "seconds"]
        return Table(["perturbation", *header], lines)

    def plot_pr(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the proved PR at every ε, under a band that reaches up to the PR not refuted."""
        from starreach.reports import plots

        return plots.radii(self._groups(), self.names, ax)


class Probabilities(BaseReport[ProbabilityRow]):
    """The brackets that `probability` proved. It prints as their means over the samples.

    `rows` has a row for each sample, perturbation and ε, with the columns of `probabilities.csv` as
    attributes. The probability that the goal fails lies between a row's `low` and `high`. The
    exports are those of a `Report`.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
        >>> sr.probability(model, data, sr.Directions(2, [[-1.0, 1.0]])).table().rows[0][2:4]
        ['0.248', '0.252']
    """

    kind = ProbabilityRow

    @property
    def legend(self) -> list[str]:
        """Sentences that define the table's columns."""
        return [
            "The probability that the goal fails is proved to lie between the two bounds, which "
            "are tight if they agree to the precision.",
            "The estimate is the share of random draws that failed, and its interval is the 95% "
            "Clopper-Pearson one. Means are over the samples that meet the goal without noise.",
        ]

    def table(self, *, by_sample: bool = False) -> Table:
        """Return the means over the samples that meet the goal without noise, or every row."""
        groups: dict[tuple[str, str, float], list[ProbabilityRow]] = {}
        for row in sorted(self.rows, key=lambda row: (kind_order(row.perturbation), row.key[1:])):
            groups.setdefault((row.perturbation, row.options, row.eps), []).append(as_counted(row))
        names, lines = self.names, []
        for (kind, options, eps), rows in groups.items():
            asked = [names.title(kind, options), names.size(kind, eps)]
            if by_sample:
                lines += [
                    [row.name, *asked, row.verdict, *probability_cells(row).values()]
                    for row in rows
                ]
            else:
                lines.append(asked + self._means([r for r in rows if r.verdict != "misclassified"]))
        if by_sample:
            header = ["sample", "perturbation", "eps", "verdict", *PROBABILITY_COLUMNS]
            return Table(header, lines, labels=4)
        header = ["perturbation", "eps", "proved low", "proved high", "estimate", "worst high"]
        return Table([*header, "samples", "tight", "seconds"], lines)

    @staticmethod
    def _means(rows: list[ProbabilityRow]) -> list[str]:
        def mean(name: str) -> float | None:
            values = [getattr(row, name) for row in rows]
            return statistics.fmean(values) if values and None not in values else None

        return [
            probability_text(mean("low"), "down"),
            probability_text(mean("high"), "up"),
            probability_text(mean("estimate"), "nearest"),
            probability_text(max((row.high for row in rows), default=None), "up"),
            str(len(rows)),
            str(sum(row.verdict == "tight" for row in rows)),
            f"{sum(row.seconds for row in rows):.2f}",
        ]


def load_report(folder: str | Path) -> Report | Radii | Probabilities:
    """Open a results folder, finished or not, as what the command that wrote it returns.

    Example:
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
    if manifest["kind"] == "probability":
        return Probabilities(read_rows(folder, ProbabilityRow), manifest, folder)
    return Report(read_rows(folder, Row), manifest, folder)

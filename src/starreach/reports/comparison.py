"""Sets runs of `verify` side by side: as a table for a paper, or proof by proof for a gate."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from starreach.base.errors import InputError
from starreach.claims.claim import Claim, claim_lines
from starreach.reports.cells import (
    LineKey,
    PRCell,
    as_counted,
    by_eps,
    count_cells,
    line_key,
    percent_text,
)
from starreach.reports.names import Names, finding, kind_order
from starreach.reports.report import Report, load_report
from starreach.reports.tables import Table
from starreach.results.rows import Row
from starreach.results.steps import STEP_LETTERS


def _pr_range(cell: PRCell) -> str:
    return "–".join(dict.fromkeys(percent_text(end, "") for end in (cell.pr, cell.pr_upper)))


#: What `pr_table` can show: the heading of each block of columns, and the text of its cells.
COLUMNS: dict[str, tuple[str, Callable[[PRCell], str]]] = {
    "pr": ("PR (%)", _pr_range),
    "proved": ("PR proved (%)", lambda cell: percent_text(cell.pr, "")),
    "not_refuted": ("PR not refuted (%)", lambda cell: percent_text(cell.pr_upper, "")),
    "accuracy": ("certified accuracy (%)", lambda cell: percent_text(cell.certified_accuracy, "")),
    "seconds": ("runtime (s)", lambda cell: cell.seconds_text),
}


def pr_table(
    reports: Report | str | Path | Mapping[str, Report | str | Path],
    columns: Sequence[str] = ("pr", "seconds"),
) -> Table:
    """Lay out percentage robustness (PR) for a paper: a row for each ε, a column for each kind.

    Args:
        reports: What `verify` returned, or its results folder. Several go side by side, under
            their keys in a mapping.
        columns: The blocks of columns for each report. "pr" is one number where all is decided, and
            otherwise the range from "proved" to "not_refuted". The others are "accuracy", which is
            the certified accuracy, and "seconds".

    Returns:
        A table that prints as text, and has `to_markdown(path)` and `to_latex(path, booktabs=)`.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
        >>> report = sr.verify(model, data, [sr.Linf(0.5), sr.Linf(2), sr.L2(0.5), sr.L2(2)])
        >>> print(sr.pr_table(report, ["pr"]).to_markdown(), end="")
        | ε   | PR (%) linf | PR (%) L2 |
        | --- | ----------: | --------: |
        | 0.5 |      100.00 |    100.00 |
        | 2   |        0.00 |      0.00 |
    """
    columns = [columns] if isinstance(columns, str) else columns
    if not columns or not set(columns) <= set(COLUMNS):
        raise InputError(f"`columns=` takes one or more of {', '.join(COLUMNS)}")
    if not isinstance(reports, Mapping | Report | str | Path) or not reports:
        raise InputError("give a report of verify, its folder, or a mapping from names to those")
    opened = (
        {(str(name),): opened_report(each) for name, each in reports.items()}
        if isinstance(reports, Mapping)
        else {(): opened_report(reports)}
    )
    blocks = {
        (*model, heading): {cell.key: text(cell) for cell in report.cells}
        for model, report in opened.items()
        for heading, text in map(COLUMNS.__getitem__, columns)
    }
    return by_eps(blocks, _names(*opened.values()))


class Pair(NamedTuple):
    """One sample's rows at the same perturbation and ε.

    A proof that awaits a new check can be lost, but it neither keeps nor gains anything.
    """

    before: Row
    after: Row

    @property
    def lost(self) -> bool:
        return _proves_more(self.before, as_counted(self.after))

    @property
    def gained(self) -> bool:
        return _proves_more(as_counted(self.after), self.before)


def _proves_more(row: Row, other: Row) -> bool:
    """Tell whether `row` proves the sample, or any step of it, where `other` does not."""
    if len(row.steps) == len(other.steps):
        steps = zip(row.steps, other.steps, strict=True)
        if any(own == STEP_LETTERS["verified"] != theirs for own, theirs in steps):
            return True
    return row.has_proof and not other.has_proof


def has_any_proof(row: Row) -> bool:
    """Tell whether a row proves its sample, or any step of it."""
    return row.has_proof or bool(row.steps_verified)


class Comparison:
    """Two runs on the same data and goal, with the proofs that were lost and gained.

    Only the rows that both folders have are counted, so that both sides have one denominator.

    Raises:
        InputError: A row of one folder does not ask what the same row of the other asks.
    """

    def __init__(self, earlier_run: Report, later_run: Report) -> None:
        self.before, self.after = earlier_run, later_run
        before, after = earlier_run.folder, later_run.folder
        old, new = self.before.claim, self.after.claim
        if old.data_sha256 != new.data_sha256:
            raise InputError(
                f"{before} and {after} hold results for different data, so their samples cannot "
                "be matched; verify both models on one data set"
            )
        if old.goal != new.goal:
            raise InputError(
                f"{before} and {after} prove different goals ({old.goal!r} and {new.goal!r}); "
                "verify both models with one goal"
            )
        if other := Claim(sets=old.sets).difference(Claim(sets=new.sets)):
            raise InputError(f"{after} has {other} than {before}; verify both models on one set")
        self.names = _names(self.before, self.after)
        earlier, later = ({row.key: row for row in r.rows} for r in (self.before, self.after))
        self.only_before = [row for key, row in earlier.items() if key not in later]
        self.only_after = [row for key, row in later.items() if key not in earlier]
        self.pairs = [Pair(row, later[key]) for key, row in earlier.items() if key in later]
        self.pairs.sort(key=lambda p: (kind_order(p.before.perturbation), line_key(p.before)))
        if not self.pairs:
            raise InputError(
                f"{before} and {after} have no sample at the same perturbation and eps: one has "
                f"{self._lines(self.before.rows)}, and the other {self._lines(self.after.rows)}"
            )

    @property
    def lost(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.lost]

    @property
    def gained(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.gained]

    @property
    def not_repeated(self) -> list[Row]:
        """The proofs that the second run has no row for: a run that stops early loses them too."""
        return list(filter(has_any_proof, self.only_before))

    def claims(self) -> list[str]:
        """Return the lines of both claims, starting with the sentences in which they differ."""
        old, new = self.before.claim, self.after.claim

        def merged(before: list[str], after: list[str]) -> list[str]:
            return _differences(before, after) + [line for line in before if line in after]

        return claim_lines(
            merged(old.sentences(), new.sentences()), merged(old.not_covered(), new.not_covered())
        )

    def differences(self) -> list[str]:
        """Return the sentences that only one of the claims has."""
        claims = self.before.claim, self.after.claim
        return _differences(*(claim.sentences() + claim.not_covered() for claim in claims))

    def table(self) -> Table:
        """Return both sides' shares, and the proofs lost and gained, at each perturbation and ε."""
        accuracy = self.before.claim.has_accuracy and self.after.claim.has_accuracy
        groups: defaultdict[LineKey, list[Pair]] = defaultdict(list)
        for pair in self.pairs:
            groups[line_key(pair.before)].append(pair)
        lines = []
        for line, pairs in groups.items():
            cells = [count_cells(rows, accuracy)[0] for rows in zip(*pairs, strict=True)]
            percents = [c.pr for c in cells] + [c.certified_accuracy for c in cells] * accuracy
            changes = sum(pair.lost for pair in pairs), sum(pair.gained for pair in pairs)
            start = [*self._words(line), str(len(pairs))]
            lines.append([*start, *map(percent_text, percents), *map(str, changes)])
        shares = ["PR before", "PR after"] + ["certified before", "certified after"] * accuracy
        return Table(["perturbation", "eps", "samples", *shares, "lost", "gained"], lines)

    def listing(self, pairs: list[Pair]) -> Table:
        """Return a table of these samples, with their verdicts and what either run found."""
        lines = [
            [
                *self._words(line_key(old)),
                *(str(old.sample), new.name, new.class_name, _verdict(old), _verdict(new)),
                finding(new) or finding(old),
            ]
            for old, new in pairs
        ]
        header = ["perturbation", "eps", "sample", "name", "class", "before", "after", "found"]
        return Table(header, lines, labels=len(header))

    def notes(self) -> Iterator[str]:
        """Yield what makes the comparison partial, or a change not the model's doing."""
        old, new = self.before.claim, self.after.claim
        sides = (self.before, self.only_before), (self.after, self.only_after)
        for report, alone in sides:
            if alone:
                yield (
                    f"only {report.folder} has {len(alone)} of its rows ({self._lines(alone)}), "
                    "which are not counted: the other run is unfinished or asked for less"
                )
            if any(row.is_unchecked for row in report.rows):
                yield (
                    f"{report.folder} has proofs by an earlier starreach, which predates fixes "
                    "of false verdicts; they count as open until its command is run again"
                )
        if (count := len({pair.before.sample for pair in self.pairs})) < (old.samples or 0):
            yield f"only {count} of the data's {old.samples} samples are compared"
        if old.model_digest == new.model_digest:
            yield "both folders are about the same model"
        for name, value in old.settings.items():
            if (other := new.settings.get(name, value)) != value:
                yield f"the runs differ in {name}: {value} before, {other} after"
        open_ = [p for p in self.lost if p.after.is_open or p.after.verdict == "error"]
        if open_:
            hurried = sum(pair.after.timeout < pair.before.timeout for pair in open_)
            less = f"; {hurried} of them had less time than before" if hurried else ""
            yield f"{len(open_)} of the lost rows are undecided, so they may still hold{less}"

    def _words(self, line: LineKey) -> list[str]:
        kind, options, eps = line
        return [self.names.title(kind, options), self.names.size(kind, eps)]

    def _lines(self, rows: list[Row]) -> str:
        lines = [" ".join(self._words(line)) for line in sorted(set(map(line_key, rows)))]
        return ", ".join(lines[:4]) + (", ..." if lines[4:] else "") or "no rows"


def _differences(before: list[str], after: list[str]) -> list[str]:
    lines = [f"before: {line}" for line in before if line not in after]
    return lines + [f"after:  {line}" for line in after if line not in before]


def _verdict(row: Row) -> str:
    steps = f", {row.steps_verified} of {len(row.steps)} steps proved" if row.steps else ""
    return row.verdict + steps


def _names(*reports: Report) -> Names:
    shown = ((row.perturbation, row.options) for report in reports for row in report.rows)
    return Names((report.manifest for report in reports), shown)


def opened_report(source: Report | str | Path) -> Report:
    """Open a results folder, or take a report as it is. Radii are refused."""
    report = load_report(source) if isinstance(source, str | Path) else source
    if not isinstance(report, Report):
        raise InputError(
            f"{report.folder or 'this report'} holds radii or probabilities, which have no "
            "verdict at a common eps; give the results of verify"
        )
    return report

"""Two runs of `verify` on the same data: which proofs were lost, and which gained."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from starreach.base.errors import InputError
from starreach.reports.cells import count_cells, percent_text
from starreach.reports.names import Names, finding, kind_order
from starreach.reports.report import Report, load_report
from starreach.reports.tables import Table
from starreach.results.rows import STEP_LETTERS, UNCHECKED, Row

#: A line of the table: a perturbation, its options and ε.
Line = tuple[str, str, float]


class Pair(NamedTuple):
    """One sample's rows on one line."""

    before: Row
    after: Row

    @property
    def lost(self) -> bool:
        return _proves_more(self.before, self.after)

    @property
    def gained(self) -> bool:
        return _proves_more(self.after, self.before)


def _proves_more(row: Row, other: Row) -> bool:
    """Whether `row` proves the sample, or any step of it, where `other` does not."""
    if len(row.steps) == len(other.steps):
        steps = zip(row.steps, other.steps, strict=True)
        if any(own == STEP_LETTERS["verified"] != theirs for own, theirs in steps):
            return True
    return row.has_proof and not other.has_proof


def _has_any_proof(row: Row) -> bool:
    return row.has_proof or bool(row.steps_verified)


def _line(row: Row) -> Line:
    return row.perturbation, row.options, row.eps


class Comparison:
    """Only the rows that both folders have are counted, so that both sides have one denominator."""

    def __init__(self, before: Path, after: Path) -> None:
        self.before, self.after = _opened(before), _opened(after)
        old, new = self.before.manifest, self.after.manifest
        if old["data_sha256"] != new["data_sha256"]:
            raise InputError(
                f"{before} and {after} hold results for different data, so their samples cannot "
                "be matched; verify both models on one data set"
            )
        if old["goal"] != new["goal"]:
            raise InputError(
                f"{before} and {after} prove different goals ({old['goal']!r} and "
                f"{new['goal']!r}); verify both models with one goal"
            )
        described = [manifest.get("perturbations") or {} for manifest in (old, new)]
        shown = [(row.perturbation, row.options) for row in self.before.rows + self.after.rows]
        self.names = Names({"perturbations": described[0] | described[1]}, shown)
        earlier, later = ({row.key: row for row in r.rows} for r in (self.before, self.after))
        self.only_before = [row for key, row in earlier.items() if key not in later]
        self.only_after = [row for key, row in later.items() if key not in earlier]
        self.pairs = [Pair(row, later[key]) for key, row in earlier.items() if key in later]
        self.pairs.sort(key=lambda p: (kind_order(p.before.perturbation), _line(p.before)))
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
        return list(filter(_has_any_proof, self.only_before))

    def table(self) -> Table:
        groups: defaultdict[Line, list[Pair]] = defaultdict(list)
        for pair in self.pairs:
            groups[_line(pair.before)].append(pair)
        lines = []
        for line, pairs in groups.items():
            cells = [count_cells(rows)[0] for rows in zip(*pairs, strict=True)]
            percents = [c.pr for c in cells] + [c.certified_accuracy for c in cells]
            changes = sum(pair.lost for pair in pairs), sum(pair.gained for pair in pairs)
            start = [*self._words(line), str(len(pairs))]
            lines.append([*start, *map(percent_text, percents), *map(str, changes)])
        shares = [f"{what} {when}" for what in ("PR", "certified") for when in ("before", "after")]
        return Table(["perturbation", "eps", "samples", *shares, "lost", "gained"], lines)

    def listing(self, pairs: list[Pair]) -> Table:
        """These samples, with their verdicts and what either run found."""
        lines = [
            [
                *self._words(_line(old)),
                *(str(old.sample), new.name, new.class_name, _verdict(old), _verdict(new)),
                finding(new) or finding(old),
            ]
            for old, new in pairs
        ]
        header = ["perturbation", "eps", "sample", "name", "class", "before", "after", "found"]
        return Table(header, lines, labels=len(header))

    def notes(self) -> Iterator[str]:
        """What makes the comparison partial, or a change the verifier's and not the model's."""
        old, new = self.before.manifest, self.after.manifest
        sides = (self.before, self.only_before), (self.after, self.only_after)
        for report, alone in sides:
            if alone:
                yield (
                    f"only {report.folder} has {len(alone)} of its rows ({self._lines(alone)}), "
                    "which are not counted: the other run is unfinished or asked for less"
                )
            if any(_has_any_proof(row) and row.version == UNCHECKED for row in report.rows):
                yield (
                    f"{report.folder} has proofs by starreach {UNCHECKED}, which predates fixes "
                    "of false verdicts; run its command again to check them"
                )
        if (count := len({pair.before.sample for pair in self.pairs})) < old.get("samples", 0):
            yield f"only {count} of the data's {old['samples']} samples are compared"
        if old["model_sha256"] == new["model_sha256"]:
            yield "both folders are about the same model"
        for name, value in old["settings"].items():
            if (other := new["settings"].get(name, value)) != value:
                yield f"the runs differ in {name}: {value} before, {other} after"
        open_ = [p for p in self.lost if p.after.is_open or p.after.verdict == "error"]
        if open_:
            hurried = sum(pair.after.timeout < pair.before.timeout for pair in open_)
            less = f"; {hurried} of them had less time than before" if hurried else ""
            yield f"{len(open_)} of the lost rows are undecided, so they may still hold{less}"

    def _words(self, line: Line) -> list[str]:
        kind, options, eps = line
        return [self.names.title(kind, options), self.names[kind].text(eps)]

    def _lines(self, rows: list[Row]) -> str:
        lines = [" ".join(self._words(line)) for line in sorted(set(map(_line, rows)))]
        return ", ".join(lines[:4]) + (", ..." if lines[4:] else "") or "no rows"


def _verdict(row: Row) -> str:
    steps = f", {row.steps_verified} of {len(row.steps)} steps proved" if row.steps else ""
    return row.verdict + steps


def _opened(folder: Path) -> Report:
    report = load_report(folder)
    if not isinstance(report, Report):
        raise InputError(
            f"{folder} holds radii, which have no verdict at a common eps; compare two folders "
            "that verify wrote"
        )
    return report

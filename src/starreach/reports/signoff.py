"""A sign-off: the outcomes of a plan's requirements, and the folder that holds them.

The folder has a results folder for each requirement, and three files that are made from those: the
page, the JUnit file, and a record of which rows each requirement asked for. A results folder is
never removed, so an edited plan finds the rows of every earlier one.
"""

import hashlib
import json
import re
import shutil
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from starreach.base.errors import InputError
from starreach.base.files import DRAFT_PREFIX, check_replaceable, head, write_atomically
from starreach.base.text import one_line
from starreach.claims.claim import Claim
from starreach.reports.cells import line_key, percent_text
from starreach.reports.comparison import opened_report
from starreach.reports.markup import check_page_file, written_page
from starreach.reports.report import Report
from starreach.reports.requirements import FAILED, MET, UNDECIDED, Requirement, tally, worst
from starreach.reports.tables import Table
from starreach.results.folder import MANIFEST, read_manifest
from starreach.results.migrations import migrated_manifest
from starreach.results.rows import Key, Row
from starreach.results.tables import read_rows

RECORD, PAGE, JUNIT = "signoff.json", "report.html", "junit.xml"
FORMAT = 1
STATUS = {MET: 0, FAILED: 3, UNDECIDED: 4}
_RECORD_START = '{\n  "starreach_signoff":'
_JUNIT_START = "<?xml version='1.0' encoding='utf-8'?>\n<testsuites name=\"starreach\""
_NAME_LENGTH = 48


@dataclass(frozen=True, kw_only=True, repr=False)
class SignOff:
    """What `signoff` returns. It prints as its requirements and their outcomes.

    Attributes:
        requirements: In the plan's order. Each has a `name`, an `outcome` of "met", "failed" or
            "undecided", the `reasons` why it is not met, and the `report` of its queries.
        folder: The folder that holds the page, the JUnit file and the results.
        title: The heading of the page.
        plan: The `name`, `sha256` and `text` of the plan's file.
        date: When the run ended, in ISO 8601.
        version: The release of starreach that ran it.
    """

    requirements: list[Requirement]
    folder: Path
    title: str
    plan: dict[str, str]
    date: str
    version: str

    @property
    def outcome(self) -> str:
        """The worst outcome of any requirement."""
        return worst(each.outcome for each in self.requirements)

    @property
    def status(self) -> int:
        """The command's exit status: 0 if all are met, 3 if any has failed, and otherwise 4."""
        return STATUS[self.outcome]

    @property
    def summary(self) -> str:
        """The outcomes in words, as in "2 met, 1 failed"."""
        found = Counter(each.outcome for each in self.requirements)
        return ", ".join(f"{found[outcome]} {outcome}" for outcome in STATUS if found[outcome])

    def table(self) -> Table:
        """Return a line for each floor on each perturbation and ε of each requirement."""
        lines = [
            [
                *(each.name, gate.heading, gate.outcome, f"{gate.share} {gate.required:g}%"),
                *(percent_text(gate.proved), tally(gate.cell)),
            ]
            for each in self.requirements
            for gate in each.gates
        ]
        header = ["requirement", "perturbation", "outcome", "required", "proved", "samples"]
        return Table(header, lines, labels=3, remarks=1)

    def __repr__(self) -> str:
        return f"{self.table().to_text()}\n\nrequirements: {self.summary}"

    def _repr_html_(self) -> str:
        return self.table().to_html()

    def to_html(self, path: str | Path | None = None) -> str:
        """Return the page for a reviewer, and write it if there is a path."""
        from starreach.reports.page import signoff_page

        return written_page(lambda: signoff_page(self), path)

    def to_junit(self) -> str:
        """Return JUnit XML with a test case for each requirement.

        An undecided requirement is an error, since CI services show a skipped case as harmless.
        """

        def add(parent: Any, tag: str, text: str = "", /, **attributes: object) -> Any:
            values = {name: _xml(str(value)) for name, value in attributes.items()}
            element = ElementTree.SubElement(parent, tag, values)
            element.text = text
            return element

        found = Counter(each.outcome for each in self.requirements)
        totals = {"tests": found.total(), "failures": found[FAILED], "errors": found[UNDECIDED]}
        root = ElementTree.Element("testsuites", {"name": "starreach"})
        root.attrib |= {name: str(number) for name, number in totals.items()}
        suite = add(root, "testsuite", name=self.title, timestamp=self.date, skipped=0, **totals)
        for each in self.requirements:
            report = each.report
            seconds = f"{sum(row.seconds for row in report.rows):.3f}"
            case = add(suite, "testcase", name=each.name, classname=self.plan["name"], time=seconds)
            if (outcome := each.outcome) != MET:
                lines = [*each.reasons, *map(report.in_words, report.mildest())]
                tag, text = "failure" if outcome == FAILED else "error", "\n".join(map(_xml, lines))
                add(case, tag, text, type=outcome, message=f"{outcome}: {lines[0]}")
            lines = [*map(str, each.gates), f"results: {report.folder.name}"]
            add(case, "system-out", "\n".join(map(_xml, lines)))
        ElementTree.indent(root)
        return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"

    def save(self) -> None:
        """Write the record, the JUnit file and the page into the folder."""
        record: dict[str, Any] = {"starreach_signoff": FORMAT}
        record |= {name: getattr(self, name) for name in ("title", "date", "version", "plan")}
        record["requirements"] = [
            {
                "name": each.name,
                "outcome": each.outcome,
                "floors": each.floors,
                "files": each.files,
                "folder": each.report.folder.name,
                # The folder may also hold the rows and sets of earlier plans.
                "samples": sorted({row.sample for row in each.report.rows}),
                "lines": sorted(set(map(line_key, each.report.rows))),
                "manifest": each.report.manifest,
            }
            for each in self.requirements
        ]
        write_atomically(self.folder / RECORD, json.dumps(record, indent=2) + "\n")
        write_atomically(self.folder / JUNIT, self.to_junit())
        self.to_html(self.folder / PAGE)


def _xml(text: str) -> str:
    """Return one line, without the two further characters that XML 1.0 cannot hold."""
    return re.sub("[\ufffe\uffff]", " ", one_line(text))


def is_signoff(folder: Path) -> bool:
    """Tell whether a folder holds a finished sign-off."""
    return (folder / RECORD).is_file()


def load_signoff(folder: str | Path) -> SignOff:
    """Open the folder that `signoff` wrote. The outcomes are counted afresh from its rows.

    Raises:
        InputError: It is no finished sign-off, a later release wrote it, or rows are missing.
    """
    folder = Path(folder)
    if not is_signoff(folder):
        raise InputError(f"{folder} holds no finished sign-off, since it has no {RECORD}")
    try:
        record = json.loads((folder / RECORD).read_bytes())
        if (number := record["starreach_signoff"]) != FORMAT:
            raise InputError(f"{folder / RECORD} has format {number}; upgrade starreach to open it")
        requirements = [_stored(folder, each) for each in record["requirements"]]
        facts = {name: record[name] for name in ("title", "date", "version", "plan")}
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{folder / RECORD} is damaged; run the plan again") from None
    return SignOff(requirements=requirements, folder=folder, **facts)


def _stored(parent: Path, entry: dict[str, Any]) -> Requirement:
    """Rebuild a requirement from its entry in the record and the rows of its folder."""
    folder, manifest = parent / Path(entry["folder"]).name, migrated_manifest(entry["manifest"])
    whole = opened_report(folder)
    keys = {(sample, *line) for sample, line in product(entry["samples"], entry["lines"])}
    rows = [row for row in whole.rows if row.key in keys]
    if len(rows) < len(keys) or whole.claim.difference(Claim.from_json(manifest)):
        raise InputError(f"{folder} lacks rows that the sign-off counted; run the plan again")
    report = Report(rows, manifest, folder)
    return Requirement(entry["name"], report, entry["floors"], entry["files"])


def check_signoff_folder(path: Path) -> None:
    """Refuse a folder in which a sign-off would replace a file that it did not write."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; give a folder for the sign-off")
    if (path / MANIFEST).exists():
        raise InputError(f"{path} is the results folder of one run; choose another folder")
    if path.is_dir():
        check_page_file(path / PAGE)
        for name, start in (RECORD, _RECORD_START), (JUNIT, _JUNIT_START):

            def is_own(file: Path, start: str = start) -> bool:
                return head(file).replace(b"\r\n", b"\n").startswith(start.encode())

            check_replaceable(path / name, "a file by starreach signoff", is_own)


@contextmanager
def open_signoff_folder(path: Path) -> Iterator[None]:
    """Keep other runs out of a sign-off's folder, and withdraw its last outcomes.

    Otherwise a run that is cut short would leave an earlier plan's "met" for CI to publish.
    """
    from filelock import FileLock, Timeout

    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path / ".lock", timeout=0))
        except Timeout:
            raise InputError(f"another run is writing to {path}; wait for it") from None
        for name in (RECORD, JUNIT, PAGE):
            (path / name).unlink(missing_ok=True)
        yield


def results_folder(parent: Path, name: str, claim: Claim, keys: set[Key]) -> Path:
    """Choose a requirement's results folder, whatever its place in the plan.

    The folder is named after the requirement, with a hash that keeps similar names apart. Where it
    holds another claim, such as that of an earlier model, a number is added. A new folder starts as
    a copy of whichever other has most of its rows, so a renamed requirement runs nothing again.

    Args:
        parent: The sign-off's folder.
        name: The requirement's name.
        claim: What it is to prove.
        keys: The rows that it asks for.
    """

    def has_claim(folder: Path) -> bool:
        try:
            return Claim.from_json(read_manifest(folder)).difference(claim) is None
        except InputError:
            return False

    def shared_rows(folder: Path) -> int:
        try:
            return has_claim(folder) and sum(row.key in keys for row in read_rows(folder, Row))
        except InputError:
            return 0

    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    words = "-".join(re.findall(r"[a-z0-9]+", letters))[:_NAME_LENGTH].strip("-") or "requirement"
    stem = f"{words}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    others = sorted(each.parent for each in parent.glob(f"[!.]*/{MANIFEST}"))
    for folder in others:
        if re.fullmatch(rf"{stem}(-\d+)?", folder.name) and has_claim(folder):
            return folder
    numbered = (parent / (f"{stem}-{number}" if number > 1 else stem) for number in count(1))
    folder = next(each for each in numbered if not each.exists())
    shared, source = max(((shared_rows(each), each) for each in others), default=(0, parent))
    if shared:
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=parent) as draft:
            shutil.copytree(source, Path(draft, stem)).rename(folder)
    return folder

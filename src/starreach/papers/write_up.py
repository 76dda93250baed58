"""What both reproductions share: their runs, and the page of tables and figures that they write."""

import os
import platform
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from starreach import __version__
from starreach.api import swept
from starreach.datasets import Dataset, case_studies
from starreach.perturbations import Perturbation
from starreach.reports.figures import png
from starreach.reports.report import Report
from starreach.reports.tables import Table
from starreach.studies.sweep import Sweep


@dataclass(frozen=True)
class Setting:
    """How much is run: one test sample in `every`, and `timeout` seconds for a query of `auto`."""

    name: str
    every: int
    timeout: float

    def choose(self, data: Dataset) -> Dataset:
        return data.subset(slice(None, None, self.every))

    def __str__(self) -> str:
        samples = "the whole test set" if self.every == 1 else f"one test sample in {self.every}"
        return f"the **{self.name}** setting: {samples}, and {self.timeout:g} s a query for `auto`"


@dataclass
class WriteUp:
    """Writes `paper`.md in `folder`, with each figure as PNG and each table as LaTeX beside it.

    Every run keeps its rows in a results folder of its own, so the same command resumes.
    """

    paper: str
    folder: Path
    setting: Setting
    jobs: int = 1
    errors: int = 0
    _blocks: list[str] = field(default_factory=list)

    def run(
        self,
        name: str,
        model: str,
        data: Dataset,
        asked: list[Perturbation],
        sweep: type[Sweep] = Sweep,
        **options: Any,
    ) -> Report:
        print(f"\n{name}", flush=True)
        out = self.folder / f"{self.paper}-{self.setting.name}" / name
        options = {"jobs": self.jobs, "out": out, "title": name, "progress": True} | options
        report = swept(sweep, case_studies.model_path(model), data, asked, options)
        self.errors += sum(row.verdict == "error" for row in report.rows)
        return report

    def start(self, title: str, flags: str = "") -> None:
        self.text(f"# {title}")
        quick = " --quick" * (self.setting.name == "quick")
        self.text(
            f"`starreach reproduce {self.paper}{quick}{flags}` wrote this page (version "
            f"{__version__}, {platform.machine()}, {os.cpu_count()} cores), in {self.setting}."
        )

    def text(self, paragraph: str) -> None:
        self._blocks.append(
            textwrap.fill(paragraph, 100, break_long_words=False, break_on_hyphens=False) + "\n"
        )

    def table(self, name: str, table: Table) -> None:
        print(f"\n{name}\n{table.to_text()}", flush=True)
        self._blocks.append(table.to_markdown())
        self._write(f"{self.paper}-{name}.tex", table.to_latex().encode())

    def figure(self, name: str, figure: Figure, description: str) -> None:
        self._blocks.append(f"![{description}]({self.paper}-{name}.png)\n")
        self._write(f"{self.paper}-{name}.png", png(figure))

    def finish(self) -> Path:
        if self.errors:
            self.text(f"{self.errors} queries ended in an error, and count as undecided.")
        return self._write(f"{self.paper}.md", "\n".join(self._blocks).encode())

    def _write(self, name: str, content: bytes) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content)
        return self.folder / name

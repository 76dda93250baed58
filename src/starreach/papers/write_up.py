"""What both reproductions share: their runs, and the page of tables and figures that they write."""

import os
import platform
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from starreach import __version__
from starreach.api import swept
from starreach.base.files import check_replaceable, head, write_atomically
from starreach.datasets import Dataset, case_studies
from starreach.perturbations import Perturbation
from starreach.reports.figures import is_plot, rendered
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
        """Verify a bundled model, in the results folder `name`. `options` are those of `verify`."""
        print(f"\n{name}", flush=True)
        out = self.folder / f"{self.paper}-{self.setting.name}" / name
        options = {"jobs": self.jobs, "out": out, "title": name, "progress": True} | options
        report = swept(sweep, case_studies.model_path(model), data, asked, options)
        self.errors += sum(row.verdict == "error" for row in report.rows)
        return report

    def start(self, title: str, flags: str = "") -> None:
        """Begin the page, unless another file has its name. `flags` are the command's own."""
        if self.folder.exists():
            check_replaceable(self._page, "a page by starreach reproduce", _is_page)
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
        table.to_latex(self._path(f"{self.paper}-{name}.tex"))

    def figure(self, name: str, figure: Figure, description: str) -> None:
        path = self._path(f"{self.paper}-{name}.png")
        self._blocks.append(f"![{description}]({path.name})\n")
        check_replaceable(path, "a plot by starreach", self._is_figure)
        write_atomically(path, rendered(figure))

    def finish(self) -> Path:
        """Write the page, and return its path."""
        if self.errors:
            self.text(f"{self.errors} queries ended in an error, and count as undecided.")
        write_atomically(self._path(self._page.name), "\n".join(self._blocks))
        return self._page

    @property
    def _page(self) -> Path:
        return self.folder / f"{self.paper}.md"

    def _path(self, name: str) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def _is_figure(self, path: Path) -> bool:
        """Tell whether a file is a plot of ours. One with no mark counts if our page shows it."""
        if is_plot(path):
            return True
        shown = self._page.exists() and f"]({path.name})" in self._page.read_text("utf-8")
        return shown and b"Software\0Matplotlib" in head(path)


def _is_page(path: Path) -> bool:
    return bool(re.match(rb"# .*\s+`starreach reproduce .*` wrote this page", head(path)))

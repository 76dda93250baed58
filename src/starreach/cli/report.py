"""`starreach report`: a results folder as one HTML page, or as its table."""

import argparse
from pathlib import Path

from starreach.base.errors import InputError
from starreach.cli.terminal import say

_EXPORTS = {".html": "to_html", ".md": "to_markdown", ".tex": "to_latex"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a results folder")
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=Path,
        help="a .html page (default: DIR/report.html), or the table as .md or .tex",
    )


def run(arguments: argparse.Namespace) -> int:
    from starreach.reports.report import load_report

    out = arguments.out or arguments.folder / "report.html"
    if (export := _EXPORTS.get(out.suffix.lower())) is None:
        raise InputError(f"cannot write {out}: its name must end in {', '.join(_EXPORTS)}")
    report = load_report(arguments.folder)
    getattr(report, export)(out)
    say(*str(report).split("\n"), "", f"wrote {out}")
    return 0

"""`starreach report`: a results folder or a sign-off as one HTML page, or as its table."""

import argparse
from pathlib import Path

from starreach.base.errors import InputError
from starreach.cli.terminal import say

_EXPORTS = {".html": "to_html", ".md": "to_markdown", ".tex": "to_latex"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a results folder, or a sign-off")
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=Path,
        help="a .html page (default: DIR/report.html), or the table as .md or .tex",
    )


def run(arguments: argparse.Namespace) -> int:
    from starreach.reports.report import load_report
    from starreach.reports.signoff import is_signoff, load_signoff

    out = arguments.out or arguments.folder / "report.html"
    if (export := _EXPORTS.get(out.suffix.lower())) is None:
        raise InputError(f"cannot write {out}: its name must end in {', '.join(_EXPORTS)}")
    report = (load_signoff if is_signoff(arguments.folder) else load_report)(arguments.folder)
    getattr(report if export == "to_html" else report.table(), export)(out)
    say(*str(report).split("\n"), "", f"wrote {out}")
    return 0

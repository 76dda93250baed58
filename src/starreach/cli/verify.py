"""starreach verify"""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from starreach.cli import arguments as shared
from starreach.cli.flags import with_flags

if TYPE_CHECKING:
    from starreach.studies.reports.report import Rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_perturbations(parser)
    shared.add_running(parser, out_required=True)
    shared.add_settings(parser)
    shared.add_inputs(parser)
    parser.add_argument(
        "--require-pr",
        type=_percent,
        metavar="PERCENT",
        help="exit with 3 unless the proved PR is at least this on every line",
    )


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a percentage from 0 to 100")


def show(report: "Rows[Any]") -> int:
    """Print a report. The exit status is 1 if any query ended in an error."""
    print(f"\n{report.table().to_text()}\n")
    for note in report.notes:
        print(f"note: {with_flags(note)}")
    print(f"total runtime: {sum(row.seconds for row in report.rows):.2f} s")
    if report.folder is not None:
        print(f"results: {report.folder / report.kind.file}")
    return int(any(row.verdict == "error" for row in report.rows))


def run(arguments: argparse.Namespace) -> int:
    perturbations = shared.perturbations(arguments)
    from starreach.studies.reports.cells import percent_text
    from starreach.studies.run import verify

    model, data = shared.inputs(arguments)
    options = shared.options(arguments)
    report = verify(model, data, perturbations, progress=True, isolate=True, **options)
    status, required = show(report), arguments.require_pr
    # A PR of NaN, where no sample is right without noise, passes no gate.
    for cell in (c for c in report.cells if required is not None and not c.pr >= required):
        line = report.names.heading(cell.perturbation, cell.options, cell.eps)
        print(
            f"starreach: the proved PR of {line} is {percent_text(cell.pr)}, not the required "
            f"{required:g}%",
            file=sys.stderr,
        )
        status = status or 3
    return status

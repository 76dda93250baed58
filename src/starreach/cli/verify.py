"""starreach verify"""

import argparse
import sys
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from starreach.cli import arguments as shared
from starreach.cli.perturb import add_perturbations, read_perturbations
from starreach.cli.terminal import with_flags

if TYPE_CHECKING:
    from starreach.reports.report import Rows


class Gate(NamedTuple):
    flag: str
    name: str
    #: The attribute of a `Cell`.
    share: str


GATES = Gate("pr", "proved PR", "pr"), Gate("accuracy", "certified accuracy", "certified_accuracy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_perturbations(parser)
    shared.add_running(parser, out_required=True)
    shared.add_settings(parser)
    shared.add_inputs(parser)
    for gate in GATES:
        text = f"exit with 3 unless the {gate.name} is at least this on every line"
        parser.add_argument(f"--require-{gate.flag}", type=_percent, metavar="PERCENT", help=text)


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
    for row in report.mildest():
        print(f"counterexample: {report.in_words(row)}")
    print(f"total runtime: {sum(row.seconds for row in report.rows):.2f} s")
    if report.folder is not None:
        print(f"results: {report.folder / report.kind.file}")
    return int(any(row.verdict == "error" for row in report.rows))


def run(arguments: argparse.Namespace) -> int:
    perturbations = read_perturbations(arguments)
    from starreach.api import verify
    from starreach.reports.cells import percent_text

    model, data = shared.inputs(arguments)
    options = shared.options(arguments)
    report = verify(
        model, data, perturbations, progress=True, isolate=arguments.in_worker, **options
    )
    status = show(report)
    for gate, cell in product(GATES, report.cells):
        required, reached = getattr(arguments, f"require_{gate.flag}"), getattr(cell, gate.share)
        # A PR of NaN, where no sample is right without noise, passes no gate.
        if required is not None and not reached >= required:
            line = report.names.heading(cell.perturbation, cell.options, cell.eps)
            print(
                f"starreach: the {gate.name} of {line} is {percent_text(reached)}, not the "
                f"required {required:g}%",
                file=sys.stderr,
            )
            status = status or 3
    return status

"""`starreach verify`: a verdict for each sample, the table of them, and the gates for CI."""

import argparse
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from starreach.base.errors import InputError
from starreach.cli import arguments as shared
from starreach.cli.perturb import add_perturbations, read_perturbations
from starreach.cli.terminal import complain, say

if TYPE_CHECKING:
    from starreach.reports.report import BaseReport, Report


class Gate(NamedTuple):
    """A share that `--require-<flag>` holds to a floor. `share` is an attribute of `PRCell`."""

    flag: str
    name: str
    share: str


GATES = (
    Gate("pr", "proved percentage robustness", "pr"),
    Gate("accuracy", "certified accuracy", "certified_accuracy"),
)
_NO_ACCURACY = (
    "--require-accuracy needs labels or targets to compare the model with; give --labels FILE, "
    "--around target for a regression, or --require-pr in its place"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_perturbations(parser)
    shared.add_inputs(parser)
    shared.add_settings(parser)
    shared.add_running(parser, out_required=True)
    for gate in GATES:
        text = f"exit with 3 unless the {gate.name} is at least this on every line"
        add = shared.group(parser, "gates")
        add(f"--require-{gate.flag}", type=_percent, metavar="PERCENT", help=text)


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a percentage from 0 to 100")


def show(report: "BaseReport[Any]") -> int:
    """Print the results of a run, which printed its claim when it began.

    Returns:
        The exit status, which is 1 if any query ended in an error.
    """
    print(f"\n{report.table().to_text()}\n")
    say(*report.legend, *(f"note: {note}" for note in report.notes))
    for row in report.mildest():
        say(f"counterexample: {report.in_words(row)}")
    say(f"total runtime: {sum(row.seconds for row in report.rows):.2f} s")
    if report.folder is not None:
        say(f"results: {report.folder / report.kind.file}")
    return int(any(row.verdict == "error" for row in report.rows))


def run(arguments: argparse.Namespace) -> int:
    perturbations = read_perturbations(arguments)
    from starreach.api import verify

    model, data = shared.inputs(arguments)
    options = shared.options(arguments) | {"progress": True, "isolate": arguments.in_worker}
    if "require_accuracy" in arguments:  # Ask before the work, not after it.
        from starreach.claims.options import split_options
        from starreach.studies.study import Study

        if not Study(model, data, [], *split_options(options)).claim("verify").has_accuracy:
            raise InputError(_NO_ACCURACY)
    report = verify(model, data, perturbations, **options)
    status, passed = show(report), _passes_gates(report, arguments)
    return status or (0 if passed else 3)


def _passes_gates(report: "Report", arguments: argparse.Namespace) -> bool:
    """Tell whether every line of the table meets the required shares, and name any that fails."""
    from starreach.reports.cells import percent_text

    passed = True
    for gate, cell in product(GATES, report.cells):
        required, reached = vars(arguments).get(f"require_{gate.flag}"), getattr(cell, gate.share)
        # A PR of NaN, where no sample is right without noise, passes no gate.
        if required is not None and not reached >= required:
            complain(
                f"the {gate.name} of {report.names.heading(*cell.key)} is {percent_text(reached)}, "
                f"not the required {required:g}%"
            )
            passed = False
    return passed

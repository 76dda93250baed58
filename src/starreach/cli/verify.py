"""`starreach verify`: a verdict for each sample, the table of them, and the gates for CI."""

import argparse
from typing import TYPE_CHECKING, Any

from starreach.base.errors import InputError
from starreach.claims.options import SHARES
from starreach.cli import arguments as shared
from starreach.cli.perturb import add_perturbations, read_perturbations
from starreach.cli.terminal import complain, say

if TYPE_CHECKING:
    from starreach.reports.report import BaseReport

NO_ACCURACY = (
    "--require-accuracy needs labels or targets to compare the model with; give --labels FILE, "
    "--around target for a regression, or --require-pr in its place"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_perturbations(parser)
    shared.add_inputs(parser)
    shared.add_settings(parser)
    shared.add_running(parser, out_required=True)
    for share, name in SHARES.items():
        text = f"exit with 3 unless the {name} is at least this on every line"
        add = shared.group(parser, "gates")
        add(f"--require-{share}", type=_percent, metavar="PERCENT", help=text)


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a percentage from 0 to 100")


def floors(arguments: argparse.Namespace) -> dict[str, float]:
    """Return the percentages that the gates require, by their shares."""
    given = vars(arguments)
    return {share: given[key] for share in SHARES if (key := f"require_{share}") in given}


def show(report: "BaseReport[Any]") -> int:
    """Print the results of a run, which printed its claim when it began.

    Returns:
        The exit status, which is 1 if any query ended in an error.
    """
    print(f"\n{report.table().to_text()}\n")
    say(*report.legend, *(f"note: {note}" for note in report.notes), *report.grades)
    for line in report.false_wakes:
        say(line)
    for row in report.mildest():
        say(f"counterexample: {report.in_words(row)}")
    say(f"total runtime: {sum(row.seconds for row in report.rows):.2f} s")
    if report.folder is not None:
        say(f"results: {report.folder / report.kind.file}")
    return int(any(row.verdict == "error" for row in report.rows))


def run(arguments: argparse.Namespace) -> int:
    perturbations = read_perturbations(arguments)
    from starreach.api import verify
    from starreach.reports.requirements import MET, gates

    model, data = shared.inputs(arguments)
    options = shared.options(arguments) | {"progress": True, "isolate": arguments.in_worker}
    if "require_accuracy" in arguments:  # Ask before the work, not after it.
        from starreach.claims.options import split_options
        from starreach.studies.study import Study

        if (
            not Study(model, data, [], *split_options(options), divides=True)
            .claim("verify")
            .has_accuracy
        ):
            raise InputError(NO_ACCURACY)
    report = verify(model, data, perturbations, **options)
    status = show(report)
    for gate in (unmet := [g for g in gates(report, floors(arguments)) if g.outcome != MET]):
        complain(f"{gate.outcome}: {gate}")
    return status or (3 if unmet else 0)

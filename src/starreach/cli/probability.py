"""`starreach probability`: proved bounds on how likely each sample is to fail."""

import argparse

from starreach.cli import arguments as shared
from starreach.cli.perturb import add_perturbations, read_perturbations
from starreach.cli.verify import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_perturbations(parser)
    shared.add_inputs(parser)
    shared.add_settings(parser)
    shared.add_running(parser, out_required=False)
    shared.group(parser, "the method")(
        "--distribution",
        choices=("uniform", "normal"),
        default="uniform",
        help="of each parameter; normal has the ends of a range at three deviations "
        "(default: uniform)",
    )
    shared.add_precision(parser, "bounds")


def run(arguments: argparse.Namespace) -> int:
    from starreach.api import probability

    perturbations = read_perturbations(arguments)
    model, data = shared.inputs(arguments)
    options = shared.options(arguments) | {"progress": True, "isolate": arguments.in_worker}
    options["precision"] = arguments.precision
    report = probability(model, data, perturbations, distribution=arguments.distribution, **options)
    print(f"\n{report.table(by_sample=True).to_text()}")
    return show(report)

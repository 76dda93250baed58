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
    add = shared.group(parser, "the method")
    add(
        "--distribution",
        choices=("uniform", "normal"),
        default="uniform",
        help="of each parameter; normal has the ends of a range at three deviations "
        "(default: uniform)",
    )
    add(
        "--precision",
        type=float,
        default=0.01,
        metavar="P",
        help="stop when the two bounds are within the ratio 1 + P (default: 0.01)",
    )


def run(arguments: argparse.Namespace) -> int:
    from starreach.api import probability

    perturbations = read_perturbations(arguments)
    model, data = shared.inputs(arguments)
    options = shared.options(arguments) | {"progress": True, "isolate": arguments.in_worker}
    options["precision"] = arguments.precision
    report = probability(model, data, perturbations, distribution=arguments.distribution, **options)
    print(f"\n{report.table(by_sample=True).to_text()}")
    return show(report)

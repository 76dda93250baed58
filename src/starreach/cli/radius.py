"""`starreach radius`: each sample's largest proved and smallest refuted ε."""

import argparse

from starreach.cli import arguments as shared
from starreach.cli.perturb import add_perturbations, read_perturbations
from starreach.cli.verify import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_perturbations(parser, "the first guess (each kind has a default)")
    shared.add_inputs(parser)
    shared.add_settings(parser)
    shared.add_running(parser, out_required=False)
    shared.add_precision(parser, "radii")


def run(arguments: argparse.Namespace) -> int:
    from starreach.api import radius

    guesses = read_perturbations(arguments, guess=True)
    model, data = shared.inputs(arguments)
    options = shared.options(arguments) | {"precision": arguments.precision}
    radii = radius(model, data, guesses, progress=True, isolate=arguments.in_worker, **options)
    print(f"\n{radii.table(by_sample=True).to_text()}")
    return show(radii)

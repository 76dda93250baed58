"""`starreach harden`: the flags of `training.harden`, on top of those that `verify` reads."""

import argparse
import sys
from pathlib import Path

from starreach.base.errors import InputError
from starreach.cli import arguments as shared
from starreach.cli.arguments import group
from starreach.cli.perturb import add_perturbations, read_perturbations

#: Each flag's type, placeholder and help.
TRAINING = {
    "minutes": (float, "M", "the time budget, checks included (default: 10)"),
    "steps": (int, "N", "the most steps (default: 100 epochs, and at least 1000)"),
    "validation": (float, "SHARE", "of the samples, kept out of training (default: 0.1)"),
    "max_drop": (float, "POINTS", "the most accuracy that the new weights may lose (default: 3)"),
    "batch_size": (int, "N", "(default: 16)"),
    "learning_rate": (float, "R", "as a share of each tensor's size (default: 0.03)"),
    "seed": (int, "N", "(default: 0)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_perturbations(parser)
    add = group(parser, "training")
    add("--out", type=Path, required=True, metavar="FILE.onnx", help="the model to write")
    for name, (kind, placeholder, text) in TRAINING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar=placeholder, help=text)
    add("--fix", nargs="+", metavar="NAME", help="tensors to leave as they are; * is any text")
    shared.add_settings(parser, "star")
    shared.add_inputs(parser, split="train")


def run(arguments: argparse.Namespace) -> int:
    perturbation, *others = read_perturbations(arguments)
    if others:
        raise InputError("harden takes one --perturb and one --eps; chain kinds with + for all")
    from starreach.training.harden import check_destination, harden, training_split

    given = vars(arguments)
    check_destination(arguments.out, arguments.model, [arguments.data])
    if "split" in given:
        model, data = shared.inputs(arguments)
    else:
        model, data = training_split(
            lambda split: shared.inputs(argparse.Namespace(**given, split=split))
        )
    options = shared.options(arguments) | {k: given[k] for k in (*TRAINING, "fix") if k in given}
    try:
        result = harden(model, data, perturbation, progress=True, **options)
    except KeyboardInterrupt:
        print("starreach: interrupted before the first step; nothing was written", file=sys.stderr)
        return 130
    print(f"\n{result}")
    return 130 if result.interrupted else 0

"""`starreach train`: a bundled model again, or a provably robust audio classifier, as ONNX."""

from __future__ import annotations

import argparse
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from starreach.base.errors import InputError
from starreach.base.files import check_replaceable, head
from starreach.cli.terminal import say

if TYPE_CHECKING:
    from starreach.datasets import Dataset
    from starreach.training.recipes import Recipe

OVERRIDES = {"epochs": int, "batch_size": int, "learning_rate": float, "seed": int}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from starreach.training.recipes import RECIPES

    parser.add_argument("recipe", choices=RECIPES, metavar="RECIPE", help=", ".join(RECIPES))
    parser.add_argument("--out", type=Path, required=True, help="the ONNX file to write")
    parser.add_argument(
        "--data",
        type=Path,
        help="the folder of FSDD or Speech Commands (default: download it); "
        "with --test-data, your own training data",
    )
    parser.add_argument("--test-data", type=Path, help="your own test data")
    parser.add_argument(
        "--defend",
        type=float,
        metavar="DB",
        help="train provably, up to this noise level (the DAC paper's is -71)",
    )
    parser.add_argument(
        "--stages", type=int, help="steps in which the noise rises (the DAC paper's are 60)"
    )
    for name, kind in OVERRIDES.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help="default: the recipe's")


def run(arguments: argparse.Namespace) -> int:
    recipe, out = _recipe(arguments), arguments.out
    inputs = arguments.data, arguments.test_data
    check_replaceable(out, "a model that starreach trained", _is_trained, inputs)
    if find_spec("torch") is None:
        raise InputError("training needs PyTorch: install starreach with its `train` extra")
    from starreach.training.train import EpochScore, train

    reached = []

    def report(epoch: int, score: EpochScore) -> None:
        reached.append(score.db)
        print(f"epoch {epoch}/{recipe.epochs}: {score}", flush=True)

    result = train(recipe, *_data(recipe, arguments), out, report=report)
    if reached[-1] != result.db:
        print(
            f"the noise rose only to {reached[-1]:.1f} of {result.db:g} dB: "
            "give more --epochs, fewer --stages or a lower --defend"
        )
    say(f"wrote {out}; on the test data: {result}")
    return 0


def _is_trained(path: Path) -> bool:
    """Tell whether a file is one that this command wrote, and that nothing has added to since."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    from starreach.training.records import SIGNATURE

    if head(path).startswith(SIGNATURE):  # It was hardened afterwards.
        return False
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        return False
    keys = {entry.key for entry in model.metadata_props}
    return model.producer_name == "starreach" and keys - {"sample_rate"} == {"class_names"}


def _recipe(arguments: argparse.Namespace) -> Recipe:
    """Return the named recipe, with what the flags change in it."""
    from starreach.training.recipes import RECIPES, Schedule

    recipe = RECIPES[arguments.recipe]
    defence = recipe.defence
    if arguments.defend is not None:
        defence = replace(defence or Schedule(), final_db=arguments.defend)
    if arguments.stages is not None:
        if defence is None:
            raise InputError("--stages belongs to provable training: add --defend")
        defence = replace(defence, stages=arguments.stages)
    given = {name: value for name in OVERRIDES if (value := getattr(arguments, name)) is not None}
    return replace(recipe, defence=defence, **given)


def _data(recipe: Recipe, arguments: argparse.Namespace) -> tuple[Dataset, Dataset]:
    """Return the training and the test data: the user's own, or else the recipe's."""
    from starreach.datasets import case_studies, load_dataset, speech

    if arguments.data and arguments.test_data:
        return load_dataset(arguments.data), load_dataset(arguments.test_data)
    if arguments.test_data or (arguments.data and not recipe.front_end):
        raise InputError("to train on your own data, give both --data and --test-data")
    if recipe.front_end:
        read = getattr(speech, recipe.data)
        return read(arguments.data, split="train"), read(arguments.data, split="test")
    read = getattr(case_studies, recipe.data)
    return read("train"), read("test")

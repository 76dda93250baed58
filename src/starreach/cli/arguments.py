"""The arguments that verify, radius and plot share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starreach.base.errors import InputError
from starreach.claims.options import DECLARED
from starreach.cli.groups import group
from starreach.cli.model_choices import add_model_choices, model_choices
from starreach.cli.perturb import add_perturbations as add_perturbations
from starreach.cli.perturb import perturbations as perturbations
from starreach.cli.streams import add_stream, streamed
from starreach.engines.settings import ARITHMETICS, METHODS, SOLVERS, TRANSFORMERS

if TYPE_CHECKING:
    from starreach.datasets import Dataset
    from starreach.model.base import Model

#: The flags that tune a method, and the methods that take each.
_TUNING = dict.fromkeys(("depth", "standalone", "transformers"), ("deeppoly",)) | {
    "solver": ("star-lp", "exact-star"),
    "max_stars": ("exact-star",),
    "split_gates": ("exact-star",),
}


def add_inputs(parser: argparse.ArgumentParser, split: str = "test") -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file")
    parser.add_argument(
        "data", metavar="DATA", help=".npz, .npy, .mat, .ts, .tsv, .csv or a folder"
    )
    add_model_choices(parser)
    add = group(parser, "reading the model and the data")
    add("--layout", metavar="L", help="the input's axes: b(atch), t(ime), f(eature), 1; as in tbf")
    add("--sample-rate", type=int, metavar="HZ", help="the rate that the model expects")
    add("--front-end", metavar="FILE.toml", help="put this MFCC front end before the model")
    add("--classes", metavar="LIST", help="the labels in the outputs' order: no,yes or 1..9")
    add("--labels", metavar="FILE", help="the labels or targets, if they are not in DATA")
    add("--features", metavar="LIST", help="a table's feature columns, in the model's order")
    splits = ("train", "validation", "test", "all")
    add("--split", choices=splits, help=f"of data that has splits (default: {split})")
    add("--output-step", type=int, metavar="T", help="the step that counts, of per-step outputs")
    add_stream(parser)
    add = group(parser, "the goal, where it is not that the class stays the same")
    add("--threshold", type=float, nargs="+", metavar="P", help="of a score; two for hysteresis")
    add("--score", metavar="CLASS", help="compare this class's score alone with the threshold")
    add("--top-k", type=int, metavar="K", help="the label stays among the K highest scores")
    add("--every-step", action="store_true", help="each step keeps its label or its clean decision")
    add("--never", metavar="CLASS", help="this class fires at no step")
    add = group(parser, "regression")
    add("--tolerance", type=float, nargs="+", metavar="X", help="for all outputs, or for each")
    add("--around", choices=("output", "target"), help="the tolerance's centre (default: output)")


def add_settings(parser: argparse.ArgumentParser, method: str = "auto") -> None:
    add = group(parser, "the method")
    add("--method", choices=METHODS, help=f"(default: {method})")
    add("--timeout", type=float, metavar="SECONDS", help="for each query (default: 10)")
    add("--arithmetic", choices=ARITHMETICS, help="float32 also covers a float32 execution")
    add("--depth", type=int, metavar="STEPS", help="deeppoly: how far to substitute back")
    add("--standalone", action="store_true", help="deeppoly: take no ranges from the star")
    add("--transformers", choices=TRANSFORMERS, help="deeppoly: dac is the DAC paper's baseline")
    add("--solver", choices=SOLVERS, help="star-lp and exact-star: the LP back end")
    add("--max-stars", type=int, metavar="N", help="exact-star: the most stars to split into")
    add("--split-gates", action="store_true", help="exact-star: split the gates' ranges too")


def add_running(parser: argparse.ArgumentParser, out_required: bool) -> None:
    add = group(parser, "running")
    add("--out", metavar="DIR", required=out_required, help="a results folder to start or resume")
    add("--samples", type=_positions, metavar="LIST", help="only these, as in 3,7 or 0:100")
    add("--jobs", type=int, metavar="N", help="worker processes (default: 1; -1 for every core)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def _positions(text: str) -> slice | list[int]:
    try:
        if ":" in text:
            return slice(*(int(part) if part else None for part in text.split(":", 2)))
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 3,7 or 0:100") from None


def inputs(arguments: argparse.Namespace) -> tuple["Model", "Dataset"]:
    from starreach.claims.input_preparation import load_steps
    from starreach.datasets import load_dataset
    from starreach.importers import load_model

    given = vars(arguments)
    model = load_model(arguments.model, **model_choices(arguments))
    data = (load_steps if "every_step" in given else load_dataset)(
        arguments.data,
        given.get("labels"),
        split=given.get("split"),
        regression="tolerance" in given or given.get("plot") == "tube",
        features=given.get("features"),
        extras=model.for_data(None).sample_inputs,
    )
    if "front_end" in given:
        from starreach.layers.mfcc import MFCC

        model = MFCC.from_toml(arguments.front_end).before(model, layout=given.get("layout"))
    return streamed(model, arguments, None if "front_end" in given else given.get("layout")), data


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(arguments).items() if name in DECLARED}
    for flag, methods in _TUNING.items():
        if flag in given and given.get("method") not in methods:
            raise InputError(
                f"--{flag.replace('_', '-')} applies only to --method {' and '.join(methods)}"
            )
    if "front_end" in arguments:
        given["layout"] = "bt"  # --layout is then that of the model behind it.
    elif "window" in arguments:
        given.pop("layout", None)  # It is the step's.
    return given | {"title": f"{Path(arguments.model).name} on {Path(arguments.data).name}"}

"""The flags that several commands share, and the loading of the model and the data from them.

Flags for the options of `verify` are made from their declaration in `claims.options`. A flag that
is not given stays absent from the arguments, so each default is written once, in Python.
"""

import argparse
import json
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starreach.base.errors import InputError
from starreach.base.options import declared
from starreach.base.reading import read_npy
from starreach.claims.options import DECLARED
from starreach.engines.settings import Settings

if TYPE_CHECKING:
    from starreach.datasets import Dataset
    from starreach.model.base import Model

#: `--help` lists these first, whatever their own group is.
_MOST_NEEDED = {
    *("--perturb", "--eps", "--out", "--classes", "--front-end", "--samples", "--timeout"),
    *("--jobs", "--require-pr", "--require-accuracy"),
}
_READING, _RUNNING = "reading the model and the data", "running"


@cache
def section(parser: argparse.ArgumentParser, title: str) -> Any:
    """Return the parser's group of flags with this title, which is made at its first use."""
    return parser.add_argument_group(title, argument_default=argparse.SUPPRESS)


def group(parser: argparse.ArgumentParser, title: str) -> Callable[..., Any]:
    """Return a function like `add_argument` whose flags `--help` lists under this title."""

    def add(flag: str, **details: Any) -> Any:
        where = "most often needed" if flag in _MOST_NEEDED else title
        return section(parser, where).add_argument(flag, **details)

    return add


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _add_options(parser: argparse.ArgumentParser, names: Iterable[str], **defaults: Any) -> None:
    """Add the flags of these declared options.

    Args:
        parser: The command's parser.
        names: Keys of `DECLARED`.
        defaults: The defaults that `--help` shows, where the command has its own.
    """
    for name in names:
        option = DECLARED[name]
        add, default = group(parser, option.group or ""), defaults.get(name, option.default)
        text = option.help.replace("%", "%%")
        if default is False:
            add(_flag(name), action="store_true", help=text)
            continue
        shown = f"{default:g}" if isinstance(default, float) else default
        add(
            _flag(name),
            type=_explaining(option.parse),
            nargs=option.nargs,
            choices=option.choices,
            metavar=option.metavar,
            help=text if default is None else f"{text} (default: {shown})",
        )


def _explaining(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap a parser so that argparse shows its `InputError`, in place of "invalid value"."""

    def read(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    read.__name__ = parse.__name__
    return read


def add_running(parser: argparse.ArgumentParser, out_required: bool) -> None:
    """Add the flags that say where results go and who computes them."""
    text = DECLARED["out"].help
    group(parser, _RUNNING)("--out", metavar="DIR", required=out_required, help=text)
    _add_options(parser, (n for n, o in DECLARED.items() if o.group == _RUNNING and n != "out"))


def add_settings(parser: argparse.ArgumentParser, method: str = "auto") -> None:
    """Add the flags of the method, whose default for this command is `method`."""
    names = (name for name in declared(Settings) if DECLARED[name].group not in (None, _RUNNING))
    _add_options(parser, names, method=method)


def add_precision(parser: argparse.ArgumentParser, ends: str) -> None:
    """Add --precision, for a search that closes in from two `ends`, such as "radii"."""
    group(parser, "the method")(
        "--precision",
        type=float,
        default=0.01,
        metavar="P",
        help=f"stop when the two {ends} are within the ratio 1 + P (default: 0.01)",
    )


def add_inputs(parser: argparse.ArgumentParser, split: str = "test") -> None:
    """Add MODEL and DATA, with the flags that say how to read them and what to prove."""
    parser.add_argument("model", metavar="MODEL", help="an ONNX or TFLite file")
    parser.add_argument(
        "data", metavar="DATA", help=".npz, .npy, .mat, .ts, .tsv, .csv, audio or a folder"
    )
    method = declared(Settings)
    names = (n for n, o in DECLARED.items() if o.group not in (None, _RUNNING) and n not in method)
    _add_options(parser, names)
    add = group(parser, _READING)
    add("--front-end", metavar="FILE.toml", help="put this MFCC front end before the model")
    add(
        "--reconstruction",
        choices=("mae", "mse"),
        help="score an autoencoder by this error of its output against its input",
    )
    add("--labels", metavar="FILE", help="the labels or targets, if they are not in DATA")
    splits = ("train", "validation", "test", "all")
    add("--split", choices=splits, help=f"the part of data that has splits (default: {split})")
    add("--id", metavar="COLUMN", help="a table's column that names each row's sample")
    add("--time", metavar="COLUMN", help="a table's column that orders the steps")
    add("--label", metavar="COLUMN", help="the column or array of classes, or none")
    add("--target", metavar="COLUMN", help="the column or array of a regression's targets")
    add("--features", metavar="LIST", help="a table's feature columns, in the model's order")
    add_model_choices(parser)
    add_stream(parser)


def add_model_choices(parser: argparse.ArgumentParser) -> None:
    """Add the flags that choose among a model's inputs and outputs."""
    add = group(parser, "the model's inputs and outputs")
    add(
        "--input",
        action="append",
        metavar="NAME=VALUE",
        help="another input, or a state's first value: a number, [1,2], FILE.npy, or the name of "
        "an array in DATA",
    )
    add("--output", metavar="NAME", help="the output to verify (default: the first)")
    add("--state", action="append", metavar="INPUT=OUTPUT", help="the output that carries a state")
    add(
        "--session-config",
        action="append",
        metavar="KEY=VALUE",
        help="a configuration entry of the onnxruntime session that the model is deployed in",
    )


def add_stream(parser: argparse.ArgumentParser) -> None:
    """Add the flags that run a model as a stream."""
    add = group(parser, "streams (lengths count audio samples, or a sequence's steps)")
    add("--window", type=int, metavar="N", help="run the model on each window, carrying its states")
    add("--hop", type=int, metavar="N", help="from one window to the next (default: the window)")
    add("--pad", type=int, metavar="N", help="zeros before the clip (default: 0)")


def model_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `load_model` for the flags that were given."""
    given = vars(arguments)
    choices = {
        "inputs": {name: _value(text) for name, text in named_values("input", given).items()},
        "output": given.get("output"),
        "states": named_values("state", given),
        "session_config": named_values("session-config", given),
    }
    return {keyword: choice for keyword, choice in choices.items() if choice}


def named_values(flag: str, given: dict[str, Any]) -> dict[str, str]:
    """Collect the NAME=VALUE pairs of a flag that may be repeated."""
    pairs: dict[str, str] = {}
    for text in given.get(flag.replace("-", "_"), ()):
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise InputError(f"--{flag} {text} needs a name, an equals sign and a value")
        if pairs.setdefault(name, value) != value:
            raise InputError(f"--{flag} gives {name!r} two values")
    return pairs


def _value(text: str) -> Any:
    """Read the value of `--input`: an .npy file, JSON, a number, or else the name of an array."""
    if text.lower().endswith(".npy"):
        return read_npy(text)
    for read in (json.loads, float):
        try:
            return read(text.lower())
        except (ValueError, RecursionError):
            continue
    if text[0] in "[(+-.0123456789":
        raise InputError(f"cannot read the value {text} of --input; write 16000, 0.5 or [1,2]")
    return text


def streamed(model: "Model", arguments: argparse.Namespace, layout: str | None = None) -> "Model":
    """Wrap the model in a `Stream` if the flags ask for one. `layout` is that of its own input."""
    given = vars(arguments)
    lengths = {name: given[name] for name in ("window", "hop", "pad") if name in given}
    if not lengths:
        return model
    if "window" not in lengths:
        raise InputError(f"--{min(lengths)} needs --window")
    from starreach.model.stream import Stream

    return Stream(model, **lengths, layout=layout)


def inputs(arguments: argparse.Namespace) -> tuple["Model", "Dataset"]:
    """Load the model, with any front end and stream around it, and the data."""
    from starreach.claims.input_preparation import load_for
    from starreach.importers import load_model

    given = vars(arguments)
    model = load_model(arguments.model, **model_choices(arguments))
    data = load_for(
        None if "front_end" in given or "window" in given else model,
        arguments.data,
        given.get("labels"),
        every_step="every_step" in given,
        regression="tolerance" in given or given.get("plot") == "tube",
        split=given.get("split"),
        id=given.get("id"),
        time=given.get("time"),
        label=given.get("label"),
        target=given.get("target"),
        features=given.get("features"),
        extras=model.for_data(None).sample_inputs,
    )
    if "reconstruction" in given:
        from starreach.claims.reconstruction import ReconstructionError

        model = ReconstructionError(model, arguments.reconstruction)
    if "front_end" in given:
        from starreach.layers.mfcc import MFCC

        model = MFCC.from_toml(arguments.front_end).before(model, layout=given.get("layout"))
    return streamed(model, arguments, None if "front_end" in given else given.get("layout")), data


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `verify` for the flags that were given."""
    given = {name: value for name, value in vars(arguments).items() if name in DECLARED}
    for name in given:
        if (methods := DECLARED[name].methods) and given.get("method") not in methods:
            raise InputError(f"{_flag(name)} applies only to --method {' and '.join(methods)}")
    if "front_end" in arguments:
        given["layout"] = "bt"  # --layout has described the model behind the front end.
    elif "window" in arguments:
        given.pop("layout", None)  # --layout has described one step of the stream.
    return given | {"title": f"{Path(arguments.model).name} on {Path(arguments.data).name}"}

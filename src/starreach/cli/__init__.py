"""The command line. A command is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import atexit
import gc
import importlib
import io
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from starreach import __version__
from starreach.base.errors import InputError
from starreach.cli.flags import with_flags

COMMANDS = {
    "demo": "verify a bundled model, offline",
    "verify": "prove or refute each sample's robustness, and print the PR table",
    "radius": "find each sample's largest proved and smallest refuted eps",
    "report": "write a results folder as one HTML page, or as a table",
    "compare": "set two results folders side by side, and list the proofs lost and gained",
    "plot": "draw output ranges, a reach set, a reach tube or a map of radii",
    "inspect": "show a model's layout and layers, and anything unsupported",
    "vnnlib": "decide a VNN-LIB property",
    "harden": "fine-tune a model so that its robustness can be proved",
    "train": "train a bundled model, or a provably robust one",
    "reproduce": "repeat the experiments of the FMAS or the DAC paper",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation that works today would break when another option is added.
        super().__init__(allow_abbrev=False, **kwargs)
        # Before Python 3.14, argparse takes -1e-3, -5% and -80dB for options.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        prog="starreach", description="Sound robustness proofs for sequence and audio classifiers."
    )
    parser.add_argument("--version", action="version", version=f"starreach {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in words[:1]:  # Only the chosen command is imported.
            module = importlib.import_module(f"starreach.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(words)


def _say(kind: str, message: object) -> None:
    line = with_flags(" ".join(str(message).splitlines()))
    print(f"starreach: {kind}: {line}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or the exit looks through numba's millions of objects
    return reporting(_parse, sys.argv[1:] if argv is None else argv)


def reporting(parse: Callable[[Sequence[str]], argparse.Namespace], words: Sequence[str]) -> int:
    """Run a command. The exit status is 2 for bad input and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal cannot show must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", message)
            arguments = parse(words)
            return int(arguments.run(arguments))
    except InputError as error:
        _say("error", error)
        return 2
    except OSError as error:
        _say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 2
    except KeyboardInterrupt:
        _say("interrupted", "with the same --out, the same command goes on from here")
        return 130

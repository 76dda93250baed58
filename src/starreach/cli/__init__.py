"""The command line: parsing, exit statuses and the list of commands.

A command is a module of this package with `add_arguments(parser)` and `run(arguments)`, which
returns the exit status. Modules import numba, ONNX and matplotlib only inside `run`, so that
`--help` and a mistyped flag answer at once.
"""

import argparse
import atexit
import gc
import importlib
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from starreach import __version__
from starreach.base.errors import InputError
from starreach.base.threads import ONE_THREAD
from starreach.cli.supervisor import INTERRUPTED, supervised
from starreach.cli.terminal import complain

COMMANDS = {
    "demo": "verify a bundled model, offline",
    "verify": "prove or refute each sample's robustness, and print the percentage robustness",
    "signoff": "run a plan of requirements, and write a report for their reviewer",
    "radius": "find each sample's largest proved and smallest refuted eps",
    "probability": "prove bounds on how likely each sample is to fail, and estimate it",
    "difference": "bound how far two models' outputs can be apart, as after compression",
    "report": "write a results folder or a sign-off as one HTML page, or as a table",
    "table": "lay out results folders for a paper, with eps by perturbation",
    "compare": "set two results folders or sign-offs side by side, with the proofs lost and gained",
    "plot": "draw what the model can output around one sample",
    "inspect": "show a model's input axes and layers, and anything unsupported",
    "vnnlib": "decide a VNN-LIB property",
    "harden": "fine-tune a model so that its robustness can be proved",
    "train": "train a bundled model, or a provably robust one",
    "reproduce": "repeat the experiments of the FMAS or the DAC paper",
}
#: Imports make a million objects and no garbage. At Python's default, collections slow them down.
_IMPORT_GC_THRESHOLD = 50_000


class _Help(argparse.RawDescriptionHelpFormatter):
    """Keeps the usage line to what a command requires, since the flags are listed below it."""

    def add_usage(self, usage: Any, actions: Any, groups: Any, prefix: Any = None) -> None:
        required = [action for action in actions if action.required or not action.option_strings]
        super().add_usage(usage, required, [], prefix)


class Parser(argparse.ArgumentParser):
    """A parser that takes negative quantities as values, and raises `InputError` on bad input."""

    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation that works today would break when another option is added.
        super().__init__(allow_abbrev=False, formatter_class=_Help, **kwargs)
        # Before Python 3.14, argparse takes -1e-3, -5% and -80dB for options.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parse(words: Sequence[str], *, isolate: bool = True) -> argparse.Namespace:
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
            command.set_defaults(run=module.run, in_worker=isolate)
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the program on these words, or on `sys.argv`, and return its exit status."""
    atexit.register(gc.freeze)  # Otherwise the exit walks through numba's millions of objects.
    words = sys.argv[1:] if argv is None else argv
    # Forking is safe only while no library has started a thread.
    is_fresh = argv is None and "numpy" not in sys.modules and hasattr(os, "fork")
    if is_fresh and words and words[0] in ("verify", "radius", "probability", "signoff"):
        os.environ.update(ONE_THREAD)
        gc.set_threshold(_IMPORT_GC_THRESHOLD)
        status = supervised(lambda: reporting(partial(_parse, isolate=False), words))
        if status is not None:
            return status
        complain("warning: the run crashed or ran out of memory; going on in a worker process")
    return reporting(_parse, words)


def reporting(parse: Callable[[Sequence[str]], argparse.Namespace], words: Sequence[str]) -> int:
    """Run a command, and print each warning or error as one line.

    Args:
        parse: Turns `words` into arguments, whose `run` is the command.
        words: The command line, without the program's name.

    Returns:
        The command's exit status, or 2 for bad input, or 130 after Ctrl-C.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal cannot show must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
            arguments = parse(words)
            return int(arguments.run(arguments))
    except InputError as error:
        complain(f"error: {error}")
        return 2
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        complain(f"error: {cause}")
        return 2
    except KeyboardInterrupt:
        complain(INTERRUPTED)
        return 130

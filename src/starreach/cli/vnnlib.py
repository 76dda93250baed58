"""Decide a VNN-LIB property, and answer in VNN-COMP's format."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

from starreach.base.files import check_replaceable, head, write_atomically
from starreach.base.text import warn
from starreach.cli.arguments import add_model_choices, model_choices, named_values
from starreach.engines.settings import ARITHMETICS, METHODS, Settings

#: An answer alone, or `sat` and the start of a counterexample in either version's format.
_RESULT = re.compile(
    rb"(sat|unsat|unknown|timeout|timed-out|error)\s*\Z|sat\r?\n\s*(\(|\w+ \w+ \[)"
)


def add_query_flags(parser: argparse.ArgumentParser, timeout: float, network_help: str) -> None:
    """Add the flags that `starreach-solver verify` takes too."""
    add = parser.add_argument
    add("--network", action="append", default=[], metavar="NAME=FILE", help=network_help)
    add("--timeout", type=float, default=timeout, metavar="SECONDS", help=f"default: {timeout:g}")
    add("--jobs", type=int, default=Settings.jobs, metavar="N", help="workers (default: 1)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file")
    add(
        "property",
        type=Path,
        metavar="PROPERTY",
        help="a .vnnlib or .vnnlib.gz file: the unsafe case",
    )
    add_query_flags(parser, Settings.timeout, "a further network of a 2.0 file")
    add("--method", choices=METHODS, default=Settings.method, help="default: auto")
    add("--arithmetic", choices=ARITHMETICS, help="default: real, or a 2.0 file's declared types")
    add("--out", type=Path, metavar="FILE", help="also write the result to this file")
    add_model_choices(parser)


def check_result_file(path: Path, inputs: Iterable[object]) -> None:
    """Refuse to write a result over an input, or over any file but an earlier result."""

    def is_result(file: Path) -> bool:
        return _RESULT.match(head(file)) is not None

    path.parent.mkdir(parents=True, exist_ok=True)
    check_replaceable(path, "the result of a VNN-LIB query", is_result, inputs)


def run(arguments: argparse.Namespace) -> int:
    from starreach.studies.vnnlib import verify_vnnlib

    out, networks = arguments.out, named_values("network", vars(arguments))
    if out:
        check_result_file(out, [arguments.model, arguments.property, *networks.values()])
        if out.is_file():  # A script must not take the last query's answer for this one's.
            write_atomically(out, "")
    options = {name: vars(arguments)[name] for name in ("timeout", "method", "jobs")}
    if arguments.arithmetic:
        options["arithmetic"] = arguments.arithmetic
    result = verify_vnnlib(
        arguments.model,
        arguments.property,
        networks=networks,
        **options,
        **model_choices(arguments),
    )
    print(result, flush=True)
    if result.note:
        warn(result.note)
    if out:
        write_atomically(out, f"{result}\n")
    return 0

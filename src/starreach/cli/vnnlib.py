"""Decide a VNN-LIB property, and answer in VNN-COMP's format."""

import argparse
import warnings
from pathlib import Path

from starreach.base.errors import InputError
from starreach.cli.arguments import add_model_choices, model_choices, named_values
from starreach.engines.settings import ARITHMETICS, METHODS, Settings


def add_query_flags(parser: argparse.ArgumentParser, timeout: float, network_help: str) -> None:
    """The flags that `starreach-solver verify` takes too."""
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


def run(arguments: argparse.Namespace) -> int:
    from starreach.studies.vnnlib import verify_vnnlib

    out, networks = arguments.out, named_values("network", vars(arguments))
    given = filter(
        Path.exists, map(Path, [arguments.model, arguments.property, *networks.values()])
    )
    if out and out.exists() and any(map(out.samefile, given)):
        raise InputError(f"--out would overwrite {out}; choose another file")
    if out and out.is_file():
        out.write_text("", encoding="utf-8")  # a run that fails must not leave the last answer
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
        warnings.warn(result.note, stacklevel=1)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(f"{result}\n", encoding="utf-8")
    return 0

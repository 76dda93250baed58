"""Decide a VNN-LIB 1.0 property, and answer in VNN-COMP's format."""

import argparse
import warnings
from pathlib import Path

from starreach.base.errors import InputError
from starreach.cli.model_choices import add_model_choices, model_choices
from starreach.engines.settings import ARITHMETICS, METHODS, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file")
    add(
        "property",
        type=Path,
        metavar="PROPERTY",
        help="a .vnnlib or .vnnlib.gz file: the unsafe case",
    )
    add("--timeout", type=float, default=Settings.timeout, metavar="SECONDS", help="default: 10")
    add("--method", choices=METHODS, default=Settings.method, help="default: auto")
    add("--arithmetic", choices=ARITHMETICS, default=Settings.arithmetic, help="default: real")
    add("--jobs", type=int, default=Settings.jobs, metavar="N", help="workers (default: 1)")
    add("--out", type=Path, metavar="FILE", help="also write the result to this file")
    add_model_choices(parser)


def run(arguments: argparse.Namespace) -> int:
    from starreach.studies.questions.vnnlib import verify_vnnlib

    out = arguments.out
    given = (path for path in (arguments.model, arguments.property) if path.exists())
    if out and out.exists() and any(map(out.samefile, given)):
        raise InputError(f"--out would overwrite {out}; choose another file")
    if out and out.is_file():
        out.write_text("", encoding="utf-8")  # a run that fails must not leave the last answer
    options = {name: vars(arguments)[name] for name in ("timeout", "method", "arithmetic", "jobs")}
    result = verify_vnnlib(
        arguments.model, arguments.property, **options, **model_choices(arguments)
    )
    print(result, flush=True)
    if result.note:
        warnings.warn(result.note, stacklevel=1)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(f"{result}\n", encoding="utf-8")
    return 0

"""Decide a VNN-LIB 1.0 property, and answer in VNN-COMP's format."""

import argparse
from pathlib import Path

from starreach.base.errors import InputError
from starreach.engines.settings import ARITHMETICS, METHODS, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file")
    add("property", type=Path, metavar="PROPERTY", help="a .vnnlib file: the unsafe case")
    add("--timeout", type=float, default=Settings.timeout, metavar="SECONDS", help="default: 10")
    add("--method", choices=METHODS, default=Settings.method, help="default: auto")
    add("--arithmetic", choices=ARITHMETICS, default=Settings.arithmetic, help="default: real")
    add("--jobs", type=int, default=Settings.jobs, metavar="N", help="workers (default: 1)")
    add("--out", type=Path, metavar="FILE", help="also write the result to this file")


def run(arguments: argparse.Namespace) -> int:
    from starreach.studies.questions.vnnlib import verify_vnnlib

    out = arguments.out
    if out and out.resolve() in (arguments.model.resolve(), arguments.property.resolve()):
        raise InputError(f"--out would overwrite {out}; choose another file")
    options = {name: vars(arguments)[name] for name in ("timeout", "method", "arithmetic", "jobs")}
    result = verify_vnnlib(arguments.model, arguments.property, **options)
    print(result, flush=True)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(f"{result}\n", encoding="utf-8")
    return 0

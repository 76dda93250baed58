"""`starreach inspect MODEL`."""

import argparse

from starreach.base.errors import UnsupportedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file")


def run(arguments: argparse.Namespace) -> int:
    from starreach.importers.onnx.summary import summarise

    lines, problems = summarise(arguments.model)
    lines += (
        ["unsupported:", *(f"  {p}" for p in problems)] if problems else ["unsupported: nothing"]
    )
    print("\n".join(lines))
    if problems:
        raise UnsupportedError(problems[0])
    return 0

"""`starreach inspect MODEL`."""

import argparse

from starreach.base.errors import UnsupportedError
from starreach.cli.arguments import add_model_choices, add_stream, model_choices, streamed
from starreach.cli.terminal import with_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file")
    add_model_choices(parser)
    add_stream(parser)


def run(arguments: argparse.Namespace) -> int:
    from starreach.importers.onnx.summary import summarise

    lines, problems = summarise(
        arguments.model, lambda model: streamed(model, arguments), **model_choices(arguments)
    )
    lines += (
        ["unsupported:", *(f"  {p}" for p in problems)] if problems else ["unsupported: nothing"]
    )
    print(*map(with_flags, lines), sep="\n")
    if problems:
        raise UnsupportedError(problems[0])
    return 0

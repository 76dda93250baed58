"""`starreach inspect MODEL`."""

import argparse

from starreach.base.errors import UnsupportedError
from starreach.cli.flags import with_flags
from starreach.cli.model_choices import add_model_choices, model_choices
from starreach.cli.streams import add_stream, streamed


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

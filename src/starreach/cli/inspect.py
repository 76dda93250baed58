"""`starreach inspect`: how a model's file is read, and what in it is unsupported."""

import argparse

from starreach.base.errors import UnsupportedError
from starreach.cli.arguments import add_model_choices, add_stream, model_choices, streamed
from starreach.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX or TFLite file")
    add_model_choices(parser)
    add_stream(parser)


def run(arguments: argparse.Namespace) -> int:
    from starreach.importers.onnx import summary as of_onnx
    from starreach.importers.tflite import summary as of_tflite
    from starreach.importers.tflite.file import is_tflite

    summarise = (of_tflite if is_tflite(arguments.model) else of_onnx).summarise
    lines, problems = summarise(
        arguments.model, lambda model: streamed(model, arguments), **model_choices(arguments)
    )
    lines += (
        ["unsupported:", *(f"  {p}" for p in problems)] if problems else ["unsupported: nothing"]
    )
    say(*lines)
    if problems:
        raise UnsupportedError(problems[0])
    return 0

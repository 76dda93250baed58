"""The flags that run a model as a stream."""

import argparse
from typing import TYPE_CHECKING

from starreach.base.errors import InputError
from starreach.cli.groups import group

if TYPE_CHECKING:
    from starreach.model.base import Model


def add_stream(parser: argparse.ArgumentParser) -> None:
    add = group(parser, "streams (lengths count samples, or a sequence's steps)")
    add("--window", type=int, metavar="N", help="run the model on each window, carrying its states")
    add("--hop", type=int, metavar="N", help="from one window to the next (default: the window)")
    add("--pad", type=int, metavar="N", help="zeros before the clip (default: 0)")


def streamed(model: "Model", arguments: argparse.Namespace, layout: str | None = None) -> "Model":
    """The model as the flags run it. `layout` is that of its own input."""
    given = vars(arguments)
    lengths = {name: given[name] for name in ("window", "hop", "pad") if name in given}
    if not lengths:
        return model
    if "window" not in lengths:
        raise InputError(f"--{min(lengths)} needs --window")
    from starreach.layers.stream import Stream

    return Stream(model, **lengths, layout=layout)

"""The flags that choose among a model's inputs and outputs, for every command that loads one."""

import argparse
import json
from typing import Any

from starreach.base.errors import InputError
from starreach.cli.groups import group


def add_model_choices(parser: argparse.ArgumentParser) -> None:
    add = group(parser, "the model's inputs and outputs")
    add(
        "--input",
        action="append",
        metavar="NAME=VALUE",
        help="another input, or a state's first value: a number, [1,2], FILE.npy, or the name of "
        "an array in DATA",
    )
    add("--output", metavar="NAME", help="the output to verify (default: the first)")
    add("--state", action="append", metavar="INPUT=OUTPUT", help="the output that carries a state")


def model_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `load_model` for the flags that were given."""
    given = vars(arguments)
    choices = {
        "inputs": {name: _value(text) for name, text in named_values("input", given).items()},
        "output": given.get("output"),
        "states": named_values("state", given),
    }
    return {keyword: choice for keyword, choice in choices.items() if choice}


def named_values(flag: str, given: dict[str, Any]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given.get(flag, ()):
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise InputError(f"--{flag} {text} needs a name, an equals sign and a value")
        if pairs.setdefault(name, value) != value:
            raise InputError(f"--{flag} gives {name!r} two values")
    return pairs


def _value(text: str) -> Any:
    if text.lower().endswith(".npy"):
        return _read_array(text)
    for read in (json.loads, float):
        try:
            return read(text.lower())
        except (ValueError, RecursionError):
            continue
    if text[0] in "[(+-.0123456789":
        raise InputError(f"cannot read the value {text} of --input; write 16000, 0.5 or [1,2]")
    return text


def _read_array(path: str) -> Any:
    import numpy as np

    try:
        # Mapping the file checks its size against its header before anything is allocated.
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {path} as an array of numbers: {error}") from error

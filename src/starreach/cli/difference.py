"""`starreach difference`: how far two models' outputs can be apart, on a box of inputs."""

import argparse
from io import BytesIO
from pathlib import Path

from starreach.base.errors import InputError
from starreach.engines.settings import ARITHMETICS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the original model's file")
    add("other", metavar="OTHER", help="the file of the changed or compressed one")
    for end in ("lower", "upper"):
        words = f"the {end} bound of the inputs: a number, or a .npy file in the input's shape"
        add(f"--{end}", required=True, metavar="BOUND", help=words)
    add("--shape", type=int, nargs="+", metavar="N", help="the input shape, if it is free")
    add("--timeout", type=float, default=10.0, metavar="SECONDS", help="(default: 10)")
    add(
        "--precision",
        type=float,
        default=0.05,
        metavar="P",
        help="stop when the two bounds are within the ratio 1 + P (default: 0.05)",
    )
    add("--arithmetic", choices=ARITHMETICS, default="real", help="as for verify (default: real)")
    add("--save", type=Path, metavar="FILE", help="a new .npy file for the attack's best input")


def run(arguments: argparse.Namespace) -> int:
    import numpy as np

    from starreach.base.files import write_atomically
    from starreach.base.reading import real_array
    from starreach.importers import load_model
    from starreach.model.shapes import check_size
    from starreach.sets.star import Star
    from starreach.studies.differences import difference

    if arguments.save and arguments.save.exists():
        raise InputError(f"{arguments.save} exists; move it, or choose another name")
    model, ends = load_model(arguments.model), []
    for text in (arguments.lower, arguments.upper):
        try:
            value = np.load(text) if text.lower().endswith(".npy") else float(text)
        except (ValueError, EOFError) as error:
            raise InputError(f"{text} is neither a number nor a .npy file of numbers") from error
        ends.append(real_array(value, f"the bound {text}"))
    shape = arguments.shape or max((end.shape for end in ends), key=len) or model.input_shape
    sizes = [n for n in shape or () if isinstance(n, int) and n > 0]
    if not shape or len(sizes) < len(shape):
        raise InputError("give the input's shape with --shape, as in --shape 1 6 2")
    check_size(sizes)
    try:
        lower, upper = (np.broadcast_to(end, sizes) for end in ends)
    except ValueError:
        raise InputError(f"the bounds do not fit the shape {sizes}") from None
    options = {name: getattr(arguments, name) for name in ("precision", "timeout", "arithmetic")}
    print(found := difference(model, arguments.other, Star.from_bounds(lower, upper), **options))
    if arguments.save and found.x is not None:
        np.save(content := BytesIO(), found.x)
        write_atomically(arguments.save, content.getvalue())
    return 0

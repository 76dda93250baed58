"""Reads the option `tolerance`, which is spelt alike in Python, on the command line and in plans.

One tolerance is a number, a share of the centre's magnitude ("5%") or their sum ("2+5%"). Two with
a colon between them, as in "10:2", are how far an output may fall and rise, and "inf" leaves a side
free. A list has one for each output, and a dictionary, or a list of "NAME=...", only for some.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.reading import real_array
from starreach.perturbations.description import Description
from starreach.properties.goals import Within


def _side(text: str) -> list[float]:
    """Read one side as its absolute part and its relative part."""
    parts = [0.0, 0.0]
    for addend in re.split(r"(?<![eE])\+", text.strip().removeprefix("+")):
        size = Description(unit="%").parse(addend)
        parts["%" in addend] += size if size >= 0 else np.nan
    return parts


def _read(given: Any) -> tuple[Floats, str]:
    """Return one tolerance's sizes, as `Within` holds them, and its words."""
    try:
        sides = [_side(side) for side in str(given).split(":")]
    except (ArithmeticError, ValueError):
        sides = []
    sizes = np.array(sides * (3 - len(sides)))
    is_valid = sizes.shape == (2, 2) and (sizes >= 0).all() and np.isfinite(sizes[:, 1]).all()
    if not (is_valid and sizes.any() and np.isfinite(sizes[:, 0]).any()):
        raise InputError(
            f"the tolerance must be finite and above 0, not {given}; write it as in 0.5, 5%, 2+5% "
            "or, for below and above, 10:2"
        )
    below, above = (
        " + ".join([repr(size)] * bool(size or not share) + [f"{100 * share:.12g}%"] * bool(share))
        for size, share in sizes.tolist()
    )
    return sizes, below if below == above else f"{below} below and {above} above"


def _by_name(given: Any) -> Mapping[Any, Any] | None:
    """Return the tolerances by their outputs, if they were given so."""
    if hasattr(given, "items"):  # A dictionary, or a pandas series.
        return dict(given.items())
    words = [given] if isinstance(given, str) else given if isinstance(given, list | tuple) else []
    pairs = [str(word).rpartition("=") for word in words]
    if not any(sign for _, sign, _ in pairs):
        return None
    named = {int(name) if name.isdecimal() else name: size for name, _, size in pairs if name}
    if len(named) < len(pairs):
        raise InputError("give each tolerance the name of another output, or give none a name")
    return named


def within(given: Any, around: str, namings: Iterable[Sequence[str]] = ()) -> Within:
    """Make the goal of a regression.

    Args:
        given: The option `tolerance`.
        around: The option `around`.
        namings: Lists that may name the outputs of one step, in the order of preference.

    Example:
        >>> print(within({"s7": "10:2+5%"}, "target", [["s4", "s7"]]))
        s7 (output 1) stays within 10.0 below and 2.0 + 5% above of its target
    """
    if (named := _by_name(given)) is None:
        listed = np.array(given, object)
        if not any(isinstance(each, str) for each in listed.flat):
            listed = real_array(given, "the tolerance")
        read = [_read(each) for each in listed.ravel().tolist() or ["an empty list"]]
        sizes = np.reshape([size for size, _ in read], (*listed.squeeze().shape, 2, 2))
        return Within(sizes, around, f"each output stays within {', '.join(w for _, w in read)}")
    words, namings = [key for key in named if not isinstance(key, Integral)], list(namings)
    names = next((list(each) for each in namings if set(words) <= set(each)), None) if words else []
    if names is None or not named:
        known = "; ".join(", ".join(each) for each in namings) or "not known"
        raise InputError(
            f"the tolerance is for {', '.join(map(repr, named)) or 'no output'}, but the outputs' "
            f"names are {known}; give positions from 0, or list the names with `classes=`"
        )
    positions = [names.index(key) if key in words else int(key) for key in named]
    if len(set(positions)) < len(positions) or min(positions) < 0:
        raise InputError("the tolerance must name each output once, by its name or position from 0")
    read = [_read(each) for each in named.values()]
    text = ", and ".join(
        f"{f'{key} (output {k})' if key in words else f'output {k}'} stays within {size}"
        for key, k, (_, size) in zip(named, positions, read, strict=True)
    )
    return Within(np.array([size for size, _ in read]), around, text, positions, len(names))

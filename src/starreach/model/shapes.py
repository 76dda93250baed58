"""Shapes as models declare them, with free axes, and the fitting and padding of tensors."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from math import prod
from typing import Any, TypeAlias

import numpy as np

from starreach.base.arrays import Ints
from starreach.base.errors import InputError, TooLargeError
from starreach.ir.tensor import MAX_SLOTS, Tensor

Shape: TypeAlias = tuple[int, ...]
#: A shape as a model states it, with None or a name for a free axis.
Declared: TypeAlias = tuple[int | str | None, ...]

#: Lengths to try for a free axis when there is no data, and the most values in such a trial.
TRIAL_LENGTHS = (8, 64, 1024, 16000)
LARGEST_TRIAL = 2**14


def trial_lengths(declared: Declared) -> list[int]:
    """List the lengths to try for a free axis. The longest fill the first frame of a waveform."""
    fixed = prod(n for n in declared if isinstance(n, int))
    return [n for n in TRIAL_LENGTHS if n <= 64 or fixed * n <= LARGEST_TRIAL]


def show(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if n is None else str(n) for n in shape)}]"


def fits(shape: Shape, declared: Declared) -> bool:
    return len(shape) == len(declared) and all(
        n == want or not isinstance(want, int) for n, want in zip(shape, declared, strict=True)
    )


def is_flattened(sequence: Shape, declared: Declared | None) -> bool:
    """Tell whether a model takes all the values of [time, feature] along one axis."""
    long = [n for n in declared or () if isinstance(n, int) and n > 1]
    return len(sequence) == 2 and min(sequence) > 1 and long == [prod(sequence)]


def conform(shape: Shape, declared: Declared | None) -> Shape:
    """Fit a shape to a declared one, by adding unit axes or dropping leading ones.

    One sequence [1, time, feature] also fits a model that takes it flattened, step after step.

    Raises:
        InputError: No such change makes it fit.
    """
    if declared is None:
        return shape
    given = shape
    if shape[:1] == (1,) and is_flattened(shape[1:], declared) and not fits(shape, declared):
        return tuple(n if isinstance(n, int) else 1 for n in declared)
    while len(shape) > len(declared) and shape[0] == 1:
        shape = shape[1:]
    for units in combinations(range(len(declared)), max(len(declared) - len(shape), 0)):
        sizes = list(shape)
        for axis in units:
            sizes.insert(axis, 1)
        if fits(tuple(sizes), declared):
            return tuple(sizes)
    raise InputError(f"the model takes an input of shape {show(declared)}, not {show(given)}")


def check_size(shape: Iterable[Any]) -> None:
    """Refuse a tensor past the limit before any memory is spent on it."""
    if (size := prod(map(int, shape))) > MAX_SLOTS:
        raise TooLargeError(
            f"a tensor of {size:,} values is past the limit of {MAX_SLOTS:,}; use a smaller model "
            "or shorter sequences"
        )


def zero_filled(x: Tensor, slots: Ints) -> Tensor:
    """Return these slots of x's graph, with a constant 0 in place of each −1."""
    if (slots < 0).any():
        slots = np.where(slots < 0, x.builder.tensor(0.0).slots, slots)
    return Tensor(x.builder, slots)

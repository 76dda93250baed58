"""The range of every value of a program, from one pass of the zonotope.

Tracing, training, the input parameterisation and `star_lp` all start from these ranges.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.engines.domains.zonotope.passes import OutputPass, attempts
from starreach.ir.ops import Program
from starreach.sets.box import Box


class Ranges(NamedTuple):
    """For each slot: its range, and how far the model's value may be from its operation's formula.

    All three are infinite if the pass overflowed or ran out of time.
    """

    lower: Floats
    upper: Floats
    slack: Floats


def star_ranges(
    program: Program,
    sources: Array | Box,
    arithmetic: str = "real",
    *,
    symbols: bool = True,
    deadline: Deadline | None = None,
) -> Ranges:
    """Bound every slot of a program.

    Args:
        program: The program to run.
        sources: The box of its inputs, or their SOURCE records.
        arithmetic: "real", or "float32" to cover the rounding of a float32 execution too.
        symbols: Whether to keep noise symbols. Without them this is interval arithmetic.
        deadline: When to give up.
    """
    deadline = deadline or Deadline()
    for dtype, has_symbols in attempts(program, symbols):
        forward = OutputPass(
            program, sources, dtype=dtype, arithmetic=arithmetic, symbols=has_symbols
        )
        deque(forward.outputs(deadline), 0)  # Taking an output's row narrows its interval.
        if forward.finished:
            return Ranges(*(forward.state.values[name].copy() for name in Ranges._fields))
        if deadline.passed:
            break
    infinite = np.full(program.first[-1], np.inf)
    return Ranges(-infinite, infinite, infinite)

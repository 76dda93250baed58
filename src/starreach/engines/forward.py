"""Ranges from one pass, for the engines and importers that build on them."""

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
    variables: bool = True,
    deadline: Deadline | None = None,
) -> Ranges:
    deadline = deadline or Deadline()
    for dtype, star in attempts(program, variables):
        forward = OutputPass(program, sources, dtype=dtype, arithmetic=arithmetic, symbols=star)
        deque(forward.outputs(deadline), 0)  # taking an output's row narrows its interval
        if forward.finished:
            return Ranges(*(forward.state.values[name].copy() for name in Ranges._fields))
        if deadline.passed:
            break
    infinite = np.full(program.first[-1], np.inf)
    return Ranges(-infinite, infinite, infinite)

"""Splits in a front end, of the quiet band whose logarithm or root errs the most."""

from dataclasses import replace

import numpy as np

from starreach.base.arrays import Array
from starreach.engines.branching.hyperplanes.slabs import StateCut, reaches
from starreach.engines.domains.zonotope.passes import Pass
from starreach.engines.domains.zonotope.state import FRESH
from starreach.ir.nodes import Vector

#: A band is split if its error is this share of all that the front end hands on.
COSTLY = 0.1


class BandCut(StateCut):
    """Limits on one result of the operation before `op`, which is linearised within them."""

    def impose(self, forward: Pass) -> None:
        i = self.op - 1
        op = forward.replaced.get(i, forward.program.ops[i])
        assert isinstance(op, Vector)
        band = int(self.slots[0] - forward.program.first[i])
        forward.replaced[i] = replace(
            op, function=op.function.limited(band, self.lower, self.upper)
        )


def band_cuts(forward: Pass, rows: Array) -> tuple[BandCut, ...]:
    """The two halves of the band whose own error most widens these rows, if that is worth it."""
    ops, values, columns = forward.packed.ops, forward.state.values, rows.shape[1]
    is_levels = (ops["budget"] > 0) & (np.arange(len(ops)) < forward.op)
    slots = np.flatnonzero(is_levels[forward.packed.slots["owner"]])
    slots = slots[(values["own"][slots] != 0) & (values["own_column"][slots] < columns)]
    if forward.folds or not len(slots):  # folding renumbers the columns
        return ()
    mass, origins = np.abs(rows).sum(axis=0), forward.state.origins[:columns]
    front = (origins > FRESH) | is_levels[(FRESH - origins).clip(0)]
    costs = mass[values["own_column"][slots]]
    slot = slots[costs.argmax()]
    lower, upper = values["lower"][slot], values["upper"][slot]
    middle, after = lower / 2 + upper / 2, int(forward.packed.slots["owner"][slot]) + 1
    total = reaches((mass * front)[None], forward.balls)[0]
    if not (costs.max() > COSTLY * total and lower < middle < upper):
        return ()
    halves = (-np.inf, middle), (middle, np.inf)
    return tuple(BandCut(after, np.array([slot]), np.ones(1), *half) for half in halves)

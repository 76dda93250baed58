"""Lower bounds on a property's clauses, from the zonotope of the outputs.

A clause is a disjunction of linear inequalities, its *atoms*, so its margin is that of its best
atom. Any convex combination of the atoms is under that. So a clause with several atoms is bounded
by the best combination that is found, which is also how input constraints take effect.

These kernels are apart from `clauses` so that their cache key does not cover the properties.
"""

import math
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.balls import narrow, support
from starreach.engines.domains.zonotope.rows import (
    add_columns,
    clear,
    combine,
    copy,
    row_at,
    settle,
    tiles_at,
)
from starreach.engines.domains.zonotope.state import FRESH, PENDING, State
from starreach.ir.packed import Packed
from starreach.jit.compiler import kernel, summing_kernel
from starreach.jit.structs import by_address

#: The steps towards a better combination, and the bisections in each. These are not free to tune:
#: the weights must stay exact in float64, and `_atom` pays for the steps (docs/rounding.md).
MIX_STEPS, HALVINGS = 4, 20
#: A clause with more atoms is bounded by its best one alone.
MAX_MIXED = 64
#: The rows of the work space: the best plane so far, and the atom at hand.
BEST, TRIED = 0, 1


@by_address
class ClauseTable(NamedTuple):
    """A property as flat tables, which kernels can read."""

    atoms: Ints  # clause k has the atoms from atoms[k] to atoms[k + 1]
    terms: Ints  # atom a has the slots and weights from terms[a] to terms[a + 1]
    slots: Ints
    weights: Floats
    bias: Floats
    ready: Ints  # for each clause, how many operations must have run
    order: Ints  # the clauses, by that


@kernel
def _atom(
    program: Packed, state: State, table: ClauseTable, a: int, row: Floats
) -> tuple[float, float]:
    """Write the generators of atom a to `row`, unless that is empty.

    Returns:
        (base, least), such that the atom is at least base + row·α, and at least `least`. `base`
        also pays for the rounding of summing the row, and of mixing it with others.
    """
    control, values = state.control[0], state.values
    base, least, mass = table.bias[a], table.bias[a], abs(table.bias[a])
    clear(row)
    for j in range(table.terms[a], table.terms[a + 1]):
        slot, w = table.slots[j], table.weights[j]
        owner, v = program.slots[slot].owner, values[slot]
        block, op = state.blocks[owner], program.ops[owner]
        own = state.arena[row_at(block, slot - op.first)]
        if v.radius == PENDING and not settle(values, slot, own, control.unit):
            return -math.inf, -math.inf
        if len(row):
            add_columns(row, w, own, state.arena[tiles_at(block, op.size)])
            if v.own != 0:
                row[v.own_column] += w * v.own
        base += w * v.centre - abs(w) * v.error
        least += min(w * v.lower, w * v.upper)
        mass += abs(w) * (abs(v.centre) + v.radius + v.error + max(-v.lower, v.upper))
    # Each number went through one rounding for each term, each column and each step of the mean.
    roundings = 2 * (table.terms[a + 1] - table.terms[a]) + control.columns + 3 * MIX_STEPS + 8
    slack = 2 * roundings * UNIT * mass + TINY
    return (base - slack, least - slack) if math.isfinite(slack) else (-math.inf, -math.inf)


@summing_kernel
def _rise(best: Floats, tried: Floats, t: float) -> float:
    """Return the slope in t of ‖(1 − t)·best + t·tried‖₁."""
    total = 0.0
    for k in range(len(best)):
        step = tried[k] - best[k]
        at = best[k] + t * step
        total += step if at > 0 else -step if at < 0 else abs(step)
    return total


@kernel
def bound_clause(
    program: Packed, state: State, table: ClauseTable, clause: int, work: Floats
) -> tuple[float, float]:
    """Bound a clause, by Frank–Wolfe steps on the convex combination of its atoms.

    `work` is scratch space [2, noise symbol]. The generators of a plane under the clause are left
    in work[BEST].

    Returns:
        The bound, and the least value of that plane, which is no higher.
    """
    best, tried = work[BEST, : state.control[0].columns], work[TRIED, : state.control[0].columns]
    first, last = table.atoms[clause], table.atoms[clause + 1]
    bound = plane = base = -math.inf
    clear(best)
    for a in range(first, last):
        offset, least = _atom(program, state, table, a, tried)
        least_of_plane = offset - support(state, tried)
        bound = max(bound, least)
        if least_of_plane > plane:
            plane, base = least_of_plane, offset
            copy(best, tried)
    bound = max(bound, plane) if state.control[0].balls else bound
    mixed = 1 < last - first <= MAX_MIXED and math.isfinite(plane)
    for _ in range(min(MIX_STEPS, last - first - 1) if mixed else 0):
        if max(bound, plane) > 0:
            break
        steepest, choice = 0.0, -1
        for a in range(first, last):
            offset, _ = _atom(program, state, table, a, tried)
            slope = offset - base - _rise(best, tried, 0.0)
            if slope > steepest:
                steepest, choice = slope, a
        if choice < 0:
            break
        offset, _ = _atom(program, state, table, choice, tried)
        t, step = 0.0, 0.5
        for _ in range(HALVINGS):  # the bound is concave in t
            t += step if offset - base > _rise(best, tried, t + step) else 0.0
            step /= 2
        combine(best, 1 - t, best, t, tried)
        base = (1 - t) * base + t * offset
        plane = base - support(state, best)
    return max(bound, plane), plane


@kernel
def bound_group(
    program: Packed,
    state: State,
    table: ClauseTable,
    group: Ints,
    work: Floats,
    lower: Floats,
    corner: Array,
    lowest: float,
) -> float:
    """Write the bounds of the clauses in `group` to `lower`, and return the lowest so far.

    If one is under `lowest`, `corner` gets the signs of the inputs at which it is met.
    """
    for clause in group:
        a = table.atoms[clause]
        if table.terms[table.atoms[clause + 1]] - table.terms[a] == 1:
            # A single output's interval is as good as its row, and takes no time.
            narrow(program, state, table.slots[table.terms[a] : table.terms[a] + 1])
            lower[clause] = _atom(program, state, table, a, work[TRIED, :0])[1]
            if lower[clause] >= lowest and table.atoms[clause + 1] == a + 1:
                continue
        lower[clause] = bound_clause(program, state, table, clause, work)[0]
        if lower[clause] < lowest:
            lowest = lower[clause]
            for k in range(state.control[0].columns):
                if FRESH < state.origins[k] < len(corner):
                    corner[state.origins[k]] = -np.sign(work[BEST, k])
    return lowest

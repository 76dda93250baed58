"""The compiled search that halves parameters, and bounds each half by the star.

It is a machine that can stop between any two operations, for the clock or for what a pass needs
from Python, and go on when it is called again.
"""

import math
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.engines.branching.checkpoints import Checkpoint, restore
from starreach.engines.branching.scores import blame_op, blame_products, blame_row
from starreach.engines.domains.zonotope.margins import BEST, ClauseTable, bound_clause
from starreach.engines.domains.zonotope.rows import add_scaled, clear, copy, norm
from starreach.engines.domains.zonotope.state import DONE, FAILED, FRESH, State
from starreach.ir.packed import Kind, Packed
from starreach.jit.compiler import kernel
from starreach.jit.linking import call_at
from starreach.jit.structs import by_address

#: What `explore` returns when it has done its share of work in the middle of a branch.
PAUSED = -1
#: A time step is lost when error makes up this share of a result whose operand is wider than ±1.
LOST = 0.7
#: A lost pass ends in saturated gates, whose bound is seldom of use. One in PROBE is run to its end
#: all the same. Each that makes up this share of its parent's deficit earns PROBE more.
PROBE, USEFUL = 16, 0.005
#: What a parameter's own generator counts for, against the errors that are owed to it. Halving
#: does not lower the worse half's slope, but may close the other half.
DIRECT = 0.1
#: Covers the four roundings between a plane and the side of a box that it cuts.
PAD = 2.0**-30

IDLE, SHARED, FIRST, SECOND, ALONE = range(5)
CURSOR = np.dtype(
    [
        ("phase", np.int64),  # SHARED is the work before a split, and then come its two halves
        ("height", np.int64),  # branches on the stack
        ("budget", np.int64),  # branches to bound before returning
        ("count", np.int64),
        ("scanned", np.int64),  # columns that have been searched for parameters
        ("fork", np.int64),  # the operation at which the halves part
        ("work", np.int64),  # multiplications for one column before the next pause
        ("lost", np.int64),  # the operation at which the pass was lost, or 0
        ("credit", "f8"),  # lost passes that may be run to their end
        ("floor", "f8"),  # parts of a box are dropped once their margin is above this
        ("suspicion", "f8"),  # the estimated margin at the suspect
    ]
)
#: A branch: the parameter to halve next, or NONE, and the share of its pass that was skipped.
BRANCH = np.dtype([("choice", np.int64), ("skipped", "f8")])
NONE = -1
#: A parameter in a branch: its range, and the end (−1, 0 or 1) that the bounds point to.
SIDE = np.dtype([(name, "f8") for name in ("lower", "upper", "corner")])


@by_address
class Stack(NamedTuple):
    """A row of each for every branch. The two rows above the top hold the halves at hand."""

    branches: Array
    sides: Array
    bounds: Floats


@by_address
class Halver(NamedTuple):
    run: int  # the address of the star's kernel for this state
    cursor: Array
    stack: Stack
    closed: Floats  # for each clause, a bound over all that has left the stack
    suspect: Floats  # the parameters with the lowest estimated margin
    positions: Ints  # each parameter's place among the inputs
    loaded_at: Ints  # the operation that loads it
    columns: Ints  # its column in the pass, or −1
    blame: Floats
    rows: Floats  # work space for the clauses
    scores: Floats  # work space for one clause's blame
    now: Checkpoint
    root: Checkpoint  # before any parameter is loaded
    fork: Checkpoint


@kernel
def _move(stack: Stack, target: int, source: int) -> None:
    stack.branches[target] = stack.branches[source]
    for p in range(stack.sides.shape[1]):
        stack.sides[target, p] = stack.sides[source, p]
    copy(stack.bounds[target], stack.bounds[source])


@kernel
def _set_sources(sources: Array, positions: Ints, sides: Array) -> None:
    for p in range(len(positions)):
        source, low, high = sources[positions[p]], sides[p].lower, sides[p].upper
        source.lower, source.upper, source.centre, source.own = low, high, low, 0.0
        if low < high:
            source.centre = low / 2 + high / 2
            source.own = np.nextafter(max(high - source.centre, source.centre - low), math.inf)


@kernel
def _find_columns(origins: Ints, start: int, stop: int, positions: Ints, columns: Ints) -> None:
    for p in range(0 if start else len(columns)):
        columns[p] = -1
    for column in range(start, stop):
        for p in range(len(columns) if origins[column] > FRESH else 0):
            if positions[p] == origins[column]:
                columns[p] = column


@kernel
def _note_open(
    program: Packed, state: State, table: ClauseTable, h: Halver, clause: int, plane: float
) -> None:
    """For a clause that is still open: the part of the box where it is, and whom to blame."""
    notes, cursor = h.now.notes[0], h.cursor[0]
    row, scores = h.rows[BEST, : state.control[0].columns], h.scores
    clear(scores)
    error = blame_row(state.origins, row, h.blame, scores)
    atom = table.atoms[clause]
    for j in range(table.terms[atom], table.terms[atom + 1]):
        private = abs(table.weights[j]) * state.values[table.slots[j]].error
        add_scaled(scores, private, h.blame[program.slots[table.slots[j]].owner])
        error += private
    blame_products(row, state.control[0].squared, h.columns, scores)
    for p in range(len(scores)):
        scores[p] += DIRECT * abs(row[h.columns[p]]) if h.columns[p] >= 0 else 0.0
    weight, suspicion = -plane / norm(scores), plane + 1.5 * error
    for p in range(len(scores)):
        slope, tally = row[h.columns[p]] if h.columns[p] >= 0 else 0.0, h.now.tally[p]
        # Further than this from the plane's lowest corner, in α, the clause is above the floor.
        reach = (cursor.floor - plane) / abs(slope) * (1 + PAD) + PAD
        reach = reach if reach < 2 else 2.0
        tally.low = min(tally.low, -1.0 if slope > 0 else 1 - reach)
        tally.high = max(tally.high, reach - 1 if slope > 0 else 1.0)
        tally.score += weight * scores[p] if math.isfinite(weight) else 0.0
        if plane < notes.lowest:
            tally.corner = -np.sign(slope)
        if suspicion < cursor.suspicion:
            source = state.sources[h.positions[p]]
            h.suspect[p] = source.centre - np.sign(slope) * source.own
    notes.lowest, cursor.suspicion = min(notes.lowest, plane), min(cursor.suspicion, suspicion)


@kernel
def _is_lost(program: Packed, state: State, i: int, now: Checkpoint, blame: Floats) -> bool:
    """Take note of operation i. A pass that has lost two steps in a row does not recover."""
    op, block, notes = program.ops[i], state.blocks[i], now.notes[0]
    if op.kind != Kind.ELEMENTWISE or not block.width:
        return False
    for p in range(len(blame)):
        now.tally[p].history += block.rough * blame[p]
    if block.local or block.rough <= LOST:  # a front end sees only its own frame
        return False
    width = 0.0
    for slot in program.reads[op.reads : op.reads + op.size]:
        width += state.values[slot].upper - state.values[slot].lower
    if width <= 2 * op.size or op.step == notes.lost_step:
        return False
    again, notes.lost_step = op.step == notes.lost_step + 1, op.step
    return bool(again)


@kernel
def _gains(before: Floats, found: Floats) -> bool:
    """Whether a pass has raised its parent's lowest bound by a useful share."""
    old = new = math.inf
    for clause in range(len(before)):
        old, new = min(old, before[clause]), min(new, max(before[clause], found[clause]))
    return new > (1 - USEFUL) * old


@kernel
def _conclude(sources: Array, h: Halver, at: int, skipped: float) -> None:
    """Give a branch the bounds of its pass, shrink it to what is open, and choose its split."""
    branch, sides, bounds = h.stack.branches[at], h.stack.sides[at], h.stack.bounds[at]
    branch.choice, branch.skipped, least = NONE, skipped, math.inf
    for clause in range(len(bounds)):
        bounds[clause] = max(bounds[clause], h.now.found[clause])
        least = min(least, bounds[clause])
    if least > 0:
        return
    best, shrunk = -1.0, False
    for p in range(len(sides)):
        side, tally, source = sides[p], h.now.tally[p], sources[h.positions[p]]
        before, side.corner = side.upper - side.lower, tally.corner
        if not skipped:  # then every open clause has had its say
            low = np.nextafter(source.centre + source.own * tally.low, -math.inf)
            high = np.nextafter(source.centre + source.own * tally.high, math.inf)
            shrunk |= low > side.lower or high < side.upper
            side.lower = min(max(side.lower, low), side.upper)
            side.upper = max(min(side.upper, high), side.lower)
        if side.lower < side.lower / 2 + side.upper / 2 < side.upper:
            score = tally.history if skipped else tally.score + 1e-12 * tally.history
            worth = score * (side.upper - side.lower) / before if score > 0 else 0.0
            worth += 1e-200 * (side.upper - side.lower)  # with nothing to go by, the widest
            if worth > best:
                best, branch.choice = worth, p
    for clause in range(len(bounds) if shrunk else 0):
        dropped = bounds[clause] if bounds[clause] > 0 else h.cursor[0].floor
        h.closed[clause] = min(h.closed[clause], dropped)


@kernel
def _replace_top(stack: Stack, top: int, count: int, closed: Floats) -> int:
    """Put the `count` branches above the top in its place, and return the new height."""
    first = second = math.inf
    for clause in range(len(closed) if count > 1 else 0):
        first = min(first, stack.bounds[top + 1, clause])
        second = min(second, stack.bounds[top + 2, clause])
    if first < second:  # the weaker goes on top
        _move(stack, top + 3, top + 1)
        _move(stack, top + 1, top + 2)
        _move(stack, top + 2, top + 3)
    height = top
    for at in range(top + 1, top + 1 + count):
        if stack.branches[at].choice != NONE:
            _move(stack, height, at)
            height += 1
        else:
            for clause in range(len(closed)):
                closed[clause] = min(closed[clause], stack.bounds[at, clause])
    return height


@kernel
def explore(program: Packed, state: State, table: ClauseTable, h: Halver) -> int:
    """Returns DONE between two branches, PAUSED, or what the pass needs.

    A branch stays on top of the stack until both its halves are bounded.
    """
    cursor, control, stack, notes = h.cursor[0], state.control[0], h.stack, h.now.notes[0]
    while True:
        top = cursor.height - 1
        if cursor.phase == IDLE:
            if cursor.count >= cursor.budget or not 0 <= top < len(stack.branches) - 3:
                return DONE
            _move(stack, top + 1, top)
            _move(stack, top + 2, top)
            p, cursor.phase = stack.branches[top].choice, ALONE  # the root has had no pass yet
            if p != NONE:
                middle = stack.sides[top, p].lower / 2 + stack.sides[top, p].upper / 2
                stack.sides[top + 1, p].upper = stack.sides[top + 2, p].lower = middle
                cursor.phase, cursor.fork = SHARED, h.loaded_at[p]
            restore(program.ops, h.now, h.root)
            _set_sources(state.sources, h.positions, stack.sides[top + 1])
            cursor.scanned = 0
        _find_columns(state.origins, cursor.scanned, control.columns, h.positions, h.columns)
        cursor.scanned, i = control.columns, control.op
        while notes.next_clause < len(table.order):
            clause = table.order[notes.next_clause]
            if stack.bounds[top, clause] <= 0:
                if table.ready[clause] > i:
                    break
                h.now.found[clause], plane = bound_clause(program, state, table, clause, h.rows)
                if not h.now.found[clause] > 0:
                    _note_open(program, state, table, h, clause, plane)
            notes.next_clause += 1
        if cursor.phase == SHARED and i >= cursor.fork:
            restore(program.ops, h.fork, h.now)
            cursor.phase = FIRST
        skipped = 0.0
        if notes.next_clause < len(table.order):
            if cursor.work <= 0:
                return PAUSED
            status = call_at(h.run, (program, state, i + 1, False))
            if status != DONE and status != FAILED:
                cursor.scanned = 0  # folding gives the columns new numbers
                return int(status)
            cursor.work -= program.work[i + 1] - program.work[i]
            if status == DONE:
                blame_op(program, state, i, h.columns, h.blame)
                if cursor.lost or not _is_lost(program, state, i, h.now, h.blame[i]):
                    continue
                if cursor.credit >= 1:
                    cursor.lost, cursor.credit = i, cursor.credit - 1
                    continue
                cursor.credit += 1 / PROBE
            skipped = 1 - i / len(program.ops)
        elif cursor.lost and _gains(stack.bounds[top], h.now.found):
            cursor.credit = PROBE
        elif cursor.lost:
            skipped = 1 - cursor.lost / len(program.ops)
        _conclude(state.sources, h, top + 2 if cursor.phase == SECOND else top + 1, skipped)
        cursor.count, cursor.lost = cursor.count + 1, 0
        if cursor.phase == SECOND or cursor.phase == ALONE:
            cursor.height = _replace_top(stack, top, 1 if cursor.phase == ALONE else 2, h.closed)
            cursor.phase = IDLE
        else:
            restore(program.ops, h.now, h.fork if cursor.phase == FIRST else h.root)
            _set_sources(state.sources, h.positions, stack.sides[top + 2])
            cursor.phase, cursor.scanned = SECOND, 0

"""The compiled loop of input splitting: it bisects parameters, and bounds each half by a zonotope.

One call of `explore` works depth first through many branches. It is a state machine that can stop
between any two operations, for the clock or for what a pass needs from Python, and go on when it
is called again. The two halves of a branch share the pass up to the operation that loads the split
parameter. After each pass, domain contraction drops the part of the box that is proved, as
docs/parameters.md derives.
"""

import math
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.engines.branching.scores import attribute_op, attribute_products, attribute_row
from starreach.engines.domains.zonotope.margins import BEST, ClauseTable, bound_clause
from starreach.engines.domains.zonotope.rows import add_scaled, clear, copy, extent, norm
from starreach.engines.domains.zonotope.state import DONE, FAILED, FRESH, State
from starreach.ir.packed import OpKind, Packed
from starreach.jit.compiler import kernel
from starreach.jit.linking import call_at
from starreach.jit.structs import by_address

#: `explore` returns this when it has done its share of work in the middle of a branch.
PAUSED = -1
#: This covers the four roundings between a plane and the side of a box that it cuts off.
PAD = 2.0**-30

#: The phases of a split. SHARED is the work that its halves, FIRST and SECOND, have in common.
#: The root is bounded ALONE.
IDLE, SHARED, FIRST, SECOND, ALONE = range(5)
#: Where the state machine is.
CURSOR = np.dtype(
    [
        ("phase", np.int64),
        ("height", np.int64),  # branches on the stack
        ("budget", np.int64),  # branches to bound before returning
        ("count", np.int64),  # branches that have been bounded
        ("scanned", np.int64),  # noise symbols that have been searched for parameters
        ("fork", np.int64),  # the operation at which the halves part
        ("work", np.int64),  # multiplications for one noise symbol before the next pause
        ("blown_up", np.int64),  # the operation at which this pass's bounds blew up, or 0
        ("credit", "f8"),  # how many such passes may be run to their end
        ("estimate", "f8"),  # the estimated margin at the candidate counterexample
    ]
)
#: A branch has the parameter to bisect next, or NONE, and the share of its pass that was skipped.
BRANCH = np.dtype([("choice", np.int64), ("skipped", "f8")])
NONE = -1
#: A parameter in a branch has its range, and the end (−1, 0 or 1) that the bounds point to.
SIDE = np.dtype([(name, "f8") for name in ("lower", "upper", "corner")])
#: Of a pass we note the last time step that blew up, the next clause to bound (in their order of
#: readiness), and the lowest bound of an open clause's plane.
NOTES = np.dtype([("blown_step", np.int64), ("next_clause", np.int64), ("lowest", "f8")])
#: Of each parameter we note the range of its noise symbol in which some clause is open, the end
#: that the lowest plane points to, its branching score, and its share of all errors so far.
TALLY = np.dtype([(name, "f8") for name in ("low", "high", "corner", "score", "history")])


@by_address
class Checkpoint(NamedTuple):
    """A pass between two operations: the parts of its `State` that change, and our notes."""

    control: Array
    values: Array
    blocks: Array
    live: Ints
    origins: Ints
    balls: Ints
    arena: Array
    notes: Array
    tally: Array
    found: Floats  # the pass's bound on each clause

    @classmethod
    def of(cls, state: State, parameters: int, clauses: int) -> "Checkpoint":
        """Return a checkpoint with nothing noted, which shares the state's memory."""
        notes, tally = np.array([(-2, 0, np.inf)], NOTES), np.zeros(parameters, TALLY)
        tally["low"], tally["high"] = 1.0, -1.0
        shared = {name: getattr(state, name) for name in cls._fields if name in State._fields}
        return cls(**shared, notes=notes, tally=tally, found=np.full(clauses, -np.inf))

    def blank(self) -> "Checkpoint":
        return Checkpoint(*map(np.empty_like, self))


@kernel
def restore(ops: Array, target: Checkpoint, source: Checkpoint) -> None:
    """Make the target equal to the source, in all that later operations and clauses can read."""
    control = source.control[0]
    target.control[0], target.notes[0] = control, source.notes[0]
    for p in range(len(source.tally)):
        target.tally[p] = source.tally[p]
    copy(target.found, source.found)
    copy(target.live, source.live[: control.live])
    copy(target.origins, source.origins[: control.columns])
    for b in range(control.balls):
        copy(target.balls[b], source.balls[b])
    for i in range(control.op):
        op, block = ops[i], source.blocks[i]
        target.blocks[i] = block
        if op.last_use >= control.op - 1:
            for slot in range(op.first, op.first + op.size):
                target.values[slot] = source.values[slot]
            end = block.offset + extent(op.size, block.width)
            copy(target.arena[block.offset :], source.arena[block.offset : end])


@by_address
class BranchStack(NamedTuple):
    """A row of each array for every branch. The two rows above the top hold the current halves."""

    branches: Array  # of BRANCH, [depth]
    sides: Array  # of SIDE, [depth, parameters]
    bounds: Floats  # [depth, clauses]


@by_address
class InputSplitter(NamedTuple):
    """All that `explore` works on, besides the zonotope's own state."""

    run: int  # the address of the zonotope's kernel for this state
    cursor: Array  # one CURSOR
    stack: BranchStack
    clauses: ClauseTable
    own_clauses: ClauseTable  # the same without the atoms of input constraints
    closed: Floats  # for each clause, a bound over all that has left the stack
    candidate: Floats  # the parameters with the lowest estimated margin
    positions: Ints  # each parameter's place among the inputs
    knees: Floats  # the magnitude beyond which it is split on a logarithmic scale
    widths: Floats  # the width of its whole range
    loaded_at: Ints  # the operation that loads it
    columns: Ints  # its noise symbol in the pass, or −1
    shares: Floats  # each parameter's share of each operation's error, [operations, parameters]
    rows: Floats  # work space for bounding a clause
    scores: Floats  # work space for one clause's branching scores
    now: Checkpoint
    root: Checkpoint  # before any parameter is loaded
    fork: Checkpoint  # before the split parameter is loaded
    floor: float  # the part of a box whose bound is above this is dropped
    # These are the fields of `Heuristics` with the same names.
    generator_weight: float
    score_power: float
    blow_up_share: float
    blow_up_probes: float
    useful_gain: float


@kernel
def _move(stack: BranchStack, target: int, source: int) -> None:
    stack.branches[target] = stack.branches[source]
    for p in range(stack.sides.shape[1]):
        stack.sides[target, p] = stack.sides[source, p]
    copy(stack.bounds[target], stack.bounds[source])


@kernel
def _middle(low: float, high: float, knee: float) -> float:
    """Return where to bisect a range, on the scale that is logarithmic beyond the knee."""
    middle = knee * math.sinh(math.asinh(low / knee) / 2 + math.asinh(high / knee) / 2)
    return middle if low < middle < high else low / 2 + high / 2


@kernel
def _set_sources(sources: Array, positions: Ints, sides: Array) -> None:
    """Give the pass's inputs at `positions` the ranges of a branch."""
    for p in range(len(positions)):
        source, low, high = sources[positions[p]], sides[p].lower, sides[p].upper
        source.lower, source.upper, source.centre, source.own = low, high, low, 0.0
        if low < high:
            source.centre = low / 2 + high / 2
            source.own = np.nextafter(max(high - source.centre, source.centre - low), math.inf)


@kernel
def _find_columns(origins: Ints, start: int, stop: int, positions: Ints, columns: Ints) -> None:
    """Look for the parameters among the noise symbols from `start` to `stop`."""
    for p in range(0 if start else len(columns)):
        columns[p] = -1
    for column in range(start, stop):
        for p in range(len(columns) if origins[column] > FRESH else 0):
            if positions[p] == origins[column]:
                columns[p] = column


@kernel
def _note_open_part(h: InputSplitter, row: Floats, plane: float) -> None:
    """Widen each parameter's tally to hold the part of the box where a clause may be open.

    The clause is above a plane with the generators `row`, whose least value is `plane`.
    """
    for p in range(len(h.columns)):
        slope, tally = row[h.columns[p]] if h.columns[p] >= 0 else 0.0, h.now.tally[p]
        # Further than this from the plane's lowest corner, the clause is above the floor.
        distance = (h.floor - plane) / abs(slope) * (1 + PAD) + PAD
        distance = distance if distance < 2 else 2.0
        tally.low = min(tally.low, -1.0 if slope > 0 else 1 - distance)
        tally.high = max(tally.high, distance - 1 if slope > 0 else 1.0)


@kernel
def _add_scores(
    program: Packed, state: State, h: InputSplitter, clause: int, row: Floats, plane: float
) -> None:
    """Share out what an open clause's plane lacks among the parameters, and note its corner."""
    notes, cursor, table, scores = h.now.notes[0], h.cursor[0], h.own_clauses, h.scores
    clear(scores)
    error = attribute_row(state.origins, row, h.shares, scores)
    atom = table.atoms[clause]
    for j in range(table.terms[atom], table.terms[atom + 1]):
        private = abs(table.weights[j]) * state.values[table.slots[j]].error
        add_scaled(scores, private, h.shares[program.slots[table.slots[j]].owner])
        error += private
    attribute_products(row, state.control[0].squared, h.columns, scores)
    for p in range(len(scores)):
        scores[p] += h.generator_weight * abs(row[h.columns[p]]) if h.columns[p] >= 0 else 0.0
    weight, estimate = -plane / norm(scores), plane + 1.5 * error
    for p in range(len(scores)):
        slope, tally = row[h.columns[p]] if h.columns[p] >= 0 else 0.0, h.now.tally[p]
        tally.score += weight * scores[p] if math.isfinite(weight) else 0.0
        if plane < notes.lowest:
            tally.corner = -np.sign(slope)
        if estimate < cursor.estimate:
            source = state.sources[h.positions[p]]
            h.candidate[p] = source.centre - np.sign(slope) * source.own
    notes.lowest, cursor.estimate = min(notes.lowest, plane), min(cursor.estimate, estimate)


@kernel
def _bound_clause(program: Packed, state: State, h: InputSplitter, clause: int) -> None:
    """Bound a clause. If it stays open, note where it is open and what to split."""
    h.now.found[clause], plane = bound_clause(program, state, h.clauses, clause, h.rows)
    if h.now.found[clause] > 0:
        return
    row = h.rows[BEST, : state.control[0].columns]
    _note_open_part(h, row, plane)
    if len(h.own_clauses.bias) < len(h.clauses.bias):
        # A weak bound is below an input constraint's, whose plane is then the best. Scoring that
        # plane would split only the constraint's parameters, so we score the property's own.
        plane = bound_clause(program, state, h.own_clauses, clause, h.rows)[1]
    _add_scores(program, state, h, clause, row, plane)


@kernel
def _has_blown_up(program: Packed, state: State, i: int, h: InputSplitter) -> bool:
    """Take note of operation i, and say whether the bounds have blown up in two steps in a row."""
    op, block, notes = program.ops[i], state.blocks[i], h.now.notes[0]
    if op.kind != OpKind.ELEMENTWISE or not block.width:
        return False
    for p in range(len(h.columns)):
        h.now.tally[p].history += block.error_share * h.shares[i, p]
    if block.local or block.error_share <= h.blow_up_share:  # A front end sees only its own frame.
        return False
    width = 0.0
    for slot in program.reads[op.reads : op.reads + op.size]:
        width += state.values[slot].upper - state.values[slot].lower
    if width <= 2 * op.size or op.step == notes.blown_step:
        return False
    again, notes.blown_step = op.step == notes.blown_step + 1, op.step
    return bool(again)


@kernel
def _gains(before: Floats, found: Floats, share: float) -> bool:
    """Say whether a pass has raised its parent's lowest bound by this share."""
    old = new = math.inf
    for clause in range(len(before)):
        old, new = min(old, before[clause]), min(new, max(before[clause], found[clause]))
    return new > (1 - share) * old


@kernel
def _conclude(sources: Array, h: InputSplitter, at: int, skipped: float) -> None:
    """Give a branch the bounds of its pass, contract it to what is open, and choose its split."""
    branch, sides, bounds = h.stack.branches[at], h.stack.sides[at], h.stack.bounds[at]
    branch.choice, branch.skipped, least = NONE, skipped, math.inf
    for clause in range(len(bounds)):
        bounds[clause] = max(bounds[clause], h.now.found[clause])
        least = min(least, bounds[clause])
    if least > 0:
        return
    best, contracted = -math.inf, False
    for p in range(len(sides)):
        side, tally, source = sides[p], h.now.tally[p], sources[h.positions[p]]
        before, side.corner = side.upper - side.lower, tally.corner
        if not skipped:  # Only then has every open clause been noted.
            low = np.nextafter(source.centre + source.own * tally.low, -math.inf)
            high = np.nextafter(source.centre + source.own * tally.high, math.inf)
            contracted |= low > side.lower or high < side.upper
            side.lower = min(max(side.lower, low), side.upper)
            side.upper = max(min(side.upper, high), side.lower)
        if side.lower < side.lower / 2 + side.upper / 2 < side.upper:
            score = tally.history if skipped else tally.score + 1e-12 * tally.history
            worth = score * (side.upper - side.lower) / before if score > 0 else 0.0
            # The width breaks ties, and keeps a parameter that the score misses from being starved.
            worth = h.score_power * math.log(worth + 1e-300)
            worth += math.log((side.upper - side.lower) / h.widths[p] + 1e-300)
            if worth > best:
                best, branch.choice = worth, p
    for clause in range(len(bounds) if contracted else 0):
        dropped = bounds[clause] if bounds[clause] > 0 else h.floor
        h.closed[clause] = min(h.closed[clause], dropped)


@kernel
def _replace_top(stack: BranchStack, top: int, count: int, closed: Floats) -> int:
    """Put the `count` branches above the top in its place, and return the new height."""
    first = second = math.inf
    for clause in range(len(closed) if count > 1 else 0):
        first = min(first, stack.bounds[top + 1, clause])
        second = min(second, stack.bounds[top + 2, clause])
    if first < second:  # The weaker goes on top.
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
def explore(program: Packed, state: State, h: InputSplitter) -> int:
    """Split and bound the branches on the stack, up to the cursor's budget.

    A branch stays on top of the stack until both its halves are bounded.

    Returns:
        DONE between two branches, PAUSED, or the status of a pass that needs Python's help.
    """
    table = h.clauses
    cursor, control, stack, notes = h.cursor[0], state.control[0], h.stack, h.now.notes[0]
    while True:
        top = cursor.height - 1
        if cursor.phase == IDLE:
            if cursor.count >= cursor.budget or not 0 <= top < len(stack.branches) - 3:
                return DONE
            _move(stack, top + 1, top)
            _move(stack, top + 2, top)
            p, cursor.phase = stack.branches[top].choice, ALONE  # The root has had no pass yet.
            if p != NONE:
                middle = _middle(stack.sides[top, p].lower, stack.sides[top, p].upper, h.knees[p])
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
                _bound_clause(program, state, h, clause)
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
                cursor.scanned = 0  # Order reduction renumbers the noise symbols.
                return int(status)
            cursor.work -= program.work[i + 1] - program.work[i]
            if status == DONE:
                attribute_op(program, state, i, h.columns, h.shares)
                if cursor.blown_up or not _has_blown_up(program, state, i, h):
                    continue
                if cursor.credit >= 1:
                    cursor.blown_up, cursor.credit = i, cursor.credit - 1
                    continue
                cursor.credit += 1 / h.blow_up_probes
            skipped = 1 - i / len(program.ops)
        elif cursor.blown_up and _gains(stack.bounds[top], h.now.found, h.useful_gain):
            cursor.credit = h.blow_up_probes
        elif cursor.blown_up:
            skipped = 1 - cursor.blown_up / len(program.ops)
        _conclude(state.sources, h, top + 2 if cursor.phase == SECOND else top + 1, skipped)
        cursor.count, cursor.blown_up = cursor.count + 1, 0
        if cursor.phase == SECOND or cursor.phase == ALONE:
            cursor.height = _replace_top(stack, top, 1 if cursor.phase == ALONE else 2, h.closed)
            cursor.phase = IDLE
        else:
            restore(program.ops, h.now, h.fork if cursor.phase == FIRST else h.root)
            _set_sources(state.sources, h.positions, stack.sides[top + 2])
            cursor.phase, cursor.scanned = SECOND, 0

"""Splits the range of a set's parameters into cells, and lists the code vectors of each.

A feature's *level* is the number of the quantiser's thresholds under it. In a cell, a feature is
*open* if it may have more than one level. Cells are halved until every open feature is close to an
affine form. Each threshold is then a narrow strip across the cell, on which both levels are
possible, and a depth-first search cuts the cell's polygon by one feature after another.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.base.rounding import UNIT
from starreach.engines.enumeration.affine_forms import (
    FORM_FIELDS,
    Cell,
    FeatureForms,
    bound,
    enter,
    middle,
    new_forms,
    span,
    substitute,
)
from starreach.engines.enumeration.scalar_program import PARAMETERS, ScalarProgram
from starreach.jit.compiler import kernel
from starreach.jit.structs import by_address

#: Each half-plane is moved out by this share of the cell, which is far above a cut's rounding.
PAD = 1e-9

# These limit the work and the memory, and cannot affect soundness.
#: A cell with more open features than this is left uncovered.
MAX_OPEN = 64
#: A cell is halved while it has more strips than this that halving would separate.
LEAF_STRIPS = 12
#: A cell starts afresh at this depth, or once a parameter's magnitude has fallen this many times,
#: since the rounding in a settled form is that of the larger box.
MAX_DEPTH, MAX_SHRINKAGE = 48, 256.0
#: The kernel returns after this many vectors or cells, or after it has bounded this many values.
BATCH, MAX_WORK = 512, 2_000_000
#: The most levels in the vectors of one call, and the most vectors.
MAX_LEVELS, MAX_ROWS = 2**25, 2**16

#: An open feature, with its least and greatest level, and a form that holds in the cell.
OPEN = np.dtype(
    [(name, np.int64) for name in ("feature", "least", "most", "is_final")]
    + [(name, "f8") for name in FORM_FIELDS]
)
#: A cell that waits. Its parent's open features are from `first` to `last`, and its parent had
#: `settled` slots on the trail.
WAITING = np.dtype(
    [(name, "f8") for name in ("low0", "high0", "low1", "high1")]
    + [(name, np.int64) for name in ("first", "last", "settled", "depth")]
)
#: What became of a cell that was not halved.
COVERED, UNCOVERED, DEFERRED = range(3)
#: The entries of `_Search.counts`.
_WAITING, _NOW, _ROWS, _LEAVES = range(4)


class Precision(NamedTuple):
    """How far a feature may be from its true value, and how closely it is bounded.

    Attributes:
        band: The deployed feature is within this of the true one, as its quantiser sees it.
        tolerance: A form whose error is under this is final.
        share: So is one whose error adds under about this share to the number of vectors.
        depth: So is every form at this depth.
    """

    band: float
    tolerance: float
    share: float
    depth: int = MAX_DEPTH + 1


class Vectors(NamedTuple):
    """The code vectors of some cells. A vector is listed once for each cell that may give it.

    Attributes:
        levels: [vectors, distinct features].
        centres: [vectors, 2], the middle of the part of its cell that may give each vector.
        boxes: [vectors, parameter, 2], the ends of a box around that part.
        owners: [vectors], the position of each one's cell in `cells`.
        cells: [cells, parameter, 2].
        covered: [cells], whether all of a cell's vectors are listed. If not, none is.
    """

    levels: Array
    centres: Floats
    boxes: Floats
    owners: Ints
    cells: Floats
    covered: Bools


@by_address
class _Search(NamedTuple):
    """The arrays of a search, which the kernel changes in place. The last six are its results."""

    thresholds: Floats
    limits: Floats  # rows (a₀, a₁, b) that say a·θ ≤ b
    counts: Ints
    waiting: Array
    pool: Array  # the open features of each cell on the path to the current one
    current: Array  # the level of each feature
    polygons: Floats  # [depth, vertex, 2], in coordinates that run from −1 to 1 in the cell
    sizes: Ints  # the number of vertices of each
    levels: Array
    centres: Floats
    boxes: Floats
    owners: Ints
    cells: Floats
    states: Ints


@by_address
class _Bounded(NamedTuple):
    """A program with its values."""

    program: ScalarProgram
    forms: FeatureForms


@kernel
def _narrow(entry: Any, thresholds: Floats, cell: Cell, band: float) -> None:
    """Drop the levels that an open feature cannot have in this cell."""
    lower, upper = span(entry, cell)
    low, high = entry.least, entry.most
    while low < high:
        k = (low + high) // 2
        low, high = (k + 1, high) if thresholds[k] < lower - band else (low, k)
    entry.least, high = low, entry.most
    while low < high:
        k = (low + high) // 2
        low, high = (low, k) if thresholds[k] > upper + band else (k + 1, high)
    entry.most = low


@kernel
def _cut(search: _Search, source: int, target: int, a0: float, a1: float, b: float) -> None:
    """Write the part of a polygon where a·u ≤ b, or a little more (Sutherland and Hodgman)."""
    old, new, count, size = (
        search.polygons[source],
        search.polygons[target],
        search.sizes[source],
        0,
    )
    b += PAD * (abs(a0) + abs(a1))
    if not math.isfinite(b) or 2 * count > len(new):
        a0 = a1 = b = 0.0
    for k in range(count):
        j = k - 1 if k else count - 1
        before, here = a0 * old[j, 0] + a1 * old[j, 1] - b, a0 * old[k, 0] + a1 * old[k, 1] - b
        if (before > 0) != (here > 0):
            share = before / (before - here)
            new[size, 0] = old[j, 0] + share * (old[k, 0] - old[j, 0])
            new[size, 1] = old[j, 1] + share * (old[k, 1] - old[j, 1])
            size += 1
        if here <= 0:
            new[size, 0], new[size, 1] = old[k, 0], old[k, 1]
            size += 1
    search.sizes[target] = size


@kernel
def _start_polygon(search: _Search, cell: Cell) -> None:
    """Make polygon 0 the part of the cell that meets the input constraints."""
    spare, square = len(search.sizes) - 1, search.polygons[0]
    for k in range(4):
        square[k, 0] = (1 + PAD) * (1.0 if k in (1, 2) else -1.0)
        square[k, 1] = (1 + PAD) * (1.0 if k >= 2 else -1.0)
    search.sizes[0] = 4
    for k in range(len(search.limits)):
        a0, a1, b = search.limits[k, 0], search.limits[k, 1], search.limits[k, 2]
        rounding = 8 * UNIT * (abs(b) + abs(a0 * cell[0]) + abs(a1 * cell[1]))
        room = b - a0 * cell[0] - a1 * cell[1] + rounding
        _cut(search, 0, spare, a0 * cell[2], a1 * cell[3], room)
        _cut(search, spare, 0, 0.0, 0.0, 0.0)


@kernel
def _emit(search: _Search, depth: int, cell: Cell) -> None:
    """Record the current vector, with the middle and the extent of its polygon."""
    row, polygon, count = search.counts[_ROWS], search.polygons[depth], search.sizes[depth]
    vector, current = search.levels[row], search.current
    for j in range(len(current)):
        vector[j] = current[j]
    for d in range(PARAMETERS):
        least, most, total = math.inf, -math.inf, 0.0
        for k in range(count):
            least, most = min(least, polygon[k, d]), max(most, polygon[k, d])
            total += polygon[k, d]
        search.centres[row, d] = cell[d] + cell[d + 2] * total / count
        search.boxes[row, d, 0] = np.nextafter(cell[d] + cell[d + 2] * (least - PAD), -math.inf)
        search.boxes[row, d, 1] = np.nextafter(cell[d] + cell[d + 2] * (most + PAD), math.inf)
    search.owners[row], search.counts[_ROWS] = search.counts[_LEAVES], row + 1


@kernel
def _list_vectors(search: _Search, entries: Array, cell: Cell, band: float) -> bool:
    """Record every choice of levels for the open features that some point of the cell allows.

    Returns:
        False, with nothing recorded, if there are too many.
    """
    first_row, spare, depth, is_new = search.counts[_ROWS], len(search.sizes) - 1, 0, True
    while depth >= 0:
        if depth == len(entries):
            if search.counts[_ROWS] == len(search.owners):
                search.counts[_ROWS] = first_row
                return False
            _emit(search, depth, cell)
            depth, is_new = depth - 1, False
            continue
        entry = entries[depth]
        level = entry.least if is_new else np.int64(search.current[entry.feature]) + 1
        if level > entry.most:
            depth, is_new = depth - 1, False
            continue
        search.current[entry.feature] = level
        a0, a1, centre = entry.slope0 * cell[2], entry.slope1 * cell[3], middle(entry, cell)
        radius = entry.error + band + 16 * UNIT * entry.size
        over = centre + radius - search.thresholds[level - 1] if level > entry.least else math.inf
        under = search.thresholds[level] - centre + radius if level < entry.most else math.inf
        _cut(search, depth, spare, -a0, -a1, over)
        _cut(search, spare, depth + 1, a0, a1, under)
        is_new = search.sizes[depth + 1] > 0
        depth += is_new
    return True


@kernel
def _open_features(
    variables: _Bounded, front: _Bounded, search: _Search, item: Any, cell: Cell, band: float
) -> tuple[int, int]:
    """Put a cell's open features after its parent's in the pool, and set the others' levels.

    Returns:
        Where they end in the pool, and how many values were bounded.
    """
    end, work, now, slots = item.last, 0, search.counts[_NOW], variables.program.features
    for d in range(PARAMETERS):
        bound(variables.program, variables.forms, slots[d], cell, now)
    x, y = variables.forms.values[slots[0]], variables.forms.values[slots[1]]
    box = enter(front.forms, x.lower, x.upper, y.lower, y.upper, item.settled)
    for k in range(item.first, item.last):
        search.pool[end] = search.pool[k]
        entry = search.pool[end]
        _narrow(entry, search.thresholds, cell, band)
        if entry.least < entry.most and not entry.is_final:
            slot = front.program.features[entry.feature]
            work += bound(front.program, front.forms, slot, box, now)
            substitute(entry, front.forms.values[slot], x, y, cell)
            _narrow(entry, search.thresholds, cell, band)
        search.current[entry.feature] = entry.least
        end += entry.least < entry.most
    return end, work + item.last - item.first


@kernel
def _choose(entries: Array, cell: Cell, depth: int, precision: Precision) -> int:
    """Mark the forms that are final, and return the parameter to halve, or −1 for none."""
    strips = separable = rough = 0
    for k in range(len(entries)):
        strips += entries[k].most - entries[k].least
    smear0 = smear1 = moves0 = moves1 = 0.0
    for k in range(len(entries)):
        entry = entries[k]
        move0, move1 = abs(entry.slope0) * cell[2], abs(entry.slope1) * cell[3]
        # The strip's share of the cell, times the others, is about how many vectors it adds.
        is_thin = entry.error * strips < precision.share * (move0 + move1)
        if is_thin or entry.error <= precision.tolerance or depth >= precision.depth:
            entry.is_final = 1
        if not entry.is_final:
            rough += 1
            smear0, smear1 = smear0 + entry.smear0 * cell[2], smear1 + entry.smear1 * cell[3]
        elif move0 + move1 > 2 * (entry.error + precision.band):
            separable += entry.most - entry.least
            moves0, moves1 = moves0 + move0, moves1 + move1
    if not rough and separable <= LEAF_STRIPS:
        return -1
    splits0, splits1 = cell[2] > 4 * UNIT * abs(cell[0]), cell[3] > 4 * UNIT * abs(cell[1])
    if not (splits0 and splits1):
        return 0 if splits0 else 1 if splits1 else -1
    if rough and not 0 < smear0 + smear1 < math.inf:
        return depth % 2
    return int(smear1 > smear0 if rough else moves1 > moves0)


@kernel
def _search(
    variables: _Bounded, front: _Bounded, search: _Search, precision: Precision, least: Floats
) -> None:
    """Go on with the waiting cells, depth first, until there are none or a batch is full.

    A cell in which a parameter's magnitude is under its `least` is deferred.
    """
    counts, work = search.counts, 0
    counts[_ROWS] = counts[_LEAVES] = 0
    while counts[_WAITING] and max(counts[_ROWS], counts[_LEAVES]) < BATCH and work < MAX_WORK:
        counts[_WAITING], counts[_NOW] = counts[_WAITING] - 1, counts[_NOW] + 1
        item = search.waiting[counts[_WAITING]]
        cell = enter(variables.forms, item.low0, item.high0, item.low1, item.high1, 0)
        _start_polygon(search, cell)
        state = COVERED
        if search.sizes[0]:
            end, spent = _open_features(variables, front, search, item, cell, precision.band)
            entries, work = search.pool[item.last : end], work + spent
            d = _choose(entries, cell, item.depth, precision)
            if d < 0:
                fits = len(entries) <= MAX_OPEN
                listed = fits and _list_vectors(search, entries, cell, precision.band)
                state = COVERED if listed else UNCOVERED
                work += 0 if listed or not fits else search.levels.size // 16
            elif item.depth == MAX_DEPTH or variables.forms.values[d].size < least[d]:
                state = DEFERRED
            else:
                item.first, item.last, item.settled = item.last, end, front.forms.trail[0]
                item.depth += 1
                search.waiting[counts[_WAITING] + 1] = item
                first = search.waiting[counts[_WAITING] + 1]
                if d:
                    first.high1 = item.low1 = cell[1]
                else:
                    first.high0 = item.low0 = cell[0]
                counts[_WAITING] += 2
                continue
        box = search.cells[counts[_LEAVES]]
        box[0, 0], box[0, 1], box[1, 0], box[1, 1] = item.low0, item.high0, item.low1, item.high1
        search.states[counts[_LEAVES]] = state
        counts[_LEAVES] += 1


class Enumerator:
    """Lists the code vectors of one front end on one set, in any box of the parameters.

    Args:
        programs: The result of `scalar_programs`.
        thresholds: The values at which the level rises, in order.
        limits: [constraints, 3]. A row (a₀, a₁, b) says that a·θ ≤ b in the set.
    """

    def __init__(
        self, programs: Sequence[ScalarProgram], thresholds: Floats, limits: Floats
    ) -> None:
        self._variables, self._front = (_Bounded(each, new_forms(each)) for each in programs)
        features = len(self._front.program.features)
        rows = max(min(MAX_ROWS, MAX_LEVELS // features), 2 * BATCH)
        self._search = _Search(
            thresholds=np.ascontiguousarray(thresholds),
            limits=np.ascontiguousarray(limits),
            counts=np.zeros(4, np.int64),
            waiting=np.empty(MAX_DEPTH + 2, WAITING),
            pool=np.empty(features * (MAX_DEPTH + 2), OPEN),
            current=np.empty(features, np.uint16),
            polygons=np.empty((MAX_OPEN + 2, 2 * MAX_OPEN, PARAMETERS)),
            sizes=np.empty(MAX_OPEN + 2, np.int64),
            levels=np.empty((rows, features), np.uint16),
            centres=np.empty((rows, PARAMETERS)),
            boxes=np.empty((rows, PARAMETERS, 2)),
            owners=np.empty(rows, np.int64),
            cells=np.empty((BATCH, PARAMETERS, 2)),
            states=np.empty(BATCH, np.int64),
        )
        self._unknown = np.zeros(features, OPEN)
        self._unknown["feature"], self._unknown["most"] = np.arange(features), len(thresholds)
        self._unknown["lower"] = -np.inf
        for name in ("upper", "error", "size"):
            self._unknown[name] = np.inf

    def vectors(self, box: Floats, precision: Precision) -> Iterator[Vectors]:
        """Yield batches of cells that together cover a box, [parameter, 2].

        A batch is valid until the next is asked for, and may be empty. One enumerator serves one
        such iterator at a time.
        """
        search, roots, features = self._search, [box], len(self._unknown)
        while roots:
            root = roots.pop()
            search.pool[:features], search.counts[_WAITING] = self._unknown, 1
            least = np.abs(root).max(axis=1) / MAX_SHRINKAGE
            search.waiting[0] = (*root.ravel(), 0, features, 0, 0)
            while search.counts[_WAITING]:
                _search(self._variables, self._front, search, precision, least)
                rows, leaves = search.counts[[_ROWS, _LEAVES]]
                cells, states = search.cells[:leaves], search.states[:leaves]
                roots += list(cells[states == DEFERRED])
                kept = states != DEFERRED
                yield Vectors(
                    search.levels[:rows],
                    search.centres[:rows],
                    search.boxes[:rows],
                    (np.cumsum(kept) - 1)[search.owners[:rows]],
                    cells[kept],
                    states[kept] == COVERED,
                )

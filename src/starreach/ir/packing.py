"""Lays a program out as the flat tables of `packed`.

Packing also works out what the abstract domains need to know ahead: how long each value lives,
which values are read more than once, and where each time step starts.
"""

from bisect import bisect_left, insort
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats, Ints
from starreach.ir.nodes import Unary, Vector
from starreach.ir.ops import Affine, Load, Program
from starreach.ir.packed import OP, SLOT, TERM, OpKind, Packed
from starreach.relaxations.functions import Fn


class _WeightPool:
    """Arrays laid end to end, each once, after one zero."""

    def __init__(self) -> None:
        self._parts: list[Floats] = [np.zeros(1)]
        self._starts: dict[int, int] = {}
        self._size = 1

    def place(self, weight: Floats) -> int:
        """Add the array if it is new, and return where it starts."""
        start = self._starts.setdefault(id(weight), self._size)
        if start == self._size:
            self._parts.append(weight)
            self._size += weight.size
        return start

    def joined(self) -> tuple[Floats, Floats]:
        """Return all the arrays, and the same with each one transposed in its place."""
        plain = np.concatenate(self._parts, axis=None)
        transposed = plain.copy()
        for start, part in zip(self._starts.values(), self._parts[1:], strict=True):
            if part.ndim == 2:
                clock.check()
                transposed[start : start + part.size].reshape(part.T.shape)[:] = part.T
        return plain, transposed

    def signed(self, plain: Floats, starts: Ints) -> Array:
        """Tell for the arrays that start here whether they have a negative entry."""
        every = np.array([0, *self._starts.values()])
        return np.asarray(np.minimum.reduceat(plain, every)[np.searchsorted(every, starts)] < 0)


class _FreeRows:
    """Runs of unused rows, which never touch. A request takes the shortest that is long enough."""

    def __init__(self, count: int) -> None:
        self._runs = [(count, 0)]  # length and start, sorted
        self._ends, self._starts = {0: count}, {count: 0}

    def _remove(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end], self._runs[bisect_left(self._runs, (end - start, start))]
        return end

    def take(self, size: int) -> int:
        _, start = self._runs[bisect_left(self._runs, (size, 0))]
        if (end := self._remove(start)) > start + size:
            self.give(start + size, end)
        return start

    def give(self, start: int, end: int) -> None:
        if end in self._ends:
            end = self._remove(end)
        if start in self._starts:
            self._remove(start := self._starts[start])
        self._ends[start], self._starts[end] = end, start
        insort(self._runs, (end - start, start))


@lru_cache(4)  # The programs of one sweep differ only in their coefficients.
def _first_rows(sizes: tuple[int, ...], last_uses: tuple[int, ...]) -> list[int]:
    """Allocate rows to each operation, as registers are: they are used again after its last reader.

    An operation's rows are adjacent. DeepPoly keeps its coefficients in these rows.
    """
    # Twice the rows, so that the untouched ones are always the longest run.
    free, homes = _FreeRows(2 * sum(sizes)), []
    dying = np.argsort(last_uses, stable=True)[::-1].tolist()
    for i, size in enumerate(sizes):
        homes.append(free.take(size))
        while dying and last_uses[dead := dying[-1]] == i:
            free.give(homes[dead], homes[dead] + sizes[dying.pop()])
    return homes


def _set_floors(ops: Array, slots: Array, used: Ints, readers: Ints) -> None:
    """Give each affine result whose one reader is a ReLU or a clip that reader's lower limit."""
    relu = (ops["function"] == Fn.LEAKY_RELU) & (ops["p"] == 0)
    floors = np.where(
        (ops["kind"] == OpKind.ELEMENTWISE) & (relu | (ops["function"] == Fn.CLIP)),
        ops["p"],
        -np.inf,
    )
    slots["floor"] = -np.inf
    slots["floor"][used] = floors[readers]
    summed = np.repeat(ops["kind"] == OpKind.AFFINE, ops["size"])
    slots["floor"][(slots["shared"] != 0) | ~summed] = -np.inf


def _pack(program: Program) -> Packed:
    weights = _WeightPool()
    rows: list[tuple[int, int, int, bool, int, float, float]] = []
    terms: list[tuple[int, int, int, bool]] = []
    operands: list[Ints] = []
    spread: list[Ints] = []  # operands of a matrix, each of which reaches several results
    affine: list[Affine] = []
    vectors: list[tuple[int, int, bool, bool, int]] = []
    at = gradients = 0
    for op in program.ops:
        clock.check()
        first_read, first_term = at, len(terms)
        dense, function, p, q = False, 0, 0.0, 0.0
        if isinstance(op, Affine):
            kind = OpKind.AFFINE
            affine.append(op)
            for weight, x in op.terms:
                matrix = weight.ndim == 2
                terms.append((at, len(x) if matrix else 0, weights.place(weight), False))
                operands.append(x)
                at += len(x)
                dense |= matrix
                if matrix and len(weight) > 1:
                    spread.append(x)
        else:
            x = op.positions if isinstance(op, Load) else op.x.ravel()
            if isinstance(op, Load):
                kind = OpKind.LOAD
            elif isinstance(op, Vector):
                kind, dense, balls = OpKind.VECTOR, True, op.function.has_shapes
                (height, width), k = op.shape, op.x.shape[-1]
                vectors.append((height, op.columns, balls, op.function.has_budget, gradients))
                gradients += height * (width * k + k * bool(op.columns) + width**2 * balls)
                # A ball takes in the errors of its own row's operands.
                spread.append(op.right.ravel() if balls else x)
            else:
                kind, function = OpKind.ELEMENTWISE, int(op.function)
                if isinstance(op, Unary):
                    p, q = op.p, op.q
            operands.append(x)
            at += len(x)
        rows.append((kind, at - first_read, len(terms) - first_term, dense, function, p, q))

    ops = np.zeros(len(rows), OP)
    names = ("kind", "read_count", "term_count", "dense", "function", "p", "q")
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        ops[name] = column
    ops["first"], ops["size"] = program.first[:-1], np.diff(program.first)
    elements = np.where(ops["kind"] == OpKind.ELEMENTWISE, ops["size"], 0)
    for name, counts in (
        ("reads", ops["read_count"]),
        ("terms", ops["term_count"]),
        ("elements", elements),
    ):
        ops[name] = np.cumsum(counts) - counts
    loads = ops["kind"] == OpKind.LOAD
    for k, name in enumerate(("rows", "columns", "balls", "budget", "linear")):
        ops[name][ops["kind"] == OpKind.VECTOR] = [vector[k] for vector in vectors]

    slots = np.zeros(program.first[-1], SLOT)
    owner = slots["owner"] = np.repeat(np.arange(len(ops)), ops["size"])
    if affine:
        ops["whole"][ops["kind"] == OpKind.AFFINE] = [op.whole for op in affine]
        biased = np.repeat(ops["kind"] == OpKind.AFFINE, ops["size"])
        slots["bias"][biased] = np.concatenate([op.bias for op in affine])
        slots["bias_size"][biased] = np.concatenate([op.bias_size for op in affine])
    flat = np.concatenate([np.empty(0, np.int64), *operands])
    used = flat[np.repeat(~loads, ops["read_count"])]
    readers = np.repeat(np.flatnonzero(~loads), ops["read_count"][~loads])
    outputs = np.ascontiguousarray(program.outputs.ravel())
    last_use = np.arange(len(ops))
    np.maximum.at(last_use, owner[used], readers)
    ops["last_read"] = last_use
    last_use[owner[outputs]] = len(ops)
    ops["last_use"] = last_use
    # A time step starts where new inputs are loaded, or are made from the parameters.
    enters = loads.copy()
    enters[readers[owner[used] < program.parameter_ops]] = True
    ops["step"] = np.cumsum(enters & ~np.r_[False, enters[:-1]])
    if program.slack is not None:
        slots["slack"] = program.slack
    uses = np.concatenate([used, outputs, *spread])
    slots["shared"] = np.bincount(uses, minlength=len(slots)) > 1
    _set_floors(ops, slots, used, readers)

    plain, transposed = weights.joined()
    table = np.array(terms, TERM)
    table["signed"] = weights.signed(plain, table["weights"])
    work = ops["size"] * np.where(ops["dense"], ops["read_count"], 4)
    first_rows = _first_rows(tuple(ops["size"].tolist()), tuple(last_use.tolist()))
    return Packed(
        ops=ops,
        terms=table,
        slots=slots,
        reads=flat,
        weights=plain,
        transposed=transposed,
        outputs=outputs,
        work=np.r_[0, np.cumsum(work)],
        homes=np.repeat(first_rows - ops["first"], ops["size"]) + np.arange(len(slots)),
        elementwise_count=int(elements.sum()),
        gradient_size=gradients,
        widest=int(max(ops["size"].max(), ops["read_count"].max())),
    )


_packed: WeakKeyDictionary[Program, Packed] = WeakKeyDictionary()


def pack(program: Program) -> Packed:
    """Return a program's tables. They are made once, and live as long as the program."""
    if program not in _packed:
        with clock.paused():
            _packed[program] = _pack(program)
    return _packed[program]

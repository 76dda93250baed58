"""From a program to the flat tables of `packed`."""

from bisect import bisect
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats, Ints
from starreach.graph.nodes import Unary
from starreach.graph.ops import Affine, Energy, Load, Program
from starreach.graph.packed import OP, SLOT, TERM, Kind, Packed
from starreach.relaxations.strips import code


class _Weights:
    """Arrays laid end to end, each once, after one zero."""

    def __init__(self) -> None:
        self._parts: list[Floats] = [np.zeros(1)]
        self._starts: dict[int, int] = {}
        self._size = 1

    def place(self, weight: Floats) -> int:
        """Where the array starts."""
        start = self._starts.setdefault(id(weight), self._size)
        if start == self._size:
            self._parts.append(weight)
            self._size += weight.size
        return start

    def joined(self) -> tuple[Floats, Floats]:
        """All the arrays, and the same with each one transposed in its place."""
        plain = np.concatenate(self._parts, axis=None)
        transposed = plain.copy()
        for start, part in zip(self._starts.values(), self._parts[1:], strict=True):
            if part.ndim == 2:
                clock.check()
                transposed[start : start + part.size].reshape(part.T.shape)[:] = part.T
        return plain, transposed

    def signed(self, plain: Floats, starts: Ints) -> Array:
        """Whether the arrays that start here have a negative entry."""
        every = np.array([0, *self._starts.values()])
        return np.asarray(np.minimum.reduceat(plain, every)[np.searchsorted(every, starts)] < 0)


def _homes(ops: Array) -> Ints:
    """First fit, keeping each operation's rows together."""
    sizes, first = ops["size"].tolist(), ops["first"]
    # Free rows, as sorted runs that never touch. The last one cannot run out.
    starts, ends = [0], [sum(sizes) + 1]
    freed: list[list[int]] = [[] for _ in range(len(ops) + 1)]
    homes: list[int] = []
    for i, last_use in enumerate(ops["last_use"].tolist()):
        k = 0
        while ends[k] - starts[k] < sizes[i]:
            k += 1
        homes.append(starts[k])
        starts[k] += sizes[i]
        if starts[k] == ends[k]:
            del starts[k], ends[k]
        freed[last_use].append(i)
        for dead in freed[i]:
            start, end = homes[dead], homes[dead] + sizes[dead]
            k = bisect(starts, start)
            if starts[k] == end:
                del starts[k]
                end = ends.pop(k)
            if k and ends[k - 1] == start:
                ends[k - 1] = end
            else:
                starts.insert(k, start)
                ends.insert(k, end)
    return np.asarray(np.repeat(homes - first, sizes) + np.arange(sum(sizes)))


def _pack(program: Program) -> Packed:
    weights = _Weights()
    rows: list[tuple[int, int, int, bool, int, float, float]] = []
    terms: list[tuple[int, int, int, bool]] = []
    operands: list[Ints] = []
    spread: list[Ints] = []  # operands of a matrix, each of which reaches several results
    affine: list[Affine] = []
    at = gradients = 0
    for op in program.ops:
        clock.check()
        first_read, first_term = at, len(terms)
        dense, function, p, q = False, 0, 0.0, 0.0
        if isinstance(op, Affine):
            kind = Kind.AFFINE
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
                kind = Kind.LOAD
            elif isinstance(op, Energy):
                kind, dense = Kind.ENERGY, True
                terms.append((at, len(x), gradients, True))
                gradients += op.size * len(x)
            else:
                kind, function = Kind.CURVE, code(op.function)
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
    curves = np.where(ops["kind"] == Kind.CURVE, ops["size"], 0)
    for name, counts in (
        ("reads", ops["read_count"]),
        ("terms", ops["term_count"]),
        ("curves", curves),
    ):
        ops[name] = np.cumsum(counts) - counts
    # A time step starts where new inputs are loaded.
    loads = ops["kind"] == Kind.LOAD
    ops["step"] = np.cumsum(loads & ~np.r_[False, loads[:-1]])

    slots = np.zeros(program.first[-1], SLOT)
    owner = slots["owner"] = np.repeat(np.arange(len(ops)), ops["size"])
    if affine:
        biased = np.repeat(ops["kind"] == Kind.AFFINE, ops["size"])
        slots["bias"][biased] = np.concatenate([op.bias for op in affine])
        slots["bias_size"][biased] = np.concatenate([op.bias_size for op in affine])
    flat = np.concatenate([np.empty(0, np.int64), *operands])
    used = flat[np.repeat(~loads, ops["read_count"])]
    readers = np.repeat(np.flatnonzero(~loads), ops["read_count"][~loads])
    outputs = np.ascontiguousarray(program.outputs.ravel())
    last_use = np.arange(len(ops))
    np.maximum.at(last_use, owner[used], readers)
    last_use[owner[outputs]] = len(ops)
    ops["last_use"] = last_use
    uses = np.concatenate([used, outputs, *spread])
    slots["shared"] = np.bincount(uses, minlength=len(slots)) > 1

    plain, transposed = weights.joined()
    table = np.array(terms, TERM)
    stored = np.repeat(ops["kind"] == Kind.AFFINE, ops["term_count"])
    table["signed"][stored] = weights.signed(plain, table["weights"][stored])
    work = ops["size"] * np.where(ops["dense"], ops["read_count"], 4)
    return Packed(
        ops=ops,
        terms=table,
        slots=slots,
        reads=flat,
        weights=plain,
        transposed=transposed,
        outputs=outputs,
        work=np.r_[0, np.cumsum(work)],
        homes=_homes(ops),
        curve_count=int(curves.sum()),
        gradient_size=gradients,
        widest=int(max(ops["size"].max(), ops["read_count"].max())),
    )


_packed: WeakKeyDictionary[Program, Packed] = WeakKeyDictionary()


def pack(program: Program) -> Packed:
    if program not in _packed:
        with clock.paused():
            _packed[program] = _pack(program)
    return _packed[program]

"""A program as flat tables, which compiled kernels can read."""

from bisect import insort
from enum import IntEnum
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats, Ints
from starreach.graph.nodes import Binary, Unary
from starreach.graph.ops import Affine, Energy, Load, Program, reads
from starreach.relaxations.strips import code


class Kind(IntEnum):
    LOAD = 0
    AFFINE = 1
    ENERGY = 2
    CURVE = 3  # a function of one or two variables, element by element


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    return np.dtype([(n, np.int64) for n in integers.split()] + [(n, "f8") for n in floats.split()])


#: `reads`, `terms` and `curves` are where the operation's rows start in those tables. An ENERGY
#: has one term, whose weights are the gradient that each pass works out.
OP = _record(
    "kind first size reads read_count terms term_count dense last_use function curves step", "p q"
)
#: `width` is 0 for a diagonal. `signed` is 0 if no weight is negative.
TERM = _record("reads width weights signed")
#: A `shared` value reaches several others, so its error is worth a variable.
SLOT = _record("owner shared", "bias bias_size")


class Packed(NamedTuple):
    ops: Array
    terms: Array
    slots: Array
    reads: Ints  # operand slots; for a LOAD, positions in the input
    weights: Floats
    transposed: Floats  # the same, with each matrix transposed in its place
    outputs: Ints
    work: Ints  # multiplications, for one column, in the operations before each
    homes: Ints  # for each slot, a row that no other uses while it is alive
    curve_count: int
    gradient_size: int
    widest: int  # the most results, or operands, of one operation


class _Weights:
    """Arrays laid end to end, each once."""

    def __init__(self) -> None:
        self.parts: list[Floats] = [np.zeros(1)]
        self._found: dict[int, tuple[int, bool]] = {}
        self._size = 1

    def place(self, weight: Floats) -> tuple[int, bool]:
        """Where the array starts, and whether it has a negative entry."""
        if id(weight) not in self._found:
            self._found[id(weight)] = self._size, bool(weight.min() < 0)
            self.parts.append(weight)
            self._size += weight.size
        return self._found[id(weight)]


def _homes(ops: Array) -> Ints:
    """First fit, keeping each operation's rows together."""
    taken: list[tuple[int, int, int]] = []  # start, end and last use, by start
    starts = []
    for i, (size, last_use) in enumerate(ops[["size", "last_use"]].tolist()):
        taken, at = [block for block in taken if block[2] >= i], 0
        for start, end, _ in taken:
            if start - at >= size:
                break
            at = end
        insort(taken, (at, at + size, last_use))
        starts.append(at)
    return np.asarray(np.repeat(starts - ops["first"], ops["size"]) + np.arange(ops["size"].sum()))


def _pack(program: Program) -> Packed:
    first, weights = program.first.tolist(), _Weights()
    slots = np.zeros(first[-1], SLOT)
    slots["owner"] = np.repeat(np.arange(len(program.ops)), np.diff(first))
    rows, operands, spread = [], [], [np.empty(0, np.int64)]
    terms: list[tuple[int, int, int, bool]] = []
    at = curves = gradients = 0
    for i, op in enumerate(program.ops):
        x = op.positions if isinstance(op, Load) else reads(op)
        kind, function, p, q = Kind.LOAD, 0, 0.0, 0.0
        first_term, first_curve = len(terms), curves
        if isinstance(op, Affine):
            kind, term_at = Kind.AFFINE, at
            slots["bias"][first[i] : first[i + 1]] = op.bias
            slots["bias_size"][first[i] : first[i + 1]] = op.bias_size
            for weight, operand in op.terms:
                width = len(operand) if weight.ndim == 2 else 0
                terms.append((term_at, width, *weights.place(weight)))
                term_at += len(operand)
                spread += [operand] * (width > 0 and op.size > 1)
        elif isinstance(op, Energy):
            kind = Kind.ENERGY
            terms.append((at, len(x), gradients, True))
            gradients += op.size * len(x)
        elif isinstance(op, Unary | Binary):
            kind, function, curves = Kind.CURVE, code(op.function), curves + op.size
            p, q = (op.p, op.q) if isinstance(op, Unary) else (p, q)
        dense = any(width for _, width, _, _ in terms[first_term:])
        counts = at, len(x), first_term, len(terms) - first_term, dense
        rows.append((kind, first[i], op.size, *counts, i, function, first_curve, 0, p, q))
        operands.append(x)
        at += len(x)
    ops, flat = np.array(rows, OP), np.concatenate(operands)
    # A time step starts where new inputs are loaded.
    loads = ops["kind"] == Kind.LOAD
    ops["step"] = np.cumsum(loads & ~np.r_[False, loads[:-1]])
    reader = np.repeat(np.arange(len(ops)), ops["read_count"])
    is_slot = ops["kind"][reader] != Kind.LOAD
    outputs = np.ascontiguousarray(program.outputs.ravel())
    np.maximum.at(ops["last_use"], slots["owner"][flat[is_slot]], reader[is_slot])
    ops["last_use"][slots["owner"][outputs]] = len(ops)
    uses = np.concatenate([flat[is_slot], outputs, *spread])
    slots["shared"] = np.bincount(uses, minlength=len(slots)) > 1
    work = np.r_[0, np.cumsum(ops["size"] * np.where(ops["dense"], ops["read_count"], 4))]
    return Packed(
        ops,
        np.array(terms, TERM),
        slots,
        flat,
        np.concatenate([part.ravel() for part in weights.parts]),
        np.concatenate([part.T.ravel() for part in weights.parts]),
        outputs,
        work,
        _homes(ops),
        curves,
        gradients,
        int(max(ops["size"].max(), ops["read_count"].max())),
    )


_packed: WeakKeyDictionary[Program, Packed] = WeakKeyDictionary()


def pack(program: Program) -> Packed:
    if program not in _packed:
        with clock.paused():
            _packed[program] = _pack(program)
    return _packed[program]

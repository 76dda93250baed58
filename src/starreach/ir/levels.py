"""Fusion of a frame's spectrum with the logarithms or roots that follow it.

This optional pass runs on a lowered program, and suits noise on each value. With a few parameters,
`engines.parameterisation` does better on the separate operations.
"""

import hashlib
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache

from starreach.base import clock
from starreach.base.arrays import Bools, Ints
from starreach.ir.bands import MAX_FRAME, MAX_GROWTH, MAX_KNOWN
from starreach.ir.nodes import Binary, Unary, Vector
from starreach.ir.ops import Affine, Energy, Op, Program, reads
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.norms import diagonal_majorant
from starreach.relaxations.vectors.energy import Bands
from starreach.relaxations.vectors.levels import Levels

#: What an `Affine` allows for its coefficients and biases, and a few more for squares and a sum.
SPARE_ROUNDINGS = 136
#: Fewer bins have too little to share.
FEWEST_BINS = 4

_programs: WeakKeyDictionary[Program, Program | None] = WeakKeyDictionary()
_spectra: LRUCache[bytes, Bands] = LRUCache(MAX_KNOWN)


class _Finder:
    """Matches the patterns that end at one operation of a program."""

    def __init__(self, program: Program) -> None:
        self._ops, self._first = program.ops, program.first
        sizes = np.diff(program.first)
        self.owner = np.repeat(np.arange(len(sizes)), sizes)
        #: The slots that are inputs or constants, of which a box loses nothing.
        self._plain: Bools = np.repeat([not len(reads(op)) for op in program.ops], sizes)
        self._digests: dict[int, bytes] = {}

    def _whole(self, x: Ints) -> Op | None:
        """Return the operation whose results are just these slots, in order, if there is one."""
        i = self.owner[x[0]]
        own = np.arange(self._first[i], self._first[i + 1])
        return self._ops[i] if np.array_equal(x, own) else None

    def _energies(self, op: Unary) -> Vector | None:
        """Match the log or root of band energies, which may get a floor and then a clamp."""
        inner, added, clamp = self._whole(op.x), np.zeros(1), 0.0
        if isinstance(inner, Unary) and inner.function is Fn.CLIP and inner.q == np.inf:
            clamp = max(float(inner.p), 0.0)
            inner = self._whole(inner.x)
        if isinstance(inner, Affine) and len(inner.terms) == 1 and not inner.whole:
            ((weight, x),) = inner.terms
            if weight.ndim == 1 and (weight == 1).all() and (inner.bias == inner.bias_size).all():
                added = inner.bias
                inner = self._whole(x)
        if not isinstance(inner, Energy):
            return None
        return Vector(Levels(inner.bands, op.function is Fn.LOG, added, clamp), inner.x)

    def _magnitudes(self, op: Binary) -> Vector | None:
        """Match √(x² + y²), where all x and y come from one matrix product with the inputs."""
        source = self._ops[i := self.owner[op.x[0, 0]]]
        if not isinstance(source, Affine) or len(source.terms) != 1 or op.size < FEWEST_BINS:
            return None
        ((weight, x),), rows = source.terms, op.x.ravel() - self._first[i]
        if (self.owner[op.x] != i).any() or weight.ndim != 2 or len(x) > MAX_FRAME:
            return None
        if not self._plain[x].all():
            return None
        if id(weight) not in self._digests:
            self._digests[id(weight)] = hashlib.sha256(weight.tobytes()).digest()
        parts = np.array([*weight.shape, source.whole]), rows, source.bias, source.bias_size
        key = self._digests[id(weight)] + b"".join(part.tobytes() for part in parts)
        if key not in _spectra:
            _spectra[key] = _bins(source, rows)
        bands = _spectra[key]
        return Vector(Levels(bands, False), x) if bands.map_growth < MAX_GROWTH else None

    def fused(self, op: Op) -> Op:
        if isinstance(op, Unary) and op.function in (Fn.LOG, Fn.SQRT) and not op.p:
            return self._energies(op) or op
        if isinstance(op, Binary) and op.function is Fn2.HYPOT:
            return self._magnitudes(op) or op
        return op


@np.errstate(all="ignore")
def _bins(source: Affine, rows: Ints) -> Bands:
    """Make a band of each bin. The first half of `rows` are the real parts, the rest imaginary."""
    matrix, count = source.terms[0][0][rows], len(rows) // 2
    sizes, offset_size = np.abs(matrix), source.bias_size[rows]
    return Bands(
        matrix=matrix,
        offset=source.bias[rows],
        gain=np.tile(np.eye(count), 2),
        majorant=np.array([diagonal_majorant(matrix[k::count]) for k in range(count)]),
        row_size=sizes.max(axis=1),
        offset_size=offset_size,
        roundings=matrix.shape[1] + source.whole + SPARE_ROUNDINGS,
        map_growth=max(float((sizes.sum(axis=1) + offset_size).max()), 1.0),
        gain_growth=2.0,
    )


def _rewritten(program: Program) -> Program | None:
    kinds = (Fn.LOG, Fn.SQRT, Fn2.HYPOT)
    if not any(isinstance(op, Unary | Binary) and op.function in kinds for op in program.ops):
        return None
    finder = _Finder(program)
    ops = [finder.fused(op) for op in program.ops]
    if all(new is old for new, old in zip(ops, program.ops, strict=True)):
        return None
    return program.rewritten(ops)


def with_levels(program: Program) -> Program:
    """Return a program from `lower` with each frame's levels as one operation. It is cached."""
    if program not in _programs:
        with clock.paused():
            _programs[program] = _rewritten(program)
    return _programs[program] or program

"""Values and gradients of a program at a batch of points, in float64. Nothing here is a proof."""

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.jit import kernel
from starreach.graph.lowering import lower
from starreach.graph.matrices import apply_terms
from starreach.graph.nodes import Graph
from starreach.graph.packed import Kind, Packed
from starreach.graph.packing import pack
from starreach.relaxations.curves import slope, value
from starreach.relaxations.functions import Fn2
from starreach.relaxations.products import left, right
from starreach.relaxations.strips import TWO


@kernel
def _forward(program: Packed, x: Floats, values: Floats, slopes: Floats, rows: Ints) -> None:
    reads, q = program.reads, values.shape[1]
    for i in range(len(program.ops)):
        op = program.ops[i]
        f = op.function
        for r in range(op.size):
            slot, at = op.first + r, op.reads + r
            if op.kind != Kind.CURVE:
                for k in range(q):
                    start = x[reads[at], k] if op.kind == Kind.LOAD else program.slots[slot].bias
                    values[slot, k] = start
                continue
            for k in range(q):
                u, v = values[reads[at], k], values[reads[at + op.size * (f >= TWO)], k]
                if f < TWO:
                    y, a, b = value(f, u, op.p, op.q), slope(f, u, u > 0, op.p, op.q), 0.0
                elif f == TWO + Fn2.MAXIMUM:
                    y, a, b = max(u, v), 1.0 * (u > v), 1.0 * (u <= v)
                else:
                    s, t = left(f - TWO, u), right(f - TWO, v)
                    y, a, b = s * t, t if f == TWO + Fn2.PRODUCT else s * (1 - s) * t, s
                    if f == TWO + Fn2.GATE_TANH:
                        b *= 1 - t * t
                values[slot, k], slopes[op.curves + r, 0, k], slopes[op.curves + r, 1, k] = y, a, b
        if op.kind == Kind.AFFINE:
            apply_terms(program, i, program.weights, values, rows, False)


@kernel
def _backward(program: Packed, slopes: Floats, adjoints: Floats, rows: Ints, out: Floats) -> None:
    reads, q = program.reads, adjoints.shape[1]
    for i in range(len(program.ops) - 1, -1, -1):
        op = program.ops[i]
        if op.kind == Kind.AFFINE:
            apply_terms(program, i, program.weights, adjoints, rows, True)
        for r in range(op.size if op.kind != Kind.AFFINE else 0):
            for side in range(op.read_count // op.size):
                x = reads[op.reads + side * op.size + r]
                for k in range(q):
                    if op.kind == Kind.LOAD:
                        out[x, k] = adjoints[op.first + r, k]
                    else:
                        adjoints[x, k] += slopes[op.curves + r, side, k] * adjoints[op.first + r, k]


class Evaluator:
    """Runs a graph on `batch` flat inputs, which are the columns of a matrix."""

    def __init__(self, graph: Graph, batch: int, *, logits: bool = True) -> None:
        packed = pack(lower(graph, logits=logits))
        if packed.gradient_size:  # band energies are for bounds; here squares are simpler
            packed = pack(lower(graph, logits=logits, bands=False))
        self._packed, self._inputs = packed, graph.input_size
        self._rows = np.arange(len(packed.slots))
        self._values = np.empty((len(packed.slots), batch))
        self._slopes = np.empty((packed.curve_count, 2, batch))

    def outputs(self, x: Floats) -> Floats:
        _forward(self._packed, np.ascontiguousarray(x), self._values, self._slopes, self._rows)
        return self._values[self._packed.outputs]

    def gradients(self, weights: Floats) -> Floats:
        """The gradient of weights[:, k] @ outputs[:, k] for each k, at the last points run."""
        adjoints, out = self._values, np.zeros((self._inputs, weights.shape[1]))
        adjoints[:] = 0.0
        np.add.at(adjoints, self._packed.outputs, weights)
        _backward(self._packed, self._slopes, adjoints, self._rows, out)
        return out

"""How much a runtime's optimiser can change the size of a product's partial results.

onnxruntime moves constant scales from either side of a matrix product to its end, and folds a scale
that follows a convolution into the weights. The result is the same up to rounding, but the partial
results have other sizes, so they can underflow or overflow where those of the file do not. A
float32 proof covers that by narrowing float32's range at both ends by one factor, which this
analysis finds. docs/rounding.md has the derivation.
"""

from dataclasses import replace

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.ir.nodes import Binary, Graph, Linear, Sum, Unary, Vector
from starreach.ir.ops import Program
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.vectors.attention import MatrixProduct

#: Float32's normal numbers lie between these, with room for the rounding of a folded weight.
LEAST_WEIGHT, LARGEST_WEIGHT = 2.0**-125, 3e38
#: These factors cover the underflow of products with folded weights, and of those weights.
FOR_PRODUCTS, FOR_WEIGHTS = 2.0**12, 2.0**58
#: Under this factor no value is in range.
OUT_OF_RANGE = 2.0**200
#: A constant may lie past the narrowed range, as a mask does. `FOR_WEIGHTS` covers it up to this.
LARGEST_CONSTANT = 2.0**60


class _Scales:
    """The analysis. A chain is a run of sums with one term each, which scale and shift a value."""

    def __init__(self, size: int) -> None:
        self.factor = 1.0
        #: For each slot, the product of max(s, 1/s) over the scales s of the chain that it ends.
        self._chain = np.ones(size)
        #: The same for the operands of the product that the chain starts from, or 0 without one.
        self._operands = np.zeros(size)
        #: The least nonzero weight and the largest, if any end of the chain is folded into one.
        self._least, self._largest = np.ones((2, size))
        #: The largest constant in each slot, as far back as the sums and matrices before it go.
        self._constant = np.zeros(size)
        #: Whether a slot is 0 in the model, like the error terms that `Builder.either` makes.
        self._is_error = np.zeros(size, np.bool_)
        self._ranges: dict[int, tuple[Floats, Floats]] = {}

    def _note(self, factor: float) -> None:
        self.factor = min(max(self.factor, factor), OUT_OF_RANGE)

    def step(self, node: Unary, own: slice) -> None:
        self._is_error[own] = self._is_error[node.x] & (node.p == 1)

    def elementwise_product(self, node: Binary, own: slice) -> None:
        if self._is_error[node.x].all(axis=1).any():
            self._is_error[own] = True
        else:
            self._product(own, *node.x)

    def matrix_product(self, node: Vector, own: slice) -> None:
        self._product(own, node.left, node.right)

    def _product(self, own: slice, *sides: Ints) -> None:
        self._operands[own] = factor = np.prod([self._chain[x].max(initial=1) for x in sides])
        self._note(float(factor))

    def linear(self, node: Linear, own: slice) -> None:
        self._product(own, node.x)
        if (key := id(node.weight)) not in self._ranges:
            self._ranges[key] = _extremes(node.weight)
        self._least[own], self._largest[own] = np.tile(self._ranges[key], len(node.x))
        self._constant[own] = self._constant[node.x].max(initial=0)
        if len(node.weight) == 1 and (node.weight == 1).all():  # A long dot product ends so.
            self._operands[own] = np.maximum(self._operands[own], self._operands[node.x].max())

    def sum(self, node: Sum, own: slice) -> None:
        self._operands[own] = self._operands[node.x].max(axis=0, initial=0)
        sizes, is_error = np.abs(node.scale), self._is_error[node.x]
        constants = (self._constant[node.x] * np.maximum(sizes, 1)).max(axis=0, initial=0)
        self._constant[own] = np.maximum(constants, np.abs(node.bias))
        if is_error.all() and not node.bias.any():
            self._is_error[own] = True
        elif len(node.x) and is_error[1:].all():  # An error term does not end a chain.
            self._scale(node.x[0], sizes[0], own)
        elif (sizes != 1).any():  # A depthwise convolution is written so.
            self._product(own, node.x)
            self._least[own], self._largest[own] = _extremes(node.scale.T)

    def _scale(self, x: Ints, sizes: Floats, own: slice) -> None:
        # Only a scalar is moved across a product, so one tiny gain among others counts for nothing.
        scale = float(sizes.max()) or 1.0
        self._chain[own] = np.minimum(self._chain[x] * max(scale, 1 / scale), OUT_OF_RANGE)
        self._note(float((self._chain[own] * self._operands[own]).max()))
        if self._operands[own][sizes != 1].any():
            self._note(FOR_PRODUCTS)
        self._least[own] = np.minimum(self._least[x], 1) * np.where(sizes > 0, sizes, 1.0)
        self._largest[own] = np.maximum(self._largest[x], 1) * sizes
        if (underflows := (self._least[own] < LEAST_WEIGHT) & (sizes != 1)).any():
            is_covered = self._constant[x[underflows]].max() <= LARGEST_CONSTANT
            self._note(FOR_WEIGHTS if is_covered else OUT_OF_RANGE)
        # A weight or a scale that is this large by itself, as a mask is, is stored and so finite.
        if (self._largest[own] > np.maximum(self._largest[x], sizes).clip(LARGEST_WEIGHT)).any():
            self._note(OUT_OF_RANGE)


def _extremes(weight: Floats) -> tuple[Floats, Floats]:
    """Return each row's least nonzero magnitude, or 1 if that is less, and its largest."""
    sizes = np.abs(weight)
    return sizes.min(axis=1, initial=1, where=sizes > 0), sizes.max(axis=1, initial=0)


def with_fused_scale(program: Program, graph: Graph) -> Program:
    """Return a graph's program with its `fused_scale`, as a float32 proof needs it."""
    if (key := ("fused scale", program)) not in graph.programs:
        scales = _Scales(graph.starts[-1])
        with np.errstate(all="ignore"):
            graph.traverse(
                {
                    Fn.STEP: scales.step,
                    Fn2.PRODUCT: scales.elementwise_product,
                    MatrixProduct: scales.matrix_product,
                    Linear: scales.linear,
                    Sum: scales.sum,
                    object: lambda *_: None,
                }
            )
        factor = max(scales.factor, FOR_WEIGHTS if graph.weights_move else 1.0)
        graph.programs[key] = program if factor == 1 else replace(program, fused_scale=factor)
    scaled: Program = graph.programs[key]
    return scaled

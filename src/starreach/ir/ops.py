"""The fused operations that engines run. `graph.lowering.lower` makes them from a graph.

A program numbers its slots afresh: operation i writes slots first[i] to first[i + 1] and reads only
earlier ones. Operations are about one time step wide and come in time order.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.ir.nodes import Binary, Unary, Vector
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.vectors import Primitive
from starreach.relaxations.vectors.energy import Bands


@dataclass(frozen=True, eq=False)
class Load:
    """out[i] = the flattened input at positions[i]."""

    positions: Ints

    @property
    def size(self) -> int:
        return len(self.positions)


@dataclass(frozen=True, eq=False)
class Affine:
    """out = bias + Σ weight @ slot[x] over the terms (weight, x). A 1-D weight is a diagonal.

    `bias_size` is the sum of the magnitudes of the biases that were merged into `bias`. `whole`
    is that of a `Sum`.
    """

    terms: tuple[tuple[Floats, Ints], ...]
    bias: Floats
    bias_size: Floats
    whole: int = 0

    @property
    def size(self) -> int:
        return len(self.bias)


@dataclass(frozen=True, eq=False)
class Energy(Vector):
    """The band energies of the one frame slot[x]."""

    function: Bands

    @property
    def bands(self) -> Bands:
        return self.function


Op = Load | Affine | Unary | Binary | Vector


def reads(op: Op) -> Ints:
    """Every slot that an operation reads, once for each use."""
    if isinstance(op, Load) or (isinstance(op, Affine) and not op.terms):
        return np.empty(0, np.int64)
    return np.concatenate([x for _, x in op.terms]) if isinstance(op, Affine) else op.x.ravel()


@dataclass(frozen=True, eq=False)
class Program:
    """Operations in order. `outputs` holds the slots of the result, in its own shape."""

    input_shape: tuple[int, ...]
    ops: tuple[Op, ...]
    sources: tuple[str, ...]
    first: Ints
    outputs: Ints
    #: How many operations at the start work on a set's parameters, which every step then reads.
    front: int = 0
    #: For each slot of an `Affine`: how far its true value may be from the formula's.
    slack: Floats | None = None

    @cached_property
    def is_fused(self) -> bool:
        """Whether it has a vector operation that has bounds, but no values."""
        return any(
            isinstance(op, Vector) and not isinstance(op.function, Primitive) for op in self.ops
        )

    def is_piecewise_linear(self, indices: Iterable[int] | None = None) -> bool:
        """Whether these operations, or all, are linear but for kinks."""
        return all(
            isinstance(op, Load | Affine)
            or (isinstance(op, Binary) and op.function is Fn2.MAXIMUM)
            or (isinstance(op, Unary) and op.function in (Fn.LEAKY_RELU, Fn.CLIP))
            for op in (self.ops if indices is None else map(self.ops.__getitem__, indices))
        )

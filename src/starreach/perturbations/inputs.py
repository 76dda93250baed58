"""A set of inputs as bounded parameters and a small graph in front of the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from starreach.base.arrays import Array, Floats
from starreach.ir.nodes import Graph
from starreach.sets.ball import Ball
from starreach.sets.box import Box


class Limits(NamedTuple):
    """The parameters θ with matrix @ θ ≤ bound."""

    matrix: Floats
    bound: Floats


@dataclass(frozen=True, eq=False)
class InputSet:
    """The inputs δ + Σⱼ front(θ)ⱼ · basis[j], for δ in `offset` and θ in `parameters`.

    `front` is the same for every sample, and `offset` and `basis` are the sample's data. With no
    parameters the set is the box `offset`.
    """

    #: In the input's shape: the part of the sample that no parameter moves, with any box noise.
    offset: Box
    parameters: Box = field(default_factory=lambda: Box(np.empty(0), np.empty(0)))
    #: [coefficients, *the input's shape].
    basis: Floats = field(default_factory=lambda: np.empty(0))
    #: From the parameters to the coefficients. None is the identity.
    front: Graph | None = None
    #: Each value of a true input is within this of the formula, whose data was rounded.
    error: Floats | float = 0.0
    limits: Limits | None = None
    #: Groups of parameters whose squares sum to at most 1, such as a sine's and a cosine's.
    balls: tuple[tuple[int, ...], ...] = ()
    #: Where `offset` only encloses the noise: from (θ, δ) to a nearby input that is in the set.
    realise: Callable[[Floats, Floats], Floats] | None = None
    #: Where the noise shares a norm: the δ that are allowed. `offset` is the box around them.
    ball: Ball | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.offset.lower.shape

    @property
    def is_box(self) -> bool:
        return self.is_plain and self.ball is None

    @property
    def is_plain(self) -> bool:
        """Whether the set is its box or its ball, and so a rounded point must stay in it."""
        return not self.parameters.lower.size and self.realise is None

    def coefficients(self, theta: Floats) -> Floats:
        return theta if self.front is None else self.front.evaluate(theta)

    def allowed(self, theta: Floats) -> Floats | None:
        """Parameters near θ that meet every constraint, or None if they break a linear limit."""
        theta = np.clip(theta, self.parameters.lower, self.parameters.upper)
        for ball in map(list, self.balls):
            theta[ball] /= max(float(np.linalg.norm(theta[ball])) * (1 + 1e-12), 1.0)
        if self.limits is not None and (self.limits.matrix @ theta > self.limits.bound).any():
            return None
        return theta if self.parameters.contains(theta) else None

    def point(self, theta: Floats, delta: Array, dtype: DTypeLike) -> Array | None:
        """The input for allowed parameters and an offset near δ, in the model's type.

        A box or a ball gives a point that is inside it after rounding, or None if it holds none.
        """
        if self.is_plain:
            return (self.ball or self.offset).snap(delta, dtype)
        x = np.clip(delta.reshape(self.shape), self.offset.lower, self.offset.upper)
        x = x if self.ball is None else self.ball.nearest(x)
        if self.realise is not None:
            x = self.realise(theta, x)
        else:
            x = x + np.tensordot(self.coefficients(theta), self.basis, 1)
        with np.errstate(over="ignore"):
            rounded = np.asarray(x).astype(dtype)
        return rounded if np.isfinite(rounded).all() else None

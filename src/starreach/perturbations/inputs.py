"""A set of inputs in the form that the engines take: bounded parameters, and a map to the input.

`conversion.input_set` makes an `InputSet`, and `engines.parameterisation` puts its map in front of
the model's program. docs/parameters.md has the formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from starreach.base.arrays import Array, Floats, Ints
from starreach.ir.nodes import Graph
from starreach.ir.tensor import Builder, Tensor
from starreach.relaxations.functions import Fn
from starreach.sets.ball import Ball
from starreach.sets.box import Box


class Limits(NamedTuple):
    """The linear input constraint matrix @ θ ≤ bound."""

    matrix: Floats
    bound: Floats


class Saturation(NamedTuple):
    """The values of a set that can reach full scale.

    Just before they saturate, they are u = centre + φ @ basis, for the set's coefficients φ.
    Saturating takes the excess u − clip(u, −level, level) off the set's linear formula.

    Attributes:
        level: Full scale.
        positions: Where the values are in the flattened input, [values].
        centre: [values].
        basis: [coefficients, values].
    """

    level: float
    positions: Ints
    centre: Floats
    basis: Floats


@dataclass(frozen=True, eq=False)
class InputSet:
    """The inputs δ + Σⱼ φⱼ(θ)·basis[j], for δ in `offset` and θ in `parameters`, less any excess.

    The coefficients φ are the same function for every sample, while `offset` and `basis` are the
    sample's data. With no parameters, the set is the box `offset`.

    Attributes:
        offset: The part of the input that no parameter moves, with any box noise, in its shape.
        parameters: The ranges of θ, [parameters].
        basis: [coefficients, *the input's shape].
        coefficient_graph: The function φ. None is the identity.
        error: How far each value of a true input may be from the formula, whose data was rounded.
        limits: Linear constraints on θ.
        phasors: The positions in θ of each amplitude a ≥ 0 and its phase φ. The coefficients
            depend on them only through a·cos φ and a·sin φ.
        knees: The `knee` of each parameter, beyond which it is split on a logarithmic scale.
        realise: Where `offset` only encloses the noise, this maps (θ, δ) to a nearby true input.
        ball: Where the noise shares a norm, the δ that are allowed. `offset` is the box around it.
        saturation: The values that can reach full scale, if there are any.
    """

    offset: Box
    parameters: Box = field(default_factory=lambda: Box(np.empty(0), np.empty(0)))
    basis: Floats = field(default_factory=lambda: np.empty(0))
    coefficient_graph: Graph | None = None
    error: Floats | float = 0.0
    limits: Limits | None = None
    phasors: tuple[tuple[int, int], ...] = ()
    knees: Floats | float = np.inf
    realise: Callable[[Floats, Floats], Floats] | None = None
    ball: Ball | None = None
    saturation: Saturation | None = None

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
        """Evaluates φ, from [..., parameters] to [..., coefficients]."""
        return theta if self.coefficient_graph is None else self.coefficient_graph.evaluate(theta)

    def moved(self, theta: Floats) -> Floats:
        """Returns what the parameters add to δ, from [..., parameters] to [..., *shape]."""
        phi = self.coefficients(theta)
        moves = phi @ self.basis.reshape(len(self.basis), self.offset.lower.size)
        if self.saturation is not None:
            level, positions, centre, basis = self.saturation
            before = centre + phi @ basis
            moves[..., positions] -= before - before.clip(-level, level)
        return moves.reshape(*phi.shape[:-1], *self.shape)

    def saturated_graph(self) -> Graph:
        """Returns the graph from φ to what `moved` gives, for a set that has a `saturation`."""
        assert self.saturation is not None
        level, positions, centre, basis = self.saturation
        builder = Builder((len(self.basis),))
        builder.source = "the perturbation"
        moves = builder.input.linear(self.basis.reshape(len(self.basis), -1).T)
        before = builder.input.linear(basis.T, centre)
        slots = moves.slots.copy()
        slots[positions] = (moves[positions] - before + before.apply(Fn.CLIP, -level, level)).slots
        return builder.finish(Tensor(builder, slots.reshape(self.shape)))

    def allowed(self, theta: Floats) -> Floats | None:
        """Returns parameters near θ in their ranges, or None if a constraint fails there."""
        theta = np.clip(theta, self.parameters.lower, self.parameters.upper)
        if self.limits is not None and (self.limits.matrix @ theta > self.limits.bound).any():
            return None
        return theta if self.parameters.contains(theta) else None

    def point(self, theta: Floats, delta: Array, dtype: DTypeLike) -> Array | None:
        """Returns an input of the set, rounded to the model's type.

        Args:
            theta: Parameters that `allowed` gave.
            delta: The offset to come near, in the input's shape or flat.
            dtype: The model's input type.

        Returns:
            The input, or None if it overflows. A box or a ball gives a point that is still inside
            it after rounding, or None if it holds no such point.
        """
        if self.is_plain:
            return (self.ball or self.offset).snap(delta, dtype)
        x = np.clip(delta.reshape(self.shape), self.offset.lower, self.offset.upper)
        x = x if self.ball is None else self.ball.nearest(x)
        x = x + self.moved(theta) if self.realise is None else self.realise(theta, x)
        with np.errstate(over="ignore"):
            rounded = np.asarray(x).astype(dtype)
        return rounded if np.isfinite(rounded).all() else None


@lru_cache(maxsize=64)
def coefficient_graph(
    count: int, monomials: tuple[tuple[int, ...], ...], phasors: tuple[tuple[int, int], ...]
) -> Graph:
    """Returns the graph from parameters to products of them, for a phasor or a chain.

    Samples share the graph, so it is lowered only once.

    Args:
        count: The number of parameters.
        monomials: For each product, the sorted indices of its factors.
        phasors: As in an `InputSet`. The factors at these indices are a·cos φ and a·sin φ.
    """
    builder = Builder((count,))
    builder.source = "the perturbation"
    factors = builder.input.slots.copy()
    if phasors:
        amplitudes, phases = map(list, zip(*phasors, strict=True))
        for places, wave in ((amplitudes, Fn.COS), (phases, Fn.SIN)):
            factors[places] = (builder.input[amplitudes] * builder.input[phases].apply(wave)).slots
    slots: dict[tuple[int, ...], int] = {(i,): slot for i, slot in enumerate(factors)}
    for degree in range(2, max(map(len, monomials)) + 1):
        wanted = sorted({monomial[:degree] for monomial in monomials if len(monomial) >= degree})
        left = Tensor(builder, np.array([slots[monomial[:-1]] for monomial in wanted]))
        product = left * Tensor(builder, factors[[monomial[-1] for monomial in wanted]])
        slots.update(zip(wanted, product.slots, strict=True))
    return builder.finish(Tensor(builder, np.array([slots[m] for m in monomials])))

"""The mesh transformer for vector operations, which numpy runs while the compiled loop pauses.

The function is linearised once for the whole mesh, through the table of vector operations. Its
linear part maps the nodes and the deviations alike, so the bends of earlier operations stay exact,
and its remainder joins the zonotope.
"""

from dataclasses import replace

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import TINY, down, gamma, up
from starreach.engines.domains.mesh.state import Mesh
from starreach.ir.nodes import Vector
from starreach.relaxations.functions import FLOAT32_RANGE
from starreach.relaxations.vectors import Linearisation, OperandSet, VectorFunction


class DeviationFunction(VectorFunction):
    """What a vector operation does to deviations. Linearising it also writes the result's nodes.

    Args:
        op: The operation.
        first: Its first slot.
        mesh: The pass.
        homes: Each slot's row of nodes.
    """

    def __init__(self, op: Vector, first: int, mesh: Mesh, homes: Ints) -> None:
        self._op, self._own, self._mesh, self._homes = (
            op,
            slice(first, first + op.size),
            mesh,
            homes,
        )

    def width(self, terms: int, columns: int) -> int:
        return self._op.function.width(terms, columns)

    def _operand(self, slots: Ints, deviations: OperandSet) -> tuple[OperandSet, Floats]:
        """Enclose the values in a zonotope, with one more noise symbol for each axis of the mesh.

        Returns:
            That set, and the nodes as [row, term, node].
        """
        mesh, (rows, balls) = self._mesh, deviations.generators
        nodes, values = mesh.nodes[self._homes[slots]], mesh.values[slots]
        shape = np.r_[nodes.shape[-1], mesh.strides[:-1]] // mesh.strides
        symbols = np.indices(shape).reshape(len(shape), -1) / (shape[:, None] - 1) * 2 - 1
        slopes = (nodes @ (symbols.T / (symbols * symbols).sum(axis=1))).astype(rows.dtype)
        rest, swing = nodes - slopes @ symbols, np.abs(slopes, dtype=np.float64).sum(axis=2)
        low, high = rest.min(axis=2), rest.max(axis=2)
        rounding = gamma(len(shape) + 8) * (values["size"] + swing + np.abs(deviations.centre))
        joined: Array = np.concatenate([rows, slopes], axis=2)
        whole = replace(
            deviations,
            centre=deviations.centre + (low / 2 + high / 2),
            error=(deviations.error + (high - low) / 2 + rounding) * (1 + gamma(2)) + TINY,
            radius=(deviations.radius + swing) * (1 + gamma(len(shape))),
            lower=values["lower"],
            upper=values["upper"],
            gather=lambda: (joined, balls),
        )
        return whole, nodes

    def linearise(
        self, x: OperandSet, y: OperandSet | None, unit: float, tiny: float
    ) -> Linearisation:
        op, mesh, control = self._op, self._mesh, self._mesh.control[0]
        left, nodes = self._operand(op.left, x)
        right, mixed = (None, None) if y is None else self._operand(op.right, y)
        linear = op.function.linearise(left, right, control["model_unit"], control["model_tiny"])
        out = linear.gradient @ nodes + (linear.low / 2 + linear.high / 2)[..., None]
        if mixed is not None and linear.mixing is not None:
            out += np.tensordot(linear.mixing, mixed, 1)
        sizes = mesh.values["size"]
        size = linear.magnitudes().linear(sizes[op.left], None if y is None else sizes[op.right])
        size = size + np.abs(linear.low) + np.abs(linear.high)
        error = (linear.high - linear.low) / 2 + gamma(2 * x.terms + 8) * size + TINY
        mesh.nodes[self._homes[self._own]] = out.reshape(op.size, -1)
        v = mesh.values[self._own].reshape(op.shape)
        v["low"], v["high"] = out.min(axis=2), out.max(axis=2)
        v["lower"], v["upper"] = linear.lower, linear.upper
        if np.max([size, -linear.lower, linear.upper]) * control["model_tiny"] > FLOAT32_RANGE:
            error = error + np.inf
        lower, upper = down(linear.lower - v["high"]), up(linear.upper - v["low"])
        return linear._replace(low=-error, high=error, lower=lower, upper=upper)

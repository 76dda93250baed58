"""A vector operation on a constrained star. An LP has no balls, so an ellipsoid becomes its box."""

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.ir.nodes import Vector
from starreach.relaxations.balls import FIELDS
from starreach.relaxations.vectors import Linearisation, OperandSet
from starreach.sets.enclosure import Enclosure
from starreach.solvers.matrices import dense


def _operand(operands: Enclosure, places: Ints) -> OperandSet:
    forms = operands.forms

    def gather() -> tuple[Array, Ints]:
        return dense(forms.generators)[places], np.empty((0, FIELDS), np.int64)

    facts = forms.centre, forms.error, forms.spread, operands.lower, operands.upper
    centre, error, radius, lower, upper = (fact[places] for fact in facts)
    return OperandSet(centre, error, radius, lower, upper, gather)


def _matrix(linear: Linearisation, places: Vector) -> Floats:
    """The linear part, as a map of the flat operands."""
    height, width = places.shape
    matrix = np.zeros((height, width, places.x.size))
    r, c = np.ogrid[:height, :width]
    matrix[r[..., None], c[..., None], places.left[:, None]] = linear.gradient
    if linear.mixing is not None:
        matrix[r[..., None], c[..., None], places.right.T] = linear.mixing[:, None]
    return matrix.reshape(places.size, -1)


@np.errstate(all="ignore")
def linearised(op: Vector, operands: Enclosure) -> Enclosure:
    """The operation's formula, on the values of op.x in C order."""
    places = Vector(op.function, np.arange(op.x.size).reshape(op.x.shape), op.columns)
    y = _operand(operands, places.right) if op.columns else None
    linear = op.function.linearise(_operand(operands, places.left), y, 0.0, 0.0)
    low, high = linear.remainder_box()
    rest = Enclosure.box(np.fmax(low, -np.inf).ravel(), np.fmin(high, np.inf).ravel())
    total = operands.mapped(_matrix(linear, places)) + rest
    return total.within(
        np.fmax(linear.lower, -np.inf).ravel(), np.fmin(linear.upper, np.inf).ravel()
    )

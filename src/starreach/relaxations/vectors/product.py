"""The product of two matrices that both vary, such as the queries and keys of attention."""

from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.rounding import TINY
from starreach.relaxations.functions import FLOAT32_MAX
from starreach.relaxations.vectors import (
    Linearisation,
    OperandSet,
    Primitive,
    about_centre,
    ellipsoids,
    rounding,
)

#: Past this many terms, an ellipsoid around a row would cost too much.
MAX_SHAPE = 512


def execution_error(mass: Floats, terms: int, unit: float, tiny: float) -> Floats:
    """Bound the model's rounding in sums of products whose magnitudes add up to `mass`.

    A runtime may fold a scale into either side, and may add the `terms` in any order.
    """
    if not unit:
        return np.zeros_like(mass)
    relative = 2 * (terms + 32) * unit if terms * unit < 0.05 else np.inf
    return np.where(mass < FLOAT32_MAX, relative * mass + 2 * terms * tiny, np.inf)


@dataclass(frozen=True)
class MatrixProduct(Primitive):
    """The product x @ y. If a and b are the deviations from the centres, the remainder is a @ b."""

    def value(self, x: Floats, y: Floats) -> Floats:
        return np.asarray(x @ y)

    def pullback(self, x: Floats, y: Floats, adjoint: Floats) -> tuple[Floats, Floats]:
        return adjoint @ y.mT, x.mT @ adjoint

    def linearise(
        self, x: OperandSet, y: OperandSet | None, unit: float, tiny: float
    ) -> Linearisation:
        assert y is not None
        exact, mass = rounding(x.terms), x.size @ y.size
        error = x.deviation @ y.deviation * (1 + exact)
        if 1 < x.terms <= MAX_SHAPE:
            error = np.fmin(error, ellipsoids.largest_products(x.shapes(), y.transposed().shapes()))
        (a, da), (b, db) = (((v.lower + v.upper) / 2, (v.upper - v.lower) / 2) for v in (x, y))
        middle = a @ b
        half = (
            np.abs(a) @ db + da @ y.size + exact * mass + TINY * (1 + x.size.max() + y.size.max())
        )
        return about_centre(
            x,
            y,
            centre=x.centre @ y.centre,
            gradient=np.broadcast_to(y.centre.T, (len(x.centre), *y.centre.T.shape)),
            mixing=x.centre,
            error=error,
            lower=middle - half,
            upper=middle + half,
            slack=execution_error(mass, x.terms, unit, tiny),
        )

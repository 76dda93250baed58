"""The constants of the float64 error analysis, which docs/rounding.md derives.

Soundness rests on these, unlike the tuning values in `engines.heuristics`.
"""

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats

#: Unit roundoff: one operation is off by at most UNIT·|result|, barring underflow.
UNIT = 2.0**-53
#: Above the total underflow of any one operation here, each step of which loses under 2⁻¹⁰²².
TINY = 2.0**-970
#: Relative error allowed for one call of exp, log, tanh, erf and the like: 8 ulps.
LIBM = 16 * UNIT


def gamma(n: int) -> float:
    """Bound the error of a sum of n products, in any order, relative to Σ|products|.

    It is twice Higham's γₙ ≈ n·UNIT, so it also covers the rounding of the bound itself. See
    Higham, "Accuracy and Stability of Numerical Algorithms", SIAM, 2002, section 3.1.
    """
    return 2 * (n + 2) * UNIT


def down(x: ArrayLike) -> Floats:
    """Return a lower bound on the exact result of the one operation that gave x."""
    return np.asarray(np.nextafter(np.asarray(x, np.float64), -np.inf))


def up(x: ArrayLike) -> Floats:
    """Return an upper bound on the exact result of the one operation that gave x."""
    return np.asarray(np.nextafter(np.asarray(x, np.float64), np.inf))

"""The table of elementwise functions, which every abstract domain and the attack read.

To add a function of one variable, add one member to `Fn`, and its exact formula to `UNARY` in
tests/campaign/oracle.py. `UnaryFunction` explains what the member must state.

This module is plain Python, and does not load numba. `relaxations.lookup` compiles the formulas for
kernels, so they may use only floats, `math`, numpy's ufuncs and the `HELPERS`. docs/relaxations.md
derives the bounds that are built on them.

Example:
    >>> apply(Fn.CLIP, np.array([-2.0, 0.5, 7.0]), 0.0, 6.0)
    array([0. , 0.5, 6. ])
    >>> kinks(Fn.CLIP, 0.0, np.inf)
    (0.0,)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from math import inf, nan
from typing import Any

import numpy as np

from starreach.base.arrays import Floats

#: Codes from here on are functions of two variables.
TWO = 64


class Family(IntEnum):
    """The shape of a function, which decides how its residual is bounded."""

    SMOOTH = 1  # continuous, and convex or concave between its breaks
    LINEAR = 2  # continuous, and linear between its breaks
    STAIRS = 3  # constant between jumps, which are evenly spaced and of one height
    PRODUCT = 4  # S(x)·T(y), with S the identity or σ, and T the identity or tanh
    CONVEX = 5  # convex, with f(t·x, t·y) = t·f(x, y) for t ≥ 0 and both slopes in [−1, 1]


Pair = tuple[float, float]
#: A float32 activation is taken to be within this many roundoffs, 2⁻²⁰: docs/guarantees.md.
ACTIVATION = 16.0
#: A float32 value may overflow if its product with the model's `tiny` is past this. For a `tiny` of
#: 2⁻¹²⁵ that is from 3e38 on, since a partial sum may be larger: docs/rounding.md.
FLOAT32_RANGE = 3e38 * 2.0**-125
#: Keeps a guess away from a division by zero, or a logarithm of it.
SMALL = 1e-300


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What the table states about every elementwise function."""

    family: Family
    #: (x, y, out, p) → the error of a float32 run, in roundoffs, where the operands and the result
    #: are at most these in magnitude. It is infinite if a step inside may overflow.
    float32_error: Callable[[float, float, float, float], float]
    #: Not even a float32 run gives a negative result.
    never_negative: bool = False


@dataclass(frozen=True, kw_only=True)
class UnaryFunction(Entry):
    """The table's entry for a function of one variable.

    Its formulas take x, or a range [l, u], and then the parameters p and q. Only `array`, `value`
    and `slope` are required. The defaults describe a function that is monotone, defined everywhere,
    and convex or concave on each side of 0. For any other, soundness needs `breaks`, `turns` and
    `defined` too.
    """

    family: Family = Family.SMOOTH
    float32_error: Callable[[float, float, float, float], float] = lambda x, y, out, p: (
        ACTIVATION * (1.0 + out)
    )
    #: f on an array, in numpy. It evaluates graphs, and is no part of any bound.
    array: Callable[[Floats, float, float], Any]
    #: f(x), within `unary.VALUE_ERROR` of itself, plus `absolute_error`.
    value: Callable[[float, float, float], float]
    #: f′(x), from the left at a kink, within `unary.SLOPE_ERROR` of itself, plus
    #: `absolute_error`. For stairs it is a trend, which also steers attacks.
    slope: Callable[[float, float, float], float]
    #: Where f has cancelling terms: an absolute error of both `value` and `slope`.
    absolute_error: float = 0.0
    #: f″(x) / 2, as accurate as the slope, for a function whose f‴ keeps one sign where defined.
    bend: Callable[[float, float, float], float] = lambda x, p, q: nan
    #: A range that holds f″ on [l, u], with each end as accurate as the slope. Without one, the
    #: mesh domain bounds what lies between its nodes by the slopes alone, which is looser.
    curvature: Callable[[float, float, float, float], Pair] = lambda l, u, p, q: (-inf, inf)
    #: (a, x, p) → where f′ is nearest to a, on the piece that holds x. An error here costs only
    #: tightness. NaN means that the point is searched for.
    touching_point: Callable[[float, float, float], float] = lambda a, x, p: nan
    #: Two points, in order, that cut [l, u] into the family's pieces, and may lie outside it; NaN
    #: if two are too few. For stairs, the first and the last jump.
    breaks: Callable[[float, float, float, float], Pair] = lambda l, u, p, q: (0.0, 0.0)
    #: The least and the greatest value at which f turns inside [l, u].
    turns: Callable[[float, float, float, float], Pair] = lambda l, u, p, q: (inf, -inf)
    #: Whether all of [l, u] is in the domain.
    defined: Callable[[float, float, float, float], bool] = lambda l, u, p, q: True
    #: A range that holds every value of f.
    codomain: Pair = (-inf, inf)
    #: Whether `value` is free of rounding on [l, u].
    exact: Callable[[float, float, float, float], bool] = lambda l, u, p, q: False
    #: p is a tolerance on x: bounds hold for f at any point that near.
    blurred: bool = False


@dataclass(frozen=True, kw_only=True)
class BinaryFunction(Entry):
    """The table's entry for a function of two variables."""

    #: f on two arrays, in numpy.
    array: Callable[[Floats, Floats], Any]
    #: (f, ∂f/∂x, ∂f/∂y). In the convex family the slopes are a subgradient, up to rounding.
    tangent: Callable[[float, float], tuple[float, float, float]]
    #: It is linear but for a kink along x = y, so x − y is bounded, with no scaling.
    bends_on_diagonal: bool = False


def sigmoid(x: float) -> float:
    return 1.0 / (1.0 + math.exp(-x))


def quick_tanh(x: float) -> float:
    """Compute tanh three times faster than the library does, but with an absolute error."""
    return 2.0 / (1.0 + math.exp(-2.0 * x)) - 1.0


def _gate(x: float, y: float) -> tuple[float, float, float]:
    s = sigmoid(x)
    return s * y, s * (1.0 - s) * y, s


def _gate_tanh(x: float, y: float) -> tuple[float, float, float]:
    s, t = sigmoid(x), quick_tanh(y)
    return s * t, s * (1.0 - s) * t, s * (1.0 - t * t)


def _hypot(x: float, y: float) -> tuple[float, float, float]:
    norm = math.sqrt(x * x + y * y)
    if not 1e-150 < norm < 1e150:  # the squares left float64's range
        norm = math.hypot(x, y)
    return (norm, x / norm, y / norm) if norm > SMALL else (norm, 0.0, 0.0)


#: Beyond this, multiples of π are too coarse to place a wave's breaks and turns.
_FAR = 2.0**20


def _wave_breaks(l: float, u: float, zero: float) -> Pair:
    """Return the first two inflection points of sin(x − zero) after l, or NaN if u is past both."""
    first = zero + math.pi * (np.floor((l - zero) / math.pi) + 1.0)
    return (first, first + math.pi) if abs(l) < _FAR and u < first + math.tau else (nan, nan)


def _wave_turns(l: float, u: float, peak: float) -> Pair:
    """Return −1 and 1 for the troughs and peaks of cos(x − peak) that [l, u] may hold."""
    start, end, far = (l - peak) / math.tau, (u - peak) / math.tau, max(-l, u) >= _FAR
    low = -1.0 if far or np.ceil(start - 0.5) <= end - 0.5 else inf
    return low, 1.0 if far or np.ceil(start) <= end else -inf


def _bell(l: float, u: float, factor: float, peak: float) -> Pair:
    """Bound factor·σ″ on [l, u], given its peak. It has the sign of −x, and |σ″| ≤ σ′ ≤ e^−|x|."""
    size = min(factor * math.exp(-max(l, -u, 0.0)), peak)
    return -size if u > 0 else 0.0, size if l < 0 else 0.0


def _gelu_logit(x: float) -> float:
    """Return v with GELU_TANH(x) = x·σ(v). The factor is 2·√(2/π)."""
    return 1.5957691216057308 * (x + 0.044715 * x * x * x)


def _gelu_tanh_slope(x: float, p: float, q: float) -> float:
    x = min(max(x, -40.0), 40.0)  # the slope is 0 or 1 by then, and x³ cannot overflow
    v = _gelu_logit(x)
    return sigmoid(v) * (1.0 + sigmoid(-v) * (3.0 * v - 2.0 * 1.5957691216057308 * x))


def _tan_zero(x: float) -> float:
    """Return the zero of the tangent that is nearest to x, which is also its inflection point."""
    return math.pi * float(np.rint(x / math.pi))


def _has_no_pole(l: float, u: float, p: float, q: float) -> bool:
    """Tell whether cos keeps its sign on [l, u]. A range shorter than π has at most one change."""
    return max(-l, u) < _FAR and u - l < math.pi and math.cos(l) * math.cos(u) > 0


def _leg(hypotenuse: float) -> float:
    """Return √(hypotenuse² − 1), or 0 if there is no such root."""
    return math.sqrt(max(hypotenuse - 1.0, 0.0)) * math.sqrt(max(hypotenuse + 1.0, 0.0))


#: The functions above that formulas call.
HELPERS = (_bell, sigmoid, quick_tanh, _wave_breaks, _wave_turns, _gelu_logit, _tan_zero, _leg)


def _no_error(x: float, y: float, out: float, p: float) -> float:
    return 0.0


def _relative_error(x: float, y: float, out: float, p: float) -> float:
    return ACTIVATION * out


def _wave_error(x: float, y: float, out: float, p: float) -> float:
    return ACTIVATION * (1.0 + out + x)


def _gelu_error(x: float, y: float, out: float, p: float) -> float:
    """Bound the float32 error of GELU run step by step, as docs/rounding.md counts it."""
    return 8 * ACTIVATION * x + 1e-29 if x < 1e12 else inf


def _exponentials_error(x: float, y: float, out: float, p: float) -> float:
    """Bound the float32 error of sinh or cosh. A kernel may compute eˣ, which overflows at 88.7."""
    return ACTIVATION * (1.0 + out) if x <= 88 else inf


def _square_inside_error(x: float, y: float, out: float, p: float) -> float:
    """Bound the float32 error of asinh or acosh. A kernel may compute x², which can overflow."""
    return ACTIVATION * (1.0 + out) if x < 1e19 else inf


def _always(l: float, u: float, p: float, q: float) -> bool:
    return True


def _special() -> Any:
    import scipy.special  # slow to load, and most models never need it

    return scipy.special


#: Sines, cosines and GELU have values or slopes that cancel, and breaks that are rounded.
_CANCELLING = 2.0**-46
#: The float after π/2, since `math.pi` is below π.
_RIGHT_ANGLE = math.nextafter(math.pi / 2, inf)


class Fn(IntEnum):
    """The functions of one variable x, with up to two parameters p and q.

    A member's integer is its code in kernels, and its `entry` is all that is known about it.
    A layer applies one with `Tensor.apply`.

    Example:
        >>> import starreach as sr
        >>> class Energy(sr.Model):
        ...     def build(self, x):
        ...         return x.apply(sr.Fn.SQUARE).sum(-1, keepdims=True)
        >>> Energy()([3.0, 4.0])
        array([25.])
    """

    entry: UnaryFunction

    def __new__(cls, entry: UnaryFunction) -> "Fn":
        member = int.__new__(cls, code := len(cls.__members__))
        member._value_, member.entry = code, entry
        return member

    #: x if x > 0 else p·x: p = 0 is ReLU, p = −1 is |x|.
    LEAKY_RELU = UnaryFunction(
        family=Family.LINEAR,
        array=lambda x, p, q: np.where(x > 0, x, p * x),
        value=lambda x, p, q: x if x > 0 else p * x,
        slope=lambda x, p, q: 1.0 if x > 0 else p,
        turns=lambda l, u, p, q: (0.0 if l < 0 < u else inf, -inf),
        exact=lambda l, u, p, q: p == 0 or p == -1 or l >= 0,
        # The slope is a weight, which may be 16 roundings off, and the product is rounded.
        float32_error=lambda x, y, out, p: 18 * out if p else 0.0,
    )
    #: min(max(x, p), q) with p ≤ q; either may be infinite.
    CLIP = UnaryFunction(
        family=Family.LINEAR,
        array=np.clip,
        value=lambda x, p, q: min(max(x, p), q),
        slope=lambda x, p, q: 1.0 if p < x <= q else 0.0,
        breaks=lambda l, u, p, q: (p, q),
        exact=_always,
        float32_error=_no_error,
    )
    SIGMOID = UnaryFunction(
        array=lambda x, p, q: _special().expit(x),
        value=lambda x, p, q: sigmoid(x),
        slope=lambda x, p, q: sigmoid(x) * sigmoid(-x),
        curvature=lambda l, u, p, q: _bell(l, u, 1.0, 0.0963),
        touching_point=lambda a, x, p: math.copysign(
            2.0 * math.acosh(max(0.5 / math.sqrt(max(a, SMALL)), 1.0)), x
        ),
        codomain=(0.0, 1.0),
        # It may stand for 1 − σ(−x): the error of a value near 1, and then a subtraction's.
        float32_error=lambda x, y, out, p: 2.1 * ACTIVATION,
    )
    TANH = UnaryFunction(
        array=lambda x, p, q: np.tanh(x),
        value=lambda x, p, q: math.tanh(x),
        slope=lambda x, p, q: 4.0 * sigmoid(2.0 * x) * sigmoid(-2.0 * x),
        curvature=lambda l, u, p, q: _bell(2.0 * l, 2.0 * u, 8.0, 0.77),
        touching_point=lambda a, x, p: math.copysign(
            math.acosh(max(1.0 / math.sqrt(max(a, SMALL)), 1.0)), x
        ),
        codomain=(-1.0, 1.0),
    )
    SQUARE = UnaryFunction(
        array=lambda x, p, q: x * x,
        value=lambda x, p, q: x * x,
        slope=lambda x, p, q: 2.0 * x,
        bend=lambda x, p, q: 1.0,
        curvature=lambda l, u, p, q: (2.0, 2.0),
        touching_point=lambda a, x, p: a / 2.0,
        turns=lambda l, u, p, q: (0.0 if l < 0 < u else inf, -inf),
        codomain=(0.0, inf),
        float32_error=_relative_error,
        never_negative=True,
    )
    #: In float32 the logarithm also carries the errors of p exponentials, as in a softmax.
    LOG = UnaryFunction(
        array=lambda x, p, q: np.log(x),
        value=lambda x, p, q: math.log(x),
        slope=lambda x, p, q: 1.0 / x,
        bend=lambda x, p, q: -0.5 / x / x,
        curvature=lambda l, u, p, q: (-1.0 / l / l, 0.0),
        touching_point=lambda a, x, p: 1.0 / max(a, SMALL),
        defined=lambda l, u, p, q: l > 0,
        float32_error=lambda x, y, out, p: ACTIVATION * (1.0 + out + p),
    )
    EXP = UnaryFunction(
        array=lambda x, p, q: np.exp(x),
        value=lambda x, p, q: math.exp(x),
        slope=lambda x, p, q: math.exp(x),
        curvature=lambda l, u, p, q: (0.0, math.exp(u)),
        touching_point=lambda a, x, p: math.log(max(a, SMALL)),
        codomain=(0.0, inf),
        never_negative=True,
    )
    SQRT = UnaryFunction(
        array=lambda x, p, q: np.sqrt(x),
        value=lambda x, p, q: math.sqrt(x),
        slope=lambda x, p, q: 0.5 / math.sqrt(x),
        bend=lambda x, p, q: -0.125 / math.sqrt(x) / x,
        curvature=lambda l, u, p, q: (-0.25 / math.sqrt(l) / l if l > 0 else -inf, 0.0),
        touching_point=lambda a, x, p: 0.25 / a / a if a > 0 else inf,
        defined=lambda l, u, p, q: l >= 0,
        codomain=(0.0, inf),
        float32_error=_relative_error,
        never_negative=True,
    )
    #: 1/x, with p as for LOG.
    RECIPROCAL = UnaryFunction(
        array=lambda x, p, q: 1 / x,
        value=lambda x, p, q: 1.0 / x,
        slope=lambda x, p, q: -1.0 / x / x,
        curvature=lambda l, u, p, q: (0.0, 2.0 / l / l / l) if l > 0 else (2.0 / u / u / u, 0.0),
        touching_point=lambda a, x, p: math.copysign(1.0 / math.sqrt(max(-a, SMALL)), x),
        defined=lambda l, u, p, q: l > 0 or u < 0,
        float32_error=lambda x, y, out, p: ACTIVATION * (out + p),
    )
    SOFTPLUS = UnaryFunction(
        array=lambda x, p, q: np.logaddexp(x, 0),
        value=lambda x, p, q: max(x, 0.0) + math.log1p(math.exp(-abs(x))),
        slope=lambda x, p, q: sigmoid(x),
        curvature=lambda l, u, p, q: (0.0, 0.25),
        touching_point=lambda a, x, p: math.log(max(a, SMALL) / max(1.0 - a, SMALL)),
        codomain=(0.0, inf),
        # Some kernels compute log(1 + eˣ), and eˣ overflows at 88.7.
        float32_error=lambda x, y, out, p: ACTIVATION * (1.0 + out) if out <= 88 else inf,
    )
    #: x if x > 0 else p·(eˣ − 1), with p ≥ 0.
    ELU = UnaryFunction(
        array=lambda x, p, q: np.where(x > 0, x, p * np.expm1(np.minimum(x, 0))),
        value=lambda x, p, q: x if x > 0 else p * math.expm1(x),
        slope=lambda x, p, q: 1.0 if x > 0 else p * math.exp(x),
        touching_point=lambda a, x, p: math.log(max(a, SMALL) / max(p, SMALL)),
        float32_error=lambda x, y, out, p: ACTIVATION * (1.0 + abs(p) + out),
    )
    ERF = UnaryFunction(
        array=lambda x, p, q: _special().erf(x),
        value=lambda x, p, q: math.erf(x),
        slope=lambda x, p, q: 2.0 / math.sqrt(math.pi) * math.exp(-x * x),
        touching_point=lambda a, x, p: math.copysign(
            math.sqrt(max(-math.log(max(a, SMALL) * math.sqrt(math.pi) / 2.0), 0.0)), x
        ),
        codomain=(-1.0, 1.0),
    )
    SOFTSIGN = UnaryFunction(
        array=lambda x, p, q: x / (1 + np.abs(x)),
        value=lambda x, p, q: x / (1.0 + abs(x)),
        slope=lambda x, p, q: 1.0 / (1.0 + abs(x)) / (1.0 + abs(x)),
        touching_point=lambda a, x, p: math.copysign(
            max(1.0 / math.sqrt(max(a, SMALL)) - 1.0, 0.0), x
        ),
        codomain=(-1.0, 1.0),
    )
    #: 1 if x > 0 else 0. With p > 0, bounds allow either value where |x| ≤ p.
    STEP = UnaryFunction(
        family=Family.STAIRS,
        array=lambda x, p, q: np.heaviside(x, 0.0),
        value=lambda x, p, q: 1.0 if x > 0 else 0.0,
        slope=lambda x, p, q: 0.5 / (1.0 + abs(x)) / (1.0 + abs(x)),
        codomain=(0.0, 1.0),
        exact=_always,
        blurred=True,
        float32_error=_no_error,
    )
    FLOOR = UnaryFunction(
        family=Family.STAIRS,
        array=lambda x, p, q: np.floor(x),
        value=lambda x, p, q: np.floor(x),
        slope=lambda x, p, q: 1.0,
        breaks=lambda l, u, p, q: (np.floor(l) + 1.0, np.floor(u)),
        exact=_always,
        float32_error=_no_error,
    )
    #: The nearest integer. Halves go to the even neighbour.
    ROUND = UnaryFunction(
        family=Family.STAIRS,
        array=lambda x, p, q: np.rint(x),
        value=lambda x, p, q: np.rint(x),
        slope=lambda x, p, q: 1.0,
        breaks=lambda l, u, p, q: (np.rint(l) + 0.5, np.rint(u) - 0.5),
        exact=_always,
        float32_error=_no_error,
    )
    SIN = UnaryFunction(
        array=lambda x, p, q: np.sin(x),
        value=lambda x, p, q: math.sin(x),
        slope=lambda x, p, q: math.cos(x),
        curvature=lambda l, u, p, q: (-1.0, 1.0),
        absolute_error=_CANCELLING,
        breaks=lambda l, u, p, q: _wave_breaks(l, u, 0.0),
        turns=lambda l, u, p, q: _wave_turns(l, u, math.pi / 2),
        codomain=(-1.0, 1.0),
        float32_error=_wave_error,
    )
    COS = UnaryFunction(
        array=lambda x, p, q: np.cos(x),
        value=lambda x, p, q: math.cos(x),
        slope=lambda x, p, q: -math.sin(x),
        curvature=lambda l, u, p, q: (-1.0, 1.0),
        absolute_error=_CANCELLING,
        breaks=lambda l, u, p, q: _wave_breaks(l, u, math.pi / 2),
        turns=lambda l, u, p, q: _wave_turns(l, u, 0.0),
        codomain=(-1.0, 1.0),
        float32_error=_wave_error,
    )
    #: x·(1 + erf(p·x))/2, with ½ ≤ p ≤ 1: p is √½, as the model stores it.
    GELU = UnaryFunction(
        array=lambda x, p, q: x * (_special().erfc(-p * x) / 2),
        value=lambda x, p, q: x * (math.erfc(-p * x) / 2.0),
        slope=lambda x, p, q: (
            math.erfc(-p * x) / 2.0 + p * x * math.exp(-p * x * p * x) / math.sqrt(math.pi)
        ),
        absolute_error=_CANCELLING,
        breaks=lambda l, u, p, q: (-1.0 / p, 1.0 / p),
        turns=lambda l, u, p, q: (
            -0.1201878 / p if p * l < -0.5315 and p * u > -0.5317 else inf,
            -inf,
        ),
        defined=lambda l, u, p, q: 0.5 <= p <= 1.0,
        float32_error=_gelu_error,
    )
    #: x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2.
    GELU_TANH = UnaryFunction(
        array=lambda x, p, q: x * _special().expit(_gelu_logit(x)),  # type: ignore[arg-type]
        value=lambda x, p, q: x * sigmoid(_gelu_logit(x)),
        slope=_gelu_tanh_slope,
        absolute_error=_CANCELLING,
        breaks=lambda l, u, p, q: (-1.4185040087908283, 1.4185040087908283),
        turns=lambda l, u, p, q: (-0.17004076 if l < -0.7524 and u > -0.7525 else inf, -inf),
        float32_error=_gelu_error,
    )
    #: It has a bound only between two poles.
    TAN = UnaryFunction(
        array=lambda x, p, q: np.tan(x),
        value=lambda x, p, q: math.tan(x),
        slope=lambda x, p, q: 1.0 + math.tan(x) * math.tan(x),
        absolute_error=_CANCELLING,
        breaks=lambda l, u, p, q: (_tan_zero(l / 2 + u / 2), _tan_zero(l / 2 + u / 2)),
        touching_point=lambda a, x, p: (
            _tan_zero(x) + math.copysign(math.atan(math.sqrt(max(a - 1.0, 0.0))), x - _tan_zero(x))
        ),
        defined=_has_no_pole,
        # The reduction of x errs as a sine's does, and the slope magnifies that.
        float32_error=lambda x, y, out, p: ACTIVATION * (1.0 + out + x * (1.0 + out * out)),
    )
    ASIN = UnaryFunction(
        array=lambda x, p, q: np.arcsin(x),
        value=lambda x, p, q: math.asin(x),
        slope=lambda x, p, q: 1.0 / math.sqrt((1.0 - x) * (1.0 + x)),
        touching_point=lambda a, x, p: math.copysign(_leg(a) / max(a, 1.0), x),
        defined=lambda l, u, p, q: l >= -1 and u <= 1,
        codomain=(-_RIGHT_ANGLE, _RIGHT_ANGLE),
    )
    ACOS = UnaryFunction(
        array=lambda x, p, q: np.arccos(x),
        value=lambda x, p, q: math.acos(x),
        slope=lambda x, p, q: -1.0 / math.sqrt((1.0 - x) * (1.0 + x)),
        touching_point=lambda a, x, p: math.copysign(_leg(-a) / max(-a, 1.0), x),
        defined=lambda l, u, p, q: l >= -1 and u <= 1,
        codomain=(0.0, 2 * _RIGHT_ANGLE),
    )
    ATAN = UnaryFunction(
        array=lambda x, p, q: np.arctan(x),
        value=lambda x, p, q: math.atan(x),
        slope=lambda x, p, q: 1.0 / (1.0 + x * x),
        touching_point=lambda a, x, p: math.copysign(
            math.sqrt(max(1.0 / max(a, SMALL) - 1.0, 0.0)), x
        ),
        codomain=(-_RIGHT_ANGLE, _RIGHT_ANGLE),
    )
    SINH = UnaryFunction(
        array=lambda x, p, q: np.sinh(x),
        value=lambda x, p, q: math.sinh(x),
        slope=lambda x, p, q: math.cosh(x),
        touching_point=lambda a, x, p: math.copysign(math.acosh(max(a, 1.0)), x),
        float32_error=_exponentials_error,
    )
    COSH = UnaryFunction(
        array=lambda x, p, q: np.cosh(x),
        value=lambda x, p, q: math.cosh(x),
        slope=lambda x, p, q: math.sinh(x),
        touching_point=lambda a, x, p: math.asinh(a),
        turns=lambda l, u, p, q: (1.0 if l < 0 < u else inf, -inf),
        codomain=(1.0, inf),
        float32_error=_exponentials_error,
    )
    ASINH = UnaryFunction(
        array=lambda x, p, q: np.arcsinh(x),
        value=lambda x, p, q: math.asinh(x),
        slope=lambda x, p, q: 1.0 / math.hypot(1.0, x),
        touching_point=lambda a, x, p: math.copysign(_leg(1.0 / max(a, SMALL)), x),
        float32_error=_square_inside_error,
    )
    ACOSH = UnaryFunction(
        array=lambda x, p, q: np.arccosh(x),
        value=lambda x, p, q: math.acosh(x),
        slope=lambda x, p, q: 1.0 / _leg(x),
        touching_point=lambda a, x, p: math.hypot(1.0, 1.0 / max(a, SMALL)),
        defined=lambda l, u, p, q: l >= 1,
        codomain=(0.0, inf),
        float32_error=_square_inside_error,
    )
    ATANH = UnaryFunction(
        array=lambda x, p, q: np.arctanh(x),
        value=lambda x, p, q: math.atanh(x),
        slope=lambda x, p, q: 1.0 / ((1.0 - x) * (1.0 + x)),
        touching_point=lambda a, x, p: math.copysign(math.sqrt(1.0 - 1.0 / max(a, 1.0)), x),
        defined=lambda l, u, p, q: l > -1 and u < 1,
    )


class Fn2(IntEnum):
    """The functions of two variables x and y, with codes and entries as in `Fn`."""

    entry: BinaryFunction

    def __new__(cls, entry: BinaryFunction) -> "Fn2":
        member = int.__new__(cls, code := TWO + len(cls.__members__))
        member._value_, member.entry = code, entry
        return member

    #: x·y.
    PRODUCT = BinaryFunction(
        family=Family.PRODUCT,
        array=np.multiply,
        tangent=lambda x, y: (x * y, y, x),
        float32_error=_relative_error,
    )
    #: σ(x)·y.
    GATE = BinaryFunction(
        family=Family.PRODUCT,
        array=lambda x, y: _special().expit(x) * y,
        tangent=_gate,
        # A sigmoid's error is twice ACTIVATION. The rest covers the products and sums around it.
        float32_error=lambda x, y, out, p: 3 * ACTIVATION * y,
    )
    #: σ(x)·tanh(y).
    GATE_TANH = BinaryFunction(
        family=Family.PRODUCT,
        array=lambda x, y: _special().expit(x) * np.tanh(y),
        tangent=_gate_tanh,
        float32_error=lambda x, y, out, p: 6 * ACTIVATION,
    )
    MAXIMUM = BinaryFunction(
        family=Family.CONVEX,
        array=np.maximum,
        tangent=lambda x, y: (x, 1.0, 0.0) if x > y else (y, 0.0, 1.0),
        bends_on_diagonal=True,
        float32_error=_no_error,
    )
    #: √(x² + y²).
    HYPOT = BinaryFunction(
        family=Family.CONVEX,
        array=np.hypot,
        tangent=_hypot,
        # The model squares, adds and takes a root. Squares underflow, and overflow past 1.8e19.
        float32_error=lambda x, y, out, p: 3 * ACTIVATION * out + 1e-11 if out < 1e19 else inf,
        never_negative=True,
    )


UNARY_FUNCTIONS = {function: function.entry for function in Fn}
BINARY_FUNCTIONS = {function: function.entry for function in Fn2}


def apply(function: Fn, x: Floats, p: float = 0.0, q: float = 0.0) -> Floats:
    """Evaluate a function of one variable on an array, in float64."""
    return np.asarray(UNARY_FUNCTIONS[function].array(x, p, q))


def apply2(function: Fn2, x: Floats, y: Floats) -> Floats:
    """Evaluate a function of two variables on two arrays, in float64."""
    return np.asarray(BINARY_FUNCTIONS[function].array(x, y))


def is_piecewise_linear(function: Fn | Fn2) -> bool:
    """Tell whether a function is continuous, and linear between its `kinks`."""
    if isinstance(function, Fn2):
        return BINARY_FUNCTIONS[function].bends_on_diagonal
    return UNARY_FUNCTIONS[function].family == Family.LINEAR


def kinks(function: Fn | Fn2, p: float, q: float) -> tuple[float, ...]:
    """List where a piecewise-linear function bends, in x or for a maximum in x − y.

    Any other function has no kinks.
    """
    if isinstance(function, Fn2):
        return (0.0,) if BINARY_FUNCTIONS[function].bends_on_diagonal else ()
    entry = UNARY_FUNCTIONS[function]
    breaks = entry.breaks(-inf, inf, p, q) if entry.family == Family.LINEAR else ()
    return tuple(sorted({t for t in breaks if math.isfinite(t)}))

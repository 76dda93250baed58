"""The non-linear functions that have a relaxation, and their values in numpy."""

from enum import IntEnum

import numpy as np

from starreach.base.arrays import Floats


class Fn(IntEnum):
    """Functions of one variable x, with up to two parameters p and q."""

    LEAKY_RELU = 0  # x if x > 0 else p·x: p = 0 is ReLU, p = −1 is |x|
    CLIP = 1  # min(max(x, p), q) with p ≤ q; either may be infinite
    SIGMOID = 2
    TANH = 3
    SQUARE = 4
    LOG = 5
    EXP = 6
    SQRT = 7
    RECIPROCAL = 8
    SOFTPLUS = 9
    ELU = 10  # x if x > 0 else p·(eˣ − 1), with p ≥ 0
    ERF = 11
    SOFTSIGN = 12


class Fn2(IntEnum):
    """Functions of two variables x and y."""

    PRODUCT = 0  # x·y
    GATE = 1  # σ(x)·y
    GATE_TANH = 2  # σ(x)·tanh(y)
    MAXIMUM = 3


PIECEWISE_LINEAR = (Fn.LEAKY_RELU, Fn.CLIP)


def apply(function: Fn, x: Floats, p: float = 0.0, q: float = 0.0) -> Floats:
    from scipy.special import erf, expit

    formulas = {
        Fn.LEAKY_RELU: lambda: np.where(x > 0, x, p * x),
        Fn.CLIP: lambda: np.clip(x, p, q),
        Fn.SIGMOID: lambda: expit(x),
        Fn.TANH: lambda: np.tanh(x),
        Fn.SQUARE: lambda: x * x,
        Fn.LOG: lambda: np.log(x),
        Fn.EXP: lambda: np.exp(x),
        Fn.SQRT: lambda: np.sqrt(x),
        Fn.RECIPROCAL: lambda: 1 / x,
        Fn.SOFTPLUS: lambda: np.logaddexp(x, 0),
        Fn.ELU: lambda: np.where(x > 0, x, p * np.expm1(np.minimum(x, 0))),
        Fn.ERF: lambda: erf(x),
        Fn.SOFTSIGN: lambda: x / (1 + np.abs(x)),
    }
    return np.asarray(formulas[function]())  # type: ignore[no-untyped-call]


def apply2(function: Fn2, x: Floats, y: Floats) -> Floats:
    if function == Fn2.MAXIMUM:
        return np.maximum(x, y)
    left = x if function == Fn2.PRODUCT else apply(Fn.SIGMOID, x)
    return left * (np.tanh(y) if function == Fn2.GATE_TANH else y)

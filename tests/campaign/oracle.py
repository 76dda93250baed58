"""True values, by code that the engines do not share: long doubles, then 4,096 bits."""

from functools import cache, reduce
from types import SimpleNamespace

import mpmath
import numpy as np

from starreach.ir.nodes import Binary, Graph, Linear, Sum, Unary, Vector
from starreach.ir.ops import Affine, Energy, Load
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.vectors.attention import MatrixProduct, Mixture, Softmax
from starreach.relaxations.vectors.norm import Normalisation

mp = mpmath.mp.clone()
mp.prec = 4096
#: Of the points that seem to break a claim, this many are checked in full precision.
CONFIRMED = 3


def _long_erf(x):
    """2/√π · exp(−x²) · Σ 2ⁿx²ⁿ⁺¹/(2n+1)!!, whose terms have one sign."""
    x = np.clip(x, -7, 7)
    terms = np.cumprod(2 * x[..., None] ** 2 / np.arange(3, 280, 2), axis=-1)
    root_pi = np.sqrt(np.arccos(np.longdouble(-1)))
    return np.clip(2 / root_pi * np.exp(-x * x) * x * (1 + terms.sum(axis=-1)), -1, 1)


def _exactly(function, defined=lambda x: True):
    return np.frompyfunc(lambda x: function(x) if x == x and defined(x) else mp.nan, 1, 1)


def _exp(x):
    """Far past float64's range, the digits no longer matter."""
    return mp.inf if x > 1e6 else mp.exp(max(x, -1e6))


def _erf(x):
    return mp.erf(x) if abs(x) < 60 else mp.sign(x)


def _within_reach(x):
    """Whether the digits that are kept of x still tell its phase."""
    return abs(x) < mp.mpf(2) ** 3000


LONG = SimpleNamespace(
    lift=lambda x: np.asarray(x, np.longdouble),
    erf=_long_erf,
    **{f.__name__: f for f in (np.exp, np.expm1, np.log, np.log1p, np.sqrt, np.tanh)},
    **{f.__name__: f for f in (np.sin, np.cos, np.floor, np.rint, np.tan, np.sinh, np.cosh)},
    **{f.__name__: f for f in (np.arcsin, np.arccos, np.arctan)},
    **{f.__name__: f for f in (np.arcsinh, np.arccosh, np.arctanh)},
    pi=np.arccos(np.longdouble(-1)),
    reciprocal=np.reciprocal,
)
EXACT = SimpleNamespace(
    lift=lambda x: np.asarray(np.frompyfunc(mp.mpf, 1, 1)(np.asarray(x, np.float64)), object),
    erf=_exactly(_erf),
    exp=_exactly(_exp),
    expm1=_exactly(lambda x: mp.expm1(max(x, -1e6))),
    log=_exactly(mp.log, lambda x: x > 0),
    log1p=_exactly(mp.log1p),
    sqrt=_exactly(mp.sqrt, lambda x: x >= 0),
    tanh=_exactly(lambda x: mp.tanh(min(max(x, -1e6), 1e6))),
    sin=_exactly(mp.sin, _within_reach),
    cos=_exactly(mp.cos, _within_reach),
    tan=_exactly(mp.tan, _within_reach),
    sinh=_exactly(lambda x: mp.sinh(x) if abs(x) < 1e6 else mp.sign(x) * mp.inf),
    cosh=_exactly(lambda x: mp.cosh(x) if abs(x) < 1e6 else mp.inf),
    arcsin=_exactly(mp.asin, lambda x: abs(x) <= 1),
    arccos=_exactly(mp.acos, lambda x: abs(x) <= 1),
    arctan=_exactly(mp.atan),
    arcsinh=_exactly(mp.asinh),
    arccosh=_exactly(mp.acosh, lambda x: x >= 1),
    arctanh=_exactly(mp.atanh, lambda x: abs(x) < 1),
    floor=_exactly(mp.floor),
    rint=_exactly(mp.nint),
    pi=+mp.pi,
    reciprocal=_exactly(lambda x: 1 / x, lambda x: x != 0),
)


def larger(x, y):
    """The maximum, or NaN, also of mpmath's numbers."""
    return np.where((x > y) | (x != x), x, y)


def sigmoid(m, x):
    small = m.exp(-abs(x))
    return np.where(x > 0, m.lift(1), small) / (1 + small)


def gelu_tanh(m, x):
    return x * sigmoid(m, m.sqrt(8 / m.pi) * (x + x * x * x * 44715 / 1000000))


UNARY = {
    Fn.LEAKY_RELU: lambda m, x, p, q: np.where(x > 0, x, x * p),
    Fn.CLIP: lambda m, x, p, q: -larger(-larger(x, m.lift(p)), m.lift(-q)),
    Fn.SIGMOID: lambda m, x, p, q: sigmoid(m, x),
    Fn.TANH: lambda m, x, p, q: m.tanh(x),
    Fn.SQUARE: lambda m, x, p, q: x * x,
    Fn.LOG: lambda m, x, p, q: m.log(x),
    Fn.EXP: lambda m, x, p, q: m.exp(x),
    Fn.SQRT: lambda m, x, p, q: m.sqrt(x),
    Fn.RECIPROCAL: lambda m, x, p, q: m.reciprocal(x),
    Fn.SOFTPLUS: lambda m, x, p, q: larger(x, m.lift(0)) + m.log1p(m.exp(-abs(x))),
    Fn.ELU: lambda m, x, p, q: np.where(x > 0, x, m.expm1(-abs(x)) * p),
    Fn.ERF: lambda m, x, p, q: m.erf(x),
    Fn.SOFTSIGN: lambda m, x, p, q: x / (1 + abs(x)),
    Fn.STEP: lambda m, x, p, q: np.where(x != x, x, m.lift(x > 0)),
    Fn.FLOOR: lambda m, x, p, q: m.floor(x),
    Fn.ROUND: lambda m, x, p, q: m.rint(x),
    Fn.SIN: lambda m, x, p, q: m.sin(x),
    Fn.COS: lambda m, x, p, q: m.cos(x),
    Fn.GELU: lambda m, x, p, q: x * (1 + m.erf(x * p)) / 2,
    Fn.GELU_TANH: lambda m, x, p, q: gelu_tanh(m, x),
    Fn.TAN: lambda m, x, p, q: m.tan(x),
    Fn.ASIN: lambda m, x, p, q: m.arcsin(x),
    Fn.ACOS: lambda m, x, p, q: m.arccos(x),
    Fn.ATAN: lambda m, x, p, q: m.arctan(x),
    Fn.SINH: lambda m, x, p, q: m.sinh(x),
    Fn.COSH: lambda m, x, p, q: m.cosh(x),
    Fn.ASINH: lambda m, x, p, q: m.arcsinh(x),
    Fn.ACOSH: lambda m, x, p, q: m.arccosh(x),
    Fn.ATANH: lambda m, x, p, q: m.arctanh(x),
}
BINARY = {
    Fn2.PRODUCT: lambda m, x, y: x * y,
    Fn2.GATE: lambda m, x, y: sigmoid(m, x) * y,
    Fn2.GATE_TANH: lambda m, x, y: sigmoid(m, x) * m.tanh(y),
    Fn2.MAXIMUM: lambda m, x, y: larger(x, y),
    Fn2.HYPOT: lambda m, x, y: m.sqrt(x * x + y * y),
}


def _affine(m, op, v):
    return m.lift(op.bias) + sum(v[:, x] @ w.T if w.ndim == 2 else v[:, x] * w for w, x in op.terms)


def _energy(m, op, v):
    z = v[:, op.x] @ op.bands.matrix.T + op.bands.offset
    return (z * z) @ op.bands.gain.T


def softmax(m, x):
    powers = m.exp(x - reduce(larger, np.moveaxis(x, -1, 0))[..., None])
    return powers * m.reciprocal(powers.sum(axis=-1, keepdims=True))


def _normalised(m, f, x, y):
    power = (x * x).sum(axis=-1, keepdims=True) * f.weight
    if f.less_mean:
        mean = x.sum(axis=-1, keepdims=True) * f.weight
        power = larger(power - mean * mean, power * 0)
    return x * m.reciprocal(m.sqrt(power + f.epsilon))


VECTOR = {
    MatrixProduct: lambda m, f, x, y: x @ y,
    Softmax: lambda m, f, x, y: softmax(m, x),
    Mixture: lambda m, f, x, y: softmax(m, x) @ y,
    Normalisation: _normalised,
}


def _vector(m, op, v):
    result = VECTOR[type(op.function)](m, op.function, v[:, op.left], v[:, op.right])
    return result.reshape(len(v), -1)


STEPS = {
    Linear: lambda m, op, v: (v[:, op.x] @ op.weight.T).reshape(len(v), -1),
    Sum: lambda m, op, v: (v[:, op.x] * op.scale).sum(axis=1) + m.lift(op.bias),
    Unary: lambda m, op, v: UNARY[op.function](m, v[:, op.x], op.p, op.q),
    Binary: lambda m, op, v: BINARY[op.function](m, v[:, op.x[0]], v[:, op.x[1]]),
    Affine: _affine,
    Energy: _energy,
    Vector: _vector,
}


def evaluate(m, network, points, steps=STEPS):
    """[point, slot]: every value of a graph or of a program, in the arithmetic m."""
    x = m.lift(points)
    ops = (Load(np.arange(x.shape[1])), *network.nodes) if type(network) is Graph else network.ops
    values, at = np.empty((len(x), sum(op.size for op in ops)), x.dtype), 0
    for op in ops:
        new = x[:, op.positions] if type(op) is Load else steps[type(op)](m, op, values)
        values[:, at : at + op.size] = new
        at += op.size
    return values


class Escape(Exception):
    """A true value lies outside what an engine proved."""


class Oracle:
    """A graph's values at some points. `executed` holds float32 runs of it at the same points."""

    def __init__(self, graph, points, executed=None):
        self.graph, self.points, self.executed = graph, points, executed
        self.screened = cache(lambda network: evaluate(LONG, network, points))
        self._exact = cache(lambda network, k: evaluate(EXACT, network, points[k : k + 1]))

    def refute(self, name, broken, program=None):
        """Raise `Escape` if broken(values, lift) marks a point: of the graph, or of a program.

        `lift` takes float64 to the arithmetic of the values. Long doubles only name the suspects.
        """
        network = program or self.graph
        runs = [(name, self.screened(network), lambda k: self._exact(network, k))]
        if self.executed is not None and program is None:
            runs += [(f"{name}, run in float32", LONG.lift(self.executed), self._lifted)]
        for label, values, exact in runs:
            for k in _marked(broken(values, LONG.lift))[:CONFIRMED]:
                if len(_marked(broken(exact(k), EXACT.lift))):
                    raise Escape(f"{label}, at x = {self.points[k].tolist()}")

    def _lifted(self, k):
        return EXACT.lift(self.executed[k : k + 1])


def _marked(flags):
    return np.flatnonzero(np.reshape(flags, (len(flags), -1)).any(axis=1)).tolist()

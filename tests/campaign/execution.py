"""Float32 runs of a graph that take the liberties which docs/guarantees.md allows."""

from types import SimpleNamespace

import numpy as np

from starreach.ir.nodes import Binary, Linear, Sum, Unary, Vector
from starreach.relaxations.functions import Fn, Fn2
from tests.campaign.oracle import LONG, STEPS, evaluate

#: The stated accuracy of activations, less room for the rounding of the spoilt result.
ACCURACY = 0.9 * 2.0**-20
ROUNDED_ONCE = (Fn.LEAKY_RELU, Fn.SQUARE)
RELATIVE = (Fn.SQRT, Fn.RECIPROCAL)
CHOICES = (Fn.CLIP, Fn.STEP, Fn.FLOOR, Fn.ROUND)


def execute(graph, points, rng):
    """[point, slot]. Sums are shuffled, activations spoilt, and half the runs flush subnormals."""
    flushes = rng.random(len(points)) < 0.5

    def rounded(x):
        x = np.array(x, np.float32)
        x[flushes] = np.where(np.abs(x[flushes]) < 2.0**-126, 0, x[flushes])
        return x

    def total(terms):
        result = np.zeros(terms.shape[:-1], np.float32)
        for k in rng.permutation(terms.shape[-1]):
            result = rounded(result + terms[..., k])
        return result

    def linear(m, op, v):
        products = rounded(v[:, op.x][:, :, None, :] * op.weight)
        return total(products).reshape(len(v), -1)

    def weighted(m, op, v):
        bias = np.broadcast_to(op.bias[:, None], (len(v), op.size, 1))
        return total(rounded(np.concatenate([v[:, op.x.T] * op.scale.T, bias], axis=-1)))

    def unary(m, op, v):
        y = STEPS[Unary](LONG, op, LONG.lift(v))
        if op.function in CHOICES or (op.function is Fn.LEAKY_RELU and op.p == 0):
            return y  # a choice, not arithmetic
        if op.function not in ROUNDED_ONCE:
            room = ACCURACY * (np.abs(y) + (op.function not in RELATIVE))
            if op.function in (Fn.SIN, Fn.COS):
                room += ACCURACY * np.abs(v[:, op.x])
            elif op.function is Fn.TAN:
                room += ACCURACY * np.abs(v[:, op.x]) * (1 + y * y)
            elif op.function in (Fn.GELU, Fn.GELU_TANH):
                room = 7 * ACCURACY * np.abs(v[:, op.x])
            y = y + room * rng.integers(-1, 2, y.shape)
        return rounded(np.maximum(y, 0) if op.function is Fn.EXP else y)

    def binary(m, op, v):
        y = STEPS[Binary](LONG, op, LONG.lift(v))
        return y if op.function is Fn2.MAXIMUM else rounded(y)

    def vector(m, op, v):
        x = v[:, op.left]
        if op.columns:
            terms = x[:, :, None] * v[:, op.right.T][:, None]
            return total(rounded(terms)).reshape(len(v), -1)
        powers = np.exp(LONG.lift(rounded(x - x.max(axis=-1, keepdims=True))))
        spoilt = powers + ACCURACY * (1 + powers) * rng.integers(-1, 2, powers.shape)
        powers = rounded(np.maximum(spoilt, 0))
        return rounded(powers / total(powers)[..., None]).reshape(len(v), -1)

    steps = {Linear: linear, Sum: weighted, Unary: unary, Binary: binary, Vector: vector}
    return evaluate(SimpleNamespace(lift=np.float32), graph, points, steps)

"""Spellings that lower to one function. The campaign checks that their values are kept."""

import numpy as np
import pytest

from starreach.ir.concrete import Evaluator
from starreach.ir.lowering import lower
from starreach.ir.nodes import Binary, Unary
from starreach.ir.ops import Energy
from starreach.ir.tensor import Builder
from starreach.relaxations.functions import Fn

ROOT = float(np.float32(0.5**0.5))
WEIGHT = np.random.default_rng(0).normal(size=(4, 4))


def power(x):
    return x[:2] * x[:2] + x[2:].apply(Fn.SQUARE)


def traced(function):
    builder = Builder((4,))
    return builder.finish(function(builder.input.linear(WEIGHT)))


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: power(x).apply(Fn.SQRT), {"HYPOT"}),
        (lambda x: x.reshape(2, 2).apply(Fn.SQUARE).sum(-1).apply(Fn.SQRT), {"HYPOT"}),
        (lambda x: (power(x) + 0.25).apply(Fn.SQRT), {"HYPOT"}),
        (lambda x: (power(x) + 0.25).apply(Fn.SQRT).apply(Fn.SQUARE), {"SQUARE"}),
        (lambda x: (power(x) * 2 + 0.25).apply(Fn.SQRT), {"SQUARE", "SQRT"}),
        (lambda x: x.apply(Fn.SQUARE).sum(-1).apply(Fn.SQRT), {"SQUARE", "SQRT"}),
        (lambda x: x * ((x * ROOT).apply(Fn.ERF) + 1) * 0.5, {"GELU"}),
        (lambda x: (x * 0.5) * (1 - (x * -ROOT).apply(Fn.ERF)), {"GELU"}),
        (lambda x: x * (((x * ROOT).apply(Fn.ERF) + 1) * 0.5), {"GELU"}),
        (lambda x: (x * 0.5) * (1 - (-x * ROOT).apply(Fn.ERF)), {"GELU"}),
        (lambda x: x * (1 - (x * ROOT).apply(Fn.ERF)), {"ERF", "PRODUCT"}),
        (lambda x: x[::-1] * ((x * ROOT).apply(Fn.ERF) + 1), {"ERF", "PRODUCT"}),
        (lambda x: (x + 1) * ((x * ROOT).apply(Fn.ERF) + 1), {"ERF", "PRODUCT"}),
    ],
)
def test_a_spelling_is_fused_only_where_it_keeps_values_and_gradients(function, names):
    graph = traced(function)
    ops = lower(graph).ops
    assert {op.function.name for op in ops if isinstance(op, Unary | Binary)} == names
    x, run = np.array([0.3, -1.2, 0.7, 0.1]), Evaluator(lower(graph, bands=False), 1)
    outputs = run.outputs(x[:, None])
    assert outputs.ravel() == pytest.approx(graph.evaluate(x).ravel(), abs=1e-14)
    ahead, behind = (graph.evaluate(x + h * np.eye(4)).reshape(4, -1) for h in (1e-6, -1e-6))
    gradient = run.gradients(np.ones_like(outputs)).ravel()
    assert gradient == pytest.approx((ahead - behind).sum(axis=1) / 2e-6, abs=1e-6)


def test_a_squared_magnitude_is_still_a_band_energy():
    graph = traced(lambda x: power(x).apply(Fn.SQRT).apply(Fn.SQUARE).linear(np.ones((1, 2))))
    assert isinstance(lower(graph).ops[-1], Energy)

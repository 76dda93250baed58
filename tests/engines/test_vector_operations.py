"""Attention, norms and band energies in the engines: fusion, gradients and bounds."""

import numpy as np
import pytest

import starreach as sr
from starreach.engines.decide import decide
from starreach.engines.settings import Settings
from starreach.ir.concrete import Evaluator
from starreach.ir.lowering import lower
from starreach.ir.nodes import Vector
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn
from tests.networks import around, log_bands, points, query, traced

WEIGHTS = np.random.default_rng(0).normal(size=(4, 4, 4)) / 2


def encoder(x):
    """One head of attention, a skip connection and a layer norm."""
    q, k, v = (x.linear(weight) for weight in WEIGHTS[:3])
    mixed = x + (q @ k.transpose(1, 0)).softmax() @ v
    return sr.LayerNorm(np.ones(4), np.zeros(4)).build(mixed).tanh().linear(WEIGHTS[3])


def magnitude_squared(x):
    """A root of a sum of squares that is squared again, as in a power spectrum."""
    power = x.linear(WEIGHTS[0]).apply(Fn.SQUARE).linear(np.abs(WEIGHTS[1])) + 0.5
    return power.apply(Fn.SQRT).apply(Fn.SQUARE)


GRAPHS = {"encoder": traced((3, 4), encoder), "bands": log_bands(floor=0.1)}


def test_an_encoder_is_fused_into_vector_operations():
    fused = {
        type(op.function).__name__ for op in lower(GRAPHS["encoder"]).ops if isinstance(op, Vector)
    }
    assert fused == {"MatrixProduct", "Mixture", "Normalisation"}


def test_a_root_and_a_square_cancel():
    graph = traced((2, 4), magnitude_squared)
    program, x = lower(graph, bands=False), np.random.default_rng(0).normal(size=(2, 4))
    assert Fn.SQRT not in [getattr(op, "function", None) for op in program.ops]
    computed = Evaluator(program, 1).outputs(x.reshape(-1, 1))
    np.testing.assert_allclose(computed.ravel(), graph.evaluate(x).ravel(), rtol=1e-12)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_attacks_gradient_is_the_difference_quotient(name):
    graph, rng = GRAPHS[name], np.random.default_rng(0)
    x, weight = rng.normal(size=graph.input_size), rng.normal(size=graph.output.size)
    evaluator = Evaluator(lower(graph, bands=False), 1)
    evaluator.outputs(x[:, None])
    ahead, behind = (
        graph.evaluate((x + h * np.eye(len(x))).reshape(-1, *graph.input_shape)).reshape(len(x), -1)
        for h in (1e-6, -1e-6)
    )
    expected = (ahead - behind) @ weight / 2e-6
    assert evaluator.gradients(weight[:, None]).ravel() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize(
    "options", [{"method": "star"}, {"method": "deeppoly", "standalone": True}]
)
def test_bounds_hold_every_sample_and_are_near_them(name, arithmetic, options):
    graph = GRAPHS[name]
    box, sides = around(graph, 0.01), Property.between(*np.zeros((2, graph.output.size)))
    settings = Settings(timeout=1e3, arithmetic=arithmetic, **options)
    low, high = decide(query(graph, box, sides), settings).clause_lower.reshape(2, -1) * [[1], [-1]]
    y = graph.evaluate(points(box)).reshape(500, -1)
    assert ((low <= y) & (y <= high)).all()
    assert (high - low).sum() < 3 * np.ptp(y, axis=0).sum()

"""Networks that once got a false bound. Each has one output, whose true range is known."""

import numpy as np
import pytest

import starreach as sr
from starreach.engines.decide import decide
from starreach.engines.query import Query
from starreach.engines.reach import reach
from starreach.engines.settings import METHODS, Settings
from starreach.ir.lowering import lower
from starreach.ir.tensor import Builder
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn
from starreach.sets.box import Box
from starreach.sets.star import Star


def band(z, gain=1.0, then=lambda power: power):
    return then(z.apply(Fn.SQUARE)).linear(np.full((1, 1), gain))


#: The network, the input's range, the arithmetic, and a value that the output can take.
ESCAPES = {
    "a negative product underflows to zero": (
        lambda x: (x * 1e-200 * 1e200 * 1e200).apply(Fn.CLIP, -1, 1),
        (-3e-200, -2e-200),
        "real",
        -1.0,
    ),
    "a band's matrix underflows": (
        lambda x: band(x * 1e200 * 1e200 * 1e-200 * 1e-200),
        (1.0, 2.0),
        "real",
        3.9,
    ),
    "a band's gain underflows": (
        lambda x: band(x * 1.0, 1e-200, lambda power: power * 1e200 * 1e200 * 1e-200),
        (1.0, 2.0),
        "real",
        3.9,
    ),
    "a run underflows inside a band": (
        lambda x: band(x * 1e-30 * 1e-30 * 1e30 * 1e30),
        (1.0, 2.0),
        "float32",
        0.0,
    ),
    "a run overflows inside a band": (
        lambda x: band(x * 1e20, 1e-20),
        (1.0, 2.0),
        "float32",
        1e300,
    ),
    "the complement of an inaccurate sigmoid": (
        lambda x: 1 - x.sigmoid(),
        (20.0, 21.0),
        "float32",
        -1.9 * 2.0**-20,
    ),
    "an inaccurate sigmoid passes 1": (
        lambda x: x.sigmoid(),
        (20.0, 21.0),
        "float32",
        1 + 2.0**-23,
    ),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ESCAPES)
def test_the_value_is_inside(name, method):
    network, (low, high), arithmetic, value = ESCAPES[name]
    builder, settings = Builder((1,)), Settings(method, 0.05, arithmetic)
    graph = builder.finish(network(builder.input))
    lower, upper = reach(graph, Star.from_bounds([low], [high]), settings).bounds()
    assert lower[0] <= value <= upper[0]
    for sign in (1.0, -1.0):
        prop = Property(np.array([[sign]]), np.array([-sign * value]), np.array([0]))
        query = Query(graph, Box([low], [high]), prop, lambda x: False, np.float64, logits=False)
        assert decide(query, settings).margin_lower <= 0


@pytest.mark.parametrize("method", METHODS)
def test_an_input_as_an_output_keeps_its_radius_in_float32_generators(method):
    builder, radius = Builder((200,)), np.full(200, 1 + 2.0**-25)
    large = builder.input.linear(np.zeros((200, 200)))
    graph = builder.finish(builder.concatenate([builder.input[:1], large]))
    prop = Property(np.eye(1, 201), np.array([1 + 2.0**-26]), np.array([0]))
    query = Query(graph, Box(-radius, radius), prop, lambda x: False, np.float64)
    assert decide(query, Settings(method, 0.05)).margin_lower <= -(2.0**-26)


def test_a_root_of_a_deep_sum_of_squares_is_lowered():
    builder = Builder((1,))
    total = builder.input.apply(Fn.SQUARE)
    for _ in range(1500):
        total = builder.combine([(0.5, total), (0.5, total)])
    assert lower(builder.finish(total.apply(Fn.SQRT).apply(Fn.SQUARE))).outputs.shape == (1,)


@pytest.mark.parametrize("method", ["star", "deeppoly", "auto"])
def test_a_ball_keeps_its_radius_where_its_squares_would_underflow_in_float32(method):
    rng = np.random.default_rng(0)
    small, large = 1e-25 * rng.normal(size=(200, 200)), 1e25 * np.eye(200)[:1]
    model = sr.Sequential(sr.Dense(small), sr.Activation("tanh"), sr.Dense(large))
    most = np.linalg.norm(large @ small)  # This is the output's largest value in the unit ball.
    data = sr.Dataset([np.zeros(200)])
    for tolerance, is_proved in (0.9 * most, False), (1.1 * most, True):
        (row,) = sr.verify(model, data, sr.L2(1), tolerance=tolerance, method=method).rows
        assert (row.verdict == "verified") == is_proved

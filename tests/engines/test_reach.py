"""`reach` on unions, and layer by layer against the whole model."""

import pickle
from functools import reduce

import numpy as np
import pytest

import starreach as sr

RNG = np.random.default_rng(0)
RELU = [
    sr.Dense(RNG.normal(size=(5, 2)), RNG.normal(size=5) * 0.3),
    sr.Activation("relu"),
    sr.Dense(RNG.normal(size=(4, 5)), RNG.normal(size=4) * 0.3),
    sr.Activation("relu"),
    sr.Dense(RNG.normal(size=(2, 4))),
]
CNN_LSTM = [
    sr.Conv1D(RNG.normal(size=(6, 3, 3)) * 0.6),
    sr.Activation("relu"),
    sr.LSTM(RNG.normal(size=(24, 6)) * 0.6, RNG.normal(size=(24, 6)) * 0.6),
    sr.Dense(RNG.normal(size=(3, 6))),
]
SQUARE, X = sr.Star.from_bounds([-1, -1], [1, 1]), RNG.normal(size=(12, 3))


def through(layers, star, *method):
    return reduce(lambda s, layer: layer.reach(s, *method), layers, star)


def width(star):
    return np.ptp(star.bounds(), axis=0).mean()


def test_exact_reach_goes_on_layer_by_layer():
    whole = sr.Sequential(*RELU).reach(SQUARE, "exact-star")
    stepped = through(RELU, SQUARE, "exact-star")
    assert (len(stepped), stepped.exact, whole.exact) == (len(whole), True, True)
    np.testing.assert_allclose(stepped.bounds(), whole.bounds(), atol=1e-9)
    # The pieces of the input tile the square.
    assert sum((SQUARE + 0 * piece).volume() for piece in stepped) == pytest.approx(4)
    assert all(sr.Sequential(*RELU)(x) in stepped for x in SQUARE.sample(10, seed=0))


@pytest.mark.parametrize("method", ["auto", "interval", "star", "deeppoly", "approx-star"])
def test_every_method_takes_a_union(method):
    union = SQUARE.within(0.5, 1) | SQUARE.within(-1, -0.5) | SQUARE.within(3, 4)
    model = sr.Sequential(*RELU, sr.Activation("tanh"))
    out = model.reach(union, method)
    assert (len(out), out.exact) == (2, False)
    assert all(model(x) in out for x in union.sample(8, seed=0))
    assert len(model.reach(union, "exact-star", max_stars=3)) <= 3


def test_a_union_and_its_image_correspond_member_by_member():
    union = sr.Star.from_bounds([0], [1]) | sr.Star.from_bounds([5], [6])
    gap = sr.Dense([[1.0]]).reach(union) - union
    assert (len(gap), gap.exact) == (2, True)
    np.testing.assert_allclose(gap.bounds(), 0, atol=1e-9)
    assert not (sr.Activation("relu").reach(union, "exact-star") - union).exact


def test_an_affine_layer_keeps_a_union_exact():
    assert RELU[0].reach(SQUARE.split_relu()).exact
    assert not RELU[0].reach(SQUARE.split_relu(max_stars=1)).exact


@pytest.mark.parametrize("method", ["star", "deeppoly", "auto"])
@pytest.mark.parametrize("radius", [0.01, 0.15])
def test_layer_by_layer_is_as_tight_as_the_whole_model(method, radius):
    star, model = sr.Star.from_bounds(X - radius, X + radius), sr.Sequential(*CNN_LSTM)
    stepped = through(CNN_LSTM, star, method)
    assert width(stepped) <= 1.05 * width(model.reach(star, method))
    low, high = stepped.bounds()
    for corner in np.random.default_rng(0).choice([-radius, radius], (20, *X.shape)):
        assert ((low <= (y := model(X + corner))) & (y <= high)).all()


def test_the_default_goes_on_to_deeppoly_when_the_zonotope_blows_up():
    star, model = sr.Star.from_bounds(X - 0.15, X + 0.15), sr.Sequential(*CNN_LSTM)
    default, zonotope = width(model.reach(star)), width(model.reach(star, "star"))
    assert default == pytest.approx(width(model.reach(star, "deeppoly")))
    assert default < 0.9 * zonotope


def test_a_reached_set_stands_for_the_true_outputs_through_indexing():
    star = sr.Star.from_bounds(X - 0.15, X + 0.15)
    hidden = through(CNN_LSTM[:2], star, "deeppoly")[::-1][:6]
    out = through(CNN_LSTM[2:], hidden, "deeppoly")
    low, high = out.bounds()
    for point in hidden.sample(30, seed=0):
        y = sr.Sequential(*CNN_LSTM[2:])(point)
        assert ((low <= y) & (y <= high)).all()
    assert pickle.loads(pickle.dumps(out)).parts.origin is None


def test_later_edits_of_a_layer_do_not_change_a_set():
    first = sr.Dense([[1.0, 1.0]])
    hidden = first.reach(SQUARE, "deeppoly")
    first.weight[:] = 0
    np.testing.assert_allclose(RELU[1].reach(hidden, "deeppoly").bounds(), [[0], [2]], atol=1e-9)


def test_approx_star_keeps_the_zonotope_when_its_time_runs_out():
    layer = sr.Sequential(sr.Dense([[1.0, 1.0], [1.0, 1.1]]), sr.Activation("tanh"))
    y = layer.reach(sr.Star.from_bounds([0, 0], [0.1, 0.1]), "approx-star", timeout=1e-9)
    assert np.ptp((y[0] - y[1]).bounds()) < 0.02  # A box would give 0.4.


def test_a_unit_that_is_off_adds_no_variable():
    y = sr.Activation("relu").reach(sr.Star([-5.0, -4.0, 3.0], np.ones((3, 1))), "star")
    assert len(y.parts.forms.variables) == 1

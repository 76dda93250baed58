"""Recurrent layers from given states, and layers as a user makes and prints them."""

import numpy as np
import pytest

import starreach as sr

normal = np.random.default_rng(0).normal


def made(kind, units=3, **options):
    rng, rows = np.random.default_rng(1), kind.gates * units
    return kind(*(rng.normal(size=s) for s in ((rows, 2), (rows, units), rows, rows)), **options)


def around(x, radius):
    return sr.Star.from_bounds(x - radius, x + radius)


def holds(star, y):
    low, high = star.bounds()
    return (low - 1e-12 <= y).all() and (y <= high + 1e-12).all()


def width(star):
    return np.ptp(star.bounds(), axis=0).sum()


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_states_and_parameters_of_pytorch(name):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, name)(2, 3, bidirectional=True).double()
    forward, backward = (
        getattr(sr, name)(*weights, sequences=True, reverse=bool(k))
        for k, weights in enumerate(module.all_weights)
    )
    x, first = normal(size=(4, 2)), normal(size=(2, 2, 3))  # [h or c, direction, unit]

    def theirs(x, first):
        h, c = torch.tensor(first)
        y, last = module(torch.tensor(x), (h, c) if name == "LSTM" else h)
        return y.detach().numpy(), (
            torch.stack(last, 1) if name == "LSTM" else last
        ).detach().numpy()

    def ours(parts):
        return tuple((parts[0, k], parts[1, k]) if name == "LSTM" else parts[0, k] for k in (0, 1))

    layer = sr.Bidirectional(forward, backward)
    for found, wanted in zip(
        layer(x, initial=ours(first), final=True), theirs(x, first), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-12)
    y, last = layer.reach(around(x, 0.05), initial=ours(around(first, 0.1)), final=True)
    for _ in range(20):
        true = theirs(
            x + 0.05 * np.sign(normal(size=x.shape)),
            first + 0.1 * np.sign(normal(size=first.shape)),
        )
        assert holds(y, true[0])
        for sets, values in zip(last, true[1], strict=True):
            assert all(map(holds, sets, values)) if name == "LSTM" else holds(sets, values)


@pytest.mark.parametrize("method", ["star", "deeppoly", "approx-star"])
@pytest.mark.parametrize("kind", [sr.LSTM, sr.GRU, sr.RNN])
def test_piece_by_piece_is_as_tight_as_the_whole(kind, method):
    first, layer, x = (
        sr.Sequential(sr.Dense(np.eye(2)), sr.Activation("tanh")),
        made(kind),
        normal(size=(6, 2)),
    )
    star, state = first.reach(around(x, 0.15), method), None
    for t in (0, 2, 4):
        y, state = layer.reach(star[t : t + 2], method, initial=state, final=True)
    assert width(y) < 1.05 * width(layer.reach(star, method))
    for _ in range(50):
        assert holds(y, layer(first(x + 0.15 * np.sign(normal(size=x.shape)))))


def test_a_state_is_correlated_with_the_input():
    x, layer = sr.Star.from_bounds([[0.0]], [[1.0]]), sr.RNN([[1.0]], [[-1.0]])
    assert width(layer.reach(x, initial=x[0])) < 1e-9
    assert width(layer.reach(x, initial=sr.Star.from_bounds([0.0], [1.0]))) > 1.5


def test_exact_pieces_and_a_union_of_states():
    layer, star = made(sr.RNN, activation="relu"), around(normal(size=(2, 2)), 1.0)
    _, h = layer.reach(star[:1], "exact-star", final=True)
    y = layer.reach(star[1:], "exact-star", initial=h)
    assert len(h) > 1
    assert y.exact
    np.testing.assert_allclose(y.bounds(), layer.reach(star, "exact-star").bounds(), atol=1e-7)


def test_states_that_do_not_fit():
    star = around(np.zeros((2, 2)), 0.1)
    with pytest.raises(sr.InputError, match=r"initial=\(h, c\)"):
        made(sr.LSTM).reach(star, initial=np.zeros(3))
    with pytest.raises(sr.InputError, match=r"shape \[3\], not \[2, 3\]"):
        made(sr.GRU).reach(star, initial=(np.zeros(3), np.zeros(3)))
    with pytest.raises(sr.InputError, match="NaN"):
        made(sr.RNN).reach(star, initial=np.full(3, np.nan))


def test_layers_print_what_they_are():
    model = sr.Sequential(
        sr.Conv1D(np.ones((2, 3, 5)), groups=2, padding="same"),
        sr.MaxPool1D(2),
        sr.Residual(sr.Activation("leaky_relu", alpha=0.5)),
        made(sr.GRU, sequences=True),
        sr.Dense(np.ones((4, 3))),
    )
    assert repr(model).splitlines() == [
        "Sequential(",
        "  0: Conv1D(6 → 2, size=5, padding='same', groups=2)",
        "  1: MaxPool1D(size=2, stride=2)",
        "  2: Residual(Activation('leaky_relu', alpha=0.5))",
        "  3: GRU(2 → 3, sequences=True)",
        "  4: Dense(3 → 4)",
        ")",
    ]
    assert model[1:3].layers == model.layers[1:3]


def test_a_subclass_may_keep_its_own_layers():
    class Twice(sr.Model):
        def __init__(self):
            self.layers = [sr.Dense([[3.0]])]

        def build(self, x):
            return 2 * self.layers[0].build(x)

    assert Twice()([1.0]) == Twice()[:]([1.0]) == 6

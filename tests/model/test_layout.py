import numpy as np
import pytest

import starreach as sr
from starreach.model.layout import Layout, resolve_layout
from starreach.model.wrappers import Arranged
from tests.importers.oracles import model, node, recurrent_weights

RNG = np.random.default_rng(0)
SEQUENCE = RNG.normal(size=(5, 3))


def lstm(axes, declared=None, output="_ y"):
    """An LSTM of 3 features whose input has these axes, with batch and time free by default."""
    units = [k for k, letter in enumerate(axes) if letter == "1"]
    rest = axes.replace("1", "")
    nodes = [node("Squeeze", "x units", "s") if units else node("Identity", "x", "s")]
    if "b" in rest:
        nodes.append(node("Transpose", "s", "t", perm=[rest.index(k) for k in "tbf"]))
    else:
        nodes.append(node("Unsqueeze", "s one", "t"))
    nodes.append(node("LSTM", "t W R B", output, hidden_size=4))
    constants = recurrent_weights("LSTM", 3, 4) | {"units": units or [0], "one": [1]}
    declared = declared or [{"f": 3, "1": 1}.get(letter) for letter in axes]
    return sr.load_model(model(nodes, declared, constants))


@pytest.mark.parametrize("axes", ["tbf", "btf", "bft", "b1ft", "b1tf", "btf1", "tf"])
@pytest.mark.parametrize("output", ["_ y", "y"], ids=["last", "every"])
@pytest.mark.parametrize("steps", [[5, 7], [3], [1, 1, 1, 4]])
def test_symbolic_batch_and_time_are_told_apart(axes, output, steps):
    loaded = lstm(axes, output=output)
    layout = resolve_layout(loaded, [(n, 3) for n in steps])
    assert layout.axes == axes
    assert loaded.layouts() == [axes]


@pytest.mark.parametrize("axes", ["btf", "bft"])
@pytest.mark.parametrize("declared", [[1, 3, 3], [None, None, None]])
def test_the_recurrence_tells_time_from_features_when_the_shape_does_not(axes, declared):
    assert resolve_layout(lstm(axes, declared), [(3, 3)]).axes == axes


def test_a_convolution_tells_time_from_features():
    proto = model([node("Conv", "x w")], [1, 4, 4], {"w": RNG.normal(size=(2, 4, 2))})
    assert resolve_layout(sr.load_model(proto), [(4, 4)]).axes == "bft"


def test_a_true_ambiguity_asks_for_the_layout():
    nodes = [node("Flatten", "x", "flat"), node("MatMul", "flat w")]
    loaded = sr.load_model(model(nodes, [1, 3, 3], {"w": RNG.normal(size=(9, 2))}))
    with pytest.raises(sr.InputError, match='`layout="btf"` or `layout="bft"`'):
        resolve_layout(loaded, [(3, 3)])
    assert resolve_layout(loaded, [(3, 3)], " BFT").axes == "bft"


@pytest.mark.parametrize(
    ("declared", "shapes", "layout", "words"),
    [
        (None, [(5, 4)], None, "takes 3 features, but the data has 4"),
        (None, [(5, 3), (5, 2)], None, "takes 3 features, but the data has 2"),
        (None, [(3, 7)], None, "has 7.*features × time"),
        (None, [(3, 1)], None, "takes 3 features, but the data has 1"),
        (None, [(800,)], None, "takes 3 features, but the data has 1"),
        ([1, 5, 3], [(5, 3), (6, 3)], None, "takes 5 time steps, but the data has 6"),
        (None, [(5, 3)], "tf", "has 2 axes"),
        (None, [(5, 3)], "bft", "takes 3 time steps, but the data has 5"),
        (None, [(5, 3)], "bt1", "has no f"),
        (None, [(5, 3)], "ttf", "at most once"),
        (None, [(5, 3), (5,)], None, "every sample"),
    ],
)
def test_a_misfit_is_named(declared, shapes, layout, words):
    with pytest.raises(sr.InputError, match=words):
        resolve_layout(lstm("btf", declared), shapes, layout)


def test_waveforms_and_plain_vectors():
    nodes = [node("Unsqueeze", "x one", "u"), node("Conv", "u w", "c"), node("GlobalMaxPool", "c")]
    wave = sr.load_model(model(nodes, [None, None], {"one": [1], "w": np.ones((2, 1, 4))}))
    assert resolve_layout(wave, [(20,), (30,)]) == Layout("bt")
    assert resolve_layout(wave, [(20, 1)]) == Layout("bt")
    with pytest.raises(sr.InputError, match="does not fit"):  # stereo is not a batch of two
        resolve_layout(wave, [(20, 2)])
    mlp = sr.load_model(model([node("MatMul", "x w")], [None, 5], {"w": np.ones((5, 2))}))
    for shape in ((5,), (1, 5), (5, 1)):
        layout = resolve_layout(mlp, [shape])
        assert layout.shape(shape) == (1, 5)
    with pytest.raises(sr.InputError, match="takes 5 features, but the data has 6"):
        resolve_layout(mlp, [(6,)])


def test_layers_take_batch_time_features():
    rnn = sr.RNN(np.ones((2, 1)), np.ones((2, 2)))
    assert resolve_layout(rnn, [(5,)]).axes == resolve_layout(rnn, [(5, 1)]).axes == "btf"
    with pytest.raises(sr.InputError, match="takes 1 features"):
        resolve_layout(rnn, [(5, 3)])


@pytest.mark.parametrize("axes", ["tbf", "b1ft", "tf"])
def test_a_model_in_any_layout_can_follow_a_layer(axes):
    chain = sr.Sequential(sr.Dense(2 * np.eye(3)), Arranged(lstm(axes)))
    for x in (SEQUENCE[:1], SEQUENCE):
        expected = lstm("btf").evaluate(2 * x[None])
        np.testing.assert_allclose(chain.evaluate(x), expected, atol=1e-12)
        np.testing.assert_allclose(chain.replay(x[None]), expected, atol=1e-6)

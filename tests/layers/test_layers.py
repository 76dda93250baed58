import pickle

import numpy as np
import pytest

import starreach as sr
from starreach.layers.activations import FUNCTIONS
from starreach.model import trace_cache as freshness
from tests.importers.oracles import attacked_outputs, corner_outputs

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(0, 0.5, shape)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    with module.no_grad():
        yield module


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_stacked_bidirectional_cells_match_pytorch(torch, name):
    module = getattr(torch.nn, name)(3, 4, 2, batch_first=True, bidirectional=True).double()
    weights = [[w.detach().numpy() for w in group] for group in module.all_weights]

    def layer(k, sequences):
        cell = getattr(sr, name)
        backward = cell(*weights[k + 1], sequences=sequences, reverse=True)
        return sr.Bidirectional(cell(*weights[k], sequences=sequences), backward)

    for steps in (1, 3, 6):
        x = normal(2, steps, 3)
        every, state = module(torch.tensor(x))
        last = torch.cat(tuple((state[0] if name == "LSTM" else state)[-2:]), -1)
        for sequences, expected in ((True, every), (False, last)):
            model = sr.Sequential(layer(0, True), layer(2, sequences))
            np.testing.assert_allclose(model(x), expected.numpy(), atol=1e-12)
            np.testing.assert_allclose(model(x[0]), expected[0].numpy(), atol=1e-12)


@pytest.mark.parametrize(("channels", "groups"), [(4, 1), (4, 2), (4, 4), (24, 2)])
@pytest.mark.parametrize(
    ("stride", "dilation", "padding", "pads"),
    [
        (1, 1, "valid", (0, 0)),
        (2, 2, "causal", (6, 0)),
        (1, 1, "same", (1, 2)),
        (2, 1, "same", (1, 2)),
        (3, 2, 2, (2, 2)),
        (1, 1, (0, 5), (0, 5)),
    ],
)
def test_convolution_matches_pytorch(torch, channels, groups, stride, dilation, padding, pads):
    weight, bias, x = normal(8, channels // groups, 4), normal(8), normal(9, channels)
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    padded = torch.nn.functional.pad(torch.tensor(x.T), pads)
    expected = torch.conv1d(padded, torch.tensor(weight), torch.tensor(bias), **options)
    found = sr.Conv1D(weight, bias, padding=padding, **options)(x)
    np.testing.assert_allclose(found, expected.numpy().T, atol=1e-12)


def test_pooling_and_norms_match_pytorch(torch):
    f, x, v = torch.nn.functional, normal(9, 3), torch.rand(4, 3).double()
    t = torch.tensor(x)
    for layer, expected in [
        (sr.MaxPool1D(3, stride=2, padding=1), f.max_pool1d(t.T, 3, 2, 1).T),
        (sr.AveragePool1D(3, stride=2, padding=1), f.avg_pool1d(t.T, 3, 2, 1, False, False).T),
        (sr.GlobalMaxPool(), t.amax(0)),
        (sr.GlobalAveragePool(), t.mean(0)),
        (sr.BatchNorm(*v.numpy()), f.batch_norm(t, *v)),
        (sr.LayerNorm(*v[:2].numpy()), f.layer_norm(t, [3], *v[:2])),
    ]:
        np.testing.assert_allclose(layer(x), expected.numpy(), atol=1e-12)


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_activations_match_pytorch(torch, name):
    f, x = torch.nn.functional, np.linspace(-5, 5, 21)
    own = {
        "clip": lambda t: t,
        "gelu_tanh": lambda t: f.gelu(t, approximate="tanh"),
        "softmax": lambda t: t.softmax(0),
        "log_softmax": lambda t: t.log_softmax(0),
    }
    function = own.get(name) or getattr(f, name.replace("hard_", "hard"))
    np.testing.assert_allclose(sr.Activation(name)(x), function(torch.tensor(x)), atol=1e-12)


def network():
    return sr.Sequential(
        sr.Conv1D(normal(4, 2, 2), normal(4), padding="causal"),
        sr.Activation("relu"),
        sr.MaxPool1D(2),
        sr.GRU(normal(9, 4), normal(9, 3), normal(9), sequences=True, reset_after=False),
        sr.LSTM(normal(16, 3), normal(16, 4), normal(16)),
        sr.Dense(normal(3, 4), normal(3)),
    )


@pytest.mark.parametrize("method", ["interval", "star", "star-lp", "exact-star", "deeppoly"])
def test_reach_encloses_sampled_and_attacked_outputs_at_each_length(method):
    model = network()
    for steps in (2, 5):
        x = normal(steps, 2)
        low, high = model.reach(sr.Star.from_bounds(x - 0.05, x + 0.05), method).bounds()
        outputs = np.concatenate([f(model, x, 0.05) for f in (corner_outputs, attacked_outputs)])
        assert ((low <= outputs) & (outputs <= high)).all()
        assert method == "interval" or (high - low).max() < 3 * np.ptp(outputs, axis=0).max()


def test_only_the_last_softmax_is_a_trailing_one():
    dense, softmax, x = sr.Dense(normal(3, 2)), sr.Activation("softmax"), normal(1, 2)
    np.testing.assert_array_equal(sr.Sequential(dense, softmax).replay(x), dense(x))
    assert sr.Sequential(dense, softmax, sr.Flatten()).graph((1, 2)).head is None


def test_digests_follow_the_content_and_survive_pickling():
    model, x = network(), normal(4, 2)
    before, y = model.digest(), model(x)
    copy = pickle.loads(pickle.dumps(model))
    assert copy.digest() == model.digest() == before != network().digest()
    np.testing.assert_array_equal(copy(x), y)
    assert sr.MaxPool1D(2).digest() not in (sr.MaxPool1D(3).digest(), sr.AveragePool1D(2).digest())


def test_a_layer_keeps_its_own_copy_of_the_weights():
    weight = np.ones((1, 2))
    layer = sr.Dense(weight)
    weight[:] = 0
    assert layer([1, 2]) == [3]


def test_the_store_of_graphs_is_bounded(monkeypatch):
    layer = sr.Activation("relu")
    first = layer.graph((1,))
    for n in range(2, 2 + freshness.KEPT_GRAPHS):
        assert layer.graph((n,)) is layer.graph((n,))
    assert layer.graph((1,)) is not first
    monkeypatch.setattr(freshness, "KEPT_VALUES", 500)
    layer = sr.Activation("relu")
    assert layer.graph((900,)) is layer.graph((900,))
    big = layer.graph((200,))
    layer.graph((100,))
    assert layer.graph((200,)) is not big


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sr.Dense([1.0]), "weight must have 2 axes"),
        (lambda: sr.Dense([[np.nan]]), "weight holds a NaN"),
        (lambda: sr.Dense([[1.0]], [1.0, 2.0]), "bias has 2 entries"),
        (lambda: sr.Dense([[1.0]])([1.0, 2.0]), "do not fit"),
        (lambda: sr.Dense([[1.0]])(["a"]), "real numbers"),
        (lambda: sr.Dense([[1.0]])([np.inf]), "NaN or an infinite"),
        (lambda: sr.LSTM(normal(3, 16), normal(4, 16)), "Keras stores their transposes"),
        (lambda: sr.RNN(normal(2, 3), normal(2, 2))(normal(5, 4)), "takes 3 features"),
        (lambda: sr.RNN(normal(2, 3), normal(2, 2))(normal(0, 3)), "empty"),
        (lambda: sr.Conv1D(normal(2, 3, 5))(normal(4, 3)), "needs 5 steps, not 4"),
        (lambda: sr.Conv1D(normal(2, 3, 1))(normal(4, 2)), "takes 3 channels, not 2"),
        (lambda: sr.Conv1D(normal(2, 3, 1), stride=0), "stride"),
        (lambda: sr.Conv1D(normal(2, 3, 1), stride=1.5), "stride"),
        (lambda: sr.Conv1D(normal(2, 3, 1), padding="full"), "unknown padding"),
        (lambda: sr.Activation("swiss"), "unknown activation"),
        (lambda: sr.Activation("relu", alpha=1), "no parameter 'alpha'"),
        (lambda: sr.Sequential([sr.Flatten()]), "separate arguments"),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises(sr.InputError, match=words):
        make()


def test_reach_names_a_set_or_an_option_that_it_cannot_take():
    layer = sr.Dense([[1.0]])
    with pytest.raises(sr.InputError, match="from_bounds"):
        layer.reach(([0.0], [1.0]))
    with pytest.raises(sr.InputError, match="empty"):
        layer.reach(sr.Star.from_bounds([0.0], [1.0]).intersect([1.0], -1.0))
    with pytest.raises(sr.InputError, match="unknown option 'layout'"):
        layer.reach(sr.Star.from_bounds([0.0], [1.0]), layout="bf")

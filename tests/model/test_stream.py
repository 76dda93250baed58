import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import starreach as sr
from starreach.cli import main
from starreach.engines.heuristics import HEURISTICS
from starreach.ir import lowering
from starreach.ir.ops import Energy
from starreach.ir.packing import pack
from tests.importers.oracles import model, node, recurrent_weights

RNG = np.random.default_rng(0)
STATES = {"h0": [1, 1, 4], "c0": [1, 1, 4]}


def lstm_step(steps=2, features=3, head="Softmax"):
    """A streaming export, with time before the batch."""
    nodes = [
        node("LSTM", "x W R B _ h0 c0", "_ hn cn", hidden_size=4),
        node("MatMul", "hn D", "z"),
        node(head, "z"),
    ]
    dense = np.random.default_rng(2).normal(size=(4, 3))
    constants = recurrent_weights("LSTM", features, 4) | {"D": dense}
    outputs = {"y": [1, 1, 3], "hn": [1, 1, 4], "cn": [1, 1, 4]}
    return model(nodes, [steps, 1, features], constants, inputs=STATES, outputs=outputs)


def loop(proto, clip, window, hop, pad, shape, states, **fixed):
    """The deployed system, written without starreach."""
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    clip = np.concatenate([np.zeros((pad, *clip.shape[1:])), clip]).astype(np.float32)
    rows, name = [], proto.graph.input[0].name
    for start in range(0, len(clip) - window + 1, hop):
        feeds = {name: clip[start : start + window].reshape(shape), **states, **fixed}
        y, *new = session.run(None, feeds)
        states = dict(zip(states, new, strict=True))
        rows.append(y.ravel())
    return np.array(rows)


def zeros(shapes=STATES):
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def assert_encloses(stream, clip, radius, deployed, tolerance=1e-5):
    lower, upper = sr.reach(stream, sr.Star.from_bounds(clip - radius, clip + radius)).bounds()
    for noise in radius * RNG.choice([-1, 1], (6, *clip.shape)):
        y = deployed(clip + noise)
        assert ((lower - tolerance <= y) & (y <= upper + tolerance)).all()
    return upper - lower


@pytest.mark.parametrize(
    ("window", "hop", "pad"), [(2, 2, 0), (3, 1, 2), (2, 3, 1), (1, 1, 0), (9, 4, 0), (2, 2, 5)]
)
def test_a_stream_is_the_runtimes_loop(window, hop, pad):
    proto, clip = lstm_step(window), RNG.normal(size=(9, 3))
    stream = sr.Stream(sr.load_model(proto), window=window, hop=hop, pad=pad)

    def deployed(x):
        return loop(proto, x, window, hop, pad, (window, 1, 3), zeros())

    np.testing.assert_allclose(stream.evaluate(clip), deployed(clip), atol=1e-6)
    np.testing.assert_allclose(stream.evaluate(clip[None]), deployed(clip), atol=1e-6)
    np.testing.assert_array_equal(stream.replay(clip, logits=False), deployed(clip))
    assert assert_encloses(stream, clip, 0.01, deployed).max() < 0.05


def test_a_given_first_state_is_used_once():
    proto, clip, first = lstm_step(), RNG.normal(size=(6, 3)), np.ones((1, 1, 4), np.float32)
    stream = sr.Stream(sr.load_model(proto, inputs={"c0": first}), 2)
    expected = loop(proto, clip, 2, 2, 0, (2, 1, 3), zeros() | {"c0": first})
    np.testing.assert_allclose(stream.evaluate(clip), expected, atol=1e-6)


@pytest.mark.parametrize("head", ["Softmax", "Sigmoid"])
def test_a_trailing_activation_stays_a_head(head):
    stream, clip = sr.Stream(sr.load_model(lstm_step(head=head)), 2), RNG.normal(size=(6, 3))
    graph = stream.graph(clip.shape)
    assert graph.head == head.lower()
    assert graph.keeps_order(np.arange(3, 6))
    assert graph.keeps_order(np.arange(2, 5)) == (head == "Sigmoid")
    plain = loop(lstm_step(head="Identity"), clip, 2, 2, 0, (2, 1, 3), zeros())
    np.testing.assert_allclose(graph.evaluate(clip, logits=True), plain, atol=1e-6)
    np.testing.assert_allclose(stream.replay(clip), plain, atol=1e-6)


def test_overlapping_windows_share_their_noise():
    differences = sr.Stream(sr.Dense([[-1.0, 1.0]]), window=2, hop=1)
    total = sr.Sequential(differences, sr.Flatten(), sr.Dense(np.ones((1, 9))))
    lower, upper = sr.reach(total, sr.Star.from_bounds(-np.ones(10), np.ones(10))).bounds()
    np.testing.assert_allclose([lower.item(), upper.item()], [-2, 2], rtol=1e-4)


def test_the_step_is_traced_and_lowered_once(monkeypatch):
    step = sr.load_model(lstm_step())
    stream, traces, cuts = sr.Stream(step, 2), [], []
    trace, cut = type(step).step, lowering.cut
    monkeypatch.setattr(type(step), "step", lambda *a: traces.append(len(a[2])) or trace(*a))
    monkeypatch.setattr(lowering, "cut", lambda *a: cuts.append(a[0].input_size) or cut(*a))
    short, long = (pack(lowering.lower(stream.graph((n, 3)))) for n in (8, 80))
    assert traces.count(2) == cuts.count(2 * 3 + 2 * 4) == 1
    assert len(short.weights) == len(long.weights)


def test_a_front_end_inside_the_window_keeps_the_states_and_its_bands():
    front = sr.MFCC(sample_rate=8000, frame_length=64, frame_step=32, filters=6, coefficients=3)
    proto, clip = lstm_step(None), RNG.normal(size=400)
    inside = sr.Stream(front.before(sr.load_model(proto)), window=96, hop=64, pad=32)
    outside = front.before(sr.Stream(sr.load_model(proto), 2))

    def deployed(x):
        return loop(proto, front(np.r_[np.zeros(32), x]), 2, 2, 0, (2, 1, 3), zeros())

    np.testing.assert_allclose(inside.evaluate(clip), deployed(clip), atol=1e-5)
    np.testing.assert_allclose(
        outside.evaluate(np.r_[np.zeros(32), clip]), deployed(clip), atol=1e-5
    )
    assert assert_encloses(inside, clip, 1e-3, deployed).max() < 0.05
    assert sum(isinstance(op, Energy) for op in lowering.lower(inside.graph((400,))).ops) == 12


@pytest.mark.parametrize("as_index", [False, True])
def test_a_comparison_goes_its_own_way_in_each_window(as_index):
    by_index = [
        node("Cast", "up", "k", to=onnx.TensorProto.INT64),
        node("Concat", "x more", "both", axis=1),
        node("GatherElements", "both k", axis=1),
    ]
    nodes = [
        node("Greater", "x zero", "up"),
        node("Add", "x s", "more"),
        *(by_index if as_index else [node("Where", "up more x")]),
        node("Identity", "y", "s_out"),
    ]
    ports = {"inputs": {"s": [1, 1]}, "outputs": {"y": [1, 1], "s_out": [1, 1]}}
    proto = model(nodes, [1, 1], {"zero": 0.0}, **ports)
    stream = sr.Stream(sr.load_model(proto, states={"s": "s_out"}), 1)

    def deployed(x):
        return loop(proto, x, 1, 1, 0, (1, 1), zeros({"s": (1, 1)}))

    for clip in np.array([[1.0, 2, -1, 3], [-1, -2, 1, 3]]):
        np.testing.assert_allclose(stream.evaluate(clip), deployed(clip), atol=1e-6)
        assert assert_encloses(stream, clip, 0.1, deployed).max() < 0.61
        assert len(stream.graph_at(clip).repeats) == (not as_index)
    across_zero = sr.Star.from_bounds(clip - 1.5, clip + 1.5)
    if as_index:
        with pytest.raises(sr.UnsupportedError):
            sr.reach(stream, across_zero)
    else:
        assert_encloses(stream, clip, 1.5, deployed)


def test_edited_weights_and_lengths_are_used_and_change_the_digest():
    stream, clip = sr.Stream(sr.Dense([[1.0, 1.0]]), 2), [1.0, 2.0, 3.0, 4.0]
    digests = {stream.digest()}
    assert stream(clip).tolist() == [[3], [7]]
    stream.model.weight[0, 0] = 2
    digests.add(stream.digest())
    assert stream(clip).tolist() == [[4], [10]]
    stream.hop = 1
    assert (
        stream(clip).tolist()
        == pickle.loads(pickle.dumps(stream))(clip).tolist()
        == [[4], [7], [10]]
    )
    assert len(digests | {stream.digest()}) == 3


@pytest.mark.parametrize(
    ("lengths", "shape", "words"),
    [
        ({"window": 0}, (4, 3), "`window=` must be a whole number from 1"),
        ({"window": 2, "hop": 1.5}, (4, 3), "`hop=` must be"),
        ({"window": 2, "pad": -1}, (4, 3), "`pad=` must be"),
        ({"window": 2, "pad": 10**12}, (4, 3), "past the limit"),
        ({"window": 2}, (1, 1, 3), "length 1 does not fill one window of 2"),
        ({"window": 5}, (6, 3), "`window=5`.*takes 2 time steps"),
        ({"window": 2}, (4, 5), "takes 3 features"),
        ({"window": 2}, (2, 4, 3), "one clip"),
    ],
)
def test_a_misfit_is_named(lengths, shape, words):
    with pytest.raises(sr.InputError, match=words):
        sr.Stream(sr.load_model(lstm_step()), **lengths).evaluate(np.ones(shape))


def test_a_long_clip_without_a_window_gets_advice():
    data = sr.Dataset([RNG.normal(size=(10, 3))])
    with pytest.raises(sr.InputError, match=r"one step of a stream.*Stream\(model, window=N"):
        sr.verify(sr.load_model(lstm_step()), data, sr.Linf(0.01))
    nodes = [node("Conv", "x w", "c"), node("Flatten", "c")]
    fixed = sr.load_model(model(nodes, [1, 3, 4], {"w": RNG.normal(size=(2, 3, 2))}))
    with pytest.raises(sr.InputError, match=r"slide it over longer clips.*window of 4"):
        sr.verify(fixed, data, sr.Linf(0.01))
    front = sr.MFCC(sample_rate=200, frame_length=50, frame_step=50, filters=3)
    with pytest.raises(sr.InputError, match="window of 200"):
        sr.verify(front.before(fixed), sr.Dataset([RNG.normal(size=500)]), sr.Linf(0.01))


@pytest.mark.filterwarnings("ignore:the data has no labels")
@pytest.mark.parametrize("cached", [True, False])
def test_a_step_may_skip_most_of_a_clip_only_if_it_forgets_its_states(cached):
    nodes = [
        node("Concat", "s x" if cached else "x s", "joined", axis=1),
        node("Gather", "joined last", "y", axis=1),
        node("Gather", "x last", "s_out", axis=1),
    ]
    ports = {"inputs": {"s": [1, 2]}, "outputs": {"y": [1, 2], "s_out": [1, 2]}}
    last = {"last": [-2, -1] if cached else [-3, -1]}
    step = sr.load_model(model(nodes, [1, None], last, **ports), states={"s": "s_out"})
    data = sr.Dataset([np.arange(20.0)])
    if cached:
        assert sr.verify(step, data, sr.Linf(0.01), method="star").rows[0].verdict == "verified"
    else:
        with pytest.raises(sr.InputError, match="of length 20 it reads only 1"):
            sr.verify(step, data, sr.Linf(0.01), method="star")


@pytest.mark.filterwarnings("ignore:the data has no labels")
def test_the_command_line_streams(tmp_path, capsys):
    onnx.save(lstm_step(), file := str(tmp_path / "step.onnx"))
    np.savez(data := str(tmp_path / "data.npz"), x=RNG.normal(size=(2, 7, 3)))
    verify = ["verify", file, data, "--perturb", "linf", "--eps", "1e-5", "--output-step", "-1"]
    verify += ["--out", str(tmp_path / "out")]
    assert main([*verify, "--window", "2", "--pad", "1", "--layout", "tbf"]) == 0
    assert [row.verdict for row in sr.load_report(tmp_path / "out").rows] == ["verified"] * 2
    assert main(verify) == main([*verify, "--hop", "2"]) == 2
    said = capsys.readouterr().err
    assert "--window N --hop N --pad N" in said
    assert "--hop needs --window" in said
    assert main(["inspect", file]) == main(["inspect", file, "--window", "2"]) == 0
    said = capsys.readouterr().out
    assert "one step of a stream" in said
    assert "matches a loop in onnxruntime over 3 windows" in said


def test_silero_matches_its_loop_and_refuses_a_whole_clip(public):
    path = public("silero/silero_vad.onnx")
    step = sr.load_model(path, inputs={"sr": 16000})
    clip = np.load(public("kws/waveforms.npz"))["x"][0, 4000:9000].astype(float)
    vad = sr.Stream(step, window=576, hop=512, pad=64)

    def deployed(x):
        state = zeros({"state": (2, 1, 128)})
        return loop(onnx.load(path), x, 576, 512, 64, (1, 576), state, sr=np.array(16000))

    np.testing.assert_allclose(vad.evaluate(clip), deployed(clip), atol=1e-4)
    assert assert_encloses(vad, clip, 1e-7, deployed).max() < 0.1
    with pytest.raises(sr.InputError, match="of length 5000 it reads only"):
        sr.verify(step, sr.Dataset([clip]), sr.Linf(1e-7))


def test_a_huge_stream_is_reached_with_float32_generators(monkeypatch):
    proto, clip = lstm_step(), RNG.normal(size=(8, 3))
    stream = sr.Stream(sr.load_model(proto), 2)

    def deployed(x):
        return loop(proto, x, 2, 2, 0, (2, 1, 3), zeros())

    double = assert_encloses(stream, clip, 0.01, deployed)
    monkeypatch.setitem(vars(HEURISTICS), "reach_float32_work", 0)
    single = assert_encloses(stream, clip, 0.01, deployed)
    assert 0 < np.abs(single / double - 1).max() < 0.01

"""Further inputs and outputs: fixed values, states, and arrays that go with each sample."""

import pickle

import numpy as np
import onnx.parser
import pytest

import starreach as sr
from starreach.cli import main
from starreach.ir.tensor import Builder
from tests.importers.oracles import graph, model, node, recurrent_weights, run, save
from tests.importers.test_onnx_models import refused

RNG = np.random.default_rng(0)


def scaled():
    """x · rate, and its sum as a second output."""
    nodes = [node("Cast", "rate", "r", to=1), node("Mul", "x r"), node("ReduceSum", "y", "total")]
    outputs = {"y": [1, 2], "total": [1, 1]}
    return model(nodes, [1, 2], inputs={"rate": ([], np.int64)}, outputs=outputs)


def test_a_fixed_input_and_a_choice_of_outputs():
    refused(scaled(), r"""inputs 'rate'; give each its value, as in `inputs=\{"rate": \.\.\.\}`""")
    digests = set()
    for rate, output, expected in [
        (3, None, [[3, 6]]),
        (2.0, "y", [[2, 4]]),
        (3, "total", [[9]]),
        (3, ..., [3, 6, 9]),
        (3, ["total", "y"], [9, 3, 6]),
    ]:
        loaded = pickle.loads(
            pickle.dumps(sr.load_model(scaled(), inputs={"rate": rate}, output=output))
        )
        assert (
            loaded.evaluate([1.0, 2]).tolist()
            == loaded.replay(np.array([1, 2])).tolist()
            == expected
        )
        assert loaded.with_all_outputs().evaluate([1.0, 2]).tolist() == [rate, 2 * rate, 3 * rate]
        digests.add(loaded.digest())
    assert len(digests) == 5


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"inputs": {"rate": 0.5}}, "'rate' takes finite numbers of type int64"),
        ({"inputs": {"rate": None}}, "'rate' takes finite numbers"),
        ({"inputs": {"rate": [1, 2]}}, r"'rate' takes the shape \[\], not \[2\]"),
        ({"inputs": {"sr": 1}}, "no input 'sr'; its inputs are 'x', 'rate'"),
        ({"inputs": {"rate": 1, "x": 0}}, "no input left for the data"),
        ({"inputs": {"rate": 1}, "output": "z"}, "no output 'z'; its outputs are 'y', 'total'"),
        ({"inputs": ["rate"]}, "must be dictionaries"),
    ],
)
def test_wrong_choices(choices, words):
    with pytest.raises(sr.InputError, match=words):
        sr.load_model(scaled(), **choices)


def streaming_lstm():
    """Its names and order say nothing of which state is which, but its wiring does."""
    layer = node("LSTM", "x W R B _ b a", "y p q", hidden_size=4)
    states = [1, "batch", 4]
    return model(
        [layer],
        ["time", "batch", 3],
        recurrent_weights("LSTM", 3, 4),
        inputs={"a": states, "b": states},
        outputs={"y": None, "p": states, "q": states},
    )


def test_steps_from_a_given_state_equal_one_run():
    first, x = RNG.normal(size=4).astype("f"), RNG.normal(size=(3, 1, 1, 3)).astype("f")
    zeros = np.zeros((1, 1, 4), "f")
    expected = run(streaming_lstm(), x[:, 0], a=first + zeros, b=zeros)
    loaded = sr.load_model(streaming_lstm(), inputs={"a": first})
    np.testing.assert_allclose(loaded.evaluate(x[:, 0]), expected, atol=1e-6)
    builder = Builder(x.shape)
    symbolic = deployed = loaded.initial_states(x.shape[1:])
    for t in range(3):
        y, symbolic = loaded.step(builder.input[t], symbolic)
        output, _, deployed, _ = loaded.run(x[t], deployed)
        for found in (output, builder.finish(y).evaluate(x)):
            np.testing.assert_allclose(found, expected[t : t + 1], atol=1e-6)


def two_states(a, b, next_a, next_b):
    nodes = [node("Add", f"{a} x", next_a), node("Sub", f"{b} x", next_b)]
    nodes.append(node("ReduceSum", next_a))
    outputs = {"y": [1, 1], next_b: [1, 2], next_a: [1, 2]}
    return model(nodes, [1, 1], inputs={a: [1, 2], b: [1, 2]}, outputs=outputs)


@pytest.mark.parametrize(
    ("names", "states"),
    [
        ("h0 c0 hn cn", None),
        ("state_in_0 state_in_1 state_out_0 state_out_1", None),
        ("cacheA cacheB newCacheA newCacheB", None),
        ("h_0 c_0 h_n c_n", None),
        ("a b p q", {"a": "p", "b": "q"}),
    ],
)
def test_states_of_one_shape_are_paired_by_name(names, states):
    loaded = sr.load_model(two_states(*names.split()), states=states)
    new = loaded.run(np.ones(1), loaded.initial_states((1, 1))).states
    assert [new[name][0, 0] for name in names.split()[:2]] == [1, -1]


def test_states_are_never_paired_by_order():
    loaded = sr.load_model(two_states(*"abpq"))
    with pytest.raises(
        sr.InputError, match=r"if 'a' is a state, with its next value in 'q' or 'p'"
    ):
        loaded.initial_states((1, 1))


def masked(batch=1):
    """The scores are the sums of the features, over the steps that the mask keeps."""
    nodes = [node("Unsqueeze", "mask two", "m"), node("Mul", "x m", "kept")]
    nodes.append(node("ReduceSum", "kept one", keepdims=0))
    return model(nodes, [batch, "T", 2], {"one": [1], "two": [2]}, inputs={"mask": [batch, "T"]})


@pytest.mark.parametrize("batch", [1, 4, "N"])
def test_an_input_that_goes_with_each_sample(batch):
    loaded, x = sr.load_model(masked(batch)), np.arange(6.0).reshape(3, 2)
    assert loaded.sample_inputs == ("mask",)
    for mask, expected in (([1, 0, 1], [[4, 6]]), ([[0], [1], [0]], [[2, 3]])):
        one = loaded.given({"mask": np.array(mask)})
        assert one.evaluate(x).tolist() == one.replay(x).tolist() == expected
    with pytest.raises(sr.InputError, match="needs 'mask': store 'mask' in the data"):
        loaded.evaluate(x)
    with pytest.raises(sr.InputError, match="'mask' takes the shape"):
        loaded.given({"mask": np.ones(2)}).evaluate(x)


def test_a_study_takes_each_sample_s_array_and_knows_it_again(tmp_path):
    x, out = np.array([[[3, 0], [0, 2.5]]] * 2), tmp_path / "run"
    data = {"x": x, "y": [0, 0], "mask": [[1, 0], [1, 1]]}
    for _ in range(2):
        rows = sr.verify(masked(), data, sr.Linf(0.5), layout="btf", out=out).rows
        assert [row.verdict for row in rows] == ["verified", "falsified"]
    with pytest.raises(sr.InputError, match="another data set"):
        sr.verify(masked(), data | {"mask": np.ones((2, 2))}, sr.Linf(0.5), layout="btf", out=out)
    with pytest.raises(sr.InputError, match="needs 'mask'"):
        sr.verify(masked(), {"x": x, "y": [0, 0]}, sr.Linf(0.5))
    renamed = sr.load_model(masked(), inputs={"mask": "valid"})
    data["valid"] = np.array(data.pop("mask"), bool)
    assert sr.verify(renamed, data, sr.Linf(0.5), layout="btf").rows[1].verdict == "falsified"


@pytest.mark.filterwarnings("error:.*not used", "ignore:.*first chunk")
def test_a_first_state_from_the_data():
    outputs = {"y": [1, 2], "next": [1, 2]}
    nodes = [node("Add", "x h"), node("Neg", "y", "next")]
    proto = model(nodes, [1, 2], inputs={"h": [1, 2]}, outputs=outputs)
    data = {"x": np.zeros((2, 1, 2)), "y": [0, 1], "h": [[5.0, 0], [0, 1]]}
    rows = sr.verify(proto, data, sr.Linf(1), layout="bf").rows
    assert [row.verdict for row in rows] == ["verified", "falsified"]


def test_the_flags(tmp_path, capsys):
    path = str(save(scaled(), tmp_path / "m.onnx"))
    np.save(tmp_path / "rate.npy", 7)
    assert main(["inspect", path]) == 2
    assert "--input rate=..." in capsys.readouterr().out
    assert main(["inspect", path, "--input", f"rate={tmp_path}/rate.npy", "--output", "total"]) == 0
    shown = capsys.readouterr().out
    assert "given: 'rate' is 7" in shown
    assert "output (not verified): 'y'" in shown
    for wrong in ("rate", "rate=1,2", "rate=absent.npy"):
        assert main(["inspect", path, "--input", wrong]) == 2
        assert capsys.readouterr().err.count("\n") == 1


def streamed(proto, window, **choices):
    return sr.Stream(sr.load_model(proto, **choices), window).evaluate(np.ones(4)).ravel().tolist()


def cached_sum(output, shape):
    """The sum of the last three samples."""
    nodes = [
        node("Concat", "cache x", "all", axis=1),
        node("ReduceSum", "all"),
        node("Slice", "all one end one", output),
    ]
    constants, outputs = {"one": [1], "end": [9]}, {"y": [1, 1], output: shape}
    return model(nodes, [1, 1], constants, inputs={"cache": [1, 2]}, outputs=outputs)


@pytest.mark.parametrize("shape", [[1, "n"], ["a", "b"], None])
def test_a_state_whose_next_value_has_free_sizes_is_not_held_still(shape):
    assert streamed(cached_sum("new_cache", shape), 1) == [1, 2, 3, 3]
    assert streamed(cached_sum("new_cache", shape), 1, inputs={"cache": 5}) == [11, 7, 3, 3]
    unnamed, given = cached_sum("Identity_1", shape), {"inputs": {"cache": 0}}
    with pytest.raises(sr.InputError, match=r"'cache' may be a state.*'Identity_1'"):
        streamed(unnamed, 1, **given)
    assert streamed(unnamed, 1, **given, states={"cache": "Identity_1"}) == [1, 2, 3, 3]
    assert streamed(unnamed, 1, **given, states={"cache": "cache"}) == [1, 1, 1, 1]


def test_a_given_input_is_not_carried_for_its_shape_alone():
    nodes = [node("Mul", "x speaker", "z"), node("ReduceSum", "z"), node("Neg", "x", "embedding")]
    outputs, given = {"y": [1, 1], "embedding": [1, 2]}, {"inputs": {"speaker": 3}}
    proto = model(nodes, [1, 2], inputs={"speaker": [1, 2]}, outputs=outputs)
    with pytest.raises(sr.InputError, match="'speaker' may be a state"):
        streamed(proto, 2, **given)
    assert streamed(proto, 2, **given, states={"speaker": "speaker"}) == [6, 6]
    assert streamed(proto, 2, **given, states={"speaker": "embedding"}) == [6, -2]


@pytest.mark.parametrize("further", [{}, {"total": [1, 1]}])
def test_a_state_may_be_the_first_output(further):
    nodes = [node("Add", "x h", "hn"), node("ReduceSum", "hn", "total")]
    proto = model(nodes, [1, 2], inputs={"h": [1, 2]}, outputs={"hn": [1, 2], **further})
    assert streamed(proto, 2, inputs={"h": 0}) == [1, 1, 2, 2]


def test_a_state_may_be_the_first_input():
    nodes = [node("Sub", "audio x", "x_out"), node("Identity", "x_out")]
    outputs = {"y": [1, 1], "x_out": [1, 1]}
    proto = model(nodes, [1, 1], inputs={"audio": [1, 1]}, outputs=outputs)
    assert streamed(proto, 1, states={"x": "x_out"}) == [1, 0, 1, 0]


def test_an_input_with_the_shape_of_the_chosen_output_is_no_state():
    nodes = [node("Mul", "x gain", "z"), node("ReduceSum", "z", "value")]
    nodes.append(node("Concat", "x x", axis=1))
    outputs = {"y": [1, 4], "value": [1, 1]}
    proto = model(nodes, [1, 2], inputs={"gain": [1, 1]}, outputs=outputs)
    assert sr.load_model(proto, output="value").sample_inputs == ("gain",)


def test_a_mask_before_the_data_gets_a_message_that_works():
    proto = model([node("Mul", "x signal")], [1, 2], inputs={"signal": [1, 2]})
    data = sr.Dataset([[0.02, 0.01]], [0], extras={"x": [[1.0, 1]]})
    with pytest.raises(sr.InputError, match=r'inputs=\{"x": "x"\}'):
        sr.verify(proto, data, sr.Linf(0.1))
    loaded = sr.load_model(proto, inputs={"x": "x"})
    assert sr.verify(loaded, data, sr.Linf(0.1)).rows[0].verdict == "falsified"


def test_a_subclass_does_not_hide_a_step_s_states():
    class Wrapped(sr.Model):
        def __init__(self):
            self.inner = sr.load_model(cached_sum("new_cache", [1, 2]))

        def build(self, x):
            return self.inner.build(x)

    with pytest.raises(sr.UnsupportedError, match="Wrapped holds a model with states"):
        sr.Stream(Wrapped(), 1)(np.ones(4))


def test_an_input_that_starts_a_loop_is_not_passed_over_for_a_state():
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        step (float[1, 3] x, float[1, 2] h) => (float[1, 3] y, float[1, 2] h_out) <int64 n = {2}> {
            y = Loop(n, "", x) <body = twice (int64 i, bool c, float[1, 3] v)
                => (bool d, float[1, 3] w) { d = Identity(c) w = Add(v, v) }>
            h_out = Tanh(h)
        }""")
    assert sr.load_model(proto).inputs.states == {"h": "h_out"}
    assert sr.load_model(proto, inputs={"h": 0})([[1.0, 2, 3]]).tolist() == [[4, 8, 12]]


def test_initial_state_is_zeroed():
    """An input that starts a GRU and never comes back may be a speaker, so it needs a value."""
    nodes = [node("GRU", "x W R _ _ speaker", "_ h", hidden_size=1), node("Flatten", "h", "f")]
    weights = {"W": [[[0.0], [0], [1]]], "R": np.zeros((1, 3, 1)), "V": [[1.0, 0]]}
    proto = model([*nodes, node("Gemm", "f V")], [2, 1, 1], weights, inputs={"speaker": [1, 1, 1]})
    data = sr.Dataset([[[0.5], [0.5]]], [0])
    with pytest.raises(
        sr.InputError, match=r"""needs 'speaker'.*`inputs=\{"speaker": \.\.\.\}`$"""
    ):
        sr.verify(proto, data, sr.Linf(0.3))
    for speaker, verdict in ((0, "verified"), (-1, "falsified")):
        loaded = sr.load_model(proto, inputs={"speaker": speaker})
        assert sr.verify(loaded, data, sr.Linf(0.3)).rows[0].verdict == verdict


@pytest.mark.parametrize("output", ["embedding", "speaker_out"])
def test_input_shaped_like_an_output(output):
    nodes = [node("Add", "x speaker", output), node("Gemm", f"{output} w")]
    ports = {"inputs": {"speaker": [1, 2]}, "outputs": {"y": [1, 3], output: [1, 2]}}
    proto = model(nodes, [1, 2], {"w": np.eye(2, 3)}, **ports)
    with pytest.raises(sr.InputError, match=rf'inputs=.*states=\{{"speaker": "{output}"\}}'):
        sr.verify(proto, sr.Dataset([[3.0, 1]], [0]), sr.Linf(0.5))


def test_the_wiring_shows_a_state_inside_a_branch_and_across_layers():
    """The two layers' states are one input, whose name says nothing."""
    layers = [
        node("Split", "a", "a1 a2", num_outputs=2),
        node("GRU", "x W R B _ a1", "all b1", hidden_size=3),
        node("Squeeze", "all one", "middle"),
        node("GRU", "middle W R B _ a2", "_ b2", hidden_size=3),
        node("Concat", "b1 b2", "both", axis=0),
    ]
    branch = graph(layers, {}, {"both": None})
    nodes = [node("If", "yes", "b", then_branch=branch, else_branch=branch), node("ReduceSum", "b")]
    constants = recurrent_weights("GRU", 3, 3) | {"one": [1], "yes": True}
    ports = {"inputs": {"a": [2, 1, 3]}, "outputs": {"y": [1, 1, 1], "b": [2, 1, 3]}}
    loaded = sr.load_model(model(nodes, [1, 1, 3], constants, **ports))
    assert (loaded.inputs.states, loaded.unstated_states) == ({"a": "b"}, ("a",))


def test_a_gate_alone_makes_no_state():
    """A speaker is blended with the data by a gate, which a cell would do with a candidate."""
    nodes = [node("Add", "x speaker", "sum"), node("Sigmoid", "sum", "z"), node("Tanh", "x", "t")]
    nodes += [node("Mul", "z speaker", "kept"), node("Sub", "one z", "rest")]
    nodes += [node("Mul", "rest t", "new"), node("Add", "kept new", "e"), node("ReduceSum", "e")]
    ports = {"inputs": {"speaker": [1, 2]}, "outputs": {"y": [1, 1], "e": [1, 2]}}
    assert sr.load_model(model(nodes, [1, 2], {"one": 1.0}, **ports)).sample_inputs == ("speaker",)

"""Whole files: inputs, precisions, masks, the check against onnxruntime, refusals and limits."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import starreach as sr
from starreach.importers.onnx import file
from starreach.importers.onnx.operators import elementwise
from starreach.sets.box import Box
from tests.importers.oracles import graph, model, node, recurrent_weights, run, save

RNG = np.random.default_rng(0)
WEIGHTS = recurrent_weights("LSTM", 3, 4) | {"first": [0], "F": RNG.normal(size=(4, 2))}
READ_OUT = [node("Squeeze", "h first", "s"), node("MatMul", "s F", "z"), node("Softmax", "z")]


def classifier(shape=("time", 1, 3), inputs="x W R B", constants=None, **options):
    nodes = [node("LSTM", inputs, "_ h c", hidden_size=4), *READ_OUT]
    return model(nodes, list(shape), WEIGHTS | (constants or {}), **options)


def refused(proto, words, error=sr.UnsupportedError):
    with pytest.raises(error, match=words) as caught:
        sr.load_model(proto).check()
    assert "\n" not in str(caught.value)


def test_a_missing_batch_axis_gives_the_same_result():
    loaded, x = sr.load_model(classifier()), RNG.normal(size=(5, 3))
    full = x[:, None]
    np.testing.assert_array_equal(loaded.evaluate(x), loaded.evaluate(full), strict=True)
    np.testing.assert_array_equal(loaded.replay(x), loaded.replay(full), strict=True)
    first, second = (sr.reach(loaded, sr.Star.from_bounds(v - 0.1, v + 0.1)) for v in (x, full))
    np.testing.assert_array_equal(first.bounds(), second.bounds())
    with pytest.raises(sr.InputError, match=r"shape \[time, 1, 3\], not \[5, 4\]"):
        loaded.evaluate(np.zeros((5, 4)))


def test_one_sample_fills_a_fixed_batch():
    proto = classifier(("time", 6, 3), "x W R B _ h0 h0", {"h0": np.full((1, 6, 4), 0.1)})
    loaded, x = sr.load_model(proto), RNG.normal(size=(5, 6, 3)).astype(np.float32)
    assert loaded.layouts() == ["tbf"]
    np.testing.assert_allclose(loaded.evaluate(x), run(proto, x), atol=1e-6)
    one = x[:, 2:3]
    assert sr.load_model(proto, one).input_shape == ("time", 1, 3)
    for found in (loaded.evaluate(one), loaded.replay(one, logits=False)):
        np.testing.assert_allclose(found, run(proto, x)[2:3], atol=1e-6)
    low, high = loaded.reach(sr.Star.from_bounds(one - 0.01, one + 0.01)).bounds()
    assert (
        (low <= loaded.evaluate(one)) & (loaded.evaluate(one) <= high) & (high - low < 0.1)
    ).all()


@pytest.mark.parametrize(("shape", "layout"), [([5, 1, 2], None), ([5, 2], "tf")])
def test_independent_steps_are_no_batch_if_the_data_fills_them(shape, layout):
    proto = model([node("MatMul", "x w")], shape, {"w": np.eye(2, 3)})
    data = sr.Dataset([np.c_[[0, 0, 0, 0, 1], [1, 1, 1, 1, 0]]], [0])
    rows = sr.verify(proto, data, [sr.Linf(0.4), sr.Linf(0.6)], output_step=-1, layout=layout).rows
    assert [row.verdict for row in rows] == ["verified", "falsified"]


def test_a_trial_length_past_a_limit_does_not_refuse_the_model():
    nodes = [node("Softmax", "x", "p"), node("MatMul", "p w")]
    assert (
        sr.load_model(model(nodes, [1, "T"], {"w": np.ones((3, 1))})).evaluate([1.0, 2, 3]).round(9)
        == 1
    )


def test_a_fixed_time_axis_is_not_taken_for_a_batch():
    nodes = [node("Unsqueeze", "x one", "u"), node("LSTM", "u W R B", hidden_size=4)]
    loaded = sr.load_model(model(nodes, [5, 3], WEIGHTS | {"one": [1]}))
    with pytest.raises(sr.InputError, match=r"shape \[5, 3\], not \[1, 3\]"):
        loaded.evaluate(np.zeros((1, 3)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-3), (np.float64, 1e-6)])
def test_other_precisions(dtype, tolerance):
    loaded, x = sr.load_model(classifier(dtype=dtype)), RNG.normal(size=(5, 1, 3)).astype(dtype)
    assert loaded.dtype is dtype
    assert loaded.replay(x).dtype == dtype
    np.testing.assert_allclose(loaded.evaluate(x), run(classifier(), x.astype("f")), atol=tolerance)


@pytest.mark.parametrize("to", ["FLOAT16", "BFLOAT16", "INT32"])
def test_a_cast_that_loses_precision_is_refused(to):
    down = node("Cast", "x", "low", to=getattr(TensorProto, to), name="down")
    refused(
        model([down, node("Cast", "low", to=TensorProto.FLOAT)], [2]), "'down'.*loses precision"
    )


def test_a_cast_up_and_back_is_the_identity():
    casts = [node("Cast", "x", "d", to=TensorProto.DOUBLE), node("Cast", "d", to=TensorProto.FLOAT)]
    assert sr.load_model(model(casts, [1])).evaluate([0.1]) == [0.1]


def test_initial_states_that_do_not_come_back_need_values():
    states = {"h0": [1, "batch", 4], "c0": [1, "batch", 4]}
    proto = classifier(("time", "batch", 3), "x W R B _ h0 c0")
    proto.graph.input.extend(graph([], states, {}).input)
    proto.graph.input.reverse()  # the data need not come first
    x = RNG.normal(size=(5, 2, 3)).astype(np.float32)
    expected = run(classifier(("time", "batch", 3)), x)
    with pytest.raises(sr.InputError, match="besides 'x' the model needs 'c0', 'h0'"):
        sr.load_model(proto)(x)
    loaded = sr.load_model(proto, inputs={"h0": np.zeros((1, 2, 4)), "c0": np.zeros((1, 2, 4))})
    np.testing.assert_allclose(loaded.evaluate(x), expected, atol=1e-6)


def test_a_call_is_the_runtime_s_answer_and_traces_nothing(monkeypatch):
    proto, x = classifier(("time", "batch", 3)), RNG.normal(size=(11, 1, 3)).astype(np.float32)
    loaded = sr.load_model(proto)
    monkeypatch.setattr(type(loaded), "graph_at", None)
    np.testing.assert_array_equal(loaded(x), run(proto, x).astype(float), strict=True)
    np.testing.assert_array_equal(loaded.run_batch([x, -x]).output, [loaded(x), loaded(-x)])


def test_extra_inputs_of_a_keras_normalization_are_named():
    nodes = [node("Sub", "x mean", "d"), node("Div", "d variance")]
    proto = model(nodes, [1, 5, 3], inputs={"mean": [1, 1, 3], "variance": [1, 1, 3]})
    refused(proto, "'mean', 'variance'.*Normalization")


def test_a_projected_lstm_is_refused():
    proto = classifier(constants={"R": np.zeros((1, 16, 2))})
    refused(proto, "LSTM node 'h'.*proj_size")


def test_only_a_whole_softmax_is_a_trailing_one():
    nodes = [node("Softmax", "x", "p"), node("Gather", "p one", axis=1)]
    loaded, x = sr.load_model(model(nodes, [1, 3], {"one": [1]})), np.zeros((1, 3))
    assert loaded.graph((1, 3)).head is None
    np.testing.assert_allclose(loaded.replay(x), [[1 / 3]], rtol=1e-6)


def test_a_softmax_across_the_classes_of_one_row_is_required():
    """Along another axis, or merged with other rows, it does not keep the logits' order."""
    refused(model([node("Softmax", "x", axis=0)], [1, 3]), "softmax 'y'.*order")
    refused(model([node("Softmax", "x", "p"), node("Flatten", "p")], [1, 2, 3]), "order")


def masking():
    """The sum over steps of 1 + the step's features, skipping steps that are all zero."""
    nodes = [
        node("Equal", "x zero", "same"),
        node("Not", "same", "differs"),
        node("Cast", "differs", "marks", to=TensorProto.FLOAT),
        node("ReduceSum", "marks last", "count"),
        node("Greater", "count zero", "kept"),
        node("Add", "x one", "shifted"),
        node("Where", "kept shifted zero", "masked"),
        node("ReduceSum", "masked", keepdims=0),
    ]
    return sr.load_model(model(nodes, [2, 2], {"zero": 0.0, "one": 1.0, "last": [1]}))


def test_a_graph_is_never_reused_for_a_box_with_another_mask():
    loaded = masking()
    full, padded = np.array([[1.0, 2], [3, 0]]), np.array([[1.0, 2], [0, 0]])
    for _ in range(2):
        assert (loaded.evaluate(full), loaded.evaluate(padded)) == (10, 5)
    # One feature may be zero, but the other keeps its step in.
    assert loaded.graph((2, 2), Box(full - 0.5, full + 0.5)).evaluate(full) == 10
    assert loaded.graph((2, 2), Box(padded, padded * 2)).evaluate(padded) == 5
    for box in (Box(padded, full), None):
        assert loaded.graph((2, 2), box).evaluate(np.array([full, padded])).tolist() == [10, 5]
    assert loaded.graph((2, 2), Box(padded - 1e-300, padded)).evaluate(padded - 1e-300) == 7


def test_comparisons_of_computed_values_use_their_bounds():
    nodes = [node("Add", "x x", "d"), node("Less", "d one", "low"), node("Where", "low x d")]
    loaded = sr.load_model(model(nodes, [1], {"one": 1.0}))
    for (lower, upper), expected in {(0, 0.4): [0, 0.4], (0.6, 1): [1.2, 2]}.items():
        found = loaded.reach(sr.Star.from_bounds([lower], [upper])).bounds()
        np.testing.assert_allclose(np.ravel(found), expected, atol=1e-9)
    # Float32 rounds this upper end onto the threshold.
    for upper in (0.6, 0.5 - 1e-9):
        assert loaded.reach(sr.Star.from_bounds([0], [upper])).bounds()[1] >= 2 * upper


def choice(op, operands, other, products):
    """where(op(operands), elu(x), other), as PyTorch writes it, or with products as Keras does."""
    nodes = [node("Elu", "x", "e"), node(op, operands, "mask"), other]
    if products:
        nodes.append(node("Not", "mask", "rest"))
        nodes += [node("Cast", name, f"{name}f", to=TensorProto.FLOAT) for name in ("mask", "rest")]
        nodes += [node("Mul", "maskf e", "a"), node("Mul", "o restf", "b"), node("Add", "a b")]
    else:
        nodes.append(node("Where", "mask e o"))
    constants = {"zero": 0.0, "half": 0.5, "minus": -2.0, "mixed": [1.0, -1.0]}
    return model(nodes, [2], constants)


@pytest.mark.parametrize("products", [False, True])
@pytest.mark.parametrize("op", ["Greater", "Less", "GreaterOrEqual", "LessOrEqual"])
def test_a_continuous_choice_by_sign_needs_no_decision(op, products):
    box = Box([-1.0, -1], [1.0, 1])
    for operands in ("x zero", "zero x"):
        for factor in ("half", "minus"):
            proto = choice(op, operands, node("Mul", f"e {factor}", "o"), products)
            traced = sr.load_model(proto).graph((2,), box)
            for x in np.array([[-1, 0.5], [0.25, -0.5], [0, 1]], np.float32):
                np.testing.assert_allclose(traced.evaluate(x), run(proto, x), atol=1e-6)
    jumps = [node("Add", "x half", "o"), node("Sigmoid", "x", "o"), node("Mul", "x mixed", "o")]
    others = [*(("x zero", jump) for jump in jumps), ("x half", node("Neg", "x", "o"))]
    for operands, other in others:
        proto = choice(op, operands, other, products)
        traced = sr.load_model(proto).graph((2,), box)
        for x in np.array([[-1, 0.5], [0.25, -0.5], [0, 1]], np.float32):
            np.testing.assert_allclose(traced.evaluate(x), run(proto, x), atol=1e-6)


def test_a_wrong_import_is_caught_at_load_and_at_each_new_shape(monkeypatch):
    proto = model([node("Tanh", "x")], [None])
    loaded = sr.load_model(proto)
    monkeypatch.setitem(elementwise.UNARY, "Tanh", (lambda x: x.tanh() * 1.001, {}))
    refused(proto, "differs from its runtime")
    for _ in range(2):
        with pytest.raises(sr.UnsupportedError, match=r"shape \[3\].*differs from its runtime"):
            loaded.evaluate(np.zeros(3))


def test_an_ill_conditioned_model_passes_the_check():
    nodes = [
        node("Add", "x big", "s"),
        node("Tanh", "x", "t"),
        node("Add", "s t", "u"),
        node("Sub", "u big"),
    ]
    loaded = sr.load_model(model(nodes, [16], {"big": 1e5}))
    x = np.linspace(0, 1, 16)
    assert 1e-3 < np.abs(loaded.evaluate(x) - loaded.replay(x)).max() < 0.1


def test_weights_are_converted_once_for_all_lengths():
    loaded = sr.load_model(classifier())
    first, second = (
        {n.weight.ctypes.data for n in loaded.graph((steps, 1, 3)).nodes if hasattr(n, "weight")}
        for steps in (3, 4)
    )
    assert first == second
    assert len(first) == 3


def test_stale_intermediate_shapes_are_ignored():
    nodes = [node("Relu", "x", "r"), node("MatMul", "r w", "m"), node("Add", "m b")]
    proto = model(nodes, [1, "time", 3], {"w": np.ones((3, 2)), "b": np.ones(2)})
    proto.graph.value_info.extend(graph([], {"r": [1, 10, 3], "m": [1, 10, 2]}, {}).input)
    np.testing.assert_array_equal(
        sr.load_model(proto).evaluate(np.ones((1, 4, 3))), np.full((1, 4, 2), 4)
    )


def test_a_model_that_needs_a_long_input_loads():
    nodes = [node("Pad", "x pads", "p", mode="reflect"), node("Conv", "p w")]
    loaded = sr.load_model(
        model(nodes, [1, 1, None], {"pads": [0, 0, 9] * 2, "w": np.ones((1, 1, 20000))})
    )
    assert loaded.evaluate(np.ones((1, 1, 19982))).item() == 20000
    with pytest.raises(sr.InputError, match="Conv node 'y': the input is too short"):
        loaded.evaluate(np.ones((1, 1, 100)))


def test_metadata():
    proto = classifier()
    helper.set_model_props(proto, {"sample_rate": "8000", "class_names": '["no", "yes"]'})
    loaded = sr.load_model(proto)
    assert (loaded.sample_rate, loaded.class_names) == (8000, ("no", "yes"))
    helper.set_model_props(proto, {"sample_rate": "8 kHz"})
    refused(proto, "sample_rate must be", sr.InputError)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (node("Det", "x"), "Det node 'y': is not supported"),
        (node("ArgMin", "x"), "export the scores"),
        (node("RandomNormalLike", "x"), "is random"),
        (node("Dropout", "x half true"), "training mode"),
        (node("Reshape", "w x"), "input 'x' depends on the model's input"),
        (node("Div", "x zero"), "constant zero"),
        (node("Expand", "x huge"), "Expand node 'y'.*past the limit"),
        (node("Tile", "x huge"), "Tile node 'y'.*past the limit"),
        (node("Pad", "x pads"), "Pad node 'y'.*past the limit"),
        (node("ConstantOfShape", "huge"), "ConstantOfShape node 'y'.*past the limit"),
        (node("MaxPool", "x", kernel_shape=[1], pads=[0, 10**12]), "past the limit"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_refusals_name_the_node(layer, words):
    constants = {"half": 0.5, "true": True, "zero": 0.0, "w": np.ones((1, 1, 2))}
    constants |= {"huge": [10**6, 10**6, 2], "pads": [0, 0, 0, 0, 0, 10**12]}
    refused(model([layer], [1, 1, 2], constants), words)


@pytest.mark.parametrize("inputs", ["many _ x", "_ _ x", "_ true x"])
def test_endless_loops_are_refused(inputs):
    flags = {"k": ([], np.int64), "go": ([], bool)}
    body = graph([], {**flags, "v": None}, {"go": ([], bool), "v": None})
    proto = model([node("Loop", inputs, body=body)], [2], {"many": 10**15, "true": True})
    refused(proto, "Loop node 'y'.*limit of 50,000 trips")


def test_functions_are_written_out_unless_they_explode():
    def nested(levels):
        proto = model([node(f"F{levels}", "x", domain="own")], [1])
        proto.opset_import.append(helper.make_opsetid("own", 1))
        for k in range(levels + 1):
            twice = [node(f"F{k - 1}", *ends, domain="own") for ends in ("ab", "bc")]
            body = twice if k else [node("Add", "a a", "c")]
            proto.functions.append(
                helper.make_function("own", f"F{k}", ["a"], ["c"], body, proto.opset_import)
            )
        return proto

    assert sr.load_model(nested(2)).evaluate([1.0]) == [16]
    refused(nested(40), "functions expand past the limit")


def test_a_weight_that_is_not_finite_is_named():
    refused(classifier(constants={"F": np.full((4, 2), np.nan)}), "'F' holds NaN", sr.InputError)


@pytest.mark.parametrize(
    "layer",
    [node("LeakyRelu", "x", alpha=np.nan), node("Elu", "x", alpha=np.inf), node("Clip", "x nan")],
    ids=lambda layer: layer.op_type,
)
def test_a_parameter_that_is_not_finite_is_named(layer):
    refused(model([layer], [2], {"nan": np.nan}), "node 'y'.*(NaN|nan)", sr.InputError)


def test_missing_and_damaged_files(tmp_path):
    content = classifier().SerializeToString()
    refused(tmp_path / "absent.onnx", "cannot read.*No such file", sr.InputError)
    refused(tmp_path, "cannot read", sr.InputError)
    for name, data in {"a.onnx": b"", "b.onnx": b"text\n", "c.onnx": content[:-99]}.items():
        (tmp_path / name).write_bytes(data)
        refused(tmp_path / name, "not an ONNX model, or is damaged", sr.InputError)
    (tmp_path / "model.pt").write_bytes(b"PK\x03\x04")
    refused(tmp_path / "model.pt", "torch.onnx.export", sr.InputError)
    refused(42, "cannot load a model from a int", sr.InputError)


def test_a_changed_byte_gives_a_model_or_one_line(tmp_path):
    content, path, refusals = classifier().SerializeToString(), tmp_path / "m.onnx", []
    for at in [*range(0, 220, 2), *range(len(content) - 140, len(content), 3)]:
        path.write_bytes(content[:at] + bytes([RNG.integers(256)]) + content[at + 1 :])
        try:
            sr.load_model(path)
        except sr.InputError as error:
            refusals.append(str(error))
    assert len(refusals) > 50
    assert not any("\n" in refusal for refusal in refusals)


def test_external_data(tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 64}
    path, x = save(classifier(), folder / "m.onnx", **options), np.ones((2, 1, 3), np.float32)
    np.testing.assert_allclose(sr.load_model(path).evaluate(x), run(classifier(), x), atol=1e-6)
    with monkeypatch.context() as patch:
        patch.setattr(file, "MAX_BYTES", path.stat().st_size)
        (folder / "weights").write_bytes((folder / "weights").read_bytes()[:10])
        refused(path, "external data|past the limit", sr.InputError)
    outside = (folder / "weights").rename(tmp_path / "weights")
    refused(path, "copy that file beside it", sr.InputError)
    (folder / "link").symlink_to(outside)
    for location in ("../weights", str(outside), "link"):
        proto = onnx.load(path, load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = location
        (folder / "other.onnx").write_bytes(proto.SerializeToString())
        refused(folder / "other.onnx", "outside its own folder")


def test_a_file_past_the_size_limit(tmp_path):
    with (tmp_path / "big.onnx").open("wb") as sparse:
        sparse.truncate(file.MAX_BYTES + 1)
    refused(tmp_path / "big.onnx", "past the limit")

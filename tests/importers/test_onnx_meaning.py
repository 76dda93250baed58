"""Files whose meaning is easy to get wrong: heads, functions, loops, constants and old opsets."""

import gzip
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import starreach as sr
from starreach.base import clock
from starreach.cli import main
from starreach.importers.onnx import file, functions, runtime
from starreach.importers.onnx.operators.resizing import COORDINATES
from starreach.model.agreement import NO_CHECK, disagreements
from tests.importers.oracles import graph, model, node, run
from tests.importers.test_onnx_models import refused
from tests.importers.test_onnx_operators import agree

RNG = np.random.default_rng(0)


def with_function(proto, body, opset=18, name="f", **options):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)]
    proto.functions.append(
        helper.make_function("own", name, ["a"], ["b"], body, imports, **options)
    )
    if len(proto.opset_import) == 1:
        proto.opset_import.append(imports[1])
    return proto


def referring(op, inputs, outputs, attribute, to, **options):
    made = node(op, inputs, outputs, **options)
    made.attribute.add(name=attribute, ref_attr_name=to, type=onnx.AttributeProto.FLOAT)
    return made


def leaky():
    proto = model([node("f", "x", domain="own")], [2])
    body = [referring("LeakyRelu", "a", "b", "alpha", "slope")]
    return with_function(proto, body, attribute_protos=[helper.make_attribute("slope", 0.5)])


def test_a_function_keeps_its_default_attributes_also_when_called_by_another():
    assert sr.load_model(leaky()).evaluate([-2.0, 1.0]).tolist() == [-1, 1]
    for given, expected in (({}, -1), ({"outer": 0.25}, -0.5)):
        proto = leaky()
        proto.graph.node[0].CopyFrom(node("g", "x", domain="own", **given))
        passing = referring("f", "a", "b", "slope", "outer", domain="own")
        with_function(proto, [passing], name="g", attributes=["outer"])
        assert sr.load_model(proto).evaluate([-2.0, 1.0])[0] == expected


def test_the_original_is_what_runs_so_a_faulty_inliner_is_caught(monkeypatch):
    substitute = functions._substitute
    monkeypatch.setattr(functions, "_substitute", lambda n, rename, _: substitute(n, rename, {}))
    refused(leaky(), "differs from its runtime")


def test_a_function_with_its_own_opset():
    def calling(body):
        return with_function(model([node("f", "x", domain="own")], [1, 2, 3]), [body], opset=11)

    agree(calling(node("Tanh", "a", "b")), (1, 2, 3))
    agree(calling(node("Softmax", "a", "b", axis=-1)), (1, 2, 3))
    refused(calling(node("Softmax", "a", "b", axis=1)), "Softmax means one thing in opset 11")


def test_logits_inside_a_function():
    body = [node("Add", "a a", "z"), node("Softmax", "z", "b")]
    proto = with_function(model([node("f", "x", domain="own")], [1, 3]), body)
    x = np.array([[0, 1, 2]], np.float32)
    output, logits, *_ = sr.load_model(proto).run(x)
    np.testing.assert_array_equal(output, run(proto, x))
    np.testing.assert_array_equal(logits, 2 * x)


def test_one_run_gives_the_output_and_the_logits_of_a_head_that_others_read(monkeypatch):
    branches = {
        f"{name}_branch": graph([node(op, "p" + axes, name)], {}, {name: None})
        for name, op, axes in (("then", "Squeeze", " first"), ("else", "Identity", ""))
    }
    nodes = [
        node("Sigmoid", "x", "p"),
        node("ReduceMin", "p", "least", keepdims=0),
        node("Greater", "least zero", "always"),
        node("If", "always", **branches),
    ]
    loaded, runs = sr.load_model(model(nodes, [1, 2], {"zero": 0.0, "first": [0]})), []
    call = runtime.Runtime.__call__
    monkeypatch.setattr(runtime.Runtime, "__call__", lambda *a: runs.append(1) or call(*a))
    output, logits, *_ = loaded.run(np.array([[-1.0, 0]]))
    np.testing.assert_allclose(output, [1 / (1 + np.e), 0.5], rtol=1e-6)
    assert (logits.tolist(), len(runs)) == ([-1, 0], 1)


def test_a_softmax_keeps_order_only_within_a_row():
    rows = np.arange(6).reshape(3, 2)
    for axis, within, across in ((2, rows[1], rows[:, 0]), (1, rows[:, 0], rows[1])):
        traced = sr.load_model(model([node("Softmax", "x", axis=axis)], [1, 3, 2])).graph((1, 3, 2))
        assert traced.keeps_order(within)
        assert not traced.keeps_order(across)
        assert not traced.keeps_order(within[:1])
    assert sr.Activation("sigmoid").graph((3, 2)).keeps_order(rows)


def test_a_layer_that_gives_part_of_a_softmax_has_no_head():
    class Part(sr.Model):
        def __init__(self, index):
            self.index = index

        def build(self, x):
            return x.softmax()[self.index]

    assert Part(np.s_[:, 1:]).graph((2, 3)).head is None
    assert Part(np.s_[1:]).graph((2, 3)).head == "softmax"


def test_a_point_with_no_finite_answer_confirms_nothing():
    loaded = sr.load_model(model([node("Log", "x")], [1]))
    points = np.array([[2], [-1], [3]], np.float32)
    outputs = [loaded.run(x).output for x in points]
    outputs[2] = outputs[2] * 1.01
    found = disagreements(loaded.graph((1,)), points, outputs, outputs)
    assert found[:2] == ["", NO_CHECK]
    assert "differs from its runtime" in found[2]


def counted_loop(limit):
    steps = [node("Add", "s s", "t"), node("Less", "i limit", "on")]
    flag = ([], bool)
    body = graph(steps, {"i": ([], np.int64), "go": flag, "s": [1]}, {"on": flag, "t": [1]})
    return model([node("Loop", "n _ x", body=body)], [1], {"n": 4, "limit": limit})


def test_a_loop_with_no_condition_input_must_not_be_stopped_by_its_body():
    assert sr.load_model(counted_loop(3)).evaluate([1.0]) == [16]
    refused(counted_loop(2), "Loop node 'y': has no condition input")


@pytest.mark.parametrize("alpha", [-1.5, 0.5])
def test_celu(alpha):
    agree(model([node("Celu", "x", alpha=alpha)], [20]), (20,))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (
            node("MaxPool", "x", "p", kernel_shape=[2], dilations=[3], auto_pad="SAME_UPPER"),
            "disagree on it, with auto_pad=SAME_UPPER",
        ),
        (node("ConvTranspose", "x w", "p", strides=[3], auto_pad="SAME_LOWER"), "disagree on it"),
        (node("Slice", "x last largest last last", "p"), "steps backward to the largest integer"),
        (node("Pad", "x crop", "p"), "crops more than an axis holds"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_a_disputed_node_is_refused_even_if_later_ones_hide_it(layer, words):
    nodes = [layer, node("Sub", "p big", "low"), node("Relu", "low", "r"), node("ReduceMax", "r")]
    constants = {"big": 9.0, "w": np.ones((1, 1, 2)), "last": [-1], "largest": [2**63 - 1]}
    refused(model(nodes, [1, 1, 8], constants | {"crop": [0, 0, -9, 0, 0, 5]}), words)


def test_a_backward_slice_from_before_the_start_takes_the_first_element():
    constants = {"start": [-9], "end": [-99], "axis": [0], "step": [-1]}
    agree(model([node("Slice", "x start end axis step")], [3], constants), (3,))


@pytest.mark.parametrize(
    ("op", "opset", "scales"),
    [("Upsample", 7, [1, 2.5]), ("Upsample", 9, [2, 1.5]), ("Resize", 10, [3, 0.6])],
)
def test_the_first_versions_of_resizing(op, opset, scales):
    scales = [1.0, 1.0, *map(float, scales)]
    layer = node(op, "x", scales=scales) if opset == 7 else node(op, "x scales")
    agree(model([layer], [1, 1, 2, 7], {"scales": scales}, opset=opset), (1, 1, 2, 7))


@pytest.mark.parametrize("mode", COORDINATES)
def test_linear_resizing(mode):
    for inputs in ("x _ scales", "x _ _ sizes"):
        layer = node("Resize", inputs, mode="linear", coordinate_transformation_mode=mode)
        constants = {"scales": [1, 1, 2.5, 0.5], "sizes": [1, 1, 1, 9]}
        agree(model([layer], [1, 1, 3, 6], constants), (1, 1, 3, 6))


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatters_that_join_their_updates(reduction):
    constants = {"data": RNG.normal(size=(3, 2)), "each": [[0, 2], [0, -1]], "rows": [[1], [1]]}
    for op, indices in (("ScatterElements", "each"), ("ScatterND", "rows")):
        layer = node(op, f"data {indices} x", reduction=reduction)
        agree(model([layer], [2, 2], constants), (2, 2))


@pytest.mark.parametrize("indices", [[1, 4], [[0, 1], [2, 0]]])
def test_sparse_weights(indices):
    values = numpy_helper.from_array(np.array([2, 3], np.float32), "w")
    weight = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [3, 2])
    proto = model([node("MatMul", "x w")], [1, 3])
    proto.graph.sparse_initializer.append(weight)
    assert sr.load_model(proto).evaluate([[1.0, 10, 100]]).tolist() == [[300, 2]]


def test_a_transform_whose_last_inputs_are_empty():
    loaded = sr.load_model(model([node("DFT", "x _ _")], [1, 4, 1], opset=20))
    x, spectrum = np.arange(4.0), np.fft.fft(np.arange(4.0))
    np.testing.assert_allclose(
        loaded.replay(x[:, None])[0].T, [spectrum.real, spectrum.imag], atol=1e-5
    )


def test_a_free_axis_does_not_hide_a_failure_that_is_ours_alone():
    """onnxruntime ignores the part of the condition that is past the axis."""
    proto = model([node("Compress", "x keep", axis=1)], ["N", 2], {"keep": [True] * 3})
    refused(proto, "Compress node 'y' cannot run", sr.InputError)


def test_an_empty_output():
    empty = model([node("Slice", "x one one one")], [1, 2], {"one": [1]})
    refused(empty, r"output is empty, with the shape \[1, 0\]", sr.InputError)


@pytest.mark.parametrize("head", ["Identity", "Softmax"])
def test_quantised_weights(head, tmp_path, capsys):
    """The default session fuses these two nodes into one that rounds its other side to 8 bits."""
    constants = {"q": RNG.integers(-99, 99, (64, 32), np.int8), "scale": 0.01}
    nodes = [node("DequantizeLinear", "q scale", "w"), node("MatMul", "x w", "z"), node(head, "z")]
    proto = model(nodes, [1, 64], constants, opset=13)
    refused(proto, "with MatMulNBits, which rounds the activations too")
    config = {"session.disable_quant_qdq": "1"}
    loaded, x = sr.load_model(proto, session_config=config), RNG.normal(size=(1, 64))
    assert loaded.provenance()["files"][0]["session_config"] == config
    for found in (loaded.evaluate(x, logits=True), loaded.replay(x)):
        np.testing.assert_allclose(found, x @ constants["q"] / 100, atol=1e-4)
    onnx.save(proto, path := str(tmp_path / "m.onnx"))
    assert main(["inspect", path]) == 2
    assert (flag := "--session-config session.disable_quant_qdq=1") in capsys.readouterr().err
    assert main(["inspect", path, *flag.split()]) == 0


def test_quantised_weights_load_where_the_default_session_keeps_activations_in_float(public):
    path = public("kws/mlperf_dscnn.onnx")
    loaded = sr.load_model(path)
    x = RNG.normal(size=[n if isinstance(n, int) else 1 for n in loaded.input_shape]).astype("f")
    np.testing.assert_array_equal(loaded(x), run(onnx.load(path), x))


def test_quantised_activations_are_refused():
    nodes = [node("QuantizeLinear", "x scale", "q"), node("DequantizeLinear", "q scale")]
    refused(model(nodes, [2], {"scale": 0.1}), "activations are quantised")
    bytes_in = model([node("DequantizeLinear", "x scale")], ([2], np.int8), {"scale": 0.1})
    refused(bytes_in, 'activations are quantised.*`method="test"`')


def test_a_constant_sum_that_cancels_is_bounded_by_its_real_and_its_deployed_value():
    terms = np.r_[1024, np.full(62, -3e-5), -1024].astype(np.float32)[None]
    nodes = [node("MatMul", "terms ones", "k"), node("Add", "x k")]
    proto = model(nodes, [1, 1], {"terms": terms, "ones": np.ones((64, 1))})
    loaded, x = sr.load_model(proto), np.zeros((1, 1), np.float32)
    low, high = loaded.reach(sr.Star.from_bounds(x, x)).bounds()
    for value in (terms.astype(float).sum(), run(proto, x).item()):
        assert low <= value <= high
    assert high - low < 0.003
    with pytest.raises(sr.UnsupportedError, match=r"MatMul node 'k'.*sum of constants"):
        loaded.reach(sr.Star.from_bounds(x, x), arithmetic="float32")


def test_other_constants_have_the_deployed_bits():
    nodes = [node("Range", "zero many tenth", "r"), node("Sin", "r", "s"), node("Add", "x s")]
    proto = model(nodes, [1], {"zero": 0.0, "many": 500.0, "tenth": 0.1})
    x = np.zeros(1, np.float32)
    np.testing.assert_array_equal(sr.load_model(proto).evaluate(x), run(proto, x))


@pytest.mark.parametrize(
    "layer",
    [
        node("MatMul", "column row", "c"),
        node("Gemm", "column row", "c"),
        node("Einsum", "column row", "c", equation="ij,kl->il"),
        node("Einsum", "column row column", "c", equation="ij,kl,mn->"),
        node("LessOrEqual", "column row", "c"),
        node("PRelu", "column row", "c"),
        node("GatherND", "row places", "c"),
        node("OneHot", "places count pair", "c"),
        node("HannWindow", "huge", "c"),
        node("ConvTranspose", "cube cube", "c", strides=[10**4]),
        node("Conv", "cube cube", "c", pads=[10**6, 0]),
        node("Resize", "cube _ scales", "c"),
    ],
    ids=lambda layer: layer.op_type,
)
def test_a_huge_constant_is_refused_before_it_is_made(layer):
    n = 20_000
    constants = {"column": np.ones((n, 1)), "row": np.ones((1, n)), "cube": np.ones((1, 1, n))}
    constants |= {"places": np.zeros((n, 1), int), "count": n, "pair": [0.0, 1], "huge": 10**9}
    rest = [node("Cast", "c", "f", to=TensorProto.FLOAT), node("ReduceMax", "f", "m")]
    proto = model([layer, *rest, node("Add", "x m")], [1], constants | {"scales": [1, 1, 1e5]})
    tracemalloc.start()
    try:
        refused(proto, f"{layer.op_type} node 'c'.*past the limit")
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_many_large_constants_are_refused_together(monkeypatch):
    monkeypatch.setattr("starreach.importers.onnx.walker.MAX_KEPT", 2500)
    nodes = [node("ConstantOfShape", "size", "c0")]
    nodes += [node("Neg", f"c{k}", f"c{k + 1}") for k in range(3)]
    refused(model([*nodes, node("Add", "x c3")], [1], {"size": [1000]}), "'c2'.*past the limit")


def test_tracing_obeys_a_time_limit():
    loaded = sr.load_model(model([node("Relu", "x")], [None]))
    for each in (loaded, sr.Activation("relu")):
        with clock.limit(0), pytest.raises(TimeoutError):
            each.graph((3,))


def test_a_compressed_file(tmp_path, monkeypatch):
    content, path = leaky().SerializeToString(), tmp_path / "m.onnx.gz"
    path.write_bytes(packed := gzip.compress(content))
    assert sr.load_model(path).digest() == sr.load_model(leaky()).digest()
    for damaged in (content, packed[:-9]):
        path.write_bytes(damaged)
        refused(path, "not a gzip file, or is damaged", sr.InputError)
    path.write_bytes(gzip.compress(bytes(10**5)))
    monkeypatch.setattr(file, "MAX_BYTES", 10**4)
    refused(path, "past the limit")


def test_telemetry_is_off_before_onnxruntime_is_imported():
    script = """if True:
        import os, sys, types
        class Stub(types.ModuleType):
            def disable_telemetry_events(self):
                print(os.environ["ORT_DISABLE_TELEMETRY"])
        from starreach.importers.onnx import model, runtime
        assert "onnxruntime" not in sys.modules
        sys.modules["onnxruntime"] = Stub("onnxruntime")
        runtime._onnxruntime()
    """
    plain = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=plain, capture_output=True, check=True
    )
    assert done.stdout.split() == [b"1"]

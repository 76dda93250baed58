"""Small models that flip inside the box, and that version 0.1.0 called `verified`.

Each case gives the verdict, and the model's own output at the sample and at a point of the box.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import starreach as sr

node, value = helper.make_node, helper.make_tensor_value_info


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(nodes, shape, functions=(), **constants):
    arrays = {name: np.asarray(array) for name, array in constants.items()}
    weights = [
        numpy_helper.from_array(a.astype("f") if a.dtype == float else a, n)
        for n, a in arrays.items()
    ]
    graph = helper.make_graph(
        nodes,
        "case",
        [value("x", TensorProto.FLOAT, shape)],
        [value("y", TensorProto.FLOAT, None)],
        weights,
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    path = "case.onnx"
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, ir_version=9, functions=functions), path
    )
    return path


def verdict(model, x, label, eps, **options):
    options = {"timeout": 1} | options
    try:
        return (
            sr.verify(model, sr.Dataset([np.asarray(x, "f")], [label]), sr.Linf(eps), **options)
            .rows[0]
            .verdict
        )
    except sr.InputError as error:
        return f"refused: {error}"


def judge(path, x, label, eps, flipped, **options):
    session = onnxruntime.InferenceSession(path)
    shape = [size if isinstance(size, int) else -1 for size in session.get_inputs()[0].shape]
    outputs = [
        session.run(None, {"x": np.asarray(p, "f").reshape(shape)})[0].ravel()[-2:]
        for p in (x, flipped)
    ]
    return verdict(path, x, label, eps, **options), *outputs


def probability_read_as_logit():
    """One column of a softmax must be compared with 0.5, not 0."""
    nodes = [node("Softmax", ["x"], ["p"]), node("Slice", ["p", "one", "two", "one"], ["y"])]
    return judge(save(nodes, [1, 2], one=[1], two=[2]), [0, 0.5], 1, 2, [2, -1.5])


def softmax_over_time():
    """A trailing softmax that does not run over the classes cannot be dropped."""
    path = save(
        [node("MatMul", ["x", "w"], ["z"]), node("Softmax", ["z"], ["y"], axis=1)],
        [1, "T", 2],
        w=np.eye(2),
    )
    return judge(
        path,
        [[3, 0], [3, 0], [3.5, 0]],
        0,
        0.5,
        [[3, 0], [3, 0], [3, 0.5]],
        output_step=-1,
        layout="btf",
    )


def function_default_attribute():
    """Inlining can lose a function's default attribute."""
    leaky = node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "alpha"
    function = helper.make_function(
        "local",
        "leaky",
        ["a"],
        ["b"],
        [leaky],
        [helper.make_opsetid("", 17)],
        attribute_protos=[helper.make_attribute("alpha", 0.3)],
    )
    nodes = [node("leaky", ["x"], ["h"], domain="local"), node("Gemm", ["h", "w", "b"], ["y"])]
    return judge(
        save(nodes, [1, 2], [function], w=[[1.0, 0], [0, 0]], b=[0.2, 0]), [0, 0], 0, 1, [-1, 0]
    )


def loop_without_condition_input():
    """The standard ignores the body's condition then, and onnxruntime obeys it."""
    steps = [
        node("Add", ["s", "step"], ["next"]),
        node("ReduceMax", ["x"], ["m"], keepdims=0),
        node("Less", ["m", "limit"], ["go"]),
    ]
    body = helper.make_graph(
        steps,
        "body",
        [
            value("i", TensorProto.INT64, []),
            value("c", TensorProto.BOOL, []),
            value("s", TensorProto.FLOAT, [1, 2]),
        ],
        [value("go", TensorProto.BOOL, []), value("next", TensorProto.FLOAT, [1, 2])],
    )
    path = save(
        [node("Loop", ["n", "", "x"], ["y"], body=body)], [1, 2], n=5, step=[[1.0, 0]], limit=2.2
    )
    return judge(path, [0, 2], 0, 0.5, [0, 2.5])


def celu_negative_alpha():
    """The one probe input sees only the positive side."""
    nodes = [
        node("Add", ["x", "b"], ["z"]),
        node("Celu", ["z"], ["c"], alpha=-1.0),
        node("Gemm", ["c", "w", "k"], ["y"]),
    ]
    return judge(
        save(nodes, [1, 2], b=[2.0, 2], w=[[1.0, 0], [0, 0]], k=[4.0, 0]),
        [-3, 0],
        0,
        1.5,
        [-4.5, 0],
    )


def dilated_max_pool():
    """With SAME padding onnxruntime reads other positions, which a later maximum can hide."""
    nodes = [
        node(
            "MaxPool",
            ["x"],
            ["p"],
            kernel_shape=[2],
            strides=[2],
            dilations=[3],
            auto_pad="SAME_UPPER",
        ),
        node("GlobalMaxPool", ["p"], ["g"]),
        node("Flatten", ["g"], ["v"]),
        node("Gemm", ["v", "w", "b"], ["y"]),
    ]
    x = np.eye(8)[:, :1]
    return judge(
        save(nodes, [1, 1, 8], w=[[0, 1.0]], b=[1.0, 0]), 0.8 * x, 0, 0.4, 1.19 * x, layout="bft"
    )


def float32_long_sum():
    """In SIMD lanes the partial sums of a long strided sum do not cancel."""
    n = 16000
    ties = np.where(np.arange(n) % 2, -1, 1) * (
        1 + np.spacing((np.arange(n) // 4 + 1.5).astype("f")).astype(float) / 2
    )
    nodes = [
        node("Conv", ["x", "k"], ["c"]),
        node("GlobalAveragePool", ["c"], ["g"]),
        node("Flatten", ["g"], ["v"]),
        node("Gemm", ["v", "w", "b"], ["y"]),
    ]
    path = save(nodes, [1, 1, n], k=np.ones((2, 1, 1)), w=[[1000.0, 0], [0, 0]], b=[0.06, 0])
    return judge(
        path, ties[:, None] + 2.0**-23, 0, 4e-7, ties - 2.0**-23, arithmetic="float32", layout="bft"
    )


def folded_constants():
    """A constant sum in float32 is far from its exact value, -0.00186."""
    terms = np.r_[1024, np.full(62, -3e-5), -1024][None]
    nodes = [
        node("MatMul", ["c", "ones"], ["k"]),
        node("Mul", ["k", "first"], ["b"]),
        node("Gemm", ["x", "w", "b"], ["y"]),
    ]
    path = save(nodes, [1, 2], c=terms, ones=np.ones((64, 1)), first=[[1.0, 0]], w=100 * np.eye(2))
    theirs = onnxruntime.InferenceSession(path).run(None, {"x": np.zeros((1, 2), "f")})[0][0, 0]
    eps = max(abs(sr.load_model(path)([[0.0, 0]])[0, 0] - theirs) * 0.002, 1e-7)
    x = np.array([eps - theirs / 100, 0])
    return judge(path, x, 0, eps, x + 0.99 * eps * np.array([-1, 1]))


def edited_weights():
    """The program that proofs use is cached, and must follow the weights."""
    layer = sr.Dense([[1.0, 0], [0, 0]])
    verdict(layer, [3, 1], 0, 1)
    layer.weight[1, 1] = 2
    return verdict(layer, [3, 1], 0, 1), layer([3.0, 1]), layer([2.0, 2])


def resumed_with_private_weights():
    """A folder must not be taken for a model that differs only in a private attribute."""

    class Mine(sr.Model):
        def __init__(self, weight):
            self._layer = sr.Dense(weight)

        def build(self, x):
            return self._layer.build(x)

    out, other = "run", Mine([[1.0, 0], [0, 2]])
    verdict(Mine([[1.0, 0], [0, 0]]), [3, 1], 0, 1, out=out)
    return verdict(other, [3, 1], 0, 1, out=out), other([3.0, 1]), other([2.0, 2])


def torch_branch():
    """A Python branch on `torch.equal` or `torch.allclose` raises no tracer warning."""
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def forward(self, x):
            return x * 1.5 if torch.equal(x, x.clamp(-2, 2)) else -x

    try:
        model = sr.load_model(Net(), np.array([[1.8, 0]], "f"))
    except sr.InputError as error:
        return f"refused: {error}", None, None
    return verdict(model, [1.8, 0], 0, 0.5), *(Net()(torch.tensor([x, 0])) for x in (1.8, 2.2))


CASES = [
    probability_read_as_logit,
    softmax_over_time,
    function_default_attribute,
    loop_without_condition_input,
    celu_negative_alpha,
    dilated_max_pool,
    float32_long_sum,
    folded_constants,
    edited_weights,
    resumed_with_private_weights,
    torch_branch,
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_it_is_not_verified(case):
    found, clean, flipped = case()
    assert found in ("falsified", "unknown", "misclassified") or found.startswith("refused: ")
    if clean is not None:
        assert _decision(clean) != _decision(flipped)


def _decision(y):
    y = np.asarray(y)
    return y[0] > 0.5 if y.size == 1 else y.argmax()

"""Transformers as exporters write them."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import starreach as sr
from starreach.ir.lowering import lower
from starreach.ir.nodes import Binary, Vector
from tests.importers.oracles import corner_outputs, model, node, run

X = np.random.default_rng(0).normal(size=(1, 5, 4)).astype(np.float32)
HIDDEN = np.triu(np.ones((5, 5), bool), 1)


def check(network, x, fused=("MatrixProduct", "Mixture"), radius=1e-3):
    """Its operations are fused, and its bounds hold and are not much wider than they must be."""
    x = x.astype(np.float64)
    ops = lower(network.graph_at(x), real=True).ops
    assert {type(op.function).__name__ for op in ops if isinstance(op, Vector)} == set(fused)
    low, high = sr.reach(network, sr.Star.from_bounds(x - radius, x + radius)).bounds()
    reached = corner_outputs(network, x, radius)
    assert ((low <= reached) & (reached <= high)).all()
    assert (high - low).max() < 4 * np.ptp(reached, axis=0).max()


def written_out(*masking, steps=5, **constants):
    nodes = [
        node("Transpose", "x", "k", perm=[0, 2, 1]),
        node("MatMul", "x k", "s"),
        *masking,
        node("Softmax", "m", "p", axis=-1),
        node("IsNaN", "p", "nan"),
        node("Where", "nan zero p", "w"),
        node("MatMul", "w x"),
    ]
    return model(nodes, [1, steps, 4], constants | {"zero": 0.0})


@pytest.mark.parametrize("fill", [-np.inf, -1e9, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("op", ["Add", "Where"])
def test_a_mask_hides_later_steps(op, fill):
    masking = node(op, "s bias" if op == "Add" else "hidden fill s", "m")
    proto = written_out(masking, hidden=HIDDEN, fill=fill, bias=np.where(HIDDEN, fill, 0.0))
    network = sr.load_model(proto)
    np.testing.assert_allclose(network.graph_at(X).evaluate(X), run(proto, X), atol=1e-5)
    check(network, X)
    later = 100.0 * (np.arange(5) > 1)[:, None]
    low, high = sr.reach(network, sr.Star.from_bounds(X - later, X + later)).bounds()
    assert (high - low)[0, :2].max() < 1e-6
    low, high = sr.reach(network, sr.Star.from_bounds(X, X), arithmetic="float32").bounds()
    assert ((low <= run(proto, X)) & (run(proto, X) <= high) & (high - low < 1e-2)).all()


@pytest.mark.parametrize("method", ["star", "deeppoly", "star-lp"])
@pytest.mark.parametrize("fills", [[-np.inf], [-np.inf] * 3, [-1e9] * 3, [-np.inf, -3e38, -np.inf]])
def test_a_query_with_every_key_masked_gets_bounds_that_hold_for_the_file(fills, method):
    """At −∞ the guard gives zeros, and in float32 a finite mask swallows the scores."""
    n = len(fills)
    bias, x = np.zeros((n, n)), 1 + np.abs(X[:, :n])
    bias[0] = fills
    proto = written_out(node("Add", "s bias", "m"), bias=bias, steps=n)
    try:
        network = sr.load_model(proto)
    except sr.UnsupportedError:
        assert fills == [-np.inf]
        return
    low, high = sr.reach(network, sr.Star.from_bounds(x - 1e-3, x + 1e-3), method).bounds()
    assert ((low <= run(proto, x)) & (run(proto, x) <= high)).all()


@pytest.mark.parametrize(("op", "fill"), [("Add", -1e9), ("Sub", 1e9), ("Sub", np.inf)])
def test_a_mask_needs_no_matrix_product_before_it(op, fill):
    bias = np.where(HIDDEN[:, :4], fill, 0)
    bias[4] = fill if np.isfinite(fill) else 0
    nodes = [node(op, "x bias", "m"), node("Softmax", "m", "p"), node("Mul", "p x")]
    proto = model(nodes, [1, 5, 4], {"bias": bias})
    low, high = sr.reach(sr.load_model(proto), sr.Star.from_bounds(X - 1e-3, X + 1e-3)).bounds()
    assert ((low <= run(proto, X)) & (run(proto, X) <= high)).all()
    assert (high - low)[0, :4].max() < 1e-2


def test_minus_infinity_is_only_for_a_softmax():
    masking = node("Add", "s bias", "t"), node("Mul", "t tiny", "m")
    with pytest.raises(sr.InputError, match="infinite"):
        sr.load_model(written_out(*masking, bias=np.where(HIDDEN, -np.inf, 0.0), tiny=1e-30))


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"is_causal": 1, "scale": 0.3}),
        (~HIDDEN, {}),
        (np.where(HIDDEN.T, -np.inf, 0.5), {"softcap": 2.0}),
    ],
)
def test_the_attention_operator(mask, options):
    inputs, constants = ("x x x", {}) if mask is None else ("x x x mask", {"mask": mask})
    layer = node("Attention", inputs, q_num_heads=2, kv_num_heads=2, **options)
    proto = model([layer], [1, 5, 4], constants, opset=23)
    network = sr.load_model(proto)
    np.testing.assert_allclose(network.graph_at(X).evaluate(X), run(proto, X), atol=1e-5)
    check(network, X)


def test_attention_that_is_too_large_is_refused_with_its_size():
    layer = node("Attention", "x x x", q_num_heads=6, kv_num_heads=6)
    with pytest.raises(sr.UnsupportedError, match=r"13,500,000 scores.*limit of 1,048,576"):
        sr.load_model(model([layer], [1, 1500, 12], opset=23)).check()


def picking(shape, *before, **options):
    nodes = [*before, node("ArgMax", "p" if before else "x", "i", **options), node("Identity", "i")]
    return model(nodes, shape, outputs={"y": (None, np.int64)})


@pytest.mark.parametrize("before", [(), (node("Softmax", "x", "p"),)])
def test_a_trailing_argmax_is_read_as_its_scores(before):
    network = sr.load_model(picking([1, 3], *before, axis=1, keepdims=0))
    data = sr.Dataset([np.array([[1.0, 0.0, 0.5]])], [0])
    rows = sr.verify(network, data, [sr.Linf(0.2), sr.Linf(0.3)], jobs=1).rows
    assert [row.verdict for row in rows] == ["verified", "falsified"]
    assert rows[0].margin_lower == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"axis": 1}, r"along axis 1 of \[1, 3, 2\]"), ({"axis": 2, "select_last_index": 1}, "picks")],
)
def test_an_argmax_that_means_something_else_is_refused(options, words):
    with pytest.raises(sr.UnsupportedError, match=words):
        sr.load_model(picking([1, 3, 2], **options))


def test_the_zoo_s_transformer(evidence):
    path = evidence / "zoo" / "unsupported" / "har_transformer_encoder"
    x = np.load(path.with_suffix(".npz"))["x"][:1]
    check(
        sr.load_model(path.with_suffix(".onnx")), x, ("MatrixProduct", "Mixture", "Normalisation")
    )


@pytest.mark.parametrize("name", ["masking_3_8", "masking_3_16", "pre_norm_3_16"])
def test_keras_s_stock_exports(name):
    network = sr.load_model(Path(__file__).parent / "keras" / f"{name}.onnx")
    x = np.random.default_rng(0).normal(size=(1, 6, 4)).astype(np.float32)
    check(network, x, ("MatrixProduct", "Mixture", "Normalisation"))
    graph = network.graph_at(x)
    assert not any(isinstance(op, Binary) for op in lower(graph, real=True).ops)
    # x·s − mean·s cancels in float32, so there it stays as written.
    assert any(isinstance(op, Binary) for op in lower(graph).ops) == (name == "masking_3_8")
    x[:, 4:] = 0  # padding, whose queries have every key masked
    star = sr.Star.from_bounds(x - 1e-3 * (x != 0), x + 1e-3 * (x != 0))
    low, high = sr.reach(network, star, arithmetic="float32").bounds()
    assert (
        (low <= network.evaluate(x)) & (network.evaluate(x) <= high) & (high - low < 0.01)
    ).all()


def stock_module(name):
    torch = pytest.importorskip("torch")
    nn, functional = torch.nn, torch.nn.functional

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
            self.token, self.places = (nn.Parameter(torch.randn(1, n, 8)) for n in (1, 6))
            options = {"batch_first": True, "norm_first": name == "pre-norm", "activation": "gelu"}
            layer = nn.TransformerEncoderLayer(8, 2, 16, **options)
            self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
            self.qkv, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)
            self.convolution = nn.Sequential(
                *(nn.Conv1d(8, 16, 1), nn.GLU(1), nn.Conv1d(8, 8, 3, padding=1, groups=8)),
                *(nn.BatchNorm1d(8), nn.SiLU(), nn.Conv1d(8, 8, 1)),
            )

        def forward(self, x):
            x = torch.cat([self.token, self.embed(x)], 1) + self.places
            if name == "conformer":
                q, k, v = self.qkv(self.norm(x)).view(1, 6, 3, 2, 4).permute(2, 0, 3, 1, 4)
                heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + heads.transpose(1, 2).flatten(2)
                x = x + self.convolution(self.norm(x).transpose(1, 2)).transpose(1, 2)
                return self.head(self.norm(x).mean(1))
            mask = (
                nn.Transformer.generate_square_subsequent_mask(6).T if name == "pre-norm" else None
            )
            padding = None if name == "pre-norm" else torch.arange(6)[None] > 3
            return self.head(self.encoder(x, mask, padding, is_causal=False)[:, 0])

    torch.manual_seed(0)
    return torch, Network().eval()


@pytest.mark.parametrize(
    ("name", "dynamo", "opset"),
    [
        ("post-norm", False, 14),
        ("pre-norm", False, 17),
        ("conformer", False, 17),
        ("conformer", True, 23),
    ],
)
def test_pytorch_s_stock_exports(tmp_path, name, dynamo, opset):
    torch, module = stock_module(name)
    if dynamo:
        pytest.importorskip("onnxscript")
    path, x = tmp_path / "m.onnx", torch.from_numpy(X)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), path, dynamo=dynamo, opset_version=opset, verbose=False)
    network = sr.load_model(path)
    np.testing.assert_allclose(network.graph_at(X).evaluate(X), module(x).detach(), atol=1e-5)
    check(network, X, ("MatrixProduct", "Mixture", "Normalisation"))

import numpy as np
import pytest

import starreach as sr
from starreach.ir.concrete import Evaluator
from starreach.ir.lowering import lower
from starreach.ir.nodes import Vector
from tests.importers.oracles import attacked_outputs

STEPS, WIDTH = 5, 8


def dense(rng, outputs=WIDTH, inputs=WIDTH):
    return sr.Dense(rng.normal(size=(outputs, inputs)) / inputs**0.5, rng.normal(size=outputs))


def transformer(**options):
    rng = np.random.default_rng(0)
    attention = sr.SelfAttention(*(dense(rng) for _ in range(4)), heads=2, **options)
    return sr.Sequential(
        dense(rng, inputs=3),
        sr.ClassToken(rng.normal(size=WIDTH)),
        sr.Positions(),
        sr.Residual(sr.Sequential(sr.RMSNorm(), attention)),
        sr.Residual(sr.Sequential(sr.LayerNorm(), dense(rng), sr.Activation("gelu"))),
        sr.GlobalAveragePool(),
        dense(rng, 3),
    )


X = np.random.default_rng(1).normal(size=(STEPS, 3))


def functions(program):
    return [type(op.function).__name__ for op in program.ops if isinstance(op, Vector)]


def test_self_attention_is_pytorch_s():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs = torch.nn.MultiheadAttention(WIDTH, 2, batch_first=True).double().requires_grad_(False)
    weights, biases = theirs.in_proj_weight.chunk(3), theirs.in_proj_bias.normal_().chunk(3)
    layers = [*map(sr.Dense, weights, biases), sr.Dense(theirs.out_proj.weight)]
    x, hidden = torch.randn(STEPS, WIDTH).double(), torch.ones(STEPS, STEPS).triu(1).bool()
    for options, mask in (({}, None), ({"causal": True}, hidden), ({"mask": ~hidden.T}, hidden.T)):
        ours = sr.SelfAttention(*layers, heads=2, **options)
        np.testing.assert_allclose(ours(x.numpy()), theirs(x, x, x, attn_mask=mask)[0], atol=1e-12)


def test_a_head_is_two_operations_and_a_norm_is_one():
    graph = transformer(causal=True).graph(X.shape)
    assert sorted(functions(lower(graph))) == [
        *["MatrixProduct"] * 2,
        *["Mixture"] * 2,
        *["Normalisation"] * 2,
    ]
    assert set(functions(lower(graph, bands=False))) == {"MatrixProduct", "Softmax"}


def test_a_wide_norm_of_the_inputs_is_not_taken_for_a_band_energy():
    model = sr.Sequential(dense(np.random.default_rng(0), 32, 3), sr.LayerNorm())
    assert set(functions(lower(model.graph(X.shape)))) == {"Normalisation"}


def test_the_attack_has_the_gradient():
    graph = transformer(causal=True).graph(X.shape)
    run, step = Evaluator(lower(graph, bands=False), 1), 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    np.testing.assert_allclose(run.outputs(X.reshape(-1, 1))[:, 0], graph.evaluate(X))
    slopes = (graph.evaluate(X + step) - graph.evaluate(X - step)).sum(axis=1) / 2e-6
    np.testing.assert_allclose(run.gradients(np.ones((3, 1)))[:, 0], slopes, atol=1e-7)


@pytest.mark.parametrize("method", ["star", "deeppoly", "star-lp"])
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_bounds_hold_and_are_near_an_attack(method, arithmetic):
    model, radius = transformer(causal=True), 0.01
    star = sr.Star.from_bounds(X - radius, X + radius)
    low, high = sr.reach(model, star, method, arithmetic=arithmetic, timeout=5).bounds()
    reached = attacked_outputs(model, X, radius)
    assert ((low <= reached) & (reached <= high)).all()
    assert (high - low < (1.4 if arithmetic == "real" else 2) * np.ptp(reached, axis=0)).all()


def test_a_huge_set_still_has_modest_bounds():
    model = sr.Sequential(*transformer().models[:4], sr.LayerNorm())
    low, high = sr.reach(model, sr.Star.from_bounds(X - 1e6, X + 1e6)).bounds()
    assert max(-low.min(), high.max()) < WIDTH**0.5 + 1e-6


def test_halving_a_few_parameters_proves_what_one_pass_cannot():
    label = int(transformer()(X).argmax())
    model = sr.Sequential(transformer(), sr.Dense(np.eye(3), 1.5 * np.eye(3)[label]))
    data = sr.Dataset([X], [label])
    verdicts = [
        sr.verify(model, data, sr.Bias(0.6, [0]), method=method, jobs=1, classes="0..2")
        .rows[0]
        .verdict
        for method in ("star", "auto")
    ]
    assert verdicts == ["unknown", "verified"]


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (sr.SelfAttention(*[sr.Dense(np.eye(3))] * 3, heads=2), "3 features do not divide"),
        (sr.SelfAttention(*[sr.Dense(np.eye(3))] * 3, mask=np.ones((2, 2))), "does not fit"),
        (sr.SelfAttention(*[sr.Dense(np.eye(3))] * 3, mask=[False]), "nothing to look at"),
        (sr.Positions(np.ones((2, 3))), "does not cover 5 steps"),
        (sr.ClassToken([1.0]), "1 features does not fit 3"),
        (sr.Residual(sr.Dense(np.ones((1, 3)))), r"turns the shape \[5, 3\] into \[5, 1\]"),
    ],
)
def test_misfits_are_named(layer, words):
    with pytest.raises(sr.InputError, match=words):
        layer(X)

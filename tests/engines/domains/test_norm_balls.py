"""Noise in a ball, against closed forms, cvxpy and points of the definitions."""

import itertools

import cvxpy as cp
import numpy as np
import pytest

import starreach as sr
from starreach.base.clock import Deadline
from starreach.engines.branching.hyperplanes.splitting import HyperplaneSplitting
from starreach.engines.decide import decide
from starreach.engines.problem import Problem
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.ir.levels import with_levels
from starreach.ir.lowering import lower
from starreach.ir.tensor import Builder
from starreach.perturbations.conversion import input_set
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn
from starreach.relaxations.norms import Norm
from starreach.sets.box import Box
from tests.perturbations import definitions as d

KINDS = [(sr.L1, 1, np.inf), (sr.L2, 2, 2)]


def inputs_of(perturbation, x):
    (signal,) = perturbation.signals(sr.Sample(x, d.RATE if x.ndim == 1 else None))
    return input_set(signal)


def outcome(model, x, perturbation, weight, bias=0.0, violates=lambda _: False, **settings):
    prop = Property(np.array([weight], float), np.array([bias], float), np.zeros(1, np.int64))
    query = Query(model.graph(x.shape), inputs_of(perturbation, x), prop, violates, np.float64)
    return decide(query, Settings(**settings))


@pytest.mark.parametrize("order", [1, 2])
def test_the_nearest_point_is_cvxpys(order):
    for x in np.random.default_rng(0).normal(size=(4, 7)) * [[0.01], [1], [1], [100]]:
        y = cp.Variable(7)
        cp.Problem(cp.Minimize(cp.norm(y - x)), [cp.norm(y, order) <= 0.8]).solve()
        np.testing.assert_allclose(Norm(order, 0.8).nearest(x), y.value, atol=2e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("eps", [1e-15, 1e-6, 0.5])
@pytest.mark.parametrize(("kind", "order", "_"), KINDS)
def test_a_rounded_point_stays_in_the_ball(kind, order, _, eps, dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6, 3)).astype(dtype).astype(float)
    for far in x + rng.normal(size=(20, 6, 3)):
        point = inputs_of(kind(eps), x).point(np.empty(0), far, dtype)
        size = np.linalg.norm((point.astype(np.longdouble) - x).ravel(), order)
        assert point.dtype == dtype
        assert size <= eps
        assert size > 0.999 * eps or eps < 0.5


@pytest.mark.parametrize("method", ["star", "deeppoly", "standalone"])
@pytest.mark.parametrize("box", [0.0, 0.01])
@pytest.mark.parametrize(("kind", "_", "dual"), KINDS)
def test_a_linear_model_is_bounded_exactly(kind, _, dual, box, method):
    """Each step loads its own inputs, so the ball has many runs."""
    rng = np.random.default_rng(0)
    x, layers = rng.normal(size=(9, 3)), sr.Conv1D(rng.normal(size=(2, 3, 2)), np.zeros(2))
    model = sr.Sequential(layers, sr.GlobalAveragePool(), sr.Dense(np.ones((1, 2)), np.zeros(1)))
    slope = np.array([model(e.reshape(x.shape))[0] for e in np.eye(x.size)])
    least = model(x)[0] - 0.3 * np.linalg.norm(slope, dual) - box * np.abs(slope).sum()
    perturbation = sr.Linf(box).then(kind(0.3)) if box else kind(0.3)
    options = {"method": method.replace("standalone", "deeppoly"), "standalone": len(method) == 10}
    bound = outcome(model, x, perturbation, [1], **options).margin_lower
    assert least - 1e-9 < bound <= least + 1e-14


@pytest.mark.parametrize(("kind", "order", "_"), KINDS)
def test_the_search_closes_in_on_a_small_ball(kind, order, _):
    """|x₁| + |x₂| + |x₃| is at most 1 or √3 on the ball, and 3 on its box."""
    model = sr.Sequential(
        sr.Dense(np.r_[np.eye(3), -np.eye(3)], np.zeros(6)),
        sr.Activation("relu"),
        sr.Dense(np.ones((1, 6)), np.zeros(1)),
    )
    x, most = np.zeros((1, 3)), 3 ** (1 - 1 / order)
    assert outcome(model, x, kind(1), [-1], 1.03 * most, method="star").verdict == "unknown"
    assert outcome(model, x, kind(1), [-1], 1.03 * most, timeout=60).verdict == "verified"
    found = outcome(model, x, kind(1), [-1], 0.97 * most, lambda y: abs(y).sum() >= 0.97 * most)
    assert np.linalg.norm(found.counterexample.ravel(), order) <= 1


def ball(kind, order, eps):
    def draw(y, x, rng):
        step = rng.normal(size=x.shape) ** rng.choice([1, 9])
        step += rng.choice([0, 1000]) * np.eye(len(x))[0].reshape(-1, *[1] * (x.ndim - 1))
        return y + step * eps / np.linalg.norm(step.ravel(), order)

    return kind(eps), draw


@pytest.mark.parametrize("audio", [False, True])
def test_a_ball_chains_with_any_kind(audio):
    """With the clean sample 0, a chain's points are its noise alone, but for bias and linf."""
    rng, x = np.random.default_rng(0), np.zeros(12 if audio else (5, 2))
    balls = [ball(sr.L2, 2, 0.3), ball(sr.L1, 1, 0.5)]
    others = [d.gain(6), d.eq(3, 2000), d.echo(-3, 0.3)] if audio else [d.scale(0.5), d.drop(2)]
    for first, second in itertools.product(balls, [*others, d.shift(2), d.linf(0.1), *balls]):
        perturbation, draw = d.chain(first, second)
        sample = sr.Sample(x, d.RATE if audio else None)
        sets = [input_set(signal).ball for signal in perturbation.signals(sample)]
        for y in (draw(x, rng) for _ in range(20)):
            gaps = [y - np.clip(y, each.core.lower, each.core.upper) for each in sets]
            assert any(
                np.linalg.norm(gap.ravel(), each.norm.order) <= each.norm.radius * (1 + 1e-12)
                for gap, each in zip(gaps, sets, strict=True)
            ), perturbation.options


@pytest.mark.filterwarnings("ignore:no label is")
def test_the_ball_case(evidence, tmp_path):
    model = sr.load_model(evidence / "cases/l2-ball/model.onnx")
    data = sr.load_dataset(evidence / "cases/l2-ball/data.npz")
    rows = sr.verify(model, data, sr.L2(0.3), jobs=1).rows
    assert [row.verdict for row in rows] == ["verified"] * 6
    assert all(
        r.margin_lower < m for r, m in zip(rows, [0.22, 0.53, 0.39, 0.43, 0.82, 0.33], strict=True)
    )
    for method in ("interval", "star-lp"):
        (row,) = sr.verify(model, data, sr.L2(0.3), samples=[0], method=method, jobs=1).rows
        assert "the box around the ball" in row.note
    sweep = [sr.L2(eps) for eps in (0.1, 0.2, 2, 3)]
    sr.verify(model, data, sweep, samples=[0], out=tmp_path, jobs=1)
    report = sr.load_report(tmp_path)
    assert sorted(row.verdict for row in report.rows) == ["falsified"] * 2 + ["verified"] * 2
    for row in (row for row in report.rows if row.verdict == "falsified"):
        step = report.counterexample(row).astype(float) - data.sequences[0].astype(np.float32)
        assert np.linalg.norm(step) <= row.eps


@pytest.mark.parametrize("bias", [0.3, -0.01])
def test_a_quiet_band_is_split(bias):
    """relu(L) − relu(L)/2 is at least 0, but both err over the range of a band near silence."""
    builder, rng = Builder((12,)), np.random.default_rng(0)
    squares = builder.input.linear(rng.normal(size=(2, 12))).apply(Fn.SQUARE)
    level = (squares.linear(np.ones((1, 2))) + 1e-4).apply(Fn.LOG).linear(np.ones((2, 1)))
    graph = builder.finish(level.apply(Fn.LEAKY_RELU).linear(np.array([[1.0, -0.5]])))
    prop = Property(np.ones((1, 1)), np.array([bias]), np.zeros(1, np.int64))
    box = Box(-np.ones(12), np.ones(12))
    tree = HyperplaneSplitting(Problem(with_levels(lower(graph)), box, prop, Settings()))
    progress = tree.roots(np.full(1, -np.inf), Deadline())
    assert progress.open[0].content.split.bands
    for _ in range(8):
        if progress.open:
            progress = tree.explore(progress.open, 0.0, Deadline())
    assert bool(progress.open) == (bias < 0)

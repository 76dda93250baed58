"""Containment for a frame's log energies and magnitudes, at points that press on their budget."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import starreach as sr
from starreach.ir.levels import with_levels
from starreach.ir.lowering import lower
from starreach.ir.nodes import Vector
from starreach.ir.tensor import Builder
from starreach.relaxations.functions import Fn
from starreach.relaxations.vectors import OperandSet
from starreach.relaxations.vectors.levels import Levels

N, BINS = 44, 23
ANGLES = 2 * np.pi * np.outer(np.arange(BINS), np.arange(N)) / N
DFT = (np.r_[np.cos(ANGLES), np.sin(ANGLES)] * np.hanning(N + 2)[1:-1]).astype(np.float32)
BANK = np.tile(np.maximum(1 - np.abs(np.arange(BINS) / 2 - np.arange(12)[:, None]), 0), 2)
BANK, FLOOR = BANK.astype(np.float32), 2.0**-9
WAVES = np.concatenate([np.cos(ANGLES + phase) for phase in np.arange(8) * np.pi / 4 + 0.1])
#: Each function of the squared spectrum, on a symbolic tensor and on an array.
FUNCTIONS = {
    "added": (
        lambda s: (s.linear(BANK) + FLOOR).apply(Fn.LOG),
        lambda s: np.log(s @ BANK.T + s.dtype.type(FLOOR)),
    ),
    "clamped": (
        lambda s: s.linear(BANK).maximum(FLOOR).apply(Fn.LOG),
        lambda s: np.log(np.maximum(s @ BANK.T, s.dtype.type(FLOOR))),
    ),
    "root": (lambda s: s.linear(BANK).apply(Fn.SQRT), lambda s: np.sqrt(s @ BANK.T)),
    "magnitude": (
        lambda s: (s[:BINS] + s[BINS:]).apply(Fn.SQRT),
        lambda s: np.sqrt(s[:, :BINS] + s[:, BINS:]),
    ),
}


def fused(name):
    builder = Builder((N,))
    graph = builder.finish(FUNCTIONS[name][0](builder.input.linear(DFT).apply(Fn.SQUARE)))
    (op,) = (op for op in with_levels(lower(graph)).ops if isinstance(op, Vector))
    assert isinstance(op.function, Levels)
    return op.function


def noise(rng, order, centre):
    """Its spread for the radius 1, and its extreme points with some that cancel the centre."""
    points = np.r_[np.sign(WAVES), rng.normal(size=(50, N)) ** 3, np.eye(N), -np.eye(N), DFT, -DFT]
    points = np.r_[points, -centre[None] * np.linspace(0, 1.5, 61)[:, None]]
    points /= np.maximum(np.linalg.norm(points, order, axis=1), 1)[:, None] * (1 + 1e-12)
    return np.array([[0, N, order, 1]] if order < 3 else np.empty((0, 4)), np.int64), points


@pytest.mark.parametrize("order", [1, 2, np.inf])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_errors_keep_to_their_budget(name, order):
    rng, whole, used = np.random.default_rng(0), fused(name), 0.0
    sizes = itertools.product([0.0, 1e-3, 0.3, 30.0], [1e-7, 0.01, 0.03, 0.1, 0.3, 2.0], [0, 1])
    for scale, share, single in sizes:
        centre = (rng.normal(size=N) * scale).astype(np.float32).astype(float)
        radius = share * (scale or 0.1)
        balls, points = noise(rng, order, centre / radius)
        x = centre + radius * points.astype(np.longdouble)
        error = np.full(N, 2.0**-23 * (np.abs(centre).max() + radius) * single)
        x, reach = x.astype(np.float32) if single else x, (radius + error) * (1 + 1e-15)
        rows = radius * np.eye(N)[None]
        facts = (
            centre,
            error,
            np.full(N, radius),
            centre - reach - 1e-15 * scale,
            centre + reach + 1e-15 * scale,
        )
        spread = OperandSet(*(a[None] for a in facts), lambda r=rows, b=balls: (r, b), order < 3)
        y, function = FUNCTIONS[name][1]((x @ DFT.T) ** 2).astype(np.longdouble), whole
        if share == 0.3:  # as in a branch
            ends = np.quantile(y[:, 1].astype(float), [0.1, 0.8]) + np.array([-1e-12, 1e-12])
            function = replace(whole, limits=((1, *ends),))
            x, y = (each[(ends[0] <= y[:, 1]) & (y[:, 1] <= ends[1])] for each in (x, y))
        linear = function.linearise(spread, None, 2.0**-24 * single, 2.0**-125 * single)
        assert ((linear.lower <= y) & (y <= linear.upper)).all()
        exact = FUNCTIONS[name][1]((x.astype(np.longdouble) @ DFT.T) ** 2)
        assert (np.abs(y - exact) <= linear.slack).all()
        rest = y - x.astype(np.longdouble) @ linear.gradient[0].T
        over = np.maximum(np.maximum(rest - linear.high, linear.low - rest), 0)
        budget = np.zeros(y.shape[1]) if linear.budget is None else linear.budget[0]
        assert not over[:, budget == 0].any()
        used = max(used, (over[:, budget > 0] / budget[budget > 0]).sum(axis=1).max())
    assert used <= 1
    assert used > 0.5 or order == 1  # one spike fills every band at once


@pytest.mark.parametrize("method", ["star", "deeppoly"])
def test_a_budget_narrows_a_cepstrum(method, monkeypatch):
    rng = np.random.default_rng(0)
    front = sr.MFCC(preset="tensorflow", sample_rate=8000, frame_length=128, frame_step=128)
    x = rng.normal(size=128)
    star = sr.Star.from_bounds(x - 0.02, x + 0.02)
    low, high = sr.reach(front, star, method=method).bounds()
    y = np.array([front(x + 0.02 * rng.choice([-1, 1], 128)) for _ in range(20)])
    assert ((low <= y) & (y <= high)).all()
    monkeypatch.setattr("starreach.engines.reach.with_levels", lambda program: program)
    before = sr.reach(front, star, method=method).bounds()
    assert (high - low).sum() < 0.95 * (before[1] - before[0]).sum()

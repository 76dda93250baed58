"""Trace partitioning holds every value, and is tight where one pass blows up."""

from fractions import Fraction

import numpy as np
import pytest

import starreach as sr
from starreach.base.clock import Deadline
from starreach.engines.domains import trace_partitioning, zonotope
from starreach.engines.domains.trace_partitioning import TracePartitioning, joined
from starreach.engines.domains.zonotope.state import VALUE
from starreach.engines.problem import Problem
from starreach.engines.settings import Settings
from starreach.ir.lowering import lower
from starreach.properties.linear import Property
from starreach.sets.box import Box

exact = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("digits", [0, 1, 3])
def test_a_join_holds_each_member_in_exact_arithmetic(dtype, digits):
    rng, shape = np.random.default_rng(digits), (2**digits, 40)
    scales = 10.0 ** rng.integers(-44, 20, (3, 1, shape[1]))
    values = np.zeros(shape, VALUE)
    values["centre"], values["error"] = (
        scales[0] * rng.normal(size=shape),
        scales[1] * rng.random(shape),
    )
    values["lower"], values["upper"] = np.sort(rng.normal(size=(2, *shape)), axis=0)
    rows = (scales[2, ..., None] * rng.normal(size=(*shape, 5))).astype(dtype)
    sources, generators = joined(values, rows)
    shared, new = np.split(exact(generators), [5], axis=1)
    needed = []
    for k, member in enumerate(values):
        signs = np.array([1 if k >> digit & 1 else -1 for digit in range(digits)], object)
        offset = exact(member["centre"]) - exact(sources["centre"]) - new @ signs
        needed.append(
            abs(offset) + abs(exact(rows[k]) - shared).sum(axis=1) + exact(member["error"])
        )
    assert (np.array(needed) <= exact(sources["own"])).all()
    assert (sources["own"] < 1.001 * np.max(needed, axis=0) + 1e-12 * scales[0] + 1e-35).all()
    assert (sources["lower"] <= values["lower"]).all()
    assert (sources["upper"] >= values["upper"]).all()


def recurrent(cell, gain, steps=5, features=1, **options):
    """Return a problem that asks for the range of each output, and those outputs on a grid."""
    rng, rows = np.random.default_rng(0), 4 * cell.gates
    weights = [
        gain * rng.uniform(-0.5, 0.5, shape) for shape in [(rows, features), (rows, 4), rows]
    ]
    model, ones = cell(*weights, **options), np.ones(steps * features)
    program = lower(model.graph((steps, features)))
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 5)] * 5), -1).reshape(-1, 5)
    points = np.resize(grid.T, (len(ones), len(grid))).T.reshape(-1, steps, features)
    ys = model.run_batch(points).output.reshape(len(grid), -1)
    prop = Property.between(np.zeros(ys.shape[1]), 0)
    return Problem(program, Box(-ones, ones), prop, Settings()), ys


@pytest.mark.parametrize("cell", [sr.LSTM, sr.GRU, sr.RNN])
@pytest.mark.parametrize("symbols", [2, 256])
def test_the_ranges_hold_the_outputs_of_every_step(cell, symbols, monkeypatch):
    monkeypatch.setattr(trace_partitioning, "MAX_SYMBOLS", symbols)
    for gain in (0.01, 2):
        problem, ys = recurrent(cell, gain, sequences=True)
        for most in (0, 3, 6):
            low, high = TracePartitioning(problem).ranges(Deadline(), most)
            assert np.isfinite([low, high]).all()
            assert ((low <= ys) & (ys <= high)).all()


def test_it_is_tight_where_one_pass_is_not():
    problem, ys = recurrent(sr.LSTM, 2)
    low, high = TracePartitioning(problem).ranges(Deadline(), 8)
    width = np.ptp(ys, axis=0).sum()
    assert (high - low).sum() < 1.35 * width
    assert -zonotope.bound(problem, Deadline()).lower.sum() > 1.9 * width


def test_a_join_that_forgets_its_error_is_caught(monkeypatch):
    def forgetful(values, rows):
        sources, generators = joined(values, rows)
        sources["own"] = 0
        return sources, generators

    monkeypatch.setattr(trace_partitioning, "joined", forgetful)
    problem, ys = recurrent(sr.GRU, 2)
    low, high = TracePartitioning(problem).ranges(Deadline(), 6)
    assert not ((low <= ys) & (ys <= high)).all()


def test_nothing_is_claimed_after_the_deadline_or_an_overflow():
    problem, _ = recurrent(sr.LSTM, 1)
    assert np.isneginf(TracePartitioning(problem).bound(Deadline(0)).lower).all()
    problem, _ = recurrent(sr.RNN, 1e100, activation="relu")
    assert np.isinf(TracePartitioning(problem).ranges(Deadline(), 4)).all()


def test_it_suits_several_steps_of_few_inputs():
    shapes = [(5, 2), (2, 2), (5, 9)]
    suits = [TracePartitioning(recurrent(sr.GRU, 1, *shape)[0]).suits for shape in shapes]
    assert suits == [True, False, False]

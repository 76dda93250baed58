"""Small random networks and queries for the graph and engine tests."""

from functools import reduce
from unittest.mock import patch

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.findings import Findings
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.ir.tensor import Builder
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn
from starreach.sets.box import Box


def heuristics(**values):
    """A context, or a decorator, in which these heuristics have other values."""
    assert set(values) <= set(vars(HEURISTICS))
    return patch.dict(vars(HEURISTICS), values)


def eager_workers():
    """A context in which workers start at once."""
    names = "thread_turns", "process_turns"
    return heuristics(**{name: getattr(HEURISTICS, name)._replace(after=0) for name in names})


def explored(strategy, clauses, turns):
    """The strategy's bounds on the clauses after at most this many turns."""
    progress = strategy.roots(np.full(clauses, -np.inf), Deadline())
    closed = progress.closed
    for _ in range(turns):
        if progress.open:
            progress = strategy.explore(progress.open, 0.0, Deadline())
            closed = np.minimum(closed, progress.closed)
    return reduce(np.minimum, [branch.lower for branch in progress.open], closed)


def traced(shape, function):
    builder = Builder(shape)
    return builder.finish(function(builder.input))


def lstm(steps=5, features=3, units=4, classes=3, seed=0, gain=1.0):
    rng = np.random.default_rng(seed)
    w, r, out = (
        gain * rng.normal(size=shape) / np.sqrt(shape[1])
        for shape in [(4 * units, features), (4 * units, units), (classes, units)]
    )
    bias = rng.normal(size=4 * units) / 2

    def build(x):
        h = c = x.builder.tensor(np.zeros(units))
        for t in range(steps):
            i, f, g, o = (
                (x[t].linear(w, bias) + h.linear(r)).reshape(4, units)[k] for k in range(4)
            )
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h.linear(out)

    return traced((steps, features), build)


def gru(pytorch_spelling, steps=4, units=5):
    w, r = np.random.default_rng(0).normal(size=(2, 3 * units, units)) / 2

    def build(x):
        h = x[0].tanh()
        for t in range(1, steps):
            a, b = x[t].linear(w).reshape(3, units), h.linear(r).reshape(3, units)
            z, n = (a[0] + b[0]).sigmoid(), (a[2] + (a[1] + b[1]).sigmoid() * b[2]).tanh()
            h = (h - n) * z + n if pytorch_spelling else (1 - z) * n + z * h
        return h

    return traced((steps, units), build)


def log_bands(samples=40, frame=16, hop=8, floor=1e-10):
    """Pre-emphasis, overlapping frames, a window, a DFT, three bands and a log."""
    angle = 2 * np.pi * np.outer(np.arange(frame // 2 + 1), np.arange(frame)) / frame
    bank = np.maximum(1 - np.abs(np.arange(frame // 2 + 1) - np.c_[[2, 4, 6]]) / 2, 0)

    def build(x):
        x = x[1:] - 0.97 * x[:-1]
        frames = x[np.arange(0, samples - frame, hop)[:, None] + np.arange(frame)] * np.hamming(
            frame
        )
        re, im = frames.linear(np.cos(angle)), frames.linear(np.sin(angle))
        return (((re * re + im * im) / frame).linear(bank) + floor).apply(Fn.LOG)

    return traced((samples,), build)


def around(graph, radius, seed=0):
    x = np.random.default_rng(seed).normal(size=graph.input_shape)
    return Box(x - radius, x + radius)


def points(box, count=500):
    """Half inside the box and half at its corners."""
    share = np.random.default_rng(0).random((count, *box.lower.shape))
    share[::2] = share[::2].round()
    return np.clip(box.lower + share * (box.upper - box.lower), box.lower, box.upper)


def query(graph, box, prop=None):
    """By default: the answer at the box's centre holds throughout."""
    if prop is None:
        y = graph.evaluate(box.centre, logits=True)
        prop = Property.classified_as(int(y.argmax()), y.size)
    return Query(
        graph, box, prop, lambda x: prop.margin(graph.evaluate(x, logits=True)) < 0, np.float64
    )


def box_of(query):
    return getattr(query.inputs, "offset", query.inputs)


def problem(query, method="auto"):
    return Findings(query, Settings(method)).problem

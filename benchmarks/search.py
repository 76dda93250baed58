"""The search against plain halving on random networks, and what a second worker adds."""

import time

import common
import numpy as np
from common import check, print_header, print_row

import starreach as sr
from starreach.engines.decide import decide
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.specs.box import Box

PASSES, TIMEOUT = 400, 10


def random_network(seed):
    """An LSTM or GRU of 3 to 24 units over up to 8 inputs, and a sample for it."""
    rng = np.random.default_rng(seed)
    steps, features = [(2, 1), (3, 1), (2, 2), (4, 1), (3, 2), (6, 1), (4, 2), (8, 1)][seed % 8]
    units, gain = int(rng.choice([3, 4, 8, 16, 24])), rng.uniform(1, 3)
    kind, gates = (sr.GRU, 3) if seed % 5 == 4 else (sr.LSTM, 4)

    def weight(rows, columns):
        return gain * rng.normal(size=(rows, columns)) / np.sqrt(columns)

    cell = kind(weight(gates * units, features), weight(gates * units, units))
    return sr.Sequential(cell, sr.Dense(weight(1, units))), rng.normal(size=(steps, features))


def halving_bound(model, lower, upper):
    """The best lower bound on the output that halving the widest input proves."""

    def bounded(low, high):
        out = sr.reach(model, sr.Star.from_bounds(low, high), "deeppoly")
        return float(out.bounds()[0].min()), low, high

    leaves = [bounded(lower, upper)]
    for _ in range(PASSES // 2):
        _, low, high = leaves.pop(min(range(len(leaves)), key=lambda k: leaves[k][0]))
        at = np.unravel_index(np.argmax(high - low), low.shape)
        top, bottom = high.copy(), low.copy()
        top[at] = bottom[at] = (low[at] + high[at]) / 2
        leaves += [bounded(low, top), bounded(bottom, high)]
    return min(leaf[0] for leaf in leaves)


def halving(samples):
    """`auto` on the strongest claim that halving proves in 400 DeepPoly passes."""
    seconds, proved = [], 0
    for seed in range(samples or 24):
        model, x = random_network(seed)
        radius = (0.3, 0.6, 1.0)[seed % 3]
        level = halving_bound(model, x - radius, x + radius) - 1e-6
        prop = sr.Property(np.ones((1, 1)), np.array([-level]), np.zeros(1, int))
        report = sr.verify(model, sr.Dataset([x]), sr.Linf(radius), prop=prop, timeout=TIMEOUT)
        seconds.append(report.rows[0].seconds)
        proved += report.rows[0].verdict == "verified"
        check(report.rows[0].verdict == "verified", f"network {seed} is {report.rows[0].verdict}")
    print_header("Networks", "Proved", "Median s", "Longest s")
    print_row(len(seconds), proved, f"{np.median(seconds):.3f}", f"{max(seconds):.2f}")


def _hard_queries():
    """For each kind of tree, a query that stays open."""
    path, data = common.Task("vowels_lstm", "mfai", 0.1).load()
    x = data.sequences[1][None].astype(float)
    box = sr.MFAI(0.3).box(x[0])
    yield "state cuts", sr.load_model(path), Box(box.lower[None], box.upper[None]), 30.0
    model, x = random_network(7)
    yield "halving", model, Box(x[None] - 2, x[None] + 2), 0.0
    rng = np.random.default_rng(0)
    layers = [sr.Dense(rng.normal(size=(n, k)) / k**0.5) for n, k in ((200, 40), (1, 200))]
    model = sr.Sequential(layers[0], sr.Activation("relu"), layers[1])
    yield "neurons", model, Box(-np.ones((1, 40)), np.ones((1, 40))), 0.0


def workers(samples):
    """Branches bounded in 10 seconds, on queries that no replay is allowed to end."""
    print_header("Tree", "`jobs=1`", "`jobs=2`", "Ratio")
    for name, model, box, level in _hard_queries():
        graph = model.graph(box.lower.shape)
        prop = sr.Property(np.eye(1, graph.output.size), np.array([-level]), np.zeros(1, int))
        query, rates = Query(graph, box, prop, lambda _: False), []
        decide(query, Settings(timeout=1))  # compiles
        for jobs in (1, 2):
            start = time.perf_counter()
            branches = decide(query, Settings(timeout=TIMEOUT, jobs=jobs)).branches
            rates.append(branches * TIMEOUT / (time.perf_counter() - start))
        print_row(name, *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.2f}")
        check(rates[1] >= 1.6 * rates[0], f"{name}: two workers do {rates[1] / rates[0]:.2f} times")


if __name__ == "__main__":
    common.run_sections(__doc__, halving, workers)

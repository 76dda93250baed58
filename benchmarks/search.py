"""The search against plain bisection on random networks, and what a second worker adds."""

import time

import common
import numpy as np
from common import check, print_header, print_row
from joblib import Parallel, delayed

import starreach as sr
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.decide import decide
from starreach.engines.findings import Findings
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.sets.box import Box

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


def random_relu_network(seed, *widths):
    """A network with these widths of its input and its hidden layers, and one output."""
    rng, layers = np.random.default_rng(seed), []
    for k, n in zip(widths, (*widths[1:], 1), strict=True):
        layers += [sr.Dense(rng.normal(size=(n, k)) / k**0.5), sr.Activation("relu")]
    return sr.Sequential(*layers[:-1])


def near_the_least(model, lower, upper, gap):
    """The claim that the first output stays above the least that an attack finds, less a share."""
    graph, box = model.graph(lower.shape), Box(lower, upper)

    def above(level):
        prop = sr.Property(np.eye(1, graph.output.size), np.array([-level]), np.zeros(1, int))
        return Query(graph, box, prop, lambda x: gap < 0 and graph.evaluate(x).flat[0] < level)

    attack = Attack(Findings(above(0.0), Settings()))
    for _ in range(8):
        attack.round(40, Deadline())
    return above(attack.best[0] - gap * abs(attack.best[0]))


def bisection_bound(model, lower, upper):
    """The best lower bound on the output that bisecting the widest input proves."""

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


def bisection(samples):
    """`auto` on the strongest claim that bisection proves in 400 DeepPoly passes."""
    seconds, proved = [], 0
    for seed in range(samples or 24):
        model, x = random_network(seed)
        radius = (0.3, 0.6, 1.0)[seed % 3]
        level = bisection_bound(model, x - radius, x + radius) - 1e-6
        prop = sr.Property(np.ones((1, 1)), np.array([-level]), np.zeros(1, int))
        report = sr.verify(model, sr.Dataset([x]), sr.Linf(radius), prop=prop, timeout=TIMEOUT)
        seconds.append(report.rows[0].seconds)
        proved += report.rows[0].verdict == "verified"
        check(report.rows[0].verdict == "verified", f"network {seed} is {report.rows[0].verdict}")
    print_header("Networks", "Proved", "Median s", "Longest s")
    print_row(len(seconds), proved, f"{np.median(seconds):.3f}", f"{max(seconds):.2f}")


def _hard_sets():
    """Models and boxes that between them use every branching strategy."""
    path, data = common.Task("vowels_lstm", "mfai", 0.1).load()
    box = sr.MFAI(0.3).box(data.sequences[1].astype(float))
    yield "vowels_lstm", sr.load_model(path), Box(box.lower[None], box.upper[None])
    model, x = random_network(7)
    yield "small LSTM", model, Box(x[None] - 2, x[None] + 2)
    model = random_relu_network(0, 40, 200)
    yield "ReLU network", model, Box(-np.ones((1, 40)), np.ones((1, 40)))


def _branches(name, jobs):
    model, box = next(rest for each, *rest in _hard_sets() if each == name)
    query = near_the_least(model, box.lower, box.upper, 0.01)
    decide(query, Settings(timeout=2))  # compiles
    start = time.perf_counter()
    outcome = decide(query, Settings(timeout=TIMEOUT, jobs=jobs))
    return outcome.branches * TIMEOUT / (time.perf_counter() - start)


def workers(samples):
    """Branches bounded in 10 seconds. Separate runs at once show what a second core is worth."""
    print_header("Query", "`jobs=1`", "`jobs=2`", "Ratio", "Ratio of two separate runs")
    for name, *_ in _hard_sets():
        one, two = (_branches(name, jobs) for jobs in (1, 2))
        apart = sum(Parallel(2)(delayed(_branches)(name, 1) for _ in range(2)))
        print_row(name, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}", f"{apart / one:.2f}")
        check(two >= 0.8 * min(apart, 2 * one), f"{name}: two workers do {two / one:.2f} times")


if __name__ == "__main__":
    common.run_sections(__doc__, bisection, workers)

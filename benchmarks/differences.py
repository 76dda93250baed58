"""Bounds the difference between a small recurrent network and its copy with 8-bit weights.

Each network has 8 units and one output, and reads 6 steps of 2 features from [−1, 1]. Its weights
are uniform within a multiple of PyTorch's initial range, and each tensor is rounded by itself.

    python benchmarks/differences.py [--timeout S] [--cells LSTM GRU] [--gains 1 2] [--seeds 0]
"""

import argparse
import itertools
import time

import numpy as np

import starreach as sr

UNITS, STEPS, FEATURES = 8, 6, 2


def in_8_bits(weight):
    step = np.abs(weight).max() / 127
    return np.round(weight / step) * step


def pair(cell, gain, seed):
    """Return a random network and its rounded copy."""
    rows, rng = UNITS * cell.gates, np.random.default_rng(seed)
    shapes = [(rows, FEATURES), (rows, UNITS), (rows,), (1, UNITS), (1,)]
    weights = [gain * rng.uniform(-1, 1, shape) / np.sqrt(UNITS) for shape in shapes]
    versions = weights, list(map(in_8_bits, weights))
    return [sr.Sequential(cell(*w[:3]), sr.Dense(*w[3:])) for w in versions]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=60)
    parser.add_argument("--cells", nargs="+", default=["LSTM", "GRU"])
    parser.add_argument("--gains", nargs="+", type=float, default=[1, 2])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    given = parser.parse_args()
    box = sr.Star.from_bounds(-np.ones((STEPS, FEATURES)), np.ones((STEPS, FEATURES)))
    print("| Cell | Gain | Seed | Apart | Proved | Reached | Ratio | CPU (s) |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, gain, seed in itertools.product(given.cells, given.gains, given.seeds):
        models = pair(getattr(sr, name), gain, seed)
        (low, high), (least, most) = (sr.reach(model, box, "star").bounds() for model in models)
        apart, start = max((most - low).max(), (high - least).max()), time.process_time()
        found = sr.difference(*models, box, timeout=given.timeout)
        print(
            f"| {name} | {gain:g} | {seed} | {apart:.2g} | {found.proved:.2g} "
            f"| {found.reached:.2g} | {found.proved / found.reached:.1f} "
            f"| {time.process_time() - start:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

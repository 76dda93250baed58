"""Star-set operations and reachability, beside n2v if it can be imported.

    PYTHONPATH=<checkout of sammsaski/n2v> python benchmarks/stars.py [PART...]

Times are CPU time on one thread: the best of several runs for an operation, and one run for
`reach`.
"""

import sys
import time
from functools import partial, reduce
from itertools import pairwise, product

import numpy as np
from common import print_header, print_row

import starreach as sr

try:
    import n2v
    import torch

    torch.set_num_threads(1)
except ImportError:
    n2v = None

#: Each ReLU network's widths, and the radius of its box of inputs.
EXACT = [
    ((2, 30, 30, 2), 1.0),
    ((3, 16, 16, 3), 1.0),
    ((4, 12, 12, 12, 4), 0.4),
    ((5, 30, 30, 30, 5), 0.04),
]
APPROX = [((5, 30, 30, 30, 5), 0.1), ((10, 50, 50, 50, 10), 0.1), ((50, 100, 100, 10), 0.05)]


def seconds(call, repeats=1):
    """Return the least CPU time of one call, over five rounds if it is repeated, and its result."""
    best = np.inf
    for _ in range(5 if repeats > 1 else 1):
        began = time.process_time()
        for _ in range(repeats):
            result = call()
        best = min(best, (time.process_time() - began) / repeats)
    return best, result


def beside(ours, theirs, unit=1.0):
    """Return the cells for two times and their ratio."""
    if theirs is None:
        return f"{ours * unit:.3g}", "", ""
    return f"{ours * unit:.3g}", f"{theirs * unit:.3g}", f"{theirs / ours:.1f}"


def algebra():
    print_header("Operation", "Dimensions", "starreach, ms", "n2v, ms", "Ratio")
    for n in (10, 200):
        rng = np.random.default_rng(0)
        weight, bias, normal = rng.normal(size=(n, n)), rng.normal(size=n), rng.normal(size=(1, n))
        point = weight @ (-0.3 * np.sign(normal[0]) * rng.random(n)) + bias
        s = (
            sr.Star.from_bounds(-np.ones(n), np.ones(n))
            .intersect(normal, 0)
            .affine_map(weight, bias)
        )
        if n2v:
            t = n2v.Star.from_bounds(-np.ones((n, 1)), np.ones((n, 1)))
            t = t.intersect_half_space(normal, np.zeros((1, 1))).affine_map(weight, bias)
        calls = {
            "affine map": ("affine_map", "affine_map", (weight, bias), 200),
            "Minkowski sum": ("minkowski_sum", "minkowski_sum", None, 200),
            "ranges": ("bounds", "get_ranges", (), 20),
            "membership": ("contains", "contains", (point,), 20),
        }
        for name, (ours, theirs, arguments, repeats) in calls.items():
            times = [
                seconds(
                    partial(getattr(x, method), *((x,) if arguments is None else arguments)),
                    max(repeats * 10 // n, 2),
                )[0]
                for x, method in [(s, ours), *([(t, theirs)] if n2v else [])]
            ]
            print_row(name, n, *beside(times[0], times[1] if n2v else None, 1e3))


def networks(widths):
    """Return a random ReLU network for starreach, and the same for n2v."""
    rng = np.random.default_rng(0)
    weights = [
        (rng.normal(size=(m, n)) / n**0.5, rng.normal(size=m) * 0.1) for n, m in pairwise(widths)
    ]
    weights = [(w.astype(np.float32), b.astype(np.float32)) for w, b in weights]
    layers = [layer for w, b in weights for layer in (sr.Dense(w, b), sr.Activation("relu"))]
    if not n2v:
        return sr.Sequential(*layers[:-1]), None
    modules = []
    for w, b in weights:
        modules += [linear := torch.nn.Linear(*w.shape[::-1]), torch.nn.ReLU()]
        linear.weight.data, linear.bias.data = torch.tensor(w), torch.tensor(b)
    return sr.Sequential(*layers[:-1]), n2v.NeuralNetwork(torch.nn.Sequential(*modules[:-1]))


def both(widths, radius, method):
    """Return, for each tool, the time of `reach` with its bounds, the stars, and the mean width."""
    (ours, theirs), side = networks(widths), np.full(widths[0], radius)

    def by_starreach():
        found = ours.reach(sr.Star.from_bounds(-side, side), f"{method}-star", timeout=600)
        lower, upper = found.bounds()
        return len(found.members), (upper - lower).mean()

    def by_n2v():
        found = theirs.reach(n2v.Star.from_bounds(-side[:, None], side[:, None]), method=method)
        lower, upper = np.transpose([star.get_ranges() for star in found], (1, 0, 2, 3))
        return len(found), (upper.max(axis=0) - lower.min(axis=0)).mean()

    return seconds(by_starreach), seconds(by_n2v) if n2v else (None, ("", np.nan))


def reach(method, cases):
    both((2, 3, 3, 2), 1.0, method)  # This loads the kernels.
    print_header(f"{method}-star", "Stars", "Mean width", "starreach, s", "n2v, s", "Ratio")
    for widths, radius in cases:
        (ours, a), (theirs, b) = both(widths, radius, method)
        name = "-".join(map(str, widths)) + f", ±{radius:g}"
        print_row(name, f"{a[0]}; {b[0]}", f"{a[1]:.4g}; {b[1]:.4g}", *beside(ours, theirs))


def layers():
    """Compare the logits' mean width for a CNN-LSTM, layer by layer and whole."""
    rng, x = np.random.default_rng(0), sr.case_studies.vowels().sequences[0]
    parts = [
        sr.Conv1D(rng.normal(size=(16, 12, 3)) * 0.5),
        sr.Activation("relu"),
        sr.LSTM(rng.normal(size=(64, 16)) * 0.4, rng.normal(size=(64, 16)) * 0.4),
        sr.Dense(rng.normal(size=(9, 16))),
    ]
    print_header("Method", "MFAI", "Whole", "Layer by layer", "Whole, s", "Layer by layer, s")
    for method, eps in product(("star", "deeppoly", "auto", "approx-star"), (0.01, 0.05)):
        star = sr.Star.from_bounds(
            *(getattr(sr.MFAI(eps).box(x), side) for side in ("lower", "upper"))
        )
        cells = []
        for chain in ([sr.Sequential(*parts)], parts):
            took, found = seconds(
                partial(reduce, lambda s, layer, m=method: layer.reach(s, m), chain, star)
            )
            cells.append((f"{np.ptp(found.bounds(), axis=0).mean():.4g}", f"{took:.2g}"))
        print_row(method, f"{eps:.0%}", *np.transpose(cells).ravel())


PARTS = {
    "algebra": algebra,
    "exact": partial(reach, "exact", EXACT),
    "approx": partial(reach, "approx", APPROX),
    "layers": layers,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()

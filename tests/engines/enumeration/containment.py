"""Small front ends and sets, and the check that a dense grid finds no vector that is not listed.

Run as a script with NUMBA_DISABLE_JIT=1, it edits the kernels' source and prints which edits the
check does not catch.
"""

import importlib
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import starreach as sr
from starreach.engines.enumeration import affine_forms, cells, scalar_program
from starreach.perturbations.conversion import input_set

RATE = 800
SMALL = {"sample_rate": RATE, "frame_length": 8, "frame_step": 4, "filters": 2}
SMALL |= {"coefficients": 2, "low_hz": 20, "high_hz": 400}


class Identity(sr.Model):
    def build(self, x):
        return x


FRONT_ENDS = {
    "magnitude": lambda: sr.MFCC(preset="tensorflow", **SMALL),
    "power": lambda: sr.MFCC(preset="tensorflow", magnitude=False, **SMALL),
    "normalised": lambda: sr.MFCC(preset="tf.signal", normalise="peak", **SMALL),
    "range": lambda: sr.MFCC(
        preset="tensorflow", dynamic_range=1.0, preemphasis=0.9, preemphasis_scope="signal", **SMALL
    ),
    "tanh": lambda: sr.Sequential(
        sr.Dense(np.random.default_rng(0).normal(size=(4, 12))), sr.Activation("tanh")
    ),
    "none": Identity,
}
NOISE = np.random.default_rng(1).normal(size=12)
SETS = {
    "gain": sr.Gain(4),
    "saturated gain": sr.Gain(16),
    "mix": sr.Mix(-6, NOISE),
    "hum": sr.Hum(-12, hz=110),
    "mix, gain": sr.Mix(-12, NOISE).then(sr.Gain(2)),
    "gain, noise": sr.Gain(2).then(sr.Linf(3e-3)),
}


def escapes(front_end, name, seed=0, *, step=0.25, band=2e-3, tolerance=0.02, count=3000):
    """Count the grid's points whose vector is not listed at that point, and the vectors in all.

    The tolerance is far above the product's, so that the forms' errors matter.
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(-0.3, 0.3, 12) * (np.arange(12) < (4 if seed % 4 == 3 else 12))
    (member,) = SETS[name].signals(sr.Sample(x, RATE))
    inputs, graph = input_set(member, lambda a: a[None]), FRONT_ENDS[front_end]().graph((1, 12))
    box, k = np.zeros((2, 2)), len(inputs.parameters.lower)
    box[:k] = np.column_stack([inputs.parameters.lower, inputs.parameters.upper])
    thresholds = (np.arange(255) - 200 + rng.random()) * step
    programs = scalar_program.scalar_programs(graph, inputs)
    enumerator = cells.Enumerator(programs, thresholds, np.empty((0, 3)))
    listed, precision = defaultdict(list), cells.Precision(band, tolerance, 0.0)
    precision = precision._replace(depth=6) if "noise" in name else precision
    for batch in enumerator.vectors(box, precision):
        assert batch.covered.all()
        for levels, around in zip(batch.levels, batch.boxes, strict=True):
            listed[tuple(levels[programs[1].copies].tolist())].append(around.copy())
    shares = rng.random((count, 2)) ** rng.choice([1, 1, 30], (count, 1))
    shares[:4] = [[0, 0], [0, 1], [1, 0], [1, 1]]
    thetas = (box[:, 0] + shares * np.diff(box).ravel()).clip(*box.T)
    noises = (np.where(rng.random(12) < 0.5, -1.0, 1.0) for _ in thetas)
    points = [inputs.point(t[:k], d, np.float64) for t, d in zip(thetas, noises, strict=True)]
    features = graph.evaluate(np.array(points)).reshape(count, -1)
    # Twins are taken to be quantised alike, so they share their error.
    errors = rng.choice([-0.999 * band, 0.999 * band], (count, len(programs[1].features)))
    vectors = np.searchsorted(thresholds, features + errors[:, programs[1].copies])
    missed = 0
    for theta, vector in zip(thetas, vectors.tolist(), strict=True):
        boxes = np.reshape(listed.get(tuple(vector), []), (-1, 2, 2))
        missed += not ((boxes[..., 0] <= theta) & (theta <= boxes[..., 1])).all(axis=1).any()
    return missed, len(listed)


#: The module, the text to edit, what it becomes, and a case that must then fail.
MUTANTS = {
    "a magnitude with no curvature": (
        affine_forms,
        "return a, b, -pad, gap,",
        "return a, b, -pad, pad,",
        ("magnitude", "mix"),
    ),
    "half a logarithm's curvature": (
        affine_forms,
        "gap = r * r / (2 - 2 * r)",
        "gap = r * r / 4",
        ("magnitude", "gain"),
    ),
    "a sum that forgets its operands' errors": (
        affine_forms,
        "error += abs(w) * x.error + doubt",
        "error += doubt",
        ("power", "mix"),
    ),
    "a maximum that is decided too early": (
        affine_forms,
        "if low >= 0 or xl >= yu:",
        "if lead >= 0:",
        ("normalised", "mix"),
    ),
    "a form that stays settled outside its cell": (
        affine_forms,
        "forms.stamps[forms.trail[k + 1]] = 0",
        "pass",
        ("none", "saturated gain"),
    ),
    "a hum's coefficients with no error": (
        affine_forms,
        "result.error = v.error + abs(a) * x.error + abs(b) * y.error",
        "result.error = v.error",
        ("none", "hum"),
    ),
    "strips with no slack": (cells, "entry.error + band +", "entry.error +", ("none", "gain")),
    "levels with no slack": (cells, "< lower - band", "< lower", ("tanh", "mix")),
    "no saturation": (
        scalar_program,
        "if inputs.saturation is not None:",
        "if False:",
        ("none", "saturated gain"),
    ),
    "no noise": (scalar_program, "(error + noise)", "error", ("none", "gain, noise")),
}


def _load(module, old="", new=""):
    source = Path(module.__file__).read_text(encoding="utf-8")
    assert not old or source.count(old) == 1, old
    exec(compile(source.replace(old, new), module.__file__, "exec"), vars(module))


def survivors():
    """Yield each mutant that goes unseen, or whose case fails without it."""
    for name, (module, old, new, case) in MUTANTS.items():
        options = {"count": 600, "band": 0.04 if "slack" in name else 2e-3}
        for seed in range(6):
            for each in (scalar_program, affine_forms, cells):
                _load(each, *((old, new) if each is module else ()))
            if is_caught := escapes(*case, seed, **options)[0]:
                break
        for each in (scalar_program, affine_forms, cells):
            importlib.reload(each)
        if not is_caught or escapes(*case, seed, **options)[0]:
            yield name


if __name__ == "__main__":
    sys.exit("; ".join(survivors()) or 0)

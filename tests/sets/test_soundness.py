"""Random chains of operations, against one point followed in high precision, with no slack."""

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from starreach.sets.star import Star
from starreach.solvers.matrices import dense

N = 3
exact = np.vectorize(mpmath.mpf, otypes=[object])


def each(function):
    return np.vectorize(function, otypes=[object])


def sigmoid(v):
    return 1 / (1 + mpmath.exp(-max(min(v, 5000), -5000)))


def step(name, rng, x, y):
    """One operation on pairs (star, exact point)."""
    (s, p), (t, q) = x, y
    w, b = rng.normal(size=(N, N)), rng.normal(size=N)
    low, high = sorted(rng.normal(size=2))
    return {
        "affine": lambda: (s.affine_map(w, b), exact(w) @ p + exact(b)),
        "scale": lambda: (b * s, exact(b) * p),
        "add": lambda: (s + t, p + q),
        "subtract": lambda: (s - t, p - q),
        "minkowski": lambda: (s.minkowski_sum(t), p + q),
        "product": lambda: (s * t, p * q),
        "maximum": lambda: (s.maximum(t), np.maximum(p, q)),
        "relu": lambda: (s.relu(), each(lambda v: max(v, mpmath.mpf(0)))(p)),
        "leaky": lambda: (s.leaky_relu(b[0]), each(lambda v: v if v > 0 else b[0] * v)(p)),
        "clip": lambda: (s.clip(low, high), exact(each(lambda v: min(max(v, low), high))(p))),
        "sigmoid": lambda: (s.sigmoid(), each(sigmoid)(p)),
        "tanh": lambda: (s.tanh(), each(lambda v: 2 * sigmoid(2 * v) - 1)(p)),
        "join": lambda: (Star.concatenate([s, t])[1 : N + 1], np.concatenate([p, q])[1 : N + 1]),
        "cut": lambda: (s.intersect(b, above(exact(b) @ p)), p),
    }[name]()


def above(value):
    return float(np.nextafter(float(value), np.inf))


NAMES = ["affine", "scale", "add", "subtract", "minkowski", "join", "cut"]
NAMES += ["product", "maximum", "relu", "leaky", "clip", "sigmoid", "tanh"]


@settings(max_examples=200)
@given(
    st.integers(0, 2**32),
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=4),
    st.sampled_from([0.0, 1e-300, 1e-15, 1e-6, 0.3, 2.0, 800.0, 1e15]),
    st.sampled_from([0.0, 1e-200, 1.0, 1e8]),
)
def test_the_exact_result_is_inside(seed, names, width, offset):
    rng = np.random.default_rng(seed)
    lower = offset * rng.normal(size=N) - width * rng.random(N)
    upper = lower + width * rng.choice([0, 1, 1, 1], N)
    inside = np.clip(lower + rng.random(N) * (upper - lower), lower, upper)
    point = np.choose(rng.integers(3, size=N), [lower, upper, inside])
    with mpmath.workprec(4000):
        values = [(Star.from_bounds(lower, upper), exact(point))]
        for name in names:
            values.append(step(name, rng, values[-1], values[rng.integers(len(values))]))
        star, truth = values[-1]
        low, high = star.bounds()
        assert ((exact(low) <= truth) & (truth <= exact(high))).all()
        # The constraints hold it too, not only the interval.
        near = truth.astype(float)
        assert not star.within(np.nextafter(near, -np.inf), np.nextafter(near, np.inf)).is_empty()


@pytest.mark.parametrize("scale", [1e-320, 1e-160, 1.0, 1e150])
def test_the_error_term_alone_covers_the_rounding_of_linear_maps(scale):
    rng = np.random.default_rng(1)
    box = Star.from_bounds(-scale * rng.random(4), scale * rng.random(4)).parts.forms
    a, b = rng.normal(size=(4, 4)), rng.normal(size=4)
    forms = box.mapped(a).mapped(b) + box
    with mpmath.workprec(3000):
        columns = exact(np.column_stack([box.centre, box.generators]))
        truth = exact(b)[:, None] * (exact(a) @ columns) + columns
        missed = abs(truth - exact(np.column_stack([forms.centre, dense(forms.generators)])))
        assert missed.any()
        assert (missed.sum(axis=1) <= exact(forms.error)).all()


def test_overflow_gives_infinite_bounds_and_no_nan():
    x = Star.from_bounds([-1e200, 1.0], [1e200, 2.0])
    big = x.affine_map([[1e200, 0.0], [0.0, 1.0]])
    for star in (big, big - big, big * big, big.relu(), x * x, 0 * big):
        lower, upper = star.bounds()
        assert lower[0] <= 0 <= upper[0]
        assert np.isfinite([lower[1], upper[1]]).all()
    assert big.bounds()[1][0] == np.inf
    assert np.array(big.tanh().bounds())[:, 0] == pytest.approx([-1, 1])
    assert np.abs(big.tanh().sample(5, seed=0)).max() <= 1 + 1e-12

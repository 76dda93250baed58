import mpmath
import numpy as np
import pytest

from starreach.relaxations import planes
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.parabolas import parabola

EXACT = {
    (Fn.SQUARE, 0.0): lambda x, y: x * x,
    (Fn.LOG, 0.0): lambda x, y: mpmath.log(x),
    (Fn.SQRT, 0.0): lambda x, y: mpmath.sqrt(x),
    (Fn.LEAKY_RELU, 0.0): lambda x, y: max(x, 0),
    (Fn.LEAKY_RELU, -1.0): lambda x, y: abs(x),
    (Fn.LEAKY_RELU, 2.5): lambda x, y: x if x > 0 else 2.5 * x,
    (Fn2.HYPOT, 0.0): mpmath.hypot,
}


def box(rng, function):
    """A range at any scale, and a centre that may lie outside it, as a star's can."""
    scale, share = 10 ** rng.uniform(-12, 12), 10 ** rng.uniform(-7, 0)
    middle = scale * np.array([1.0, rng.choice([0, rng.normal()])])
    if function is Fn.LEAKY_RELU or (function is not Fn.LOG and rng.random() < 0.3):
        middle[0], share = scale * rng.uniform(-1, 1), 1.0
    radius = scale * share * np.array([0.99, rng.choice([0, 1e-5, rng.random()])])
    return middle + radius * rng.uniform(-1.2, 1.2, 2), middle - radius, middle + radius


@pytest.mark.parametrize(("function", "p"), EXACT, ids=repr)
def test_a_parabola_encloses_its_function(function, p):
    rng, finite = np.random.default_rng(0), 0
    for _ in range(150):
        (x, y), low, high = box(rng, function)
        fit = parabola(int(function), x, low[0], high[0], y, low[1], high[1], p, 0.0)
        if not fit.error < np.inf:
            continue
        finite += 1
        points = low + (high - low) * rng.uniform(-0.2, 1.2, (25, 2))
        with mpmath.workdps(60):
            for u, v in np.clip([*points, [0, 0]], low, high).tolist():
                dx, dy = mpmath.mpf(u) - x, mpmath.mpf(v) - y
                near = fit.value + fit.a * dx + fit.b * dy
                near += fit.bend * (fit.across_x * dx + fit.across_y * dy) ** 2
                assert abs(EXACT[function, p](mpmath.mpf(u), mpmath.mpf(v)) - near) <= fit.error
    assert finite > 60


@pytest.mark.parametrize(("function", "middle"), [(Fn.LOG, 1.0), (Fn.LEAKY_RELU, 0.0)], ids=repr)
def test_a_parabola_errs_far_less_than_parallel_planes(function, middle):
    low, high = middle - 0.1, middle + 0.1
    relaxation = planes.parallel(function, planes.box_bounds([low], [high]))
    fit = parabola(int(function), middle, low, high, 0.0, 0.0, 0.0, 0.0, 0.0)
    assert fit.error < 0.3 * (relaxation.high - relaxation.low)[0] / 2

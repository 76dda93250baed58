"""Every relaxation passes the same containment test, in 4,096-bit arithmetic and with no slack."""

import numpy as np
import pytest
from scipy.optimize import linprog

from starreach.relaxations import planes
from starreach.relaxations.functions import Family, Fn, Fn2, apply, apply2
from starreach.relaxations.polygon import DL, DU, KX, KY, SL, SU
from tests.campaign.oracle import BINARY, EXACT, UNARY, mp

#: Each p and q to try, for the functions that have parameters.
PARAMETERS = {
    Fn.LEAKY_RELU: [(0, 0), (0.1, 0), (-1, 0), (3, 0)],
    Fn.CLIP: [(0.5, 0.75), (-1, np.inf)],
    Fn.ELU: [(1.67, 0)],
    Fn.GELU: [(0.707, 0)],
}
CASES = [(f, p, q) for f in (*Fn, *Fn2) for p, q in PARAMETERS.get(f, [(0, 0)])]
each_function = pytest.mark.parametrize(
    ("function", "p", "q"), CASES, ids=[f"{c[0].name}-{c[1]}" for c in CASES]
)


def random_bounds(rng, function, n, *, extreme):
    centre, radius = rng.normal(size=(2, n)) * 2, 10 ** rng.uniform(-2, 0.9, (2, n))
    if extreme:
        centre *= rng.choice([0, 1e-300, 1e-9, 1, 1, 1, 20, 400, 1e9, 1e150], (2, n))
        radius *= rng.choice([0, 1e-300, 1e-15, 1e-7, 1, 1, 1, 800, 1e9, 1e150], (2, n))
    if isinstance(function, Fn):
        centre[1] = radius[1] = 0
        if function in (Fn.LOG, Fn.SQRT, Fn.RECIPROCAL):
            centre[0] = np.abs(centre[0]) + radius[0]
    low, high = centre - radius, centre + radius
    if function in (Fn.ASIN, Fn.ACOS, Fn.ATANH):  # Wide ranges reach the ends of the domain.
        low, high = np.tanh(low / 3), np.tanh(high / 3)
    elif function is Fn.ACOSH:
        low[0], high[0] = 1 + np.abs(centre[0]), 1 + np.abs(centre[0]) + radius[0]
    elif function is Fn.TAN:
        zero = np.pi * rng.choice([0, 0, 1, -7, 300_000], n)
        low[0], high[0] = (zero + np.arctan(end[0]) for end in (low, high))
    bounds = planes.box_bounds(low[0], high[0], low[1], high[1])
    if isinstance(function, Fn2):
        p, q = bounds[:, KX] * centre[0], bounds[:, KY] * centre[1]
        cuts = rng.uniform(0.05, 2.4, (4, n)) + 1e-15 * (np.abs(p) + np.abs(q))
        bounds[:, SL:] = np.array([p + q, p + q, p - q, p - q]).T + cuts.T * [-1, 1, -1, 1]
    return bounds


def grid(bounds, function):
    """Points within the bounds: a dense grid, and points just inside each cut."""
    xl, xu, yl, yu, kx, ky, sl, su, dl, du = bounds
    if isinstance(function, Fn):
        jumps = np.arange(-40, 40) / 2
        x = np.r_[np.linspace(xl, xu, 2001), 0.75, jumps, *np.nextafter(jumps, [[-99], [99]])]
        x = np.clip(x, xl, xu)
        return x, np.zeros_like(x)
    xs, ys = np.linspace(xl, xu, 101).clip(xl, xu), np.linspace(yl, yu, 101).clip(yl, yu)
    x, y = (a.ravel() for a in np.meshgrid(xs, ys))
    for cut, sign in ((sl + 1e-7, 1), (su - 1e-7, 1), (dl + 1e-7, -1), (du - 1e-7, -1)):
        x = np.r_[x, xs, np.clip((cut - sign * ky * ys) / kx, xl, xu)]
        y = np.r_[y, np.clip(sign * (cut - kx * xs) / ky, yl, yu), ys]
    s, d = kx * x + ky * y, kx * x - ky * y
    pad = 4e-16 * (np.abs(kx * x) + np.abs(ky * y))
    inside = (sl + pad <= s) & (s <= su - pad) & (dl + pad <= d) & (d <= du - pad)
    return x[inside], y[inside]


def evaluate(function, x, y, p, q):
    return apply(function, x, p, q) if isinstance(function, Fn) else apply2(function, x, y)


def exact(function, x, y, p, q):
    """The value at one point, by the campaign's oracle, which shares no code with the table."""
    x, y = EXACT.lift([x]), EXACT.lift([y])
    if isinstance(function, Fn):
        return UNARY[function](EXACT, x, p, q)[0]
    return BINARY[function](EXACT, x, y)[0]


def all_relaxations(rng, function, bounds, p, q):
    narrow = planes.parallel(function, bounds, p, q)
    a, b = (slope + rng.normal(size=len(bounds)) * 0.05 for slope in narrow[:2])
    zero = np.zeros(len(bounds))
    return [
        narrow,
        *planes.planes(function, bounds, p, q),
        planes.residual(function, bounds, a, b, p, q),
        planes.LinearRelaxation(zero, zero, *planes.image(function, bounds, p, q)),
    ]


@each_function
@pytest.mark.parametrize("extreme", [False, True])
@np.errstate(all="ignore")
def test_relaxations_contain_the_function_at_its_worst_points(function, p, q, extreme):
    rng = np.random.default_rng(int(function))
    many = random_bounds(rng, function, 25 if isinstance(function, Fn) else 100, extreme=extreme)
    relaxations = all_relaxations(rng, function, many, p, q)
    assert not np.isnan(relaxations).any()
    checked = 0
    for i, bounds in enumerate(many):
        x, y = grid(bounds, function)
        values = evaluate(function, x, y, p, q)
        for a, b, low, high in np.array(relaxations)[:, :, i]:
            if np.isfinite(low) and len(x):
                g = values - a * x - b * y
                for k in (g.argmin(), g.argmax()):
                    u, v = mp.mpf(x[k]), mp.mpf(y[k])
                    value = exact(function, x[k], y[k], p, q)
                    assert low <= value - mp.mpf(a) * u - mp.mpf(b) * v <= high, bounds
                    checked += 1
    assert checked > len(many)


@each_function
def test_relaxations_are_close_to_the_sampled_residual(function, p, q):
    many = random_bounds(np.random.default_rng(1), function, 200, extreme=False)
    for bounds, *relaxation in zip(many, *planes.parallel(function, many, p, q), strict=True):
        a, b, low, high = relaxation
        x, y = grid(bounds, function)
        g = evaluate(function, x, y, p, q) - a * x - b * y
        assert low <= g.min()
        assert g.max() <= high
        if (a or b) and function.name not in ("RECIPROCAL", "LOG", "SQRT"):  # too steep to sample
            # The grid misses the tip of a cone by up to a step.
            step = 0.02 * max(np.ptp(x), np.ptp(y)) if function is Fn2.HYPOT else 0
            assert high - low <= 1.05 * np.ptp(g) + step + 1e-7 * (1 + np.abs(g).max())


@pytest.mark.parametrize(("function", "p", "q"), [c for c in CASES if isinstance(c[0], Fn)])
def test_the_derivative_is_that_of_the_values(function, p, q):
    x, h = np.array([[0.3, 0.6], [1.3, 2.1]]), 1e-6
    x = {Fn.ACOSH: x + 1, **dict.fromkeys([Fn.ASIN, Fn.ACOS, Fn.ATANH], x / 1.5 - 0.7)}.get(
        function, x
    )
    slopes = planes.derivative(function, x, p, q)
    if function.entry.family == Family.STAIRS:  # Their slope is a trend, which steers attacks.
        assert (slopes > 0).all()
    else:
        rise = apply(function, x + h, p, q) - apply(function, x - h, p, q)
        np.testing.assert_allclose(slopes, rise / (2 * h), atol=1e-7)


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        *[(Fn.TAN, *ends) for ends in ((1.5, 1.6), (-4.8, -4.7), (0, 6.3), (1e9, 1e9))],
        (Fn.TAN, np.pi / 2, np.nextafter(np.pi / 2, 2)),
        *[(f, *ends) for f in (Fn.ASIN, Fn.ACOS) for ends in ((0, 1.0001), (-1.0001, 0))],
        *[(Fn.ATANH, 0, 1), (Fn.ATANH, -1, 0), (Fn.ACOSH, 0.9999, 2), (Fn.COSH, 0, 711)],
    ],
)
def test_a_range_over_a_pole_or_past_the_domain_gets_no_bound(function, low, high):
    relaxation = planes.parallel(function, planes.box_bounds(low, high))
    assert (relaxation.low[0], relaxation.high[0]) == (-np.inf, np.inf)


@pytest.mark.parametrize("code", [-1, max(Fn) + 1, max(Fn2) + 1])
def test_a_code_with_no_entry_gets_no_bound(code):
    bounds = planes.box_bounds(1.0, 2.0, 1.0, 2.0)
    for relaxation in (planes.parallel(code, bounds), *planes.planes(code, bounds)):
        assert (relaxation.low[0], relaxation.high[0]) == (-np.inf, np.inf)


@pytest.mark.parametrize(("low", "high"), [(0.1, 3), (-3, -0.1), (0, 0), (-0.1, -0.1), (-2, 2)])
def test_a_step_takes_both_values_within_its_tolerance(low, high):
    bounds, x = planes.box_bounds(low, high), np.clip([-0.1, 0.1], low, high)
    assert np.array(planes.image(Fn.STEP, bounds, 0.1)).ravel().tolist() == [0, 1]
    for a in (-2.0, 0.3):
        relaxation, g = planes.residual(Fn.STEP, bounds, a, 0.0, 0.1), np.r_[-a * x, 1 - a * x]
        assert relaxation.low <= g.min()
        assert g.max() <= relaxation.high
    assert np.ptp(planes.image(Fn.STEP, bounds, 0.0)) == (low <= 0 < high)


def test_a_magnitude_is_exact_along_a_ray_and_a_chord_along_a_line():
    for (x, y), (dx, dy), width in [
        ((3, -4), (1.5, -2), 0),
        ((4, 0), (0, 3), 1),
        ((0, 0), (3, 4), 5),
    ]:
        bounds = planes.box_bounds(x - dx, x + dx, y - abs(dy), y + abs(dy))
        if dx:
            sign = -np.sign(dy)
            cut = [SL, SU] if sign > 0 else [DL, DU]
            bounds[:, cut] = (
                bounds[0, KX] * x + sign * bounds[0, KY] * y + np.array([-1e-14, 1e-14])
            )
        relaxation = planes.parallel(Fn2.HYPOT, bounds)
        assert relaxation.high - relaxation.low == pytest.approx([width], abs=1e-10)


@pytest.mark.parametrize("function", [Fn2.GATE, Fn2.GATE_TANH], ids=repr)
def test_narrow_gates_are_enclosed_as_tightly_as_by_bisection(function):
    """Half of the bounds are thin, as under one parameter."""
    rng, count = np.random.default_rng(3), 400
    centre = rng.normal(size=(2, count)) * rng.choice([0.1, 1.5, 5], (2, count))
    radius = 10 ** rng.uniform(-3.5, 0, count) * rng.uniform(0.1, 1.2, (2, count))
    (xl, yl), (xu, yu) = centre - radius, centre + radius
    many = planes.box_bounds(xl, xu, yl, yu)
    p, q = many.T[[KX, KY]] * centre
    cuts = rng.uniform(0.5, 2.2, (4, count))
    cuts[:2, ::4] = cuts[2:, 1::4] = 1e-3
    many[:, SL:] = np.array([p + q, p + q, p - q, p - q]).T + cuts.T * [-1, 1, -1, 1]
    relaxation = planes.parallel(function, many)
    bisected = planes.residual(function, many, relaxation.a, relaxation.b)
    assert (
        relaxation.high - relaxation.low <= 1.005 * (bisected.high - bisected.low) + 1e-10
    ).all()
    for bounds, a, b, low, high in zip(many, *relaxation, strict=True):
        x, y = grid(bounds, function)
        g = apply2(function, x, y) - a * x - b * y
        assert low <= g.min(), bounds
        assert g.max() <= high, bounds


def test_the_extreme_inside_a_gate_is_found():
    """On this box the largest residual is at no edge."""
    bounds = planes.box_bounds(1.0, 3.5, 0.5, 2.5)
    relaxation = planes.residual(Fn2.GATE_TANH, bounds, 0.08, 0.15)
    x, y = grid(bounds[0], Fn2.GATE_TANH)
    g = apply2(Fn2.GATE_TANH, x, y) - 0.08 * x - 0.15 * y
    assert 1.0 < x[g.argmax()] < 3.5
    assert 0.5 < y[g.argmax()] < 2.5
    assert g.max() <= relaxation.high[0] <= g.max() + 1e-4


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [(Fn.LOG, 0, 1), (Fn.SQRT, -1e-300, 1), (Fn.RECIPROCAL, -1, 1), (Fn.EXP, 0, 800)],
)
def test_undefined_or_overflowing_functions_give_no_bound(function, low, high):
    relaxation = planes.parallel(function, planes.box_bounds(low, high))
    assert (relaxation.low[0], relaxation.high[0]) == (-np.inf, np.inf)


def test_separate_planes_are_near_the_best_where_they_lean():
    many = random_bounds(np.random.default_rng(2), Fn2.GATE_TANH, 30, extreme=False)
    many[:, SL:] = [-np.inf, np.inf, -np.inf, np.inf]
    above = planes.planes(Fn2.GATE_TANH, many)[1]
    for bounds, a, b, low, high in zip(many, *above, strict=True):
        x, y = (points[::7] for points in grid(bounds, Fn2.GATE_TANH))
        rows, values = np.c_[x, y, np.ones_like(x)], apply2(Fn2.GATE_TANH, x, y)
        point = rows.mean(axis=0) + planes.LEAN * (rows[values.argmax()] - rows.mean(axis=0))
        best = linprog(point, -rows, -values, bounds=(None, None)).fun
        assert np.dot([a, b, high], point) <= best + 0.1 * (high - low)

"""Every relaxation passes the same containment test, in 700-digit arithmetic and with no slack."""

import mpmath as mp
import numpy as np
import pytest
from scipy.optimize import linprog

from starreach.relaxations import planes
from starreach.relaxations.functions import Fn, Fn2, apply, apply2
from starreach.relaxations.polygon import DL, DU, KX, KY, SL, SU


def sigmoid(x):
    return 1 / (1 + mp.exp(-max(min(x, 1e4), -1e4)))


def tanh(x):
    return mp.tanh(max(min(x, 1e4), -1e4))


EXACT = {
    (Fn.LEAKY_RELU, 0, 0): lambda x, y: max(x, 0),
    (Fn.LEAKY_RELU, 0.1, 0): lambda x, y: max(x, 0.1 * x),
    (Fn.LEAKY_RELU, -1, 0): lambda x, y: abs(x),
    (Fn.LEAKY_RELU, 3, 0): lambda x, y: min(x, 3 * x),
    (Fn.CLIP, 0.5, 0.75): lambda x, y: min(max(x, 0.5), 0.75),
    (Fn.CLIP, -1, np.inf): lambda x, y: max(x, -1),
    (Fn.SIGMOID, 0, 0): lambda x, y: sigmoid(x),
    (Fn.TANH, 0, 0): lambda x, y: tanh(x),
    (Fn.SQUARE, 0, 0): lambda x, y: x * x,
    (Fn.LOG, 0, 0): lambda x, y: mp.log(x),
    (Fn.EXP, 0, 0): lambda x, y: mp.exp(max(x, -1e4)),
    (Fn.SQRT, 0, 0): lambda x, y: mp.sqrt(x),
    (Fn.RECIPROCAL, 0, 0): lambda x, y: 1 / x,
    (Fn.SOFTPLUS, 0, 0): lambda x, y: max(x, 0) + mp.log1p(mp.exp(-min(abs(x), 1e4))),
    (Fn.ELU, 1.67, 0): lambda x, y: x if x > 0 else 1.67 * mp.expm1(max(x, -1e4)),
    (Fn.ERF, 0, 0): lambda x, y: mp.erf(max(min(x, 100), -100)),
    (Fn.SOFTSIGN, 0, 0): lambda x, y: x / (1 + abs(x)),
    (Fn.STEP, 0, 0): lambda x, y: int(x > 0),
    (Fn.FLOOR, 0, 0): lambda x, y: mp.floor(x),
    (Fn.ROUND, 0, 0): lambda x, y: mp.nint(x),
    (Fn.SIN, 0, 0): lambda x, y: mp.sin(x),
    (Fn.COS, 0, 0): lambda x, y: mp.cos(x),
    (Fn.GELU, 0.707, 0): lambda x, y: x * (1 + mp.erf(max(min(0.707 * x, 30), -30))) / 2,
    (Fn.GELU_TANH, 0, 0): lambda x, y: (
        x * (1 + tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2
    ),
}
EXACT_PAIRS = {
    Fn2.PRODUCT: lambda x, y: x * y,
    Fn2.GATE: lambda x, y: sigmoid(x) * y,
    Fn2.GATE_TANH: lambda x, y: sigmoid(x) * tanh(y),
    Fn2.MAXIMUM: max,
    Fn2.HYPOT: mp.hypot,
}
CASES = [(*key, f) for key, f in EXACT.items()] + [(k, 0, 0, f) for k, f in EXACT_PAIRS.items()]
each_function = pytest.mark.parametrize(
    ("function", "p", "q", "exact"), CASES, ids=[f"{c[0].name}-{c[1]}" for c in CASES]
)


def random_regions(rng, function, n, *, extreme):
    centre, radius = rng.normal(size=(2, n)) * 2, 10 ** rng.uniform(-2, 0.9, (2, n))
    if extreme:
        centre *= rng.choice([0, 1e-300, 1e-9, 1, 1, 1, 20, 400, 1e9, 1e150], (2, n))
        radius *= rng.choice([0, 1e-300, 1e-15, 1e-7, 1, 1, 1, 800, 1e9, 1e150], (2, n))
    if isinstance(function, Fn):
        centre[1] = radius[1] = 0
        if function in (Fn.LOG, Fn.SQRT, Fn.RECIPROCAL):
            centre[0] = np.abs(centre[0]) + radius[0]
    low, high = centre - radius, centre + radius
    region = planes.box_bounds(low[0], high[0], low[1], high[1])
    if isinstance(function, Fn2):
        p, q = region[:, KX] * centre[0], region[:, KY] * centre[1]
        cuts = rng.uniform(0.05, 2.4, (4, n)) + 1e-15 * (np.abs(p) + np.abs(q))
        region[:, SL:] = np.array([p + q, p + q, p - q, p - q]).T + cuts.T * [-1, 1, -1, 1]
    return region


def grid(region, function):
    """Points of one region: a dense grid, and points just inside each cut."""
    xl, xu, yl, yu, kx, ky, sl, su, dl, du = region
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


def all_strips(rng, function, region, p, q):
    narrow = planes.strip(function, region, p, q)
    a, b = (slope + rng.normal(size=len(region)) * 0.05 for slope in narrow[:2])
    zero = np.zeros(len(region))
    return [
        narrow,
        *planes.planes(function, region, p, q),
        planes.residual(function, region, a, b, p, q),
        planes.LinearRelaxation(zero, zero, *planes.image(function, region, p, q)),
    ]


@each_function
@pytest.mark.parametrize("extreme", [False, True])
@np.errstate(all="ignore")
@mp.workdps(700)
def test_strips_contain_the_function_at_its_worst_points(function, p, q, exact, extreme):
    rng = np.random.default_rng(int(function))
    regions = random_regions(
        rng, function, 25 if isinstance(function, Fn) else 100, extreme=extreme
    )
    strips = all_strips(rng, function, regions, p, q)
    assert not np.isnan(strips).any()
    checked = 0
    for i, region in enumerate(regions):
        x, y = grid(region, function)
        values = evaluate(function, x, y, p, q)
        for a, b, low, high in np.array(strips)[:, :, i]:
            if np.isfinite(low) and len(x):
                g = values - a * x - b * y
                for k in (g.argmin(), g.argmax()):
                    u, v = mp.mpf(x[k]), mp.mpf(y[k])
                    assert low <= exact(u, v) - mp.mpf(a) * u - mp.mpf(b) * v <= high, region
                    checked += 1
    assert checked > len(regions)


@each_function
def test_strips_are_close_to_the_sampled_residual(function, p, q, exact):
    regions = random_regions(np.random.default_rng(1), function, 200, extreme=False)
    for region, *strip in zip(regions, *planes.strip(function, regions, p, q), strict=True):
        a, b, low, high = strip
        x, y = grid(region, function)
        g = evaluate(function, x, y, p, q) - a * x - b * y
        assert low <= g.min()
        assert g.max() <= high
        if (a or b) and function.name not in ("RECIPROCAL", "LOG", "SQRT"):  # too steep to sample
            # The grid misses the tip of a cone by up to a step.
            step = 0.02 * max(np.ptp(x), np.ptp(y)) if function is Fn2.HYPOT else 0
            assert high - low <= 1.05 * np.ptp(g) + step + 1e-7 * (1 + np.abs(g).max())


def test_every_function_has_a_case():
    assert {function for function, *_ in CASES} == {*Fn, *Fn2}


@pytest.mark.parametrize("code", [-1, max(Fn) + 1, max(Fn2) + 1])
def test_a_code_with_no_entry_gets_no_bound(code):
    region = planes.box_bounds(1.0, 2.0, 1.0, 2.0)
    for strip in (planes.strip(code, region), *planes.planes(code, region)):
        assert (strip.low[0], strip.high[0]) == (-np.inf, np.inf)


@pytest.mark.parametrize(("low", "high"), [(0.1, 3), (-3, -0.1), (0, 0), (-0.1, -0.1), (-2, 2)])
def test_a_step_takes_both_values_within_its_tolerance(low, high):
    region, x = planes.box_bounds(low, high), np.clip([-0.1, 0.1], low, high)
    assert np.array(planes.image(Fn.STEP, region, 0.1)).ravel().tolist() == [0, 1]
    for a in (-2.0, 0.3):
        strip, g = planes.residual(Fn.STEP, region, a, 0.0, 0.1), np.r_[-a * x, 1 - a * x]
        assert strip.low <= g.min()
        assert g.max() <= strip.high
    assert np.ptp(planes.image(Fn.STEP, region, 0.0)) == (low <= 0 < high)


def test_a_magnitude_is_exact_along_a_ray_and_a_chord_along_a_line():
    for (x, y), (dx, dy), width in [
        ((3, -4), (1.5, -2), 0),
        ((4, 0), (0, 3), 1),
        ((0, 0), (3, 4), 5),
    ]:
        region = planes.box_bounds(x - dx, x + dx, y - abs(dy), y + abs(dy))
        if dx:
            sign = -np.sign(dy)
            cut = [SL, SU] if sign > 0 else [DL, DU]
            region[:, cut] = (
                region[0, KX] * x + sign * region[0, KY] * y + np.array([-1e-14, 1e-14])
            )
        strip = planes.strip(Fn2.HYPOT, region)
        assert strip.high - strip.low == pytest.approx([width], abs=1e-10)


@pytest.mark.parametrize("function", [Fn2.GATE, Fn2.GATE_TANH], ids=repr)
def test_narrow_gates_are_enclosed_as_tightly_as_by_bisection(function):
    """Half of the regions are thin, as under one parameter."""
    rng, count = np.random.default_rng(3), 400
    centre = rng.normal(size=(2, count)) * rng.choice([0.1, 1.5, 5], (2, count))
    radius = 10 ** rng.uniform(-3.5, 0, count) * rng.uniform(0.1, 1.2, (2, count))
    (xl, yl), (xu, yu) = centre - radius, centre + radius
    regions = planes.box_bounds(xl, xu, yl, yu)
    p, q = regions.T[[KX, KY]] * centre
    cuts = rng.uniform(0.5, 2.2, (4, count))
    cuts[:2, ::4] = cuts[2:, 1::4] = 1e-3
    regions[:, SL:] = np.array([p + q, p + q, p - q, p - q]).T + cuts.T * [-1, 1, -1, 1]
    strip = planes.strip(function, regions)
    bisected = planes.residual(function, regions, strip.a, strip.b)
    assert (strip.high - strip.low <= 1.005 * (bisected.high - bisected.low) + 1e-10).all()
    for region, a, b, low, high in zip(regions, *strip, strict=True):
        x, y = grid(region, function)
        g = apply2(function, x, y) - a * x - b * y
        assert low <= g.min(), region
        assert g.max() <= high, region


def test_the_extreme_inside_a_gate_is_found():
    """On this box the largest residual is at no edge."""
    region = planes.box_bounds(1.0, 3.5, 0.5, 2.5)
    strip = planes.residual(Fn2.GATE_TANH, region, 0.08, 0.15)
    x, y = grid(region[0], Fn2.GATE_TANH)
    g = apply2(Fn2.GATE_TANH, x, y) - 0.08 * x - 0.15 * y
    assert 1.0 < x[g.argmax()] < 3.5
    assert 0.5 < y[g.argmax()] < 2.5
    assert g.max() <= strip.high[0] <= g.max() + 1e-4


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [(Fn.LOG, 0, 1), (Fn.SQRT, -1e-300, 1), (Fn.RECIPROCAL, -1, 1), (Fn.EXP, 0, 800)],
)
def test_undefined_or_overflowing_functions_give_no_bound(function, low, high):
    strip = planes.strip(function, planes.box_bounds(low, high))
    assert (strip.low[0], strip.high[0]) == (-np.inf, np.inf)


def test_separate_planes_are_near_the_best_where_they_lean():
    regions = random_regions(np.random.default_rng(2), Fn2.GATE_TANH, 30, extreme=False)
    regions[:, SL:] = [-np.inf, np.inf, -np.inf, np.inf]
    above = planes.planes(Fn2.GATE_TANH, regions)[1]
    for region, a, b, low, high in zip(regions, *above, strict=True):
        x, y = (points[::7] for points in grid(region, Fn2.GATE_TANH))
        rows, values = np.c_[x, y, np.ones_like(x)], apply2(Fn2.GATE_TANH, x, y)
        point = rows.mean(axis=0) + planes.LEAN * (rows[values.argmax()] - rows.mean(axis=0))
        best = linprog(point, -rows, -values, bounds=(None, None)).fun
        assert np.dot([a, b, high], point) <= best + 0.1 * (high - low)

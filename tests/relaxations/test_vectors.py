"""Containment for ellipsoids and for each vector function, at points that press on the bounds."""

import numpy as np
import pytest

from starreach.relaxations.balls import ball_norm, ball_saving
from starreach.relaxations.vectors import OperandSet, ellipsoids
from starreach.relaxations.vectors.attention import MASKED, MatrixProduct, Mixture, Softmax
from starreach.relaxations.vectors.norm import Normalisation
from tests.campaign.oracle import LONG, VECTOR

COLUMNS, BALLS = 9, np.array([[2, 5, 2, 0], [6, 8, 2, 0]])


@np.errstate(invalid="ignore")
def extreme(directions):
    """The α that takes each direction furthest, in the box and the balls."""
    alpha = np.sign(directions).astype(np.longdouble)
    for start, stop, _, _ in BALLS:
        part = directions[..., start:stop].astype(np.longdouble)
        alpha[..., start:stop] = part / np.sqrt((part**2).sum(-1, keepdims=True))
    return np.nan_to_num(alpha)


def lengths(shapes, vectors):
    """Each vector's least ‖β‖ with vector = factor @ β."""
    solved = np.linalg.solve(ellipsoids.factors(shapes), vectors.astype(float)[..., None])
    return np.linalg.norm(solved[..., 0], axis=-1)


def spread(rng, shape, size, dtype, centre=2.0):
    rank = rng.integers(1, COLUMNS + 1)
    rows = rng.normal(size=(*shape, rank)) @ rng.normal(size=(rank, COLUMNS)) * size / COLUMNS
    rows, centre = rows.astype(dtype), rng.normal(size=shape) * centre
    error = rng.random(shape) * size * rng.choice([0, 0.1])
    radius = np.abs(rows).sum(axis=2, dtype=float) * (1 + 1e-12)
    reach = radius + error + 1e-15 * np.abs(centre)
    return OperandSet(centre, error, radius, centre - reach, centre + reach, lambda: (rows, BALLS))


def values(rng, operand, alpha):
    moved = np.einsum("rkm,pm->prk", operand.generators[0], alpha)
    return operand.centre + moved + operand.error * rng.choice([-1, 1], moved.shape)


def test_the_ball_norm_is_reached():
    for row in np.random.default_rng(0).normal(size=(20, COLUMNS)):
        assert row @ extreme(row) <= ball_norm(row, BALLS) <= row @ extreme(row) * (1 + 1e-13)
        assert 0 < np.abs(row).sum() - ball_saving(row, BALLS) - row @ extreme(row) < 1e-12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1e-18, 1.0, 1e12])
def test_an_ellipsoid_holds_its_generators_and_is_near_them(dtype, size):
    rng = np.random.default_rng(0)
    rows = spread(rng, (30, 4), size, dtype).generators[0]
    shapes, u = ellipsoids.around(rows, BALLS), rng.normal(size=(200, 30, 4))
    directions = np.einsum("prk,rkm->prm", u, rows)
    points = np.einsum("rkm,prm->prk", rows, extreme(directions))
    assert 0.8 < lengths(shapes, points).max() <= 1
    norms = np.linalg.norm(points.astype(float), axis=2).max(axis=0)
    assert (norms <= ellipsoids.largest_norms(shapes)).all()
    products = np.abs(np.einsum("prk,qck->pqrc", points[:40], points[:40])).max(axis=(0, 1))
    assert (products <= ellipsoids.largest_products(shapes, shapes)).all()


def test_eigenvalue_bounds_are_within_a_few_percent():
    roots = np.random.default_rng(0).normal(size=(12, 8, 8))
    shapes = roots @ roots.mT
    norms = ellipsoids.largest_norms(shapes) / np.linalg.norm(roots, 2, axis=(1, 2))
    exact = np.linalg.norm(roots.mT[:, None] @ roots, 2, axis=(2, 3))
    products = ellipsoids.largest_products(shapes, shapes) / exact
    assert 1 <= norms.min() <= norms.max() < 1.03
    assert 1 <= products.min() <= products.max() < 1.35


FUNCTIONS = [MatrixProduct(), Softmax(), Mixture(), Normalisation(0.25, 1e-5, 64)]
FUNCTIONS += [Normalisation(3.0, 2.0, 64), Normalisation(0.2, 0.1, 64, less_mean=True)]


@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
@pytest.mark.parametrize("size", [1e-9, 1e-3, 0.1, 1.0, 300.0])
def test_a_linearisation_holds(function, size):
    rng, pressed = np.random.default_rng(0), 0.0
    for trial in range(24):
        dtype, terms = (np.float32, np.float64)[trial % 2], rng.integers(2, 6)
        x = spread(rng, (3, terms), size, dtype, centre=rng.choice([0.0, 2.0, 2.0, 50.0]))
        two = isinstance(function, MatrixProduct | Mixture)
        y = spread(rng, (terms, rng.integers(1, 4)), size, dtype) if two else None
        with np.errstate(all="ignore"):
            linear = function.linearise(x, y, 0.0, 0.0)
        rows = x.generators[0].reshape(-1, COLUMNS)
        alpha = extreme(np.vstack([rows, -rows, rng.normal(size=(150, len(rows))) @ rows]))
        alpha = np.vstack([alpha, 0 * alpha[:1], alpha[:50] * rng.random((50, 1))])
        xs, ys = values(rng, x, alpha), y and values(rng, y, alpha)
        out = VECTOR[type(function)](LONG, function, xs, ys)
        assert ((linear.lower <= out) & (out <= linear.upper)).all()
        rest = out - linear.linear(xs, ys) - (linear.low + np.longdouble(linear.high)) / 2
        half = (linear.high - linear.low) / 2 * (1 + 1e-12)
        # The ellipsoid and the box together must reach as far as the rest, in every direction.
        for u in rng.normal(size=(8, *rest.shape[1:])):
            room = (np.abs(u) * half).sum(axis=1)
            if linear.shapes is not None:
                room += np.sqrt(np.einsum("ri,rij,rj->r", u, linear.shapes, u))
            pressed = max(pressed, (np.abs((rest * u).sum(axis=2)) / room).max())
    assert (0.3 if size > 1e-6 else 0) * (not getattr(function, "less_mean", False)) <= pressed <= 1


@pytest.mark.parametrize("size", [0.02, 0.2, 0.6])
def test_a_norm_s_remainder_holds_a_whole_disc_and_is_near_it(size):
    """Where the deviations fill an ellipsoid, its product of radial and other parts is pressed."""
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 400)[:, None]
    circle, balls = np.hstack([np.cos(angles), np.sin(angles)]), np.array([[0, 2, 2, 0]])
    rows, centre = size / 2 * rng.normal(size=(50, 3, 2)), rng.normal(size=(50, 3))
    centre /= np.linalg.norm(centre, axis=1, keepdims=True)
    radius, function = np.abs(rows).sum(axis=2) * (1 + 1e-12), Normalisation(1.0, 1e-3, 64)
    x = OperandSet(
        centre, 0 * centre, radius, centre - radius, centre + radius, lambda: (rows, balls)
    )
    with np.errstate(all="ignore"):
        linear = function.linearise(x, None, 0.0, 0.0)
    alpha = np.vstack([circle * share for share in (0, 0.5, 0.8, 1)])
    xs, kept = centre + np.einsum("rkm,pm->prk", rows, alpha), linear.gradient.any(axis=(1, 2))
    rest = VECTOR[Normalisation](LONG, function, xs, None) - linear.linear(xs, None)
    reached = lengths(linear.shapes[kept], (rest - (linear.low + linear.high) / 2)[:, kept])
    assert 0.7 < np.median(reached.max(axis=0)) <= reached.max() <= 1


def exactly(centre):
    zeros, rows = np.zeros(np.shape(centre)), np.zeros((*np.shape(centre), 0))
    centre = np.array(centre)
    return OperandSet(centre, zeros, zeros, centre, centre, lambda: (rows, BALLS[:0]))


@np.errstate(all="ignore")
def test_a_masked_score_has_no_weight_and_a_row_of_them_has_no_bound():
    scores, values = exactly([[0.0, MASKED, 0.0], [MASKED] * 3]), exactly([[1.0], [1e6], [3.0]])
    linear = Mixture().linearise(scores, values, 0.0, 0.0)
    np.testing.assert_allclose([linear.lower[0], linear.upper[0]], 2.0, atol=1e-9)
    assert np.isnan([linear.lower[1], linear.upper[1]]).all()


@np.errstate(all="ignore")
def test_ranges_keep_to_the_simplex_the_hull_and_the_sphere():
    rng = np.random.default_rng(0)
    x, y = spread(rng, (3, 4), 1e8, np.float64), spread(rng, (4, 2), 1.0, np.float64)
    weights, mean = Softmax().linearise(x, None, 0, 0), Mixture().linearise(x, y, 0, 0)
    assert 0 <= weights.lower.min() <= weights.upper.max() <= 1
    assert ((y.lower.min(axis=0) <= mean.lower) & (mean.upper <= y.upper.max(axis=0))).all()
    normal = Normalisation(0.25, 1e-5, 64).linearise(x, None, 0, 0)
    assert max(-normal.lower.min(), normal.upper.max()) < 2 + 1e-9

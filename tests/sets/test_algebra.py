"""The operations on whole sets, against rationals, cvxpy and scipy's convex hulls."""

import operator
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from scipy.spatial import ConvexHull

from starreach import InputError, Star, StarUnion, UnsupportedError


def zonotope(seed, n, m, offset=0.0):
    """A star, and points whose hull it is."""
    rng = np.random.default_rng(seed)
    c, V = offset + rng.normal(size=n), rng.normal(size=(n, m))
    return Star(c, V), c + np.array(list(product((-1, 1), repeat=m))) @ V.T


def support(star, directions):
    return (directions @ star).bounds()[1]


def test_a_star_gives_back_what_it_was_made_from():
    given = [1.0, 2], [[2.0, 0], [0, 1]], [[-1.0, 0], [0, -1], [1, 1]], [0.0, 0, 2]
    star = Star(*given)
    star.V[:] = 9
    assert [array.tolist() for array in (star.c, star.V, star.C, star.d)] == list(given)
    box = Star.from_bounds([0, 1], [4, 3])
    assert (box.c.tolist(), box.V.tolist()) == ([2, 2], [[2, 0], [0, 1]])
    assert (box.C.tolist(), box.d.tolist()) == ([[1, 0], [0, 1], [-1, 0], [0, -1]], [1] * 4)


@pytest.mark.parametrize("size", [3, 20])
def test_any_star_can_be_read_back(size):
    x = zonotope(0, size, 4)[0].intersect(np.ones(size), 1)
    point = Star.from_bounds([1.0], [1.0])
    for star in (
        x,
        x.relu(),
        (x * x.tanh()).reshape(1, -1),
        x.within(x.c - 1, x.c + 2),
        point,
        point / 3,
    ):
        again = Star(star.c, star.V, star.C, star.d)
        assert again.shape == star.shape
        np.testing.assert_allclose(again.bounds(), star.bounds(), atol=1e-7)
        assert all(inside in again for inside in star.sample(5, seed=0))
    empty = x.within(50, 60)
    assert Star(empty.c, empty.V, empty.C, empty.d).is_empty()


@pytest.mark.parametrize("seed", range(3))
def test_an_intersection_agrees_with_cvxpy(seed):
    import cvxpy as cp

    s, t = zonotope(seed, 3, 6)[0], zonotope(seed + 9, 3, 7)[0].intersect([1, 1, 1], 2)
    (x, in_s), (y, in_t) = s.to_cvxpy(), t.to_cvxpy()
    directions = np.random.default_rng(0).normal(size=(4, 3))
    truth = [cp.Problem(cp.Maximize(d @ x), [*in_s, *in_t, x == y]).solve() for d in directions]
    np.testing.assert_allclose(support(s & t, directions), truth, atol=1e-5)


def test_an_intersection_ignores_shared_variables():
    x = Star.from_bounds([0], [2])
    np.testing.assert_allclose((x & (x + 1)).bounds(), [[1], [2]])
    assert (x & (x + 3)).is_empty()


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_convex_hull_has_the_support_of_its_points(offset):
    stars, points = zip(*(zonotope(seed, 3, 4, offset) for seed in range(3)), strict=True)
    directions = np.random.default_rng(0).normal(size=(30, 3))
    truth = (np.vstack(points) @ directions.T).max(axis=0)
    for hull in (stars[0].convex_hull(*stars[1:]), StarUnion(stars).convex_hull()):
        found = support(hull, directions)
        assert (found >= truth).all()
        np.testing.assert_allclose(found, truth, atol=1e-6, rtol=0)


def test_a_hull_keeps_constraints_and_ignores_an_empty_star():
    square = Star.from_bounds([0, 0], [1, 1])
    triangle, point = square.intersect([1, 1], 1), Star.from_bounds([-1, -1], [-1, -1])
    empty = (square + 5).intersect([[1, 1], [-1, -1]], [11, -11.5])
    assert triangle.convex_hull(point, empty).volume() == pytest.approx(1.5)


@pytest.mark.parametrize("exponent", [-3, -2, -1, 0, 1, 2, 3, 4, 7])
def test_whole_powers_hold_the_rational_result(exponent):
    lower, upper = np.array([0.1, -3.0, -1.0]), np.array([2.0, -0.7, 0.3])
    x = Star.from_bounds(lower, upper)[: 2 if exponent < 0 else 3]
    joint, (low, high) = Star.concatenate([x, x**exponent]), (x**exponent).bounds()
    values = []
    for point in np.linspace(lower, upper, 14)[:, : x.size]:
        values.append(powers := [Fraction(v) ** exponent for v in point])
        assert all(a <= p <= b for a, p, b in zip(low, powers, high, strict=True))
        assert np.r_[point, np.array(powers, float)] in joint
    values = np.array(values, float)
    np.testing.assert_allclose([low, high], [values.min(0), values.max(0)], atol=1e-9)


@pytest.mark.parametrize("exponent", [0.5, 1.5, 0.3, -0.5])
def test_other_powers(exponent):
    x = Star.from_bounds([0.25 * (exponent < 0)], [4])
    grid = np.linspace(*x.bounds(), 9)
    ends = np.sort(grid[[0, -1]] ** exponent, axis=0)
    np.testing.assert_allclose((x**exponent).bounds(), ends, atol=1e-9)
    assert all(p in Star.concatenate([x, x**exponent]) for p in np.c_[grid, grid**exponent])


def test_division_holds_the_rational_result():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 50)) * 10.0 ** rng.integers(-100, 100, (2, 50))
    low, high = (Star.from_bounds(a, a) / b).bounds()
    assert all(l <= Fraction(p) / Fraction(q) <= h for l, p, q, h in np.c_[low, a, b, high])
    x, y = Star.from_bounds([1], [2]), Star.from_bounds([-8], [-4])
    np.testing.assert_allclose((x / y).bounds(), [[-0.5], [-0.125]])
    np.testing.assert_allclose((2 / x).bounds(), [[1], [2]])
    np.testing.assert_allclose((x / 2 + x / 2 - x).bounds(), 0, atol=1e-12)


@pytest.mark.parametrize(("n", "m"), [(1, 3), (2, 6), (3, 5), (4, 5)])
def test_vertices_and_volume_agree_with_the_hull_of_all_corners(n, m):
    star, corners = zonotope(n, n, m)
    vertices = star.vertices()
    if n == 1:
        truth, extreme = np.ptp(corners), np.sort(corners, axis=0)[[0, -1]]
    else:
        truth, extreme = (hull := ConvexHull(corners)).volume, corners[hull.vertices]
    assert truth <= star.volume() <= truth * (1 + 1e-7)
    assert len(vertices) == len(extreme)
    assert np.abs(vertices[:, None] - extreme).max(axis=2).min(axis=0).max() < 1e-7
    directions = np.random.default_rng(0).normal(size=(n, 50))
    assert ((vertices @ directions).max(axis=0) >= (corners @ directions).max(axis=0)).all()


def test_flat_thin_and_empty_sets():
    square = Star.from_bounds([0, 0], [1, 1])
    sheet = square.affine_map([[1, 0], [0, 1], [1, 1]])
    assert (sheet.volume(), len(sheet.vertices())) == (0, 4)
    line = square.affine_map([[1, 1], [2, 2]])
    np.testing.assert_allclose(sorted(line.vertices().tolist()), [[0, 0], [2, 4]], atol=1e-8)
    assert Star.from_bounds([1, 2], [1, 2]).vertices().tolist() == [[1, 2]]
    assert square.affine_map([[1, 1], [1, 1 + 1e-6]]).volume() == pytest.approx(1e-6, rel=1e-5)
    assert (square.within(2, 3).volume(), square.within(2, 3).vertices().shape) == (0, (0, 2))
    with pytest.raises(UnsupportedError, match="project it"):
        Star.from_bounds(np.zeros(7), 1).volume()


@pytest.mark.parametrize("n", [1, 2, 3])
def test_a_unions_volume_counts_overlaps_once(n):
    cube = Star.from_bounds(np.zeros(n), 2)
    assert (cube | cube + 1 | cube | cube + 9).volume() == pytest.approx(3 * 2**n - 1)


UNARY = {
    "affine": lambda x: np.array([[1.0, 2], [3, -4]]) @ x - 1,
    "scaled": lambda x: -x * np.array([2.0, 3]) / 7,
    "with itself": lambda x: x + x - 3 * x,
    "square": lambda x: x**2 - x * x,
    "absolute": lambda x: abs(x - 0.5),
    "ratio": lambda x: 1 / (x + 1),
}


@pytest.mark.parametrize("name", UNARY)
def test_a_union_holds_each_operations_image(name):
    x = Star.from_bounds([-1, -1], [1, 1]).affine_map([[1, 1], [1, -1]])
    union = x.split_relu()
    image = UNARY[name](union)
    assert image.exact == (name in ("affine", "scaled", "with itself"))
    assert all(UNARY[name](np.maximum(p, 0)) in image for p in x.sample(15, seed=0))
    assert len(image) == len(union)


def test_a_union_has_every_operation_of_a_star():
    own = {name for name in dir(Star) if not name.startswith("_")}
    assert own - set(dir(StarUnion)) == {"from_bounds", "from_parts", "parts"}
    x = Star.from_bounds([-1], [2])
    union = x.split_relu()
    assert isinstance(union[0], Star)
    assert (len(union[1:]), len(union.c), len(union.vertices())) == (1, 2, 2)
    np.testing.assert_allclose((x - union).bounds(), [[-1], [0]], atol=1e-9)
    np.testing.assert_allclose(Star.concatenate([x, union]).convex_hull().volume(), 1)
    np.testing.assert_allclose(union.minkowski_sum(-union).bounds(), [[-2], [2]], atol=1e-9)
    # The renamed members no longer correspond to the union's own.
    np.testing.assert_allclose((x.minkowski_sum(union) - union - x).bounds(), [[-2], [2]])


def test_a_union_as_a_mixed_integer_model():
    import cvxpy as cp

    x, inside = (Star.from_bounds([0], [1]) | Star.from_bounds([4], [5])).to_cvxpy()
    assert cp.Problem(cp.Minimize(cp.abs(x[0] - 2)), inside).solve() == pytest.approx(1)


def test_saving_replaces_only_a_file_of_stars(tmp_path):
    np.savez(path := tmp_path / "data.npz", x=[1])
    with pytest.raises(InputError, match="not a file of stars"):
        Star.from_bounds([0], [1]).save(path)
    assert np.load(path)["x"] == 1


@pytest.mark.parametrize(
    ("operation", "other", "cause"),
    [
        (operator.truediv, 0, "by 0"),
        (operator.pow, -1, "may be 0"),
        (operator.pow, 0.5, "below 0"),
        (operator.pow, [1, 2], "one number"),
        (operator.and_, [0, 0], "must be a Star"),
        (Star.convex_hull, Star.from_bounds([0], [1]), "shapes"),
    ],
)
def test_bad_operands(operation, other, cause):
    with pytest.raises(InputError, match=cause):
        operation(Star.from_bounds([-1, -1], [1, 1]), other)


@pytest.mark.parametrize(("n", "m"), [(4, 4), (6, 3), (3, 6)])
def test_membership_agrees_with_cvxpy_near_the_boundary(n, m):
    import cvxpy as cp

    rng = np.random.default_rng(n)
    V, row = rng.normal(size=(n, m)), rng.normal(size=(1, m))
    star, alpha = Star(np.zeros(m), np.eye(m)).intersect(row, 0.2).affine_map(V), cp.Variable(m)
    answers = []
    for point in rng.uniform(-1.2, 1.2, (20, m)) @ V.T + 1e-3 * np.eye(20, n):
        gap = cp.Minimize(cp.norm(V @ alpha - point, "inf"))
        answers.append(cp.Problem(gap, [cp.abs(alpha) <= 1, row @ alpha <= 0.2]).solve() < 1e-6)
        assert (point in star) == answers[-1]
    assert len(set(answers)) == 2

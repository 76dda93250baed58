import pickle
import subprocess
import sys
from itertools import product

import numpy as np
import pytest

from starreach.base.errors import InputError, UnsupportedError
from starreach.sets.star import Star, StarUnion
from starreach.solvers.matrices import stored


def assert_bounds(star, lower, upper, tolerance=1e-9):
    low, high = star.bounds()
    assert (low <= lower).all()
    assert (high >= upper).all()
    np.testing.assert_allclose(
        [low, high], np.broadcast_arrays(lower, upper, low)[:2], atol=tolerance
    )


def area(corners):
    x, y = corners.T
    return (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


@pytest.fixture
def square():
    return Star.from_bounds([-1, -1], [1, 1])


@pytest.fixture
def triangle():
    """Corners (1, 2), (5, 2) and (1, 4)."""
    return Star([1, 2], [[2, 0], [0, 1]], [[-1, 0], [0, -1], [1, 1]], [0, 0, 2])


def test_a_box_keeps_its_shape_and_its_bounds():
    lower = np.random.default_rng(0).normal(size=(1, 3, 2))
    upper = lower + np.array([0.1, 0.0])
    star = Star.from_bounds(lower, upper)
    np.testing.assert_array_equal(star.bounds(), (lower, upper))
    assert len(star.parts.forms.variables) == 3
    assert star[0, 1:].shape == (2, 2)
    assert star.sample(4, seed=0).shape == (4, 1, 3, 2)
    lower[:] = 9
    assert (star.bounds()[0] < 9).all()


def test_a_long_box_stays_diagonal():
    star = Star.from_bounds(-np.ones(16_000), np.ones(16_000))
    changed = (2 * star + 1).relu() - star
    assert stored(changed.parts.forms.generators) == 32_000
    assert star[256:512].parts.forms.generators.shape == (256, 256)
    assert np.zeros(16_000) in star
    assert_bounds(changed[:2], 0.5, 2)


def test_a_general_predicate(triangle):
    assert_bounds(triangle, [1, 2], [5, 4])
    assert_bounds(np.array([[1, 2]]) @ triangle, 5, 9)
    np.testing.assert_allclose(triangle.bounds(solver="cvxpy"), triangle.bounds(), atol=1e-6)
    assert area(triangle.polygon()) == pytest.approx(4)
    assert [3, 3] in triangle
    assert [3, 3.001] not in triangle
    with pytest.raises(InputError, match="does not bound"):
        Star([0, 0], np.eye(2), [[1, 0], [-1, 0], [0, 1]], [1, 1, 1])


def test_empty_stars(square):
    nothing = [
        Star([0], [[1]], [[1], [-1]], [-1, -1]),
        square.intersect([[1, 1], [-1, -1]], [0.1, -0.2]),
        square.within(2, 3),
        Star.from_bounds([1], [1]).intersect([1], 0),
    ]
    for star in nothing:
        for derived in (star, star.relu(), star + 1, star.minkowski_sum(star), star.split_relu()):
            assert derived.is_empty()
            assert (derived.bounds()[0] == np.inf).all()
        with pytest.raises(InputError, match="empty"):
            star.sample(1)
    assert not square.intersect([1, 1], -2).is_empty()


def test_variables_are_matched_by_identity(square):
    assert_bounds(square - square, 0, 0, tolerance=0)
    assert_bounds(square - pickle.loads(pickle.dumps(square)), 0, 0)
    assert_bounds(square - Star.from_bounds([-1, -1], [1, 1]), -2, 2)
    assert_bounds(square[::-1] - square, -2, 2)
    assert_bounds(np.array([1, -1]) @ Star.concatenate([square[0], square[0]]), 0, 0)
    half = square.intersect([1, 0], 0)
    assert_bounds(half.minkowski_sum(-half), [-1, -2], [1, 2])


def test_another_process_makes_other_variables(tmp_path):
    code = "import sys, starreach as sr; sr.Star.from_bounds([0], [1]).save(sys.argv[1])"
    for name in "ab":
        subprocess.run([sys.executable, "-c", code, tmp_path / name], check=True)
    assert_bounds(Star.load(tmp_path / "a") - Star.load(tmp_path / "b"), -1, 1)


@pytest.mark.parametrize(("a", "b"), list(product([(2, 4), (-4, -2), (-1, 3), (0, 0)], repeat=2)))
def test_products_of_every_sign(a, b):
    corners = [5 * p * q for p in a for q in b]
    assert_bounds(Star.from_bounds(*a) * (5 * Star.from_bounds(*b)), min(corners), max(corners))


def test_a_product_is_as_tight_as_mccormick():
    x, y = Star.from_bounds([2], [4]), Star.from_bounds([10], [20])
    joint = Star.concatenate([x, y, x * y])
    corners = np.array([(p, q, p * q) for p in (2, 4) for q in (10, 20)])
    directions = np.random.default_rng(0).normal(size=(20, 3)) * [10, 3, 1]
    lower, upper = (directions @ joint).bounds()
    values = corners @ directions.T
    np.testing.assert_allclose([lower, upper], [values.min(0), values.max(0)], atol=1e-8)
    z = Star.from_bounds([1], [2])
    assert_bounds(z * z, 1, 4)


def test_a_product_takes_its_ranges_from_lps(square):
    corner = square.intersect([-1, -1], -1.5)
    lower, upper = (corner[0] * corner[1]).bounds()
    assert lower == pytest.approx(0.5)
    assert upper == pytest.approx(1)


def test_activations():
    x = Star.from_bounds([-1], [3])
    assert area(Star.concatenate([x, x.relu()]).polygon()) == pytest.approx(1.5)
    assert area(Star.concatenate([x, x.clip(0, 1)]).polygon()) == pytest.approx(1.5)
    assert_bounds(Star.from_bounds([2], [3]).tanh(), np.tanh(2), np.tanh(3))
    assert_bounds(Star.from_bounds([0], [1]).clip(0.5, 0.75), 0.5, 0.75)
    assert_bounds(Star.from_bounds([700, -800], [800, 800]).sigmoid(), [1, 0], 1)
    assert len(Star.from_bounds([1, -2], [2, -1]).relu().parts.forms.variables) == 2


def test_splitting_is_exact(square):
    turned = square.affine_map([[1, 1], [1, -1]])
    union = turned.split_relu()
    assert (len(union), union.exact) == (4, True)
    for point in np.random.default_rng(0).uniform(-0.2, 2, (40, 2)):
        assert (point in union) == (point.min() >= 0 and point.sum() <= 2)
    assert [1.2, 1.2] in turned.relu()
    assert len(square.affine_map([[1, 0], [2, 0]]).split_relu()) == 2
    assert len(square.split_clip(-0.5, 0.5)) == 9
    assert len(union.affine_map([[1, -1]]).split_relu()) == 5
    short = turned.split_relu(max_stars=2)
    assert (len(short), short.exact) == (2, False)
    assert all(point in short for point in union.sample(20, seed=0))


def test_samples_are_inside_even_when_the_set_is_flat(square, triangle):
    x, y = triangle.sample(200, seed=0).T
    assert (x + 2 * y <= 9 + 1e-9).all()
    assert x.std() > 0.5
    line = square.intersect([[1, 1], [-1, -1]], [0.5, -0.5])
    points = line.sample(20, seed=0)
    np.testing.assert_allclose(points.sum(axis=1), 0.5)
    assert np.ptp(points[:, 0]) > 0.5
    assert all(point in line for point in points)


def test_every_query_sees_the_interval(square):
    import cvxpy as cp

    star = square.affine_map([[1, 1], [1, -1]]).within([-np.inf, -np.inf], [1, np.inf])
    assert [1.5, 0] not in star
    assert (star.sample(100, seed=0)[:, 0] <= 1).all()
    assert area(star.polygon()) == pytest.approx(7)
    x, inside = star.to_cvxpy()
    assert cp.Problem(cp.Minimize(cp.norm(x - [3, 0])), inside).solve() == pytest.approx(2, 1e-6)


def test_lp_bounds_agree_with_cvxpy(square):
    import cvxpy as cp

    rng = np.random.default_rng(0)
    star = rng.normal(size=(2, 5)) @ (rng.normal(size=(5, 2)) @ square).relu()
    x, inside = star.to_cvxpy()
    truth = [[cp.Problem(f(v), inside).solve() for v in x] for f in (cp.Minimize, cp.Maximize)]
    np.testing.assert_allclose(star.bounds(), truth, atol=1e-6)


def test_plots(square, triangle):
    from matplotlib.figure import Figure

    ax = Figure().subplots()
    assert triangle.plot(ax=ax, color="red") is ax
    square.split_relu().plot(ax=ax, label="union")
    assert len(ax.patches) == 5
    assert ax.get_legend_handles_labels()[1] == ["union"]
    assert len({patch.get_facecolor() for patch in ax.patches}) == 2


def test_files_keep_sets_and_identities(tmp_path, triangle):
    path = tmp_path / "set.star"
    for star in (triangle.tanh(), Star.from_bounds(np.zeros((20, 50)), 1)):
        star.save(path)
        loaded = Star.load(path)
        np.testing.assert_array_equal(loaded.bounds(), star.bounds())
        assert_bounds(loaded - star, 0, 0)
    (triangle - 3).split_relu().save(path)
    union = StarUnion.load(path)
    assert union.exact
    assert_bounds(union, 0, [2, 1])
    with pytest.raises(InputError, match="StarUnion"):
        Star.load(path)


def test_bad_files(tmp_path, triangle):
    path = tmp_path / "set.npz"
    with pytest.raises(InputError, match="no such file"):
        Star.load(path)
    triangle.save(path)
    content, entries = path.read_bytes(), dict(np.load(path))
    for damaged in (b"", content[:200], pickle.dumps(triangle)):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            Star.load(path)
    for bad in (np.ones((3, 3)), np.full((2, 2), np.nan), np.array([None])):
        np.savez(path, **{**entries, "0/matrix": bad})
        with pytest.raises(InputError, match=r"damaged|pickled"):
            Star.load(path)
    np.savez(path, **{**entries, "starreach_stars": 2})
    with pytest.raises(UnsupportedError, match="version 2"):
        Star.load(path)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s: Star.from_bounds([1], [0]), "above its upper"),
        (lambda s: Star.from_bounds([np.nan], [0]), "NaN"),
        (lambda s: Star.from_bounds([0, 0], [1, 1, 1]), "do not fit"),
        (lambda s: Star.from_bounds("a", "b"), "real numbers"),
        (lambda s: Star([0, 0], np.eye(3)), "one row for each"),
        (lambda s: Star([0], [[1]], [[1]]), "both C and d"),
        (lambda s: s.affine_map(np.eye(3)), "2 columns"),
        (lambda s: s.intersect(np.eye(2), [1, 2, 3]), "needs 2"),
        (lambda s: s + np.ones(3), "do not fit"),
        (lambda s: s.contains([0]), "shape"),
        (lambda s: s.clip(1, 0), "ordered"),
        (lambda s: s.polygon((0, 2)), "dims"),
        (lambda s: StarUnion([s, s[0]]), "one shape"),
    ],
)
def test_bad_arguments(square, call, cause):
    with pytest.raises(InputError, match=cause):
        call(square)

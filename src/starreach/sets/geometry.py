"""Points, outlines and cvxpy models of stars. These are for looking at sets, and prove nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.sets.enclosure import Enclosure
from starreach.solvers.lp import LinearProgram
from starreach.solvers.matrices import dense

#: An outline is refined until it is within this fraction of the set's extent.
OUTLINE_TOLERANCE = 1e-6
MAX_CORNERS = 256


def _bounded(parts: Enclosure, verb: str) -> Enclosure:
    """The set with all of its extent in variables, and its interval in constraints."""
    if not (np.isfinite(parts.lower).all() and np.isfinite(parts.upper).all()):
        raise InputError(f"cannot {verb} a star that is unbounded")
    unknown = np.flatnonzero(np.isinf(parts.forms.error))
    if len(unknown):
        order = np.arange(len(parts))
        order[unknown] = len(parts) + np.arange(len(unknown))
        box = Enclosure.box(parts.lower[unknown], parts.upper[unknown])
        parts = Enclosure.stack([parts, box]).take(order)
    wide = np.flatnonzero(parts.forms.error > 1e-9 * (parts.upper - parts.lower) + 1e-280)
    return Enclosure.of(
        parts.forms.named(wide), parts.predicate, parts.lower, parts.upper
    ).explicit()


def sample(parts: Enclosure, count: int, rng: np.random.Generator) -> Floats:
    """Uniform α where they meet the predicate; otherwise random mixtures of its vertices."""
    if count < 0:
        raise InputError(f"cannot draw {count} samples")
    parts = _bounded(parts, "sample")
    variables, matrix, limit = parts.predicate.over(parts.forms.variables)
    alpha = rng.uniform(-1, 1, (count, len(variables)))
    missed = np.flatnonzero((limit < (matrix @ alpha.T).T).any(axis=1))
    if len(missed):
        ones = np.ones(len(variables))
        lp = LinearProgram(matrix, limit, -ones, ones)
        costs = rng.normal(size=(min(len(missed) + 2, 32), len(variables)))
        vertices = [point for cost in costs if (point := lp.minimise(cost).point) is not None]
        if not vertices:
            raise InputError("cannot sample a star that is empty")
        weights = rng.dirichlet(np.full(len(vertices), 2 / len(vertices)), len(missed))
        alpha[missed] = weights @ np.array(vertices)
    forms = parts.forms
    points = forms.centre + (forms.generators @ alpha[:, : len(forms.variables)].T).T
    return np.asarray(np.clip(points, parts.lower, parts.upper))


def polygon(parts: Enclosure, dims: tuple[int, int]) -> Floats:
    """Push each edge of an inner polygon outward by an LP, until none moves."""
    if len(dims) != 2 or not all(-len(parts) <= dim < len(parts) for dim in dims):
        raise InputError(f"dims must be two of the star's {len(parts)} coordinates, not {dims}")
    plane = _bounded(parts.explicit().take(np.array(dims)), "draw")
    variables, matrix, limit = plane.predicate.over(plane.forms.variables)
    ones = np.ones(len(variables))
    lp = LinearProgram(matrix, limit, -ones, ones)
    extent = np.where(plane.upper > plane.lower, plane.upper - plane.lower, 1.0)
    basis = np.zeros((2, len(variables)))
    basis[:, : len(plane.forms.variables)] = dense(plane.forms.generators) / extent[:, None]

    def farthest(direction: Floats) -> list[Floats]:
        point = lp.minimise(-direction @ basis).point
        return [] if point is None else [basis @ point]

    angles = 0.3 + np.arange(3) * 2 * np.pi / 3
    corners = [c for t in angles for c in farthest(np.array([np.cos(t), np.sin(t)]))]
    settled = [False] * len(corners)
    while not all(settled) and len(corners) < MAX_CORNERS:
        edges = np.roll(corners, -1, axis=0) - corners
        k = int(np.argmax(np.where(settled, -1.0, np.hypot(*edges.T))))
        normal = np.array([edges[k, 1], -edges[k, 0]]) / max(np.hypot(*edges[k]), 1e-300)
        beyond = [c for c in farthest(normal) if normal @ (c - corners[k]) > OUTLINE_TOLERANCE]
        corners[k + 1 : k + 1] = beyond
        settled[k : k + 1] = [False, False] if beyond else [True]
    points = np.reshape(corners, (-1, 2))
    distinct = np.hypot(*(points - np.roll(points, 1, axis=0)).T) > OUTLINE_TOLERANCE
    return plane.forms.centre + (points[distinct] if distinct.any() else points[:1]) * extent


def plot(
    members: Sequence[Enclosure], dims: tuple[int, int], ax: Any, style: dict[str, Any]
) -> Any:
    import matplotlib.pyplot as plt

    ax = plt.gca() if ax is None else ax
    style = {"alpha": 0.4, **style}
    for parts in members:
        corners = polygon(parts, dims)
        (patch,) = ax.fill(*corners.T, **style)
        colour = patch.get_facecolor()[:3]
        if not {"edgecolor", "ec"} & set(style):
            patch.set_edgecolor(colour)  # a flat star is only its edge
        if len(corners) == 1:
            ax.plot(*corners.T, ".", color=colour)
        # A union has one colour, and one entry in a legend.
        style.pop("label", None)
        if not {"color", "facecolor", "fc"} & set(style):
            style["facecolor"] = colour
    return ax


def to_cvxpy(parts: Enclosure) -> tuple[Any, list[Any]]:
    import cvxpy as cp

    forms, x = parts.forms, cp.Variable(len(parts))
    variables, matrix, limit = parts.predicate.over(forms.variables)
    alpha = cp.Variable(len(variables) + 1)  # cvxpy has no empty variables
    constraints, offset = [alpha >= -1, alpha <= 1], x - forms.centre
    if len(forms.variables):
        offset = offset - forms.generators @ alpha[: len(forms.variables)]
    if len(limit):
        constraints.append((matrix @ alpha[:-1] if len(variables) else 0 * alpha[0]) <= limit)
    sides = [(offset, forms.error), (-offset, forms.error), (x, parts.upper), (-x, -parts.lower)]
    for expression, bound in sides:
        if len(rows := np.flatnonzero(np.isfinite(bound))):
            constraints.append(expression[rows] <= bound[rows])
    return x, constraints

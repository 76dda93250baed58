"""Points, vertices, volumes, plots and cvxpy models of stars.

These are for looking at sets. No verdict depends on them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.rounding import UNIT
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms
from starreach.sets.predicate import Optimiser
from starreach.solvers.matrices import dense

#: A set is flat along a direction in which it has under this fraction of its extent.
FLAT = 1e-10
#: The number of facets grows exponentially with the dimension, so more than this are refused.
MAX_DIMENSIONS = 6
#: Past this many vertices, those of a polytope that is a little larger are given.
MAX_VERTICES = 2000
#: Qhull merges facets that are this close to coplanar, and the result is padded by ten times that.
COPLANAR = 1e-11


class Polytope(NamedTuple):
    """The convex hull of `vertices`, [count, n]. Its volume is 0 if it is flat."""

    vertices: Floats
    volume: float


def without_error(parts: Enclosure, verb: str, share: float = 1e-9) -> Enclosure:
    """Return the set with its interval in constraints, and its error in variables.

    Args:
        parts: The set.
        verb: What is being done with it, for the message if it is unbounded.
        share: An error under this fraction of its coordinate's range is left as it is.
    """
    if not (np.isfinite(parts.lower).all() and np.isfinite(parts.upper).all()):
        raise InputError(f"cannot {verb} a star that is unbounded")
    unknown = np.flatnonzero(np.isinf(parts.forms.error))
    if len(unknown):
        order = np.arange(len(parts))
        order[unknown] = len(parts) + np.arange(len(unknown))
        box = Enclosure.box(parts.lower[unknown], parts.upper[unknown])
        parts = Enclosure.stack([parts, box]).take(order)
    wide = np.flatnonzero(parts.forms.error > share * (parts.upper - parts.lower + 1e-270))
    ends = parts.lower, parts.upper
    return Enclosure.of(parts.forms.named(wide), parts.predicate, *ends).explicit()


def sample(parts: Enclosure, count: int, rng: np.random.Generator) -> Floats:
    """Draw uniform α where they meet the predicate, and otherwise mixtures of its vertices.

    A set that a model has reached gives that model's outputs at points of its source.
    """
    if parts.origin is not None and parts.origin.is_current:
        source, graph, rows, *_ = parts.origin
        inputs = sample(source, count, rng).reshape(count, *graph.input_shape)
        points = graph.evaluate(inputs).reshape(count, -1)[:, rows]
        return np.asarray(np.clip(points, parts.lower, parts.upper))
    parts = without_error(parts, "sample")
    variables, matrix, limit = parts.predicate.over(parts.forms.variables)
    alpha = rng.uniform(-1, 1, (count, len(variables)))
    missed = np.flatnonzero((limit < (matrix @ alpha.T).T).any(axis=1))
    if len(missed):
        costs = rng.normal(size=(min(len(missed) + 2, 32), len(variables)))
        bounds, vertices = Optimiser(parts.forms, parts.predicate).lp.minimise_all(costs)
        vertices = vertices[(bounds < np.inf) & ~np.isnan(vertices).any(axis=1)]
        if not len(vertices):
            raise InputError("cannot sample a star that is empty")
        weights = rng.dirichlet(np.full(len(vertices), 2 / len(vertices)), len(missed))
        alpha[missed] = weights @ vertices
    forms = parts.forms
    points = forms.centre + (forms.generators @ alpha[:, : len(forms.variables)].T).T
    return np.asarray(np.clip(points, parts.lower, parts.upper))


def _hull(points: Floats) -> Any:
    from scipy.spatial import ConvexHull

    return ConvexHull(points, qhull_options=f"Qt Q12 C-{COPLANAR}")


def polytope(parts: Enclosure, max_vertices: int = MAX_VERTICES) -> Polytope:
    """Enumerate a star's vertices by the convex hull method (Lassez and Lassez, 1992).

    LPs first find a simplex that spans the set. Each facet of the hull so far is then pushed
    outward by an LP, until none moves. At last the hull is scaled about its centre until each facet
    is past its LP's proved bound, so that it holds the set. In two dimensions the vertices run
    anticlockwise.
    """
    if len(parts) > MAX_DIMENSIONS:
        raise UnsupportedError(
            f"vertices and volumes are for up to {MAX_DIMENSIONS} coordinates, and this star has "
            f"{len(parts)}; project it first, as in star[:2]"
        )
    parts, n = without_error(parts, "find the vertices of", COPLANAR), len(parts)
    forms, extent = parts.forms, np.where(parts.upper > parts.lower, parts.upper - parts.lower, 1.0)
    generators, error = dense(forms.generators), forms.error + 8 * UNIT * forms.size

    def support(directions: Floats) -> tuple[Floats, Floats]:
        """Return bounds on directions @ (x − centre), and the x − centre that reach them."""
        centred = Forms(np.zeros(n), forms.variables, generators, error)
        optimiser, count = Optimiser(centred.mapped(directions), parts.predicate), len(directions)
        bounds, alpha = optimiser.minimise_all(np.arange(count), -np.ones(count))
        return -bounds, alpha[:, : len(forms.variables)] @ generators.T

    # Each round tries a direction that is normal to all that are known. The set has an edge along
    # it, or is flat.
    rng, known, edges = np.random.default_rng(0), np.empty((0, n)), np.empty((0, n))
    if parts.is_empty() or np.isnan(first := support(rng.normal(size=(1, n)) / extent)[1][0]).any():
        return Polytope(np.empty((0, n)), 0.0)
    for k in range(n):
        normal = rng.normal(size=n - k) @ np.linalg.qr(known.T, "complete")[0][:, k:].T
        normal /= np.linalg.norm(normal)
        ends = support(np.array([normal, -normal]) / extent)[1] - first
        lengths = np.abs(np.nan_to_num(ends / extent) @ normal)
        wide = lengths.max() > FLAT
        edges = np.vstack([edges, ends[lengths.argmax()]]) if wide else edges
        known = np.vstack([known, ends[lengths.argmax()] / extent if wide else normal])
    if len(edges) < 2:
        along = edges / extent**2
        ends = support(np.vstack([-along, along]))[1] if len(edges) else first[None]
        ends = ends + 10 * COPLANAR * (ends - ends.mean(axis=0))
        width = float(np.ptp(ends)) if n == 1 else 0.0
        return Polytope(forms.centre + ends, width)

    # In the simplex's own coordinates, even a thin set is well conditioned.
    inverse = np.linalg.pinv(edges / extent) / extent[:, None]
    points = np.vstack([np.zeros(len(edges)), np.eye(len(edges))])
    while True:
        hull = _hull(points)
        facets = np.unique(hull.equations, axis=0)
        normals, offsets, points = facets[:, :-1], -facets[:, -1], points[hull.vertices]
        bounds, farthest = support(normals @ inverse.T)
        farthest = (farthest - first) @ inverse
        gains = np.nan_to_num((normals * farthest).sum(axis=1) - offsets)
        new = np.flatnonzero(gains > 100 * COPLANAR * np.abs(points).max())
        if not len(new) or len(points) >= max_vertices:
            break
        new = new[np.unique(farthest[new].round(9), axis=0, return_index=True)[1]]
        points = np.vstack(
            [points, farthest[new[np.argsort(-gains[new])[: max_vertices - len(points)]]]]
        )
    middle = points.mean(axis=0)
    inner, outer = offsets - normals @ middle, bounds - normals @ (first @ inverse + middle)
    scale = max(float((outer / inner).max()), 1.0) + 10 * COPLANAR
    vertices = forms.centre + first + (middle + scale * (points - middle)) @ edges
    if len(edges) < n:
        return Polytope(vertices, 0.0)
    stretch = float(np.linalg.det(edges))
    return Polytope(vertices[:: 1 if stretch > 0 else -1], hull.volume * abs(stretch) * scale**n)


def _clipped(points: Floats, facet: Floats) -> Floats | None:
    """Return the vertices of the hull's part where facet @ [x, 1] ≤ 0, or None if it is flat."""
    from scipy.spatial import QhullError

    heights = points @ facet[:-1] + facet[-1]
    if heights.min() > -COPLANAR or heights.max() < COPLANAR:
        return None if heights.min() > -COPLANAR else points
    inside, below, above = points[heights < 0], heights[heights < 0], heights[heights >= 0]
    shares = (below[:, None] / (below[:, None] - above))[..., None]
    crossings = inside[:, None] + shares * (points[heights >= 0] - inside[:, None])
    points = np.vstack([inside, crossings.reshape(-1, points.shape[1])])
    try:
        return np.asarray(points[_hull(points).vertices])
    except QhullError:
        return None


def _outside(points: Floats, facets: Floats) -> Iterator[Floats]:
    """Yield convex pieces that make up the part of a hull that lies outside these facets."""
    if ((points @ facets[:, :-1].T + facets[:, -1]).min(axis=0) > -COPLANAR).any():
        yield points
        return
    rest: Floats | None = points
    for facet in facets:
        if rest is None:
            return
        if (piece := _clipped(rest, -facet)) is not None:
            yield piece
        rest = _clipped(rest, facet)


def volume(members: Sequence[Enclosure]) -> float:
    """Return the volume of a union. What several members cover counts once."""
    solids = sorted((p for p in map(polytope, members) if p.volume), key=lambda p: -p.volume)
    if len(solids) < 2:
        return sum((solid.volume for solid in solids), 0.0)
    every = np.vstack([solid.vertices for solid in solids])
    if every.shape[1] == 1:
        ends = np.sort(every.reshape(-1, 2), axis=1)
        low, high = ends[np.argsort(ends[:, 0])].T
        return float(
            np.maximum(
                high - np.maximum(low, np.r_[low[0], np.maximum.accumulate(high)[:-1]]), 0
            ).sum()
        )
    from scipy.spatial import QhullError

    least, extent = every.min(axis=0), np.ptp(every, axis=0)
    total, counted = 0.0, list[Floats]()
    for solid in solids:
        pieces = [points := (solid.vertices - least) / extent]
        try:
            facets = np.unique(_hull(points).equations, axis=0)
        except QhullError:  # It is a sliver beside the others.
            total += solid.volume
            continue
        for earlier in counted:
            pieces = [part for piece in pieces for part in _outside(piece, earlier)]
        total += sum(_hull(piece).volume for piece in pieces) * float(extent.prod())
        counted.append(facets)
    return total


def polygon(parts: Enclosure, dims: tuple[int, int]) -> Floats:
    """Return the corners, anticlockwise, of the projection on two coordinates."""
    if len(dims) != 2 or not all(-len(parts) <= dim < len(parts) for dim in dims):
        raise InputError(f"dims must be two of the star's {len(parts)} coordinates, not {dims}")
    return polytope(parts.explicit().take(np.array(dims)), 256).vertices


def plot(
    members: Sequence[Enclosure], dims: tuple[int, int], ax: Any, style: dict[str, Any]
) -> Any:
    """Fill each member's polygon in one colour, with one entry in a legend. Return the axes."""
    import matplotlib.pyplot as plt

    ax = plt.gca() if ax is None else ax
    style = {"alpha": 0.4, **style}
    for parts in members:
        corners = polygon(parts, dims)
        (patch,) = ax.fill(*corners.T, **style)
        colour = patch.get_facecolor()[:3]
        if not {"edgecolor", "ec"} & set(style):
            patch.set_edgecolor(colour)  # A flat star is only its edge.
        if len(corners) == 1:
            ax.plot(*corners.T, ".", color=colour)
        style.pop("label", None)
        if not {"color", "facecolor", "fc"} & set(style):
            style["facecolor"] = colour
    return ax


def to_cvxpy(parts: Enclosure, choices: int = 0) -> tuple[Any, list[Any]]:
    """Return a cvxpy variable and the constraints that keep it in the set.

    The first `choices` variables of the set take only the values −1 and 1.
    """
    import cvxpy as cp

    forms, x = parts.forms, cp.Variable(len(parts))
    variables, matrix, limit = parts.predicate.over(forms.variables)
    alpha = cp.Variable(len(variables) + 1)  # cvxpy has no empty variables.
    constraints, offset = [alpha >= -1, alpha <= 1], x - forms.centre
    if choices:
        constraints.append(alpha[:choices] == 2 * cp.Variable(choices, boolean=True) - 1)
    if len(forms.variables):
        offset = offset - forms.generators @ alpha[: len(forms.variables)]
    if len(limit):
        constraints.append((matrix @ alpha[:-1] if len(variables) else 0 * alpha[0]) <= limit)
    sides = [(offset, forms.error), (-offset, forms.error), (x, parts.upper), (-x, -parts.lower)]
    for expression, bound in sides:
        if len(rows := np.flatnonzero(np.isfinite(bound))):
            constraints.append(expression[rows] <= bound[rows])
    return x, constraints

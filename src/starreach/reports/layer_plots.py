"""The plot of a set on its way through a model, with a panel after each layer."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.linalg import qr

from starreach.base.errors import InputError
from starreach.importers import load_model
from starreach.reports.figures import BLUE, ORANGE, panels, plain
from starreach.sets.algebra import StarSet
from starreach.sets.star import Star

MOST_LAYERS = 63
_COLUMNS, _PANEL_INCHES, _TITLE_LENGTH = 4, 2.9, 30


def plot_layers(
    model: Any,
    star: StarSet,
    method: str = "auto",
    *,
    dims: tuple[int, int] | None = None,
    points: int = 200,
    **options: Any,
) -> Figure:
    """Draw a set, and its reach set after each of the model's layers, over true values.

    Args:
        model: A `Model`, or the path of its file. A slice such as `model[:3]` shows fewer layers.
        star: A `Star` or a `StarUnion`, in the shape of the model's input.
        method: As for `reach`.
        dims: Two positions in each flattened set. By default each panel shows the two on which
            the true values spread most.
        points: How many points of the input set to run through the layers.
        **options: Those of `reach`, for each layer.

    Example:
        >>> import starreach as sr
        >>> model = sr.Sequential(sr.Dense([[1.0, 1.0], [1.0, -1.0]]), sr.Activation("relu"))
        >>> figure = sr.plot_layers(model, sr.Star.from_bounds([-1, -1], [1, 1]), "exact-star")
        >>> [ax.get_title() for ax in figure.axes]
        ['Input', '0: Dense(2 → 2)', "1: Activation('relu')\\n4 stars"]
    """
    layers = load_model(model).as_layers()
    if not isinstance(star, StarSet):
        raise InputError("the input set must be a Star, as in sr.MFAI(0.1).star(x)")
    if len(layers) > MOST_LAYERS:
        raise InputError(f"a plot shows {MOST_LAYERS} layers at most; pass model[:{MOST_LAYERS}]")
    sets, values = [star], [list(star.sample(points, seed=0))]
    for layer in layers:
        sets.append(layer.reach(sets[-1], method, **options))
        values.append([layer.evaluate(x) for x in values[-1]])
    titles = ["Input", *(f"{k}: {_short(repr(layer))}" for k, layer in enumerate(layers))]

    rows, columns = -(-len(sets) // _COLUMNS), min(len(sets), _COLUMNS)
    figure, axes = panels(rows, columns)
    figure.set_size_inches(_PANEL_INCHES * columns, _PANEL_INCHES * rows + 0.3)
    for ax, title, each, true in zip(axes, titles, sets, values, strict=False):
        count = f"\n{len(each.members):,} stars" if len(each.members) > 1 else ""
        ax.set_title(plain(title) + count, fontsize="medium")
        _draw(ax, each, np.reshape(true, (points, each.size)), dims)
    for ax in axes[len(sets) :]:
        ax.remove()
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    return figure


def _short(title: str) -> str:
    """Fit a layer's description on one line, by leaving out its details if it must."""
    fits = len(title) <= _TITLE_LENGTH and "\n" not in title
    return title if fits else title.partition("(")[0]


def _most_spread(points: Any) -> tuple[int, int]:
    """Choose the coordinate that varies most, and the one that varies most independently of it."""
    if len(points) < 2:
        return 0, 1
    finite = np.nan_to_num(points, posinf=0, neginf=0)
    order = qr(finite - finite.mean(axis=0), mode="r", pivoting=True)[1]
    return int(min(order[:2])), int(max(order[:2]))


def _draw(ax: Any, star: StarSet, true: Any, dims: tuple[int, int] | None) -> None:
    """Draw a set's projection on two coordinates, and the flat true values [points, size]."""
    low, high = (np.ravel(side) for side in star.quick_bounds())
    if dims and star.size > 1 and not (len(dims) == 2 and all(0 <= k < star.size for k in dims)):
        raise InputError(f"dims must be two of a layer's {star.size} coordinates, not {dims}")
    if star.size == 1:  # One coordinate is drawn as a segment.
        shown = Star.concatenate([star.reshape(1), Star.from_bounds([0.0], [0.0])])
        pair, true = (0, 1), np.c_[true, np.zeros(len(true))]
        ax.set_yticks([])
    else:
        shown, pair = star, dims or _most_spread(true)
    if np.isfinite(high - low)[list(pair[: star.size])].all():
        shown.plot(
            pair, ax=ax, facecolor=BLUE, edgecolor=BLUE, alpha=0.3, label="reach set (proved)"
        )
    else:
        ax.text(0.5, 0.9, "the set is unbounded", ha="center", transform=ax.transAxes)
    ax.plot(*true[:, list(pair)].T, ".", color=ORANGE, ms=2.5, label="true values")
    names = [str(list(map(int, np.unravel_index(k % star.size, star.shape)))) for k in pair]
    ax.set(xlabel=f"value {names[0]}", ylabel=f"value {names[1]}" if star.size > 1 else "")
    ax.locator_params(nbins=4)

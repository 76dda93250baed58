"""Plots of what a model can output around one sample. They take `verify`'s arguments and options.

The method is `star` unless one is given.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.engines.reach import reach
from starreach.graph.concrete import Evaluator
from starreach.graph.nodes import Graph
from starreach.sets.star import Star
from starreach.sets.union import StarUnion
from starreach.specs.box import Box
from starreach.specs.perturbations import Perturbation, UserBox
from starreach.studies.questions.cases import Case
from starreach.studies.questions.goals import Within
from starreach.studies.questions.options import split_options
from starreach.studies.questions.study import Study
from starreach.studies.reports.cells import eps_text, title
from starreach.studies.reports.figures import BLUE, GREEN, GREY, ORANGE, RED, panels, plain
from starreach.studies.run import radius

MOST_CELLS = 5000


def _study(model: Any, data: Any, perturbations: list[Perturbation], **options: Any) -> Study:
    return Study(model, data, perturbations, *split_options({"method": "star"} | options))


def _graph(study: Study, box: Box) -> Graph:
    """It ends in the logits, for a classifier, or else in the output."""
    graph = study.model.graph(box.lower.shape, box)
    if study.goal.logits and graph.head:
        graph = replace(graph, output=graph.logits, head=None, programs={})
    return graph


def _reach(study: Study, case: Case, perturbation: Perturbation) -> Star | StarUnion:
    box = study.context.query(case, next(case.members(perturbation))).box
    return reach(_graph(study, box), Star.from_bounds(box.lower, box.upper), study.context.settings)


def _random(box: Box) -> Iterator[Floats]:
    rng = np.random.default_rng(0)
    for turn in range(400):
        share = rng.random(box.lower.shape)
        # Corners reach further out than points from inside.
        yield box.lower + (share.round() if turn % 2 else share) * (box.upper - box.lower)


def _extreme(graph: Graph, box: Box, dims: Ints) -> Iterator[Floats]:
    """Inputs that push two outputs far in each direction. Random ones stay near the middle."""
    evaluator = Evaluator(graph, 1, logits=False)
    low, high = box.lower.reshape(-1, 1), box.upper.reshape(-1, 1)
    weights = np.zeros((graph.output.size, 1))
    for angle in np.linspace(0, 2 * np.pi, 36, endpoint=False):
        x, weights[dims, 0] = (low + high) / 2, (np.cos(angle), np.sin(angle))
        for step in (0.5, 0.5, 0.25, 0.1):
            evaluator.outputs(x)
            uphill = np.sign(np.nan_to_num(evaluator.gradients(weights)))
            x = np.clip(x + step * (high - low) * uphill, low, high)
        yield x.reshape(box.lower.shape)


def _clean(study: Study, case: Case) -> Floats:
    y = study.model.replay(study.layout.to_model(case.x), logits=study.goal.logits)
    return np.asarray(y, np.float64)


def _names(study: Study, case: Case) -> list[str]:
    named = study.labels is not None and len(study.labels.names) == case.watched.size
    names = study.labels.names if study.labels and named else range(case.watched.size)
    return [plain(str(name)) for name in names]


def _heading(perturbation: Perturbation, what: str) -> str:
    size = eps_text(perturbation.name, perturbation.eps)
    return plain(f"{what}: {title(perturbation.name, perturbation.options)} at {size}")


def plot_output_ranges(
    model: Any,
    data: Any,
    perturbation: Perturbation,
    *,
    sample: int = 0,
    ax: Axes | None = None,
    **options: Any,
) -> Figure:
    """The proved range of each class's logit, with its value without noise.

    Ranges may overlap for a verified sample, as verdicts bound the differences of logits.
    """
    study = _study(model, data, [perturbation], samples=[sample], **options)
    (case,) = study.cases
    lower, upper = (end.ravel()[case.watched] for end in _reach(study, case, perturbation).bounds())
    figure, (ax,) = panels(ax=ax)
    at = np.arange(case.watched.size)
    own = (at == case.label) & (len(at) > 1)
    ax.vlines(at[~own], lower[~own], upper[~own], color=BLUE, lw=7, label="proved range")
    if own.any():
        ax.vlines(at[own], lower[own], upper[own], color=GREEN, lw=7, label="the label's")
    ax.plot(at, _clean(study, case).ravel()[case.watched], "k_", ms=14, label="without noise")
    names = _names(study, case)
    ax.set_xticks(at, names, rotation=90 if len(names) * max(map(len, names)) > 40 else 0)
    for k in at[own]:  # a narrow range is too thin to show its colour
        ax.get_xticklabels()[k].set(color=GREEN, fontweight="bold")
    words = ("class", "logit") if study.goal.logits else ("output", "value")
    ax.set(xlabel=words[0], ylabel=words[1], xlim=(-0.6, len(at) - 0.4))
    ax.set_title(_heading(perturbation, f"Sample {case.sample}"), fontsize="medium")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def plot_reach_set(
    model: Any,
    data: Any,
    perturbation: Perturbation,
    *,
    sample: int = 0,
    outputs: tuple[int, int] | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Figure:
    """The reach set on two outputs, by default the two largest, over those of sampled inputs."""
    study = _study(model, data, [perturbation], samples=[sample], **options)
    (case,) = study.cases
    clean = _clean(study, case).ravel()[case.watched]
    pair = list(np.argsort(-clean)[:2] if outputs is None else outputs)
    if len(set(pair)) != 2 or not all(0 <= k < len(clean) for k in pair):
        raise InputError(
            f"a reach set needs two outputs, and this model's are 0 to {len(clean) - 1}"
        )
    dims = case.watched[pair]
    figure, (ax,) = panels(ax=ax, height=4.4)
    style = {"facecolor": BLUE, "edgecolor": BLUE, "alpha": 0.25, "label": "reach set"}
    _reach(study, case, perturbation).plot((int(dims[0]), int(dims[1])), ax=ax, **style)

    box = study.context.query(case, next(case.members(perturbation))).box
    for label, inputs, colour, size in (
        ("random inputs", _random(box), ORANGE, 3),
        ("extreme inputs", _extreme(_graph(study, box), box, dims), GREY, 5),
    ):
        points = [study.model.replay(x, logits=study.goal.logits).ravel()[dims] for x in inputs]
        ax.plot(*np.transpose(points), ".", color=colour, ms=size, label=label)
    ax.plot(*clean[pair], "k+", ms=10, label="without noise")
    if study.goal.logits:
        limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
        if max(end[0] for end in limits.values()) < min(end[1] for end in limits.values()):
            ax.axline((0, 0), slope=1, color=RED, ls="--", lw=1, label="a tie")
            ax.set(**limits)
    word, names = "logit of class" if study.goal.logits else "output", _names(study, case)
    ax.set(xlabel=f"{word} {names[pair[0]]}", ylabel=f"{word} {names[pair[1]]}")
    ax.set_title(_heading(perturbation, f"Sample {case.sample}"), fontsize="medium")
    entries = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    ax.legend(entries.values(), entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def plot_reach_tube(
    model: Any,
    data: Any,
    perturbation: Perturbation,
    *,
    sample: int = 0,
    output: int = 0,
    ax: Axes | None = None,
    **options: Any,
) -> Figure:
    """The proved range of a regression's output over time, with any tolerance and target.

    Time is the steps of `sample`, for a model with an output at every step. For any other it is
    the samples in order, as the windows of one recording are.
    """
    shown = options.get("tolerance") is not None
    # Any tolerance makes it a regression.
    study = _study(model, data, [perturbation], **options | ({} if shown else {"tolerance": 1.0}))
    stepped = study.step_axis is not None and study.options.output_step is None
    cases = [case for case in study.cases if not stepped or case.sample == sample]
    if not cases or not isinstance(study.goal, Within):
        raise InputError(f"there is no sample {sample}")
    curves = []
    for case in cases:
        clean = _clean(study, case)
        at: Ints = np.arange(case.watched.size)[None]
        if stepped:
            at = np.moveaxis(at.reshape(clean.shape), study.step_axis or 0, 0)
            at = at.reshape(len(at), -1)
        if not 0 <= output < at.shape[1]:
            raise InputError(f"there is no output {output}: they are 0 to {at.shape[1] - 1}")
        ends = _reach(study, case, perturbation).bounds()
        values = [y.ravel()[case.watched] for y in (*ends, clean)]
        values += [*study.goal.limits(case.expected), case.expected.ravel()]
        curves.append(np.array(values)[:, at[:, output]])
    lower, upper, clean, least, most, centre = np.hstack(curves)
    time = np.arange(len(clean)) if stepped else [case.sample for case in cases]

    figure, (ax,) = panels(ax=ax)
    ax.fill_between(time, lower, upper, color=BLUE, alpha=0.3, linewidth=0, label="reach tube")
    ax.plot(time, clean, ".-", color=BLUE, lw=1, ms=3, label="without noise")
    if study.goal.around == "target":
        ax.plot(time, centre, color=GREY, lw=1, label="target")
    if shown:
        ax.plot(time, least, "--", color=RED, lw=1, label="tolerance")
        ax.plot(time, most, "--", color=RED, lw=1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step" if stepped else "sample", ylabel=f"output {output}")
    what = f"Sample {sample}" if stepped else "Each sample"
    ax.set_title(_heading(perturbation, what), fontsize="medium")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def radius_map(model: Any, data: Any, *, sample: int = 0, **options: Any) -> Floats:
    """[time, feature]: how far each value is proved free to move while the others stay fixed.

    Radii are absolute and found to 5%. None exceeds 4096 times the sample's largest value.
    """
    study = _study(model, data, [], samples=[sample], **options)
    (case,) = study.cases
    if case.verdict is not None:
        raise InputError(f"sample {sample} is wrong without noise, so it has no radii")
    if (size := case.x.size) > MOST_CELLS:
        raise UnsupportedError(
            f"the sample has {size} values, and a map takes {MOST_CELLS} at most"
        )
    guess = float(np.abs(case.x).max()) or 1.0
    units = (np.eye(1, size, k).reshape(case.x.shape) for k in range(size))
    boxes = [UserBox(-unit, unit, relative=True, eps=guess) for unit in units]
    given: dict[str, Any] = {"method": "star", "precision": 0.05, "samples": [sample]} | options
    rows = radius(study.model, study.data, boxes, **given).rows
    if failed := [row.note for row in rows if row.verdict == "error"]:
        raise RuntimeError(f"a query ended in an error: {failed[0]}")
    proved = {row.options: max(row.proved, 0.0) for row in rows}
    return np.array([proved[box.options] for box in boxes]).reshape(len(case.x), -1)


def plot_radius_map(
    model: Any, data: Any, *, sample: int = 0, ax: Axes | None = None, **options: Any
) -> Figure:
    """`radius_map` as a picture. The answer is most fragile where it is darkest."""
    radii = radius_map(model, data, sample=sample, **options)
    figure, (ax,) = panels(ax=ax)
    norm = LogNorm() if radii.min() > 0 and radii.max() > 10 * radii.min() else None
    image = ax.imshow(radii.T, origin="lower", aspect="auto", interpolation="nearest", norm=norm)
    figure.colorbar(image, ax=ax, label="certified radius")
    ax.grid(False)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="step", ylabel="feature")
    ax.set_title(f"Sample {sample}: one value moves at a time", fontsize="medium")
    return figure

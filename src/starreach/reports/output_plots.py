"""Plots of what a model can output around one sample: ranges, reach sets, tubes and radii.

Each prepares its model and data as `verify` does, and then computes a reach set of its own.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.claims.cases import Case
from starreach.claims.options import split_options
from starreach.engines.query import Query
from starreach.engines.reach import reach, star_around
from starreach.ir.concrete import Evaluator
from starreach.ir.lowering import lower
from starreach.ir.nodes import Graph
from starreach.perturbations import Perturbation, UserBox
from starreach.perturbations.inputs import InputSet
from starreach.properties.goals import Within
from starreach.reports.figures import BLUE, GREEN, GREY, ORANGE, RED, legend, panels, plain
from starreach.reports.names import Names
from starreach.results.rows import RadiusRow
from starreach.sets.box import Box
from starreach.sets.star import Star, StarUnion
from starreach.studies.radii import RadiusSearch
from starreach.studies.run import run_study
from starreach.studies.study import Study

MOST_CELLS, MOST_MEMBERS = 5000, 1000
_MAP_PRECISION = 0.05


def _study(model: Any, data: Any, perturbations: list[Perturbation], **options: Any) -> Study:
    return Study(model, data, perturbations, *split_options({"method": "star"} | options))


def one_sample(
    model: Any, data: Any, perturbations: list[Perturbation], sample: int, options: dict[str, Any]
) -> tuple[Study, Case]:
    study = _study(model, data, perturbations, samples=[sample], **options)
    return study, study.cases[0]


def _graph(query: Query) -> Graph:
    """Return the graph to plot, which ends in the logits for a classifier."""
    graph = query.graph
    if query.logits and graph.head:
        graph = replace(graph, output=graph.logits, head=None, rows=None, programs={})
    return graph


def _queries(study: Study, case: Case) -> list[Query]:
    """Return a query for each case of the study's one perturbation."""
    (perturbation,) = study.perturbations
    members = list(islice(case.members(perturbation), MOST_MEMBERS + 1))
    if len(members) > MOST_MEMBERS:
        raise UnsupportedError(
            f"{perturbation.name} has more than the {MOST_MEMBERS} cases that a plot can show"
        )
    return [study.context.query(case, member) for member in members]


def inputs_of(query: Query) -> InputSet:
    return InputSet(query.inputs) if isinstance(query.inputs, Box) else query.inputs


def _reach(study: Study, queries: list[Query]) -> Star | StarUnion:
    settings, graphs = study.context.settings, {query.graph: _graph(query) for query in queries}
    sets = [reach(graphs[q.graph], star_around(inputs_of(q)), settings) for q in queries]
    if len(sets) == 1:
        return sets[0]
    return StarUnion(
        [star for each in sets for star in ([each] if isinstance(each, Star) else each)]
    )


def _point(query: Query, theta: Floats, delta: Floats) -> list[Array]:
    """Return the input nearest these parameters and this box noise, if the set has one."""
    allowed = inputs_of(query).allowed(theta)
    x = None if allowed is None else inputs_of(query).point(allowed, delta, np.float64)
    return [] if x is None else [x]


def _random(queries: list[Query]) -> Iterator[Array]:
    rng = np.random.default_rng(0)

    def draw(box: Box, corner: bool) -> Floats:
        share = rng.random(box.lower.shape)
        return box.lower + (share.round() if corner else share) * (box.upper - box.lower)

    for turn in range(400):
        # Corners reach further out than points from inside.
        query, corner = queries[turn // 2 % len(queries)], bool(turn % 2)
        inputs = inputs_of(query)
        yield from _point(query, draw(inputs.parameters, corner), draw(inputs.offset, corner))


def _extreme(queries: list[Query], dims: Ints) -> Iterator[Array]:
    """Yield inputs that push two outputs far in each direction, by signed gradient ascent."""
    evaluators: dict[Graph, Evaluator] = {}
    for query, angle in zip(cycle(queries), np.linspace(0, 2 * np.pi, 36, endpoint=False)):
        if query.graph not in evaluators:
            evaluators[query.graph] = Evaluator(lower(_graph(query), logits=False, bands=False), 1)
        evaluator, inputs = evaluators[query.graph], inputs_of(query)
        weights = np.zeros((query.graph.output.size, 1))
        weights[dims, 0] = np.cos(angle), np.sin(angle)
        theta, delta = inputs.parameters.centre, inputs.offset.centre
        for step in (0.5, 0.5, 0.25, 0.1):
            at = inputs.moved(theta)
            evaluator.outputs((delta + at).reshape(-1, 1))
            uphill = np.nan_to_num(evaluator.gradients(weights)).ravel()
            # A difference will do, as the input is piecewise linear in each parameter.
            ahead = theta + 1e-3 * np.diag(inputs.parameters.upper - inputs.parameters.lower)
            slopes = [(inputs.moved(each) - at).ravel() @ uphill for each in ahead]
            theta = _stepped(theta, np.array(slopes), inputs.parameters, step)
            delta = _stepped(delta, uphill.reshape(inputs.shape), inputs.offset, step)
        yield from _point(query, theta, delta)


def _stepped(x: Floats, uphill: Floats, box: Box, step: float) -> Floats:
    return np.clip(x + step * (box.upper - box.lower) * np.sign(uphill), box.lower, box.upper)


def _clean(study: Study, case: Case) -> Floats:
    y = study.context.model_for(case).replay(
        study.layout.to_model(case.x), logits=study.goal.logits
    )
    return np.asarray(y, np.float64)


def _names(study: Study, case: Case) -> list[str]:
    named = study.labels is not None and len(study.labels.names) == case.selected.size
    names = study.labels.names if study.labels and named else range(case.selected.size)
    return [plain(str(name)) for name in names]


def heading(perturbation: Perturbation, what: str) -> str:
    names = Names.of([perturbation])
    return plain(
        f"{what}: {names.heading(perturbation.name, perturbation.options, perturbation.eps)}"
    )


def sample_name(case: Case) -> str:
    return f"Sample {case.sample}" + (f" (class {case.class_name})" if case.class_name else "")


def plot_output_ranges(
    model: Any,
    data: Any,
    perturbation: Perturbation,
    *,
    sample: int = 0,
    ax: Axes | None = None,
    **options: Any,
) -> Figure:
    """Draw the proved range of each class's logit, with its value without noise.

    Ranges may overlap for a verified sample, as verdicts bound the differences of logits.

    Args:
        model: As for `verify`.
        data: As for `verify`.
        perturbation: The set around the sample, with its ε.
        sample: A position in `data`.
        ax: Axes to draw on, in place of a new figure.
        **options: Those of `verify`. The method is "star" unless one is given.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
        >>> sr.plot_output_ranges(model, data, sr.Linf(0.5)).axes[0].get_title()
        'Sample 0 (class 0): linf at 0.5'
    """
    study, case = one_sample(model, data, [perturbation], sample, options)
    ends = _reach(study, _queries(study, case)).bounds()
    lower, upper = (end.ravel()[case.selected] for end in ends)
    figure, (ax,) = panels(ax=ax)
    at = np.arange(case.selected.size)
    own = (at == case.label) & (len(at) > 1)
    ax.vlines(at[~own], lower[~own], upper[~own], color=BLUE, lw=7, label="proved range")
    if own.any():
        ax.vlines(at[own], lower[own], upper[own], color=GREEN, lw=7, label="of the right class")
    ax.plot(at, _clean(study, case).ravel()[case.selected], "k_", ms=14, label="without noise")
    names = _names(study, case)
    ax.set_xticks(at, names, rotation=90 if len(names) * max(map(len, names)) > 40 else 0)
    for k in at[own]:  # A narrow range is too thin to show its colour.
        ax.get_xticklabels()[k].set(color=GREEN, fontweight="bold")
    words = ("class", "logit") if study.goal.logits else ("output", "value")
    ax.set(xlabel=words[0], ylabel=words[1], xlim=(-0.6, len(at) - 0.4))
    ax.set_title(heading(perturbation, sample_name(case)), fontsize="medium", wrap=True)
    legend(ax)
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
    """Draw the reach set on two outputs, over the outputs of random and of extreme inputs.

    The gap to the extreme inputs' outputs bounds the slack of the set.

    Args:
        model: As for `verify`.
        data: As for `verify`.
        perturbation: The set around the sample, with its ε.
        sample: A position in `data`.
        outputs: Two positions in the flattened output. The default is the two largest.
        ax: Axes to draw on, in place of a new figure.
        **options: Those of `verify`. The method is "star" unless one is given.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
        >>> sr.plot_reach_set(model, data, sr.Linf(0.5), outputs=(1, 0)).axes[0].get_xlabel()
        'logit of class 1'
    """
    study, case = one_sample(model, data, [perturbation], sample, options)
    clean = _clean(study, case).ravel()[case.selected]
    pair = list(np.argsort(-clean)[:2] if outputs is None else outputs)
    if len(set(pair)) != 2 or not all(0 <= k < len(clean) for k in pair):
        raise InputError(
            f"a reach set needs two outputs, and this model's are 0 to {len(clean) - 1}"
        )
    dims = case.selected[pair]
    figure, (ax,) = panels(ax=ax, height=4.4)
    style = {"facecolor": BLUE, "edgecolor": BLUE, "alpha": 0.25, "label": "reach set (proved)"}
    queries = _queries(study, case)
    _reach(study, queries).plot((int(dims[0]), int(dims[1])), ax=ax, **style)

    for label, inputs, colour, size in (
        ("random inputs", _random(queries), ORANGE, 3),
        ("extreme inputs", _extreme(queries, dims), GREY, 5),
    ):
        points = [
            study.context.model_for(case).replay(x, logits=study.goal.logits).ravel()[dims]
            for x in inputs
        ]
        ax.plot(*np.transpose(points), ".", color=colour, ms=size, label=label)
    ax.plot(*clean[pair], "k+", ms=10, label="without noise")
    if study.goal.logits:
        limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
        if max(end[0] for end in limits.values()) < min(end[1] for end in limits.values()):
            ax.axline((0, 0), slope=1, color=RED, ls="--", lw=1, label="the classes tie")
            ax.set(**limits)
    word, names = "logit of class" if study.goal.logits else "output", _names(study, case)
    ax.set(xlabel=f"{word} {names[pair[0]]}", ylabel=f"{word} {names[pair[1]]}")
    ax.set_title(heading(perturbation, sample_name(case)), fontsize="medium", wrap=True)
    entries = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    legend(ax, entries.values(), entries)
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
    """Draw the proved range of a regression's output over time, with any tolerance and target.

    Time is the steps of `sample`, for a model with an output at every step. For any other it is
    the samples in order, as the windows of one recording are.

    Args:
        model: As for `verify`.
        data: As for `verify`.
        perturbation: The set around the sample, with its ε.
        sample: A position in `data`.
        output: A position among the outputs of one step.
        ax: Axes to draw on, in place of a new figure.
        **options: Those of `verify`. The method is "star" unless one is given.

    Example:
        >>> import starreach as sr
        >>> total, data = sr.Dense([[1.0, 1.0]]), sr.Dataset([[1.0, 2.0], [2.0, 3.0]])
        >>> sr.plot_reach_tube(total, data, sr.Linf(0.1), tolerance=0.5).axes[0].get_title()
        'Each sample: linf at 0.1'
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
        at: Ints = np.arange(case.selected.size)[None]
        if stepped:
            at = np.moveaxis(at.reshape(clean.shape), study.step_axis or 0, 0)
            at = at.reshape(len(at), -1)
        if not 0 <= output < at.shape[1]:
            raise InputError(f"there is no output {output}: they are 0 to {at.shape[1] - 1}")
        ends = _reach(study, _queries(study, case)).bounds()
        values = [y.ravel()[case.selected] for y in (*ends, clean)]
        values += [*study.goal.limits(case.expected), case.expected.ravel()]
        curves.append(np.array(values)[:, at[:, output]])
    lower, upper, clean, least, most, centre = np.hstack(curves)
    time = np.arange(len(clean)) if stepped else [case.sample for case in cases]

    figure, (ax,) = panels(ax=ax)
    ax.fill_between(time, lower, upper, color=BLUE, alpha=0.3, linewidth=0, label="proved range")
    ax.plot(time, clean, ".-", color=BLUE, lw=1, ms=3, label="without noise")
    if study.goal.around == "target":
        ax.plot(time, centre, color=GREY, lw=1, label="target")
    if shown:
        ax.plot(time, least, "--", color=RED, lw=1, label="tolerance")
        ax.plot(time, most, "--", color=RED, lw=1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step" if stepped else "sample", ylabel=f"output {output}")
    what = f"Sample {sample}" if stepped else "Each sample"
    ax.set_title(heading(perturbation, what), fontsize="medium", wrap=True)
    legend(ax)
    return figure


def radius_map(model: Any, data: Any, *, sample: int = 0, **options: Any) -> Floats:
    """Return how far each value is proved free to move while the others stay fixed.

    `sample` is a position in `data`, and the other arguments are those of `verify`.

    Returns:
        The radii as [time, feature]. They are absolute and found to 5%, and none exceeds 4096 times
        the sample's largest value.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 2.0]]), sr.Dataset([[4.0, 1.0]], [0])
        >>> sr.radius_map(model, data).round().ravel().tolist()
        [2.0, 1.0]
    """
    study, case = one_sample(model, data, [], sample, options)
    if case.verdict is not None:
        raise InputError(f"sample {sample} is wrong without noise, so it has no radii")
    if (size := case.x.size) > MOST_CELLS:
        raise UnsupportedError(
            f"the sample has {size} values, and a map takes {MOST_CELLS} at most"
        )
    guess = float(np.abs(case.x).max()) or 1.0
    units = (np.eye(1, size, k).reshape(case.x.shape) for k in range(size))
    boxes: list[Perturbation] = [UserBox(-unit, unit, relative=True, eps=guess) for unit in units]
    study, _ = one_sample(study.model, study.data, boxes, sample, options)
    asked = {(box.name, box.options): box for box in study.perturbations}
    search = partial(RadiusSearch, precision=_MAP_PRECISION)
    rows, *_ = run_study(study, study.claim("radius", _MAP_PRECISION), RadiusRow, asked, search)
    if failed := [row.note for row in rows if row.verdict == "error"]:
        raise RuntimeError(f"a query ended in an error: {failed[0]}")
    proved = {row.options: max(row.proved, 0.0) for row in rows}
    return np.array([proved[box.options] for box in study.perturbations]).reshape(len(case.x), -1)


def plot_radius_map(
    model: Any, data: Any, *, sample: int = 0, ax: Axes | None = None, **options: Any
) -> Figure:
    """Draw `radius_map` as a picture. The answer is most fragile where it is darkest.

    `ax` takes the drawing in place of a new figure.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
        >>> sr.plot_radius_map(model, data).axes[0].get_title()
        'Sample 0: one value moves at a time'
    """
    radii = radius_map(model, data, sample=sample, **options)
    figure, (ax,) = panels(ax=ax)
    norm = LogNorm() if radii.min() > 0 and radii.max() > 10 * radii.min() else None
    image = ax.imshow(radii.T, origin="lower", aspect="auto", interpolation="nearest", norm=norm)
    bar = figure.colorbar(image, ax=ax, label="proved safe to move by (dark is fragile)")
    if norm:
        bar.ax.yaxis.set_major_formatter("{x:g}")
        bar.ax.yaxis.set_minor_formatter(LogFormatter())
    ax.grid(False)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="step", ylabel="feature")
    ax.set_title(f"Sample {sample}: one value moves at a time", fontsize="medium")
    return figure

"""Layouts: how a sample's axes, [time, feature] or [samples], go into a model's input.

A layout is inferred from the declared shape and from the traced graph (`axes.py`). Where two
layouts fit and give different functions, the user is asked.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, permutations, product
from math import prod
from typing import Protocol

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.ir.nodes import Graph
from starreach.model.agreement import probe
from starreach.model.axes import couples, first_read, time_axis
from starreach.model.shapes import Declared, Shape, is_flattened, show, trial_lengths

AXIS_NAMES = {
    "f": "features",
    "t": "time steps",
    "b": "values along its batch axis",
    "1": "values along another axis",
}


class Traceable(Protocol):
    """What inference needs of a `Model`."""

    input_shape: Declared | None

    def graph_at(self, x: Array) -> Graph: ...

    def unbatched(self) -> Traceable: ...

    def for_layout(self) -> Traceable: ...

    def __call__(self, x: Array) -> Array: ...


@dataclass(frozen=True)
class Layout:
    """The axes of a model's input: `b`atch, `t`ime, `f`eature, and `1` for a unit axis.

    Example:
        >>> Layout("b1ft").to_model(np.zeros((20, 3))).shape
        (1, 1, 3, 20)
    """

    axes: str

    def __post_init__(self) -> None:
        axes = self.axes
        if set(axes) - set("btf1") or max(map(axes.count, "btf")) > 1 or not set(axes) & set("tf"):
            raise InputError(
                f"the layout {axes!r} must name each axis of the input: b (batch), t (time) and "
                "f (feature) at most once each, and 1 for a unit axis, as in btf, tbf or b1ft"
            )

    def __str__(self) -> str:
        return self.axes

    @property
    def words(self) -> str:
        """The axes by name, as in "batch, time"."""
        names = {"b": "batch", "t": "time", "f": "feature", "1": "unit axis"}
        return ", ".join(names[letter] for letter in self.axes)

    @property
    def transposed(self) -> bool:
        return 0 <= self.axes.find("f") < self.axes.find("t")

    def shape(self, sample: Shape) -> Shape:
        """Return the shape of the model's input for a sample of this shape."""
        if len(sample) == 1:
            sample = (*sample, 1) if "t" in self.axes else (1, *sample)
        sizes = dict(zip("tf", sample, strict=True))
        for letter, name in (("t", "steps"), ("f", "features")):
            if letter not in self.axes and sizes[letter] != 1:
                raise InputError(
                    f"the layout {self} has no {letter}, but the data has {sizes[letter]} {name}"
                )
        return tuple(sizes.get(letter, 1) for letter in self.axes)

    def to_model(self, sequence: Array) -> Array:
        ordered = sequence.T if self.transposed else sequence
        return np.ascontiguousarray(ordered).reshape(self.shape(sequence.shape))


def resolve_layout(model: Traceable, shapes: Iterable[Shape], layout: str | None = None) -> Layout:
    """Find the layout in which a model takes samples of these shapes.

    A candidate must fit the declared shape, trace, and run along its own time axis. Of those, the
    one with the fewest outputs wins, since time put on the batch axis gives a row for each step.

    Args:
        model: The model.
        shapes: The samples' shapes, which are all [time, feature] or all [samples].
        layout: The user's choice, which is then only checked.

    Raises:
        InputError: No layout fits, or several do and give different functions.
    """
    model, samples = model.for_layout(), sorted(set(map(tuple, shapes)))
    try:
        return _resolve(model, samples, layout)
    except InputError:
        # Steps that a model treats one by one look like a fixed batch, until the data fills them.
        if (whole := model.unbatched()) is not model:
            with suppress(InputError):
                return _resolve(whole, samples, layout)
        raise


def _resolve(model: Traceable, samples: list[Shape], layout: str | None) -> Layout:
    if not samples or {len(sample) for sample in samples} not in ({1}, {2}):
        found = f", not {show(samples[-1])}; leave out batch and channel axes" if samples else ""
        raise InputError(f"every sample must be [time, feature], or every sample [samples]{found}")
    declared, rank, sample = model.input_shape, len(samples[0]), samples[len(samples) // 2]
    if layout is not None:
        chosen = Layout(layout.strip().lower())
        flat = chosen.axes == "btf" and all(is_flattened(each, declared) for each in samples)
        if not flat and (problem := _misfit(chosen, samples, declared)):
            raise InputError(problem)
        return chosen
    single = all(each[1:] in ((), (1,)) for each in samples)
    if declared is None:
        # Layers take [..., time, feature], and a front end takes [..., samples].
        names = ["bt", "btf"] if rank == 1 else ["btf", "bt"][: 1 + single]
        try:
            return next(iter(_traced(model, [Layout(n) for n in names], sample, first=True)))
        except UnsupportedError as error:
            return _by_running(model, [Layout(name) for name in names], sample, error)[0][0]
    letters = "t" if single else "f" if samples[-1][0] == 1 else "tf"
    fitting = [c for c in _candidates(declared, letters) if not _misfit(c, samples, declared)]
    try:
        graphs = _traced(model, fitting, sample)
    except UnsupportedError as error:
        return _only(_by_running(model, fitting, sample, error), sample, declared)
    sensible = {each: graph for each, graph in graphs.items() if _sensible(each, graph, declared)}
    if not sensible:
        raise InputError(_no_fit(model, samples, list(graphs)))
    best = _finalists(sensible, declared)
    if len(best) > 1:
        outputs = [(each, graphs[each].evaluate(each.to_model(probe(sample)))) for each in best]
        _only(outputs, sample, declared)
    if single and isinstance(declared[axis := best[0].axes.index("t")], int):
        own = [each for each in model_layouts(model) if each.axes[axis] == "f"]
        if own and "t" in own[0].axes:  # The steps would be taken for one step's features.
            raise InputError(_no_fit(model, samples, best))
        if own and rank == 1:
            return own[0]
    return best[0]


def _only(outputs: list[tuple[Layout, Array]], sample: Shape, declared: Declared) -> Layout:
    """Return the first layout if all gave the same output, since they are then no choice at all."""
    for (_, y), (_, other) in pairwise(outputs):
        if not np.allclose(y.ravel(), other.ravel(), rtol=1e-9, atol=0, equal_nan=True):
            raise InputError(
                f"samples of shape {show(sample)} fit the model's input {show(declared)} in "
                f"several ways; choose with {' or '.join(_option(each) for each, _ in outputs)}"
            )
    return outputs[0][0]


def _by_running(
    model: Traceable, layouts: list[Layout], sample: Shape, refusal: UnsupportedError
) -> list[tuple[Layout, Array]]:
    """Run a model that has no graph in each layout, and keep those with the fewest outputs."""
    outputs = []
    for layout in layouts:
        with suppress(InputError):
            outputs.append((layout, model(layout.to_model(probe(sample)))))
    if not outputs:
        raise refusal
    return [(layout, y) for layout, y in outputs if y.size == min(y.size for _, y in outputs)]


def _option(layout: Layout) -> str:
    return f'`layout="{layout}"`'


def model_layouts(model: Traceable) -> list[Layout]:
    """List the layouts that the graph allows with no data to go by, the likeliest first."""
    declared = model.input_shape or ()
    for length, letters in product(trial_lengths(declared), ("tf", "t")):
        graphs = {}
        for layout in _candidates(declared, letters):
            sizes = dict(zip(layout.axes, declared, strict=True))
            sample = tuple(n if isinstance(n := sizes[k], int) else length + 1 for k in letters)
            free_features = not isinstance(sizes.get("f", 1), int)
            if 1 in sample or free_features or _misfit(layout, [sample], declared):
                continue
            with suppress(InputError):
                graph = _traced(model, [layout], sample)[layout]
                t = layout.axes.index("t")
                if couples(graph, t):
                    if (
                        letters == "t"
                        and isinstance(sizes["t"], int)
                        and first_read(graph, t).all()
                    ):
                        graphs[Layout(layout.axes.replace("t", "f"))] = graph
                    elif _sensible(layout, graph, declared):
                        graphs[layout] = graph
        if graphs:
            return _finalists(graphs, declared)
    return []


def _candidates(declared: Declared, letters: str) -> list[Layout]:
    """List every placing of these letters among the axes, the commonest first."""
    found = []
    for places in permutations(range(len(declared)), len(letters)):
        axes = dict(zip(places, letters, strict=True))
        spare = [k for k in range(len(declared)) if k not in axes]
        free = [k for k in spare if not isinstance(declared[k], int)]
        axes.update(dict.fromkeys((free or spare)[:1], "b"))
        found.append(Layout("".join(axes.get(k, "1") for k in range(len(declared)))))
    return sorted(found, key=lambda each: (not each.axes.startswith("b"), each.transposed))


def _misfit(layout: Layout, samples: list[Shape], declared: Declared | None) -> str | None:
    """Say what is wrong with these samples in this layout, if anything is."""
    if declared is not None and len(declared) != len(layout.axes):
        return (
            f"the layout {layout} has {len(layout.axes)} axes, but the model's input "
            f"{show(declared)} has {len(declared)}"
        )
    for sample in samples:
        shape = layout.shape(sample)
        for letter, name in AXIS_NAMES.items():
            for own, n, want in zip(layout.axes, shape, declared or shape, strict=True):
                if own == letter and isinstance(want, int) and n != want:
                    return (
                        f"the model takes {want} {name}, but the data has {n} (input "
                        f"{show(declared or ())}, layout {layout})"
                    )
    return None


def _no_fit(model: Traceable, samples: list[Shape], rejected: list[Layout]) -> str:
    """Name the wrong feature count or length, in the layout that the graph itself suggests."""
    names = "[time, features]" if len(samples[0]) == 2 else "[samples]"
    problem = (
        f"the model's input {show(model.input_shape or ())} does not fit the data, whose samples "
        f"have the shape {names} = {show(samples[0])}"
    )
    if all(is_flattened(sample, model.input_shape) for sample in samples):
        return f'{problem}; if it takes them flattened, step after step, give `layout="btf"`'
    for layout in model_layouts(model)[:1]:
        with suppress(InputError):
            problem = _misfit(layout, samples, model.input_shape) or problem
        if rejected and {*"tf"} <= {*layout.axes}:
            problem += (
                "; if each sample is stored as features × time, transpose it (for linf and db, "
                f"{_option(rejected[0])} does as well)"
            )
    fixed = [n for n in (model.input_shape or ())[1:] if isinstance(n, int)]
    if fixed and len(fixed) == len(model.input_shape or ()) - 1:
        size = prod(fixed)
        if any(prod(each) >= 2 * size and size % prod(each[1:]) == 0 for each in samples):
            problem += "; to run the model along a longer recording, give `window=` and `hop=`"
    return problem


def _traced(
    model: Traceable, layouts: list[Layout], sample: Shape, *, first: bool = False
) -> dict[Layout, Graph]:
    """Trace the model in each layout that it takes, or only in the `first` of them."""
    graphs, errors = {}, []
    for layout in layouts:
        try:
            graphs[layout] = model.graph_at(layout.to_model(probe(sample)))
            if first:
                break
        except InputError as error:
            errors.append(error)
    if errors and not graphs:
        raise next((e for e in errors if isinstance(e, UnsupportedError)), errors[0])
    return graphs


def runs_along_features(layout: Layout, graph: Graph) -> bool:
    """Tell whether the graph surely takes for time the axis that this layout calls the features."""
    t, f = map(layout.axes.find, "tf")
    return min(t, f) >= 0 and time_axis(graph, (t, f)) == (f, True)


def _sensible(layout: Layout, graph: Graph, declared: Declared) -> bool:
    """Tell whether the graph's dependencies agree with this layout's time and feature axes."""
    t, f = map(layout.axes.find, "tf")
    if min(t, f) < 0 or min(graph.input_shape[t], graph.input_shape[f]) == 1:
        return True
    # Without this, the channels of a stereo clip would pass for a batch of two.
    if not isinstance(declared[f], int) and not (couples(graph, t) and couples(graph, f)):
        return False
    along, sure = time_axis(graph, (t, f))
    return along != f or not (sure or layout.transposed or not isinstance(declared[f], int))


def _finalists(graphs: dict[Layout, Graph], declared: Declared) -> list[Layout]:
    """Keep the layouts with the fewest outputs, and then with the best evidence for time."""

    def score(layout: Layout) -> tuple[int, bool, bool, bool]:
        graph, t, f = graphs[layout], layout.axes.find("t"), layout.axes.find("f")
        free_features = f >= 0 and not isinstance(declared[f], int)
        across = min(t, f) >= 0 and time_axis(graph, (t, f))[0] == f
        return graph.output.size, t >= 0 and not couples(graph, t), free_features, across

    if len(graphs) == 1:
        return list(graphs)
    scores = {layout: score(layout) for layout in graphs}
    return [layout for layout in graphs if scores[layout] == min(scores.values())]

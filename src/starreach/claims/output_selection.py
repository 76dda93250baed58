"""Output selection: which of the model's outputs a goal is about.

An output may have an axis of steps and an axis of classes, and a file does not say which is which.
Where the input's length is free, the axis of steps is the one that grows with it. Otherwise the
graph's wiring tells: each step reads another part of the input, or applies the same weights again.
"""

from dataclasses import replace

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError
from starreach.claims.options import VerifyOptions
from starreach.ir.nodes import Graph, Linear
from starreach.model.axes import depths
from starreach.model.base import Model, Sequential
from starreach.model.layout import Layout
from starreach.model.runtimes import has_graph
from starreach.model.stream import Stream
from starreach.model.wrappers import Arranged
from starreach.properties.output_kind import output_kind


def ends_in_stream(model: Model) -> bool:
    """Tell whether the output's first axis counts windows, even if there is only one."""
    if isinstance(model, Sequential | Arranged):
        return ends_in_stream(model.models[-1] if isinstance(model, Sequential) else model.model)
    return isinstance(model, Stream)


def find_step_axis(
    model: Model, graph: Graph, x: Array, layout: Layout, options: VerifyOptions
) -> int | None:
    """Return the axis of the output that counts steps, if it has one.

    Args:
        model: The model, good for shapes.
        graph: Its graph for one sample.
        x: A sample, [time, feature] or [samples].
        layout: The axes of the model's input.
        options: The goal, which says whether the user expects steps.

    Raises:
        InputError: The outputs may be steps as well as classes.
    """
    if "t" not in layout.axes:
        return None
    shape = model.replay(layout.to_model(x), logits=False).shape
    try:
        longer = model.replay(layout.to_model(np.concatenate([x, x])), logits=False).shape
    except InputError:
        if not has_graph(model):
            return _stated_step_axis(graph, x, layout, options)
        return _wired_step_axis(graph, x, layout, options)
    return next((k for k, (a, b) in enumerate(zip(shape, longer, strict=False)) if a != b), None)


def find_frame_axis(graph: Graph, layout: Layout) -> int | None:
    """Return the axis of a stream's output that counts steps within a window, if it has one."""
    last = replace(graph, output=graph.output[-1:], logits=graph.logits[-1:])
    axes = [k for k, size in enumerate(last.output.shape) if size > 1]
    # A softmax names classes, and so do scores that are only passed on.
    named = len(axes) == 1 and (graph.rows is not None or last.logits.max() < graph.input_size)
    if named or "t" not in layout.axes:
        return None
    found = [k for k in axes if _repeats_weights(last, k, layout.axes.index("t"))]
    return found[0] if len(found) == 1 else None


def _stated_step_axis(graph: Graph, x: Array, layout: Layout, options: VerifyOptions) -> int | None:
    """Find the axis of steps of a model with a fixed length and no wiring to go by.

    `graph` is an `opaque_graph`, so only the sizes, a last sigmoid and the options can tell.
    """
    shape = graph.output.shape
    axes = [k for k, size in enumerate(shape) if size > 1]
    if len(axes) != 1:
        usual = axes[-1:] if layout.transposed else axes[:1]
        named = [k for k in axes if options.classes and shape[k] != len(options.classes)]
        return next(
            iter(named if len(named) == 1 else (k for k in usual if shape[k] == len(x))), None
        )
    as_long = shape[axes[0]] == len(x) and x.ndim > 1
    if (
        options.output_step is not None
        or options.every_step
        or (as_long and not options.classifies)
    ):
        return axes[0]
    check_are_classes(graph, options, as_long=as_long)
    return None


def check_are_classes(graph: Graph, options: VerifyOptions, *, as_long: bool = False) -> None:
    """Ask for the classes if the last axis of an `opaque_graph` may count a detector's steps."""
    count, detects = graph.output.shape[-1], output_kind(graph, np.arange(1)).from_sigmoid
    if options.classifies and options.classes is None and count > 1 and (as_long or detects):
        raise InputError(
            f"the model's {count} outputs may be classes, or one score at each of its steps; name "
            "the classes with `classes=`, or give `every_step=True` outside a stream"
        )


def _wired_step_axis(graph: Graph, x: Array, layout: Layout, options: VerifyOptions) -> int | None:
    """Find the axis of steps of a model with a fixed length, from its wiring.

    Sizes say little, since there may be as many classes as input steps.
    """
    shape, time = graph.output.shape, layout.axes.index("t")
    axes = [k for k, size in enumerate(shape) if size > 1]
    asked = options.output_step is not None or options.every_step
    if len(axes) == 1:
        (axis,), is_series = axes, x.ndim > 1
        as_long = shape[axis] == len(x)
        if as_long and (asked or (is_series and not options.classifies)):
            return axis
        # Taking steps for classes would prove nonsense. A softmax or a bare vector names classes.
        compares = options.never is not None or options.threshold is not None
        suspect = graph.rows is None and (compares or (as_long and is_series))
        if asked or (suspect and (is_series or depths(graph, graph.logits).max() > 0)):
            is_steps = _follows_time(graph, axis, time) or _repeats_weights(graph, axis, time)
            if is_steps is None and as_long and compares and options.classes is None:
                raise InputError(
                    f"the model's {len(x)} outputs may be classes, or one score at each of its "
                    "steps; name the classes with `classes=`, or give `every_step=True`"
                )
            return axis if is_steps else None
        # One row of weights at several times, each under a sigmoid of its own, is a detector.
        detects = graph.head == "sigmoid" and graph.logits.min() >= graph.input_size
        return axis if detects and _repeats_weights(graph, axis, time) else None
    for found in (
        [k for k in axes if _follows_time(graph, k, time)],
        [k for k in axes if _repeats_weights(graph, k, time)],
        # A layer that gives all steps at once, in the order of the input's axes.
        [k for k in (axes[-1:] if layout.transposed else axes[:1]) if shape[k] == len(x)],
    ):
        if len(found) == 1:
            return found[0]
    return None


def _ends(graph: Graph, axis: int) -> list[Ints]:
    """Return the slots of the logits at the first and at the last index of this axis."""
    return [graph.logits.take(index, axis).ravel() for index in (0, -1)]


def _follows_time(graph: Graph, axis: int, time: int) -> bool:
    """Tell whether the two ends of this axis read the input's steps differently."""
    first, last = (np.moveaxis(depths(graph, end), time, 0) for end in _ends(graph, axis))
    return any(a.max() != b.max() for a, b in zip(first, last, strict=True))


def _repeats_weights(graph: Graph, axis: int, time: int) -> bool | None:
    """Tell whether the two ends of this axis apply one row of the last weights at two places.

    Both are followed back through the operands in which they differ, past sums and pools. None
    means that their ways part before any weights are met.
    """

    def origin(slot: int) -> tuple[Ints, Floats | None]:
        """Return a value's operands, and its row of weights if that does more than pool."""
        at = int(graph.owners(slot))
        node, own = graph.nodes[at], slot - graph.starts[at]
        if not isinstance(node, Linear) or (len(node.weight) == 1 and np.ptp(node.weight) == 0):
            return node.operands_of(own), None
        return node.operands_of(own), node.weight[own % len(node.weight)]

    ends = [int(end[0]) for end in _ends(graph, axis)]
    while min(ends) >= graph.input_size:
        (first, weights), (last, others) = map(origin, ends)
        if weights is not None and others is not None:
            return np.array_equal(weights, others) and not np.array_equal(first, last)
        if first.shape != last.shape:
            return None
        if not (differ := first != last).any():
            return False
        k = np.where(differ, last, -1).argmax()
        ends = [int(first[k]), int(last[k])]
    if max(ends) >= graph.input_size:
        return None
    return bool(np.ptp(np.unravel_index(ends, graph.input_shape)[time]))


def selected_values(shape: tuple[int, ...], step_axis: int | None, step: int | None) -> Ints:
    """Return the flat positions of the whole output or of one step's, with no unit axis.

    Args:
        shape: That of the model's output.
        step_axis: Its axis of steps, if it has one.
        step: The step to select, or None for all.
    """
    positions: Ints = np.arange(int(np.prod(shape))).reshape(shape)
    if step is None:
        return positions.squeeze()
    if step_axis is None:
        raise InputError(
            f"the output {list(shape)} shows no axis of steps; leave `output_step=` out"
        )
    if not -(steps := shape[step_axis]) <= step < steps:
        raise InputError(f"there is no output step {step}: they are 0 to {steps - 1}")
    return positions.take([step], step_axis).squeeze()


def selected_scores(
    shape: tuple[int, ...],
    step_axis: int | None,
    options: VerifyOptions,
    frame_axis: int | None = None,
) -> Ints:
    """Return the flat positions of a classifier's scores, as [steps, scores].

    Args:
        shape: That of the model's output.
        step_axis: Its axis of steps, if it has one.
        options: They choose one step, with any earlier ones that its mean reads, or all.
        frame_axis: For a stream, the axis of steps within a window. The steps are then those of
            each window in turn.
    """
    if frame_axis is not None:
        frames = np.moveaxis(np.arange(int(np.prod(shape))).reshape(shape), frame_axis, 1)
        steps = frames.reshape(-1, *frames.shape[2:])
        return steps.ravel()[selected_scores(steps.shape, 0, options)]
    if step_axis is None and options.every_step:
        raise InputError(
            f"the output {list(shape)} has no steps; leave `every_step=` out, or run the model "
            "over the clip as a `Stream`, with `window=` and `hop=`"
        )
    if step_axis is None and options.average > 1:
        raise InputError(
            f"the output {list(shape)} has no steps to average; leave `average=` out, or run the "
            "model over the clip as a `Stream`, with `window=` and `hop=`"
        )
    if step_axis is None or options.output_step is not None:
        table = selected_values(shape, step_axis, options.output_step)[None]
        if step_axis is not None and options.average > 1:
            last = (options.output_step or 0) % shape[step_axis]
            read = range(max(last + 1 - options.average, 0), last + 1)
            table = np.array([selected_values(shape, step_axis, step) for step in read])
    elif options.every_step or options.never is not None:
        table = np.moveaxis(np.arange(int(np.prod(shape))).reshape(shape), step_axis, 0)
    else:
        raise InputError(
            f"the model gives an output at every step (shape {list(shape)}); name the step that "
            "classifies, as in `output_step=-1`, or give `every_step=True` for them all, or "
            "`tolerance=` for a regression"
        )
    if table[0].squeeze().ndim > 1:
        raise InputError(
            f"the output has the shape {list(shape)}, not one score for each class; export a "
            "model that ends in those, or give `tolerance=` for a regression"
        )
    return table.reshape(len(table), -1)

"""Which of the model's outputs a goal is about."""

import numpy as np

from starreach.base.arrays import Array, Ints
from starreach.base.errors import InputError
from starreach.layers.arranged import Arranged
from starreach.layers.layout import Layout
from starreach.layers.model import Model, Sequential
from starreach.layers.stream import Stream
from starreach.studies.questions.options import Options


def ends_in_stream(model: Model) -> bool:
    """Its output's first axis then counts windows, even if there is only one."""
    if isinstance(model, Sequential | Arranged):
        return ends_in_stream(model.models[-1] if isinstance(model, Sequential) else model.model)
    return isinstance(model, Stream)


def find_step_axis(model: Model, x: Array, layout: Layout, options: Options) -> int | None:
    """The axis of the output that counts steps, if it has one. x is a sample."""

    def run(sample: Array) -> Array:
        return np.asarray(model.replay(layout.to_model(sample), logits=False))

    shape = run(x).shape
    try:
        longer = run(np.concatenate([x, x])).shape if "t" in layout.axes else shape
        grown = [k for k, (a, b) in enumerate(zip(shape, longer, strict=False)) if a != b]
        return grown[0] if grown else None
    except InputError:
        # The length is fixed, so only the shape can tell.
        axes = [k for k, size in enumerate(shape) if size > 1]
        steps = [k for k in axes if shape[k] == len(x)]
        asked = options.output_step is not None or options.every_step
        lone_is_steps = asked or not (options.classifies or x.ndim == 1)
        return steps[0] if steps and (len(axes) > 1 or lone_is_steps) else None


def watched_values(shape: tuple[int, ...], step_axis: int | None, step: int | None) -> Ints:
    """The flat positions of the whole output or of one step's, with no unit axis."""
    positions: Ints = np.arange(int(np.prod(shape))).reshape(shape)
    if step is None:
        return positions.squeeze()
    if step_axis is None:
        raise InputError(f"the output {list(shape)} has no steps; leave `output_step=` out")
    if not -(steps := shape[step_axis]) <= step < steps:
        raise InputError(f"there is no output step {step}: they are 0 to {steps - 1}")
    return positions.take([step], step_axis).squeeze()


def watched_scores(shape: tuple[int, ...], step_axis: int | None, options: Options) -> Ints:
    """The flat positions of a classifier's scores, as [steps, scores]."""
    if step_axis is None and options.every_step:
        raise InputError(
            f"the output {list(shape)} has no steps; leave `every_step=` out, or run the model "
            "over the clip as a `Stream`, with `window=` and `hop=`"
        )
    if step_axis is None or options.output_step is not None:
        table = watched_values(shape, step_axis, options.output_step)[None]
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

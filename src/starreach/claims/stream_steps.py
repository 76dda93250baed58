"""Questions about a model that is one step of a stream, but was not put in a `Stream`.

Such a step is deployed window after window, with its states carried. Its file does not say how, so
a run stops and asks, rather than prove something of the first window alone.
"""

from collections.abc import Sequence

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.ir.nodes import Graph
from starreach.model.agreement import probe
from starreach.model.axes import read_along
from starreach.model.base import Model
from starreach.model.layout import Layout, resolve_layout
from starreach.model.shapes import Shape

_SPELLING = "`Stream(model, window=N, hop=N, pad=N)`"
_HOW = f"give the lengths that it is deployed with, as in {_SPELLING}"
_STEP = "the model hands its states back, so it is one step of a stream"


def stream_advice(model: Model, samples: Sequence[Shape]) -> str:
    """Return the end of a message about samples that do not fit, if a stream may be meant."""
    if model.carries_state:
        return f"; {_STEP}: to run it over whole clips, {_HOW}"
    window = _usual_length(model)
    if window is None or any(sample[0] < window for sample in samples):
        return ""
    try:
        resolve_layout(model, [(window, *sample[1:]) for sample in samples])
    except InputError:
        return ""
    return f"; to slide it over longer clips, give {_SPELLING}, with a window of {window}"


def _usual_length(model: Model) -> int | None:
    """Return the model's fixed length or, behind a front end, a keyword spotter's one second."""
    if model.input_shape is None:
        return model.sample_rate
    for axes in model.layouts()[:1]:
        if isinstance(length := dict(zip(axes, model.input_shape, strict=True)).get("t"), int):
            return length
    return None


def check_stream_step(model: Model, layout: Layout, graph: Graph, x: Array) -> None:
    """Ask how a step of a stream is deployed, unless a whole sample goes through it at once.

    A step that takes any length carries its states through the sample, so that zero is their right
    first value. One with a fixed window meets all but its first window in some other state.

    Args:
        model: The model, good for shapes.
        layout: The axes of its input.
        graph: Its graph for the longest sample.
        x: A sample, [time, feature] or [samples].
    """
    if not model.carries_state:
        return
    if (axis := layout.axes.find("t")) >= 0:
        read = np.flatnonzero(read_along(graph, graph.output, axis))
        length = graph.input_shape[axis]
        # A file may accept any length, and yet go from its states straight to one window's answer.
        if len(read) and read[-1] - read[0] + 1 < length / 2 and _reads_states(model, graph):
            raise InputError(
                f"{_STEP}, and of a clip of length {length} it reads only {len(read)}; {_HOW}"
            )
    if (states := model.unstated_states) and _has_fixed_window(model, layout, x):
        zeros = ", ".join(f'"{name}": 0' for name in states)
        raise InputError(
            f"{_STEP}; to run it over whole clips, {_HOW}, or to verify one window, give its first "
            f"state, as in `inputs={{{zeros}}}`"
        )


def _has_fixed_window(model: Model, layout: Layout, x: Array) -> bool:
    """Tell whether the model refuses a sample that is three times as long, or ignores its end."""
    first, *ends = np.split(
        probe((4 * len(x), *x.shape[1:])).astype(x.dtype), [2 * len(x), -len(x)]
    )
    try:
        outputs = [model.replay(layout.to_model(np.concatenate([first, end]))) for end in ends]
    except InputError:
        return True
    return np.array_equal(outputs[0], outputs[1])


def _reads_states(model: Model, graph: Graph) -> bool:
    """Tell whether the answer depends on the first states.

    A convolution's cache does not: it is forgotten along a long clip, just as it is in a stream.
    """
    x = probe(graph.input_shape)
    try:
        first = model.initial_states(x.shape)
    except InputError:
        return True
    other = {name: value + probe(value.shape) for name, value in first.items()}
    return not np.array_equal(model.run(x, first).logits, model.run(x, other).logits)

"""A model that runs window by window over a whole clip, as a deployed one does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.ir.nodes import Graph
from starreach.ir.repeats import StepFunction, TracedStep
from starreach.ir.tensor import Tensor
from starreach.model.base import Model, RunResult
from starreach.model.layout import Layout, resolve_layout
from starreach.model.shapes import Shape, check_size, show, zero_filled
from starreach.model.tracer import Tracer
from starreach.model.wrappers import Wrapper


class Stream(Wrapper):
    """A model run on each window of a clip: [samples] or [time, feature] to [windows, outputs].

    Each window gets the states that the last one left, so without states this is a sliding window.
    Only whole windows count. Lengths count samples, or time steps.

    Args:
        step: The model that takes one window.
        window: The length of a window.
        hop: The distance from one window's start to the next. It is `window` by default.
        pad: The number of zeros before the clip.
        layout: The axes of the step's input, where they cannot be inferred.

    Example:
        >>> from starreach.layers.dense import Dense
        >>> Stream(Dense([[1.0, 1.0, 1.0]]), window=3, hop=2, pad=1)([1.0, 2.0, 3.0, 4.0, 5.0])
        array([[3.],
               [9.]])
    """

    def __init__(
        self,
        step: Model,
        window: int,
        hop: int | None = None,
        pad: int = 0,
        *,
        layout: str | None = None,
    ) -> None:
        if not isinstance(step, Model):
            raise InputError(
                f"a stream's step must be a model, as load_model gives, not a {type(step).__name__}"
            )
        self.model, self.layout = step, layout
        self.window = _count("window", window, 1)
        self.hop = self.window if hop is None else _count("hop", hop, 1)
        self.pad = _count("pad", pad, 0)
        check_size([self.window + self.pad])
        self.dtype, self.has_runtime = step.dtype, step.has_runtime
        self.sample_rate, self.class_names = step.sample_rate, step.class_names

    def _summary(self) -> list[str]:
        return [repr(self.model), *self._changed_options(window=0, hop=self.window, pad=0)]

    def starts(self, length: int) -> Ints:
        """List where each window starts in a clip of this length. The padding is before 0."""
        if length + self.pad < self.window:
            padding = f" after `pad={self.pad}`" if self.pad else ""
            raise InputError(
                f"a clip of length {length} does not fill one window of {self.window}{padding}"
            )
        return np.arange(-self.pad, length - self.window + 1, min(self.hop, length + self.pad))

    def _cache(self) -> dict[Any, Any]:
        """Return the cache of facts about the step, which is emptied when a weight changes."""
        return self._traces.of(self).facts

    def _layout(self, features: Shape) -> Layout:
        """Find how a window goes into the step. `features` is () for a waveform."""
        if (key := ("layout", features)) not in (cache := self._cache()):
            shapes = [(self.window, *features)]
            try:
                cache[key] = resolve_layout(self.model.given(None), shapes, self.layout)
            except InputError as error:
                raise type(error)(f"with `window={self.window}`: {error}") from error
        layout: Layout = cache[key]
        return layout

    def _clip(self, x: Array) -> Array:
        """Return x as [samples] or [time, feature], without a batch axis of 1."""
        if x.ndim == 3 and len(x) == 1:
            return np.asarray(x[0])
        if x.ndim == 2 and len(x) == 1:
            return x if self._takes_one_step(x.shape[1:]) else np.asarray(x[0])
        if x.ndim not in (1, 2):
            raise InputError(
                f"a stream takes one clip, [samples] or [time, feature], not {show(x.shape)}"
            )
        return x

    def _takes_one_step(self, features: Shape) -> bool:
        """Tell whether [1, n] is a sequence of one step. It is a waveform wherever it can be."""
        if self.window <= 1 + self.pad:
            for reading in ((), features):
                with suppress(InputError):
                    self._layout(reading)
                    return bool(reading)
        return False

    def _windows(self, x: Array, padding: int) -> Array:
        """Stack the clip's windows on a first axis, each in the shape of the step's input."""
        clip = self._clip(x)
        starts, features = self.starts(len(clip)), clip.shape[1:]
        check_size([len(starts), self.window, *features])
        layout = self._layout(features)
        padded = np.concatenate([np.full((self.pad, *features), padding, clip.dtype), clip])
        return np.stack([layout.to_model(padded[k : k + self.window]) for k in starts + self.pad])

    def _initial_states(self, shape: Shape) -> dict[str, Array]:
        if (key := ("states", shape)) not in (cache := self._cache()):
            cache[key] = self.model.initial_states(shape)
        states: dict[str, Array] = cache[key]
        for name, value in states.items():
            if value.dtype.kind != "f":
                raise UnsupportedError(
                    f"the state {name!r} has type {value.dtype}, and only floats can be carried"
                )
        return states

    def first_states(self, features: Shape) -> dict[str, Array]:
        """Return the states before the first window. `features` is () for a waveform."""
        return self._initial_states(self._layout(features).shape((self.window, *features)))

    def windows(self, x: Tensor) -> Tensor:
        """Stack a clip's windows on a first axis, each in the shape of the step's input."""
        return zero_filled(x, self._windows(x.slots, -1))

    def build(self, x: Tensor) -> Tensor:
        xs = self.windows(x)
        initial = self._initial_states(xs.shape[1:])
        return self._unrolled(xs, [x.builder.tensor(value) for value in initial.values()])[0]

    def resumed_graph(self, shape: Shape, until: int) -> tuple[Graph, Ints]:
        """Unroll the stream from states that are inputs too, as a part of a longer run.

        Args:
            shape: That of the clip.
            until: The number of windows after which the states are wanted, at least 1.

        Returns:
            A graph whose flat input is the clip and then each state, and the slots of those states.
        """
        if (key := ("resumed", shape, until)) not in (cache := self._cache()):
            windows = self._windows(np.arange(np.prod(shape)).reshape(shape), -1)
            first = self._initial_states(windows.shape[1:]).values()
            ends = np.cumsum([np.prod(shape), *(value.size for value in first)])
            x = (tracer := Tracer((int(ends[-1]),), None)).input
            xs = zero_filled(x, windows)
            given = [
                x[a:b].reshape(*v.shape) for a, b, v in zip(ends, ends[1:], first, strict=False)
            ]
            y, states = self._unrolled(xs[:until], given)
            if until < len(windows):
                y = tracer.concatenate([y, self._unrolled(xs[until:], states)[0]])
            slots = [np.empty(0, np.int64), *(state.slots.ravel() for state in states)]
            cache[key] = tracer.finish(y), np.concatenate(slots)
        traced: tuple[Graph, Ints] = cache[key]
        return traced

    def _unrolled(self, xs: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the outputs for the stacked windows from these states, and the last states."""
        initial = self._initial_states(xs.shape[1:])

        def step(x: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            named = dict(zip(initial, states, strict=True))
            y, new = self.model.step(x, named) if named else (self.model.build(x), {})
            for name, first in initial.items():
                if new[name].shape != first.shape:
                    raise UnsupportedError(
                        f"the state {name!r} goes in with the shape {show(first.shape)} and comes "
                        f"out with {show(new[name].shape)}; a stream's states must keep theirs"
                    )
            return y.move(_row), [new[name] for name in initial]

        if traced := self._traced(step, (xs.shape[1:], *(state.shape for state in states))):
            return traced.repeat(xs, states)
        rows = []
        for t in range(xs.shape[0]):
            y, states = step(xs[t], states)
            rows.append(y)
        return xs.builder.stack(rows), states

    def _traced(self, step: StepFunction, shapes: tuple[Shape, ...]) -> TracedStep | None:
        """Trace the step once for all windows, or return None if its graph depends on values."""
        if shapes not in (cache := self._cache()):
            try:
                cache[shapes] = TracedStep.trace(step, shapes, lambda shape: Tracer(shape, None))
            except UnsupportedError:
                # A loop or an index needs its comparison decided. Any other cause will show again.
                cache[shapes] = None
        traced: TracedStep | None = cache[shapes]
        return traced

    def run(self, x: Array, states: Mapping[str, Array] | None = None) -> RunResult:
        if not self.has_runtime:
            return super().run(x)
        return self.resumed(x, None, 0)._replace(states={})

    def resumed(self, x: Array, states: Mapping[str, Array] | None, until: int) -> RunResult:
        """Run the deployed model over a clip from these states, or else from the first ones.

        The result has the states after `until` windows.
        """
        windows = self._windows(np.asarray(x), 0)
        runs, states = [], states or self._initial_states(windows.shape[1:])
        kept = states
        if states and not self.has_runtime:
            graph, slots = self.resumed_graph(x.shape, until)
            point = np.concatenate([x, *states.values()], axis=None)
            ends = np.cumsum([value.size for value in states.values()])
            flat = np.split(replace(graph, output=slots).evaluate(point), ends[:-1])
            kept = {k: v.reshape(states[k].shape) for k, v in zip(states, flat, strict=True)}
            return RunResult(graph.evaluate(point), graph.evaluate(point, logits=True), kept)
        for window in windows:
            clock.check()
            output, logits, states, narrowed = self.model.run(window, states)
            runs.append(RunResult(_row(output), _row(logits), narrowed=narrowed))
            kept = states if len(runs) == until else kept
        return RunResult.stacked(runs)._replace(states=kept)

    def _add_provenance(self, record: dict[str, Any]) -> None:
        lengths = {"window": self.window, "hop": self.hop, "pad": self.pad}
        record["stream"] = lengths | {"after_front_end": record["front_end"] is not None}

    def layouts(self) -> list[str]:
        own = [self.layout] if self.layout else self.model.given(None).layouts()
        return list(dict.fromkeys("btf" if "f" in axes else "bt" for axes in own))


def _count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"`{name}=` must be a whole number from {least}, not {value!r}")
    return int(value)


def _row(y: Array) -> Array:
    """Drop the unit axes of a window's outputs."""
    return np.atleast_1d(np.squeeze(y))

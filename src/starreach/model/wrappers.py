"""Models that change only how another one is fed."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.ir.tensor import Tensor
from starreach.model.base import Model, RunResult
from starreach.model.layout import Layout, resolve_layout
from starreach.model.shapes import Shape, is_flattened, show


class Wrapper(Model):
    """A model that takes the other inputs that `model` takes, and whose outputs mean the same."""

    model: Model

    @property
    def picks_class(self) -> bool:
        return self.model.picks_class

    @property
    def sample_inputs(self) -> tuple[str, ...]:
        return self.model.sample_inputs

    def for_data(self, names: Collection[str] | None) -> Model:
        return self._around(self.model.for_data(names))

    def given(self, arrays: Mapping[str, Array] | None) -> Model:
        return self._around(self.model.given(arrays))

    def _around(self, model: Model) -> Model:
        """Return this wrapper around another version of its model."""
        if model is self.model:
            return self
        other = copy(self)
        other.model = model
        return other


class Arranged(Wrapper):
    """A model in any layout, made to take one sequence [time, feature] or [1, time, feature].

    It lets a model follow a front end in a `Sequential`. The layout is inferred unless given. A
    model with one long axis takes the sequence flattened, step after step.
    """

    def __init__(self, model: Model, layout: str | None = None) -> None:
        self.model, self.layout = model, layout
        self.dtype, self.class_names = model.dtype, model.class_names
        self.has_runtime = model.has_runtime

    def arranged(self, x: Array) -> Array:
        """Move one sequence into the shape of the model's input."""
        if x.ndim < 2 or x.size != x.shape[-2] * x.shape[-1]:
            raise InputError(f"expected one sequence [time, feature], not {show(x.shape)}")
        sequence = x.reshape(x.shape[-2:])
        # A single step says nothing of where time goes, so it is resolved apart.
        key = (len(sequence) == 1, x.shape[-1])
        known: dict[tuple[bool, int], Layout] = vars(self).setdefault("_layouts", {})
        if key not in known:
            layout = "btf" if is_flattened(sequence.shape, self.model.input_shape) else None
            model = self.model.given(None)
            known[key] = resolve_layout(model, [sequence.shape], self.layout or layout)
        return known[key].to_model(sequence)

    def build(self, x: Tensor) -> Tensor:
        return self.model.build(x.move(self.arranged))

    @property
    def carries_state(self) -> bool:
        return self.model.carries_state

    def initial_states(self, shape: Shape) -> dict[str, Array]:
        return self.model.initial_states(self.arranged(np.empty(shape, bool)).shape)

    def step(self, x: Tensor, states: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        return self.model.step(x.move(self.arranged), states)

    def run(self, x: Array, states: Mapping[str, Array] | None = None) -> RunResult:
        return self.model.run(self.arranged(np.asarray(x)), states)

    def run_batch(self, points: Sequence[Array] | Array) -> RunResult:
        return self.model.run_batch([self.arranged(np.asarray(x)) for x in points])

    def _around(self, model: Model) -> Model:
        other = super()._around(model)
        vars(other)["_layouts"] = vars(self).setdefault("_layouts", {})
        return other

"""The score of an autoencoder that is used as an anomaly detector."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.importers import load_model
from starreach.ir.tensor import Tensor
from starreach.model.base import Model, RunResult
from starreach.model.shapes import Shape, show
from starreach.model.wrappers import Wrapper
from starreach.relaxations.functions import Fn


class ReconstructionError(Wrapper):
    """An autoencoder's anomaly score: the mean error of its output against its own input.

    The mean is over every step and feature, so the output is one score, [1, 1], for a `threshold`.
    Both sides see the perturbed input, as they do when the detector is deployed.

    Args:
        model: The autoencoder: a `Model`, or anything that `load_model` takes.
        metric: "mae" for the mean absolute error, or "mse" for the mean squared error.

    Example:
        >>> import starreach as sr
        >>> sr.ReconstructionError(sr.Dense([[1, 0], [0, 0]]), "mse")([3.0, 4.0])
        array([[8.]])
    """

    METRICS = ("mae", "mse")

    def __init__(self, model: Any, metric: str = "mae") -> None:
        if metric not in self.METRICS:
            raise InputError(f"the metric must be {' or '.join(self.METRICS)}, not {metric!r}")
        self.model, self.metric = load_model(model), metric
        if self.model.picks_class:
            raise InputError("the model's output is a class, and so is no reconstruction")
        self.input_shape, self.sample_rate = self.model.input_shape, self.model.sample_rate
        self.dtype, self.has_runtime = self.model.dtype, self.model.has_runtime

    def _summary(self) -> list[str]:
        return [repr(self.model), repr(self.metric)]

    def _add_provenance(self, record: dict[str, Any]) -> None:
        record["reconstruction"] = self.metric

    def for_layout(self) -> Model:
        return self.model.for_layout()

    @staticmethod
    def _check_shapes(x: Shape, y: Shape) -> None:
        """Require one shape, apart from unit axes, or else that either side is flat."""
        long = {tuple(n for n in shape if n != 1) for shape in (x, y)}
        if prod(x) != prod(y) or (len(long) > 1 and min(map(len, long)) > 1):
            raise InputError(
                f"the output {show(y)} is no reconstruction of the input {show(x)}; their shapes "
                "must be the same"
            )

    def _score(self, x: Tensor, y: Tensor) -> Tensor:
        self._check_shapes(x.shape, y.shape)
        error = y.reshape(1, -1) - x.reshape(1, -1)
        size = error.apply(Fn.LEAKY_RELU, -1.0) if self.metric == "mae" else error.apply(Fn.SQUARE)
        return size.mean(-1, keepdims=True)

    def build(self, x: Tensor) -> Tensor:
        return self._score(x, self.model.build(x))

    @property
    def carries_state(self) -> bool:
        return self.model.carries_state

    def initial_states(self, shape: Shape) -> dict[str, Array]:
        return self.model.initial_states(shape)

    def step(self, x: Tensor, states: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        y, carried = self.model.step(x, states)
        return self._score(x, y), carried

    def run(self, x: Array, states: Mapping[str, Array] | None = None) -> RunResult:
        x = np.asarray(x, self.dtype)
        run = self.model.run(x, states)
        self._check_shapes(x.shape, run.output.shape)
        with np.errstate(all="ignore"):
            error = run.output.ravel().astype(np.float64) - x.ravel()
            score = np.mean(np.abs(error) if self.metric == "mae" else error * error)
            y = np.full((1, 1), score).astype(self.dtype)
        return run._replace(output=y, logits=y)

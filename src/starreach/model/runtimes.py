"""The runtime behind a model's file: its kernel sets, and how it quantises the input.

A runtime may compute one file in several ways, which are its kernel sets. `Model.run` uses the
first set that the model was given, or the one that `under` names. A statically quantised file sees
its input only as integer codes, so `RuntimeModel.run_codes` can run every input that a set gives.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.ir.nodes import Graph
from starreach.ir.tensor import Builder, Tensor
from starreach.model.base import Model
from starreach.relaxations.functions import Fn

#: The end of every refusal for want of a bound.
ONLY_RUNS = '`method="test"` runs the model with no bounds'
#: A float32 quantiser rounds a reciprocal, a product and a sum, each by at most 2^-24 of its size.
_FLOAT32_ERROR = 2.0**-22

_selected: ContextVar[str | None] = ContextVar("kernels", default=None)


@dataclass(frozen=True)
class Quantiser:
    """The affine map from real values to integer codes, with saturation at the type's ends.

    With "nearest", the code is round(x / scale) + zero_point. Runtimes differ next to a tie: ONNX's
    QuantizeLinear rounds it to even, LiteRT's reference kernel rounds it away from zero, and
    vectorised kernels multiply by the reciprocal of the scale. With "truncate", the code is C's
    cast of x / scale + zero_point, as in MLPerf Tiny's scripts. `bounds` covers all of a kind.

    Attributes:
        scale: The real size of one step.
        zero_point: The code of 0.
        dtype: The integer type of the codes.
        rounding: Either "nearest" or "truncate".

    Example:
        >>> quantiser = Quantiser(0.5, 3, np.dtype("int8"))
        >>> quantiser([-1.1, 0.2, 99.0])
        array([  1,   3, 127], dtype=int8)
        >>> [int(code) for code in quantiser.bounds(0.25, 0.25)]
        [3, 4]
    """

    scale: float
    zero_point: int
    dtype: np.dtype[Any]
    rounding: str = "nearest"

    def __call__(self, values: ArrayLike) -> Array:
        """Return the codes of these values, computed in float32."""
        with np.errstate(over="ignore"):
            steps = np.asarray(values, np.float32) / np.float32(self.scale)
        return self._rounded(steps)

    def _rounded(self, steps: Array) -> Array:
        if self.rounding == "truncate":
            codes = np.trunc(steps + self.zero_point)
        else:
            codes = np.trunc(steps + np.copysign(0.5, steps, dtype=np.float64)) + self.zero_point
        ends = np.iinfo(self.dtype)
        return np.asarray(np.clip(codes, ends.min, ends.max), self.dtype)

    def bounds(self, lower: ArrayLike, upper: ArrayLike) -> tuple[Array, Array]:
        """Return the least and greatest codes that a runtime can give for values in these ranges.

        They allow for float32 arithmetic in the quantiser, and for either rule at a tie.
        """
        ends = (np.asarray(end, np.float64) / self.scale for end in (lower, upper))
        low, high = (np.clip(steps, -(2.0**40), 2.0**40) for steps in ends)
        return self._rounded(low - self._error(low)), self._rounded(high + self._error(high))

    def _error(self, steps: Floats) -> Floats:
        return np.asarray(_FLOAT32_ERROR * (np.abs(steps) + abs(self.zero_point) + 1))

    @property
    def thresholds(self) -> Floats:
        """The real values at which the code rises by one, in order from the least code."""
        ends = np.iinfo(self.dtype)
        below = np.arange(ends.min, ends.max, dtype=np.float64)
        edges = below + (0.5 if self.rounding == "nearest" else below >= 0)
        return (edges - self.zero_point) * self.scale

    @property
    def tolerance(self) -> float:
        """How far from one of `thresholds` a runtime's float32 arithmetic may put it."""
        ends = np.iinfo(self.dtype)
        return float(self._error(np.array(ends.max - ends.min + 1.0))) * self.scale

    def values(self, codes: Array) -> Array:
        """Return the float32 values that these codes stand for."""
        return (codes.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)


class RuntimeModel(Model):
    """A file that an outside runtime runs, whether or not it has a graph.

    Attributes:
        kernel_sets: The kernel sets that a claim covers. The first gives the model's own answers.
        no_bound: Why the file has no graph, or "" if it has one. Without a graph, asking for one
            raises `NoBoundError`, and the logits of a run are its output.
    """

    has_runtime = True
    kernel_sets: tuple[str, ...] = ("optimised",)
    no_bound = ""

    @property
    @abstractmethod
    def quantiser(self) -> Quantiser | None:
        """The input's quantiser, if the output depends on the input through its codes alone."""

    @property
    def quantises_in_order(self) -> bool:
        """Whether equal values of the input get equal codes, but for the last few of them.

        A vectorised quantiser may round a tie in its last few values another way. If the file moves
        its values first, those may be any of the input's.
        """
        return True

    @property
    def quantiser_wraps(self) -> bool:
        """Whether the file's quantiser overflows an int32 before it saturates."""
        return False

    @abstractmethod
    def run_codes(self, codes: Array, kernels: str | None = None, *, carry: bool = False) -> Array:
        """Run the file on each row of codes, one row at a time.

        Args:
            codes: [rows, *input shape], of the type of `quantiser`. A row may also be flat, if the
                file fixes its shape.
            kernels: One of `kernel_sets`. By default it is the one that `run` would use.
            carry: Whether the rows are the steps of one stream, which starts from the initial
                states. Otherwise every row starts from them.

        Returns:
            [rows, *output shape], with the values that `run` gives as its output.
        """

    @abstractmethod
    def with_runtime(self, kernels: str | None = None, rounding: str | None = None) -> Self:
        """Return the model with only this kernel set, and with this rounding of an integer input.

        Raises:
            InputError: The file's runtime has no such choice.
        """

    @property
    @abstractmethod
    def ends_in_sigmoid(self) -> bool:
        """Whether the output is that of a sigmoid, perhaps quantised. This needs no graph."""

    @property
    def kernels(self) -> str:
        """The kernel set that `run` uses now."""
        name = _selected.get()
        return name if name is not None and name in self.kernel_sets else self.kernel_sets[0]


@contextmanager
def under(kernels: str | None) -> Iterator[None]:
    """Run every file that has this kernel set with it, wherever in a model the file is."""
    token = _selected.set(kernels)
    try:
        yield
    finally:
        _selected.reset(token)


def runtime_files(model: Model) -> list[RuntimeModel]:
    """List the files inside a model, in the order in which they run."""
    return [part for part in model.submodels() if isinstance(part, RuntimeModel)]


def has_graph(model: Model) -> bool:
    """Tell whether every file inside a model can be bounded. Otherwise the model is only run."""
    return not any(file.no_bound for file in runtime_files(model))


def kernel_sets(model: Model) -> tuple[str, ...]:
    """List the kernel sets that a claim about this model covers. One with no file has none."""
    files = sorted(runtime_files(model), key=lambda file: -len(file.kernel_sets))
    return tuple(dict.fromkeys(name for file in files for name in file.kernel_sets))


def opaque_graph(model: Model, x: Array) -> Graph:
    """Return a graph with the shapes of a model that has none, for analyses of its wiring.

    Every output depends on every input, and may have any value unless the model ends in a sigmoid.
    The graph does not compute the model.
    """
    builder, shape = Builder(x.shape), model.run(x).output.shape
    total = builder.input.reshape(1, -1).linear(np.ones((1, x.size)))[0, 0]
    y = builder.combine([(np.ones(shape), total)])
    *_, last = model.submodels()
    is_score = "reconstruction" in model.provenance()
    if isinstance(last, RuntimeModel) and last.ends_in_sigmoid and not is_score:
        y = y.apply(Fn.SIGMOID)
    return builder.finish(Tensor(builder, y.slots))


def with_runtime(model: Model, kernels: str | None = None, rounding: str | None = None) -> Model:
    """Apply `RuntimeModel.with_runtime` to each file inside a copy of a model."""
    if kernels is None and rounding is None:
        return model
    if not runtime_files(model):
        option = "kernels" if kernels else "input_rounding"
        raise InputError(f"`{option}=` is for a model that was loaded from a TFLite or ONNX file")

    def changed(value: Any) -> Any:
        if isinstance(value, RuntimeModel):
            return value.with_runtime(kernels, rounding)
        if type(value) in (list, tuple):
            return type(value)(map(changed, value))
        if type(value) is dict:
            return {key: changed(part) for key, part in value.items()}
        if isinstance(value, Model) and runtime_files(value):
            other = copy(value)
            vars(other).update(changed(vars(other)))
            return other
        return value

    result: Model = changed(model)
    return result

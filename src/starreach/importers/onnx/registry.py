"""The table of ONNX operators, and what the handler of one is given.

To add an operator, write a function in `operators/`, with `@operator("Name")` above it. It takes
a `Call` and the node's inputs, and returns the node's output, or a tuple of several. An input is a
`Tensor` if it depends on the model's input, an array if it does not, and None if it is left out.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from starreach.base.arrays import Array
from starreach.importers.onnx.limits import check_growth
from starreach.importers.onnx.parsed import Body, Node
from starreach.ir.tensor import Builder, Tensor

Result = TypeVar("Result")
Handler = TypeVar("Handler", bound=Callable[..., Any])

#: As `variable`, this lets every input depend on the model's input.
ANY = range(2**31)


@dataclass(frozen=True)
class Operator:
    """One entry of the table."""

    handler: Callable[..., Any]
    #: The inputs that may depend on the model's input. The others must be constant.
    variable: Container[int]
    #: Whether the handler also takes nodes whose inputs are all constant.
    always: bool
    #: Whether it computes constants as arrays, which are then kept like any folded result.
    folds: bool


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, variable: Container[int] = (0,), always: bool = False, folds: bool = False
) -> Callable[[Handler], Handler]:
    """Register a handler for these operators. The options are the fields of `Operator`."""

    def register(handler: Handler) -> Handler:
        OPERATORS.update(dict.fromkeys(names, Operator(handler, variable, always, folds)))
        return handler

    return register


class WeightCache:
    """Weights as the graph's nodes take them, kept for as long as their source array lives.

    Every step and every length then shares one matrix.
    """

    def __init__(self) -> None:
        self._results: dict[tuple[int, object], Any] = {}

    def __call__(self, array: Array, prepare: Callable[..., Result], *options: object) -> Result:
        key = (id(array), (prepare, options))
        if key not in self._results:
            self._results[key] = prepare(array, *options)
            weakref.finalize(array, _forget, weakref.ref(self), key)
        result: Result = self._results[key]
        return result


def _forget(owner: weakref.ref[WeightCache], key: tuple[int, object]) -> None:
    if (prepared := owner()) is not None:
        prepared._results.pop(key, None)


@dataclass(eq=False)
class Tracing(ABC):
    """The state of one trace of a file. `Walker` adds the evaluation of nodes to it."""

    builder: Builder
    #: The floating-point type that the file runs in.
    dtype: type[np.floating]
    prepared: WeightCache
    #: The trips of all loops and the values copied so far, which `limits.py` bounds.
    trips: int = 0
    copied: int = 0
    #: The label of the first comparison that was not decided, if there is one.
    left_open: str = ""

    @abstractmethod
    def run(self, body: Body, inputs: Mapping[str, Any], outer: Mapping[str, Any]) -> list[Any]:
        """Evaluate a graph on these inputs. A subgraph may also read the `outer` values."""

    @abstractmethod
    def fold(self, call: Call, values: Sequence[Array | None]) -> Sequence[Any]:
        """Compute the outputs of a node whose inputs are all constant."""


@dataclass(frozen=True)
class Call:
    """A node being evaluated, as its handler sees it."""

    walker: Tracing
    node: Node
    scope: Mapping[str, Any]

    @property
    def builder(self) -> Builder:
        return self.walker.builder

    def rearranged(self, weight: Any, move: Callable[..., Array], *options: object) -> Any:
        """Apply a function that only moves data to weights, which may depend on the input."""
        if isinstance(weight, Tensor):
            return weight.move(lambda slots: move(slots, *options).astype(np.int64))
        return self.walker.prepared(weight, move, *options)

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.get(attribute, default)

    def run(self, attribute: str, inputs: Sequence[Any]) -> list[Any]:
        """Evaluate the subgraph in this attribute."""
        body = self.node.attributes[attribute]
        outputs = self.walker.run(body, dict(zip(body.inputs, inputs, strict=True)), self.scope)
        self.builder.source = self.node.label
        return outputs

    def reference(self, *values: Array | None) -> list[Array]:
        """Compute the node's outputs on arrays, with the `onnx` package's implementation."""
        check_growth(self.node, values)
        given = values[: len(self.node.alone.input)]
        with np.errstate(all="ignore"):
            results = [np.asarray(result) for result in self.node.reference.run(*given)]
        self.walker.copied += sum(result.size for result in results if result.flags.owndata)
        return results


def axes_of(call: Call, axes: Array | None) -> tuple[int, ...] | None:
    """Read the `axes` input, or the attribute that it was in older opsets. None means no axes."""
    listed = call.get("axes", ()) if axes is None else axes.ravel()
    return tuple(map(int, listed)) or None

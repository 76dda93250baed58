"""The table of operators. A new one is a function and one `@operator` line."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from starreach.base.arrays import Array

if TYPE_CHECKING:
    from starreach.importers.onnx.walker import Call

Result = TypeVar("Result")
#: Takes the call and the node's inputs, with None for those left out. Several outputs are a tuple.
Handler = TypeVar("Handler", bound=Callable[..., Any])

ANY = range(2**31)


@dataclass(frozen=True)
class Operator:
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
    def register(handler: Handler) -> Handler:
        OPERATORS.update(dict.fromkeys(names, Operator(handler, variable, always, folds)))
        return handler

    return register


class Prepared:
    """Weights rearranged for the primitives, kept for as long as their source array lives.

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


def _forget(owner: weakref.ref[Prepared], key: tuple[int, object]) -> None:
    if (prepared := owner()) is not None:
        prepared._results.pop(key, None)


def axes_of(call: Call, axes: Array | None) -> tuple[int, ...] | None:
    """The `axes` input, or the attribute that it was in older opsets. None if there are none."""
    listed = call.get("axes", ()) if axes is None else axes.ravel()
    return tuple(map(int, listed)) or None

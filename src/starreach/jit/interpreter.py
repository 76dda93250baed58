"""Runs kernels as plain Python under `NUMBA_DISABLE_JIT=1`, for debuggers and for coverage.

Python differs from compiled code in three ways that kernels rely on, and this module removes each:

- The fields of an element of a structured array are attributes, as in `values[i].lower`.
- A float is a `numpy.float64`. So a sum of float32 terms that starts at 0.0 is made in float64, as
  the rounding analysis assumes, and division by zero gives an infinity.
- The functions of `math` return an infinity or NaN where Python's would raise an exception.
"""

import builtins
import math
from collections.abc import Callable, Iterator
from functools import cache, wraps
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np
from numba.core import config

Function = TypeVar("Function", bound=Callable[..., Any])
INTERPRETED = bool(config.DISABLE_JIT)


def compiled_as(compiled: Any) -> Callable[[Function], Function]:
    """Decorate the plain Python form of something that compiled kernels do with `compiled`."""
    return lambda plain: plain if INTERPRETED else compiled


class _Record:
    """One element of a structured array. `numpy.record` would hide a field that is named `size`."""

    __slots__ = ("_element",)

    def __init__(self, element: np.void) -> None:
        object.__setattr__(self, "_element", element)

    def __getattr__(self, name: str) -> Any:
        return self._element[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._element[name] = value

    __getitem__, __setitem__ = __getattr__, __setattr__


class _Records(np.ndarray[Any, Any]):
    """A view of a structured array, whose elements are `_Record`s."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Record(found) if isinstance(found, np.void) else found

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value._element if isinstance(value, _Record) else value)

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))


def _as_in_a_kernel(value: Any) -> Any:
    kind = type(value)
    if kind is float:
        return np.float64(value)
    if kind is np.void:
        return _Record(value)
    if kind is np.ndarray:
        return value.view(_Records) if value.dtype.names else value
    if isinstance(value, tuple):
        return getattr(kind, "_make", tuple)(map(_as_in_a_kernel, value))
    return value


def _without_exceptions(name: str) -> Any:
    """Return a member of `math`. Where it raises, numpy's function of that name answers."""
    member = getattr(math, name)
    if not callable(member):
        return _as_in_a_kernel(member)

    def call(*arguments: Any) -> Any:
        try:
            return _as_in_a_kernel(member(*arguments))
        except (OverflowError, ValueError):
            return getattr(np, name)(*arguments)

    return call


_MATH = SimpleNamespace(**{name: _without_exceptions(name) for name in dir(math) if name[0] != "_"})


def _is_formula(function: FunctionType) -> bool:
    """Whether numba would compile this plain function, as it does the helpers of a table."""
    package, _, rest = function.__module__.partition(".")
    return package == "starreach" and not rest.startswith("jit.")


class _Globals(dict[str, Any]):
    """A module's global names as a kernel sees them. Like numba, it reads each on first use."""

    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__({name: names[name] for name in ("__name__", "__file__") if name in names})
        self.update(float=np.float64, __builtins__=builtins)
        self._names = names

    def __missing__(self, name: str) -> Any:
        value = self._names[name] if name in self._names else getattr(builtins, name)
        if isinstance(value, FunctionType) and hasattr(value, "inside_kernels"):
            value = value.inside_kernels
        elif isinstance(value, FunctionType) and _is_formula(value):
            value = _translated(value)
        self[name] = _MATH if value is math else _as_in_a_kernel(value)
        return self[name]


@cache
def _translated(function: Any) -> Any:
    code = function.__code__.replace(co_consts=_as_in_a_kernel(function.__code__.co_consts))
    names = _Globals(function.__globals__)
    return FunctionType(code, names, None, function.__defaults__, function.__closure__)


def interpreted(function: Function) -> Function:
    """Return a function that Python runs with the semantics of a compiled kernel."""
    translated = _translated(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return translated(*map(_as_in_a_kernel, arguments))

    vars(call)["inside_kernels"] = translated
    return cast(Function, call)

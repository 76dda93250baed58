"""The one way that kernels are compiled: cached on disk, with IEEE semantics."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import overload

from starreach.base import clock

Function = TypeVar("Function", bound=Callable[..., Any])


class _StopTheClock(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        clock.stop()

    def on_end(self, _: object) -> None:
        clock.resume()


# numba holds this lock while it compiles and while it loads from its cache.
event.register("numba:compiler_lock", _StopTheClock())


@cache
def _stamp(module_name: str) -> str:
    """A hash of a module and of every starreach module that it imports names from."""
    module = sys.modules[module_name]
    source = Path(str(module.__file__)).read_text(encoding="utf-8")
    imported = [line.split()[1] for line in source.splitlines() if line.startswith("from starre")]
    stamps = [_stamp(name) for name in imported if not hasattr(sys.modules[name], "__path__")]
    return hashlib.sha256("".join([source, *stamps]).encode()).hexdigest()[:10]


def _compile(function: Function, **options: object) -> Function:
    """Python and other kernels each get a build of their own, when they first call.

    Most kernels are called by kernels only, and an entry from Python takes long to compile.
    """
    # numba keys its cache on the caller's file alone, so a corrected callee would stay unused.
    function.__qualname__ += "_" + _stamp(function.__module__)
    options |= {"error_model": "numpy", "no_cfunc_wrapper": True}
    entry = numba.njit(cache=True, nogil=True, **options)(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return entry(*arguments)

    overload(call, jit_options=options, strict=False)(lambda *arguments: function)
    return cast(Function, call)


def kernel(function: Function) -> Function:
    """Compile with strict IEEE arithmetic; division by zero gives inf or NaN, as in numpy.

    It cannot make arrays, so it counts no references, which would cost more than a short row.
    """
    return _compile(function, fastmath=False, _nrt=False)


def allocating_kernel(function: Function) -> Function:
    """A `kernel` that may make arrays."""
    return _compile(function, fastmath=False, _nrt=True)


def summing_kernel(function: Function) -> Function:
    """Compile loops whose error bound holds for any order of summation and with fused products."""
    return _compile(function, fastmath={"reassoc", "contract"}, _nrt=False)

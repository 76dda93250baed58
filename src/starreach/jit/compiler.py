"""The decorators that make a function a kernel: compiled, cached on disk, with IEEE semantics.

Use `kernel` unless the function makes arrays or is a sum that may be reordered. A kernel reads the
constants of its module once, when it is compiled. Tuning values reach it as arguments.
"""

import gc
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from starreach.base.clock import resume, stop
from starreach.jit.cache import keep_on_disk
from starreach.jit.interpreter import INTERPRETED, interpreted
from starreach.jit.linking import LeanCompiler, declare_callee
from starreach.jit.sources import stamp

Function = TypeVar("Function", bound=Callable[..., Any])


class _StopTheClock(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        stop()

    def on_end(self, _: object) -> None:
        resume()


class _CollectRarely(event.Listener):  # type: ignore[misc]
    """A compilation makes millions of objects, and looking through them takes a tenth of it."""

    def __init__(self) -> None:
        self._thresholds: list[tuple[int, int, int]] = []

    def on_start(self, _: object) -> None:
        self._thresholds.append(gc.get_threshold())
        gc.set_threshold(200_000)

    def on_end(self, _: object) -> None:
        gc.set_threshold(*self._thresholds.pop())


event.register("numba:compile", _CollectRarely())
# numba holds this lock while it compiles and while it loads from its cache.
event.register("numba:compiler_lock", _StopTheClock())


def _compile(function: Function, **options: object) -> Function:
    """Prepare one build for calls from Python and one for calls from kernels, each made on demand.

    Most kernels are called by kernels only, and an entry from Python takes long to compile.
    """
    if INTERPRETED:
        return interpreted(function)
    # The name keys the cache and becomes the linker's symbol, so two versions never share either.
    function.__qualname__ += "_" + stamp(function.__module__)
    options |= {"error_model": "numpy", "no_cfunc_wrapper": True}
    entry = numba.njit(nogil=True, pipeline_class=LeanCompiler, **options)(function)
    keep_on_disk(entry)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return entry(*arguments)

    vars(call)["entry"] = entry
    declare_callee(call, function, options)
    return cast(Function, call)


def kernel(function: Function) -> Function:
    """Compile with strict IEEE arithmetic; division by zero gives inf or NaN, as in numpy.

    It cannot make arrays, so it counts no references, which would cost more than a short row.
    """
    return _compile(function, fastmath=False, _nrt=False)


def allocating_kernel(function: Function) -> Function:
    """Compile as `kernel` does, but let the function make arrays."""
    return _compile(function, fastmath=False, _nrt=True)


def summing_kernel(function: Function) -> Function:
    """Compile loops whose error bound holds for any order of summation and with fused products."""
    return _compile(function, fastmath={"reassoc", "contract"}, _nrt=False)

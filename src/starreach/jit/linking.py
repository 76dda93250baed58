"""How kernels call kernels, so that each is compiled once.

A callee is a *part*: it is linked into the entry from Python, and optimised there. numba would
optimise and assemble it anew with each caller, and with each caller of those. A large kernel that
is an entry too can be called by its address instead.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba import extending, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typing.templates import infer_global

_IDLE_PASSES = "WithLifting", "InlineClosureLikes", "InlineOverloads", "NopythonRewrites"
#: In a rehearsal no kernel runs. This is told each one that Python calls, and its arguments' types.
stand_in: Callable[[Any, tuple[Any, ...]], None] | None = None


class _NoEngine:
    """Stands for numba's code generator, which would look for the kernel in memory."""

    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, name: str, environment: object) -> None:
        """Only an entry from Python has use for its environment."""


class _Part(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        """The entry's module is optimised as a whole."""

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class LeanCompiler(Compiler):  # type: ignore[misc]
    """Without the passes for closures, `with` and array expressions, which no kernel has."""

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0].__name__ not in _IDLE_PASSES]
        pipeline.finalize()
        return [pipeline]


class _PartCompiler(LeanCompiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Part(_NoEngine(self.state.targetctx.codegen()), function.__qualname__)
        return super().compile_extra(function)


class _Callee(types.Dispatcher):  # type: ignore[misc]
    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        """One build serves all values of a constant argument."""
        return super().get_call_type(context, tuple(map(types.unliteral, arguments)), keywords)


extending.register_model(_Callee)(extending.models.OpaqueModel)


def declare_part(handle: Any, function: Any, options: dict[str, object]) -> None:
    """Where a kernel calls `handle`, link in `function`."""
    part = numba.njit(pipeline_class=_PartCompiler, no_cpython_wrapper=True, **options)(function)
    handle.part = part  # numba's type refers to it weakly
    infer_global(handle, _Callee(part))


def rehearse(entry: Any, arguments: tuple[object, ...]) -> int:
    assert stand_in is not None
    stand_in(entry, tuple(map(entry.typeof_pyval, arguments)))
    return 0


def address_of(kernel: Any, *arguments: object) -> int:
    """Where a kernel's machine code is, for `call_at` with arguments of exactly these types."""
    if stand_in:
        return rehearse(kernel.entry, arguments)
    kinds = tuple(map(kernel.entry.typeof_pyval, arguments))
    kernel.entry.compile(kinds)
    built = kernel.entry.overloads[kinds]
    return int(built.library.get_pointer_to_function(built.fndesc.llvm_func_name))


def _call_at(typing: Any, address: Any, arguments: Any) -> Any:
    """call_at(address, (a, b, ...)) runs a kernel that returns an integer."""
    kinds = tuple(map(types.unliteral, arguments))

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        convention = context.call_conv
        form = convention.get_function_type(types.int64, kinds)
        callee = builder.inttoptr(values[0], form.as_pointer())
        given = [builder.extract_value(values[1], k) for k in range(len(kinds))]
        status, result = convention.call_function(builder, callee, types.int64, kinds, given)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return result

    return types.int64(address, types.Tuple(kinds)), emit


call_at = extending.intrinsic(_call_at)

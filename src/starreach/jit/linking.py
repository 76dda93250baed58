"""How kernels call kernels, so that each is optimised once.

numba would optimise and assemble a callee anew with each caller, and with each caller of those.
Here a callee is only linked into the *entry*, the kernel that Python calls, and is optimised there.
A large kernel that is an entry itself can be called by its address instead.
"""

from typing import Any

import numba
from numba import extending, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typing.templates import infer_global

from starreach.jit.interpreter import INTERPRETED, compiled_as

_IDLE_PASSES = "WithLifting", "InlineClosureLikes", "InlineOverloads", "NopythonRewrites"
#: Interpreted kernels have no machine code, so their `id` serves as their address.
_BY_ID: dict[int, Any] = {}


class _NoEngine:
    """A replacement for numba's code generator, which would look for the kernel in memory."""

    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, name: str, environment: object) -> None:
        """Only an entry from Python has use for its environment."""


class _CalleeLibrary(JITCodeLibrary):  # type: ignore[misc]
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
    """numba's compiler without the passes for closures, `with` and array expressions."""

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0].__name__ not in _IDLE_PASSES]
        pipeline.finalize()
        return [pipeline]


class _CalleeCompiler(LeanCompiler):
    def compile_extra(self, function: Any) -> Any:
        codegen = _NoEngine(self.state.targetctx.codegen())
        self.state.library = _CalleeLibrary(codegen, function.__qualname__)
        return super().compile_extra(function)


class _Callee(types.Dispatcher):  # type: ignore[misc]
    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        """One build serves all values of a constant argument."""
        return super().get_call_type(context, tuple(map(types.unliteral, arguments)), keywords)


extending.register_model(_Callee)(extending.models.OpaqueModel)


def declare_callee(handle: Any, function: Any, options: dict[str, object]) -> None:
    """Link in `function`, compiled with numba's `options`, wherever a kernel calls `handle`."""
    build = numba.njit(pipeline_class=_CalleeCompiler, no_cpython_wrapper=True, **options)
    handle.callee = build(function)  # numba's type refers to it only weakly.
    infer_global(handle, _Callee(handle.callee))


def address_of(kernel: Any, *arguments: object) -> int:
    """Return where a kernel's machine code is, for `call_at` with arguments of these very types."""
    if INTERPRETED:
        _BY_ID[id(kernel)] = kernel
        return id(kernel)
    kinds = tuple(map(kernel.entry.typeof_pyval, arguments))
    kernel.entry.compile(kinds)
    built = kernel.entry.overloads[kinds]
    return int(built.library.get_pointer_to_function(built.fndesc.llvm_func_name))


def _call_at(typing: Any, address: Any, arguments: Any) -> Any:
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


@compiled_as(extending.intrinsic(_call_at))
def call_at(address: int, arguments: tuple[Any, ...]) -> int:
    """From a kernel, run the kernel at `address`, which returns an integer."""
    return int(_BY_ID[address](*arguments))

"""Lets kernels call plain Python formulas that a table lists by an integer code.

A lookup compiles to one switch on the code, with each formula inlined. So the table itself can be
ordinary Python that does not load numba, as the table of elementwise functions is.
"""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeVar

from numba import float64, typeof, types
from numba.core.compiler import Flags
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

from starreach.jit.interpreter import INTERPRETED, interpreted
from starreach.jit.sources import stamp

Result = TypeVar("Result")
_types: Any = types  # numba's stubs leave some types out.


def _declare(function: Any, result: Any, emit: Callable[..., Any]) -> None:
    """Let kernels call `function`. emit(context, builder, signature, arguments) writes the call."""

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return signature(result, *arguments)

    infer_global(function, _types.Function(Typing))
    lower_builtin(function, _types.VarArg(_types.Any))(emit)


def _emit_call(
    context: Any, builder: Any, formula: Any, name: str, result: Any, arguments: Any
) -> Any:
    """Compile a formula of floats, as strictly as a kernel, and call it."""
    # Kernels that different processes compiled share a linker, so a symbol must have one meaning.
    named = FunctionType(formula.__code__, formula.__globals__)
    named.__qualname__ = f"{name}_{stamp(__name__)}"
    flags = Flags()
    flags.error_model, flags.forceinline, flags.no_rewrites = "numpy", True, True
    form = signature(result, *[float64] * len(arguments))
    built = context.compile_subroutine(builder, named, form, flags=flags)
    return context.call_internal_no_propagate(builder, built.fndesc, form, arguments)[1]


def _floats(context: Any, builder: Any, kinds: Any, arguments: Any) -> list[Any]:
    return [context.cast(builder, x, k, float64) for x, k in zip(arguments, kinds, strict=True)]


def declare_helper(helper: Any) -> None:
    """Let formulas call `helper`, a plain function of floats that is defined where all are 0."""
    result = typeof(helper(*[0.0] * helper.__code__.co_argcount))

    def emit(context: Any, builder: Any, form: Any, arguments: Any) -> Any:
        floats = _floats(context, builder, form.args, arguments)
        name = f"{helper.__name__}_{stamp(helper.__module__)}"
        return _emit_call(context, builder, helper, name, result, floats)

    _declare(helper, result, emit)


def switch(
    module: str, name: str, table: Mapping[int, Any], default: Result
) -> Callable[..., Result]:
    """Make a lookup that both kernels and Python can call.

    Args:
        module: The calling module, which imports the formulas.
        name: A name that no other lookup of that module has.
        table: For each code, a constant or a formula of floats.
        default: The result for any other code. Every result has its type.

    Returns:
        A function `(code, *floats)` that gives the code's constant, or its formula's value.
    """
    result = typeof(default)

    def lookup(code: int, *floats: float) -> Any:
        found = table.get(code, default)
        if not callable(found):
            return found
        return (interpreted(found) if INTERPRETED else found)(*map(float, floats))

    def emit(context: Any, builder: Any, form: Any, arguments: Any) -> Any:
        floats = _floats(context, builder, form.args[1:], arguments[1:])
        distinct = dict.fromkeys([default, *table.values()])
        cases = {found: builder.append_basic_block() for found in distinct}
        jump, end = builder.switch(arguments[0], cases[default]), builder.append_basic_block()
        for code, found in table.items():
            jump.add_case(code, cases[found])
        with builder.goto_block(end):
            answer = builder.phi(context.get_value_type(result))
        for k, (found, block) in enumerate(cases.items()):
            builder.position_at_end(block)
            if callable(found):
                symbol = f"{name}_{k}_{stamp(module)}"
                outcome = _emit_call(context, builder, found, symbol, result, floats)
            else:
                outcome = context.get_constant_generic(builder, result, found)
            answer.add_incoming(outcome, builder.block)
            builder.branch(end)
        builder.position_at_end(end)
        return answer

    _declare(lookup, result, emit)
    return lookup

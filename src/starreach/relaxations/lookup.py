"""The entries in `functions`, for kernels: `value(f, x, p, q)` runs entry f's `value`.

Each lookup compiles to one switch on the code f. A code whose entry has no such field, or that has
no entry, gets a default which can prove nothing.
"""

from collections.abc import Callable
from math import inf, nan
from types import FunctionType
from typing import Any, TypeVar

from numba import float64, typeof, types
from numba.core.compiler import Flags
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

from starreach.jit.sources import stamp
from starreach.relaxations.functions import BINARY_FUNCTIONS, HELPERS, UNARY_FUNCTIONS

Result = TypeVar("Result")
_types: Any = types  # numba's stubs leave some out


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


def _declare_helper(helper: Any) -> None:
    result = typeof(helper(*[0.0] * helper.__code__.co_argcount))

    def emit(context: Any, builder: Any, form: Any, arguments: Any) -> Any:
        floats = _floats(context, builder, form.args, arguments)
        return _emit_call(context, builder, helper, helper.__name__, result, floats)

    _declare(helper, result, emit)


def _lookup(field: str, default: Result) -> Callable[..., Result]:
    """(f, *floats) → this field of entry f, called on the floats if it is a formula."""
    entries = [*UNARY_FUNCTIONS.items(), *BINARY_FUNCTIONS.items()]
    table = {int(f): getattr(entry, field) for f, entry in entries if hasattr(entry, field)}
    result = typeof(default)

    def lookup(f: int, *floats: float) -> Any:
        found = table.get(f, default)
        return found(*floats) if callable(found) else found

    def emit(context: Any, builder: Any, form: Any, arguments: Any) -> Any:
        floats = _floats(context, builder, form.args[1:], arguments[1:])
        distinct = dict.fromkeys([default, *table.values()])
        cases = {found: builder.append_basic_block() for found in distinct}
        switch, end = builder.switch(arguments[0], cases[default]), builder.append_basic_block()
        for f, found in table.items():
            switch.add_case(f, cases[found])
        with builder.goto_block(end):
            answer = builder.phi(context.get_value_type(result))
        for k, (found, block) in enumerate(cases.items()):
            builder.position_at_end(block)
            if callable(found):
                outcome = _emit_call(context, builder, found, f"{field}_{k}", result, floats)
            else:
                outcome = context.get_constant_generic(builder, result, found)
            answer.add_incoming(outcome, builder.block)
            builder.branch(end)
        builder.position_at_end(end)
        return answer

    _declare(lookup, result, emit)
    return lookup


for _helper in HELPERS:
    _declare_helper(_helper)

family = _lookup("family", 0)
float32_error = _lookup("float32_error", inf)
never_negative = _lookup("never_negative", False)

value = _lookup("value", nan)
slope = _lookup("slope", nan)
bend = _lookup("bend", nan)
absolute_error = _lookup("absolute_error", inf)
touching_point = _lookup("touching_point", nan)
breaks = _lookup("breaks", (nan, nan))
turns = _lookup("turns", (-inf, inf))
defined = _lookup("defined", False)
codomain = _lookup("codomain", (-inf, inf))
exact = _lookup("exact", False)
blurred = _lookup("blurred", False)

tangent = _lookup("tangent", (nan, nan, nan))
bends_on_diagonal = _lookup("bends_on_diagonal", False)

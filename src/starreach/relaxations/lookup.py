"""The table of `functions`, compiled for kernels: `value(f, x, p, q)` runs entry f's `value`.

Each lookup compiles to one switch on the code f. A code whose entry has no such field, or that has
no entry, gets a default which can prove nothing.
"""

from collections.abc import Callable
from math import inf, nan
from typing import TypeVar

from starreach.jit.tables import declare_helper, switch
from starreach.relaxations.functions import BINARY_FUNCTIONS, HELPERS, UNARY_FUNCTIONS

Result = TypeVar("Result")


def _lookup(field: str, default: Result) -> Callable[..., Result]:
    """Compile a function of (f, *floats) that gives this field of entry f.

    A field that is a formula is called on the floats.
    """
    entries = [*UNARY_FUNCTIONS.items(), *BINARY_FUNCTIONS.items()]
    table = {int(f): getattr(entry, field) for f, entry in entries if hasattr(entry, field)}
    return switch(__name__, field, table, default)


for _helper in HELPERS:
    declare_helper(_helper)

family = _lookup("family", 0)
float32_error = _lookup("float32_error", inf)
never_negative = _lookup("never_negative", False)

value = _lookup("value", nan)
slope = _lookup("slope", nan)
bend = _lookup("bend", nan)
curvature = _lookup("curvature", (-inf, inf))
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

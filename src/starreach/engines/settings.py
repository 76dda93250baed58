"""The method that answers a query, with its options. Every engine takes one `Settings`."""

from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real

from starreach.base.errors import InputError
from starreach.base.options import declared, option

METHODS = ("auto", "interval", "star", "star-lp", "exact-star", "deeppoly", "approx-star")
#: The method that only runs the model. It never reaches the engines.
TEST = "test"
ARITHMETICS = ("real", "float32")
TRANSFORMERS = ("joint", "dac")
SOLVERS = ("highs", "cvxpy")

_method = partial(option, group="the method")
_deeppoly = partial(_method, methods=("deeppoly",))
_exact_star = partial(_method, methods=("exact-star",))


@dataclass(frozen=True)
class Settings:
    """A method and its options. Each field is a keyword of `verify`, `radius` and `reach`."""

    method: str = _method("auto", "how to prove or refute each query", choices=(*METHODS, TEST))
    timeout: float = _method(10.0, "seconds for each query", parse=float, metavar="SECONDS")
    arithmetic: str = _method(
        "real", "float32 also covers the rounding of a float32 execution", choices=ARITHMETICS
    )
    slack: float = _method(
        2e-4,
        "quantised models: how far the deployed front end may be from the exact one, in steps of "
        "the input's quantiser",
        parse=float,
        metavar="STEPS",
        methods=("auto",),
    )
    depth: int | None = _deeppoly(
        None, "deeppoly: the time steps to substitute back, if not all", parse=int, metavar="STEPS"
    )
    standalone: bool = _deeppoly(False, "deeppoly: take no bounds from the zonotope")
    transformers: str = _deeppoly(
        "joint", "deeppoly: dac is the DAC paper's baseline", choices=TRANSFORMERS
    )
    solver: str = _method(
        "highs",
        "star-lp and exact-star: the solver of linear programs",
        choices=SOLVERS,
        methods=("star-lp", "approx-star", "exact-star"),
    )
    max_stars: int | None = _exact_star(
        None, "exact-star: the most stars to split into", parse=int, metavar="N"
    )
    split_gates: bool = _exact_star(False, "exact-star: split the ranges of gates too")
    jobs: int = _method(1, "worker processes for one query", parse=int, metavar="N")

    @property
    def uses_star(self) -> bool:
        """Whether the method runs the zonotope pass. The DAC baseline does not, as in its paper."""
        if self.method == "deeppoly":
            return not self.standalone and self.transformers != "dac"
        return self.method != "interval"

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"unknown {name} {value!r}; choose from {', '.join(allowed)}")
        if self.method == "approx-star":  # This is NNV's name for it.
            object.__setattr__(self, "method", "star-lp")
        if not (isinstance(self.timeout, Real) and self.timeout > 0):
            raise InputError(f"the timeout must be above 0 seconds, not {self.timeout!r}")
        if not (isinstance(self.slack, Real) and 0 <= self.slack <= 1):
            raise InputError(f"the slack must be from 0 to 1 step, not {self.slack!r}")
        if self.method == TEST and self.arithmetic != "real":
            raise InputError(
                '`method="test"` runs the model as it is, so it covers no other execution; leave '
                "`arithmetic=` out"
            )
        for name, least in (("depth", 0), ("max_stars", 1), ("jobs", 1)):
            if (value := getattr(self, name)) is None and name != "jobs":
                continue
            if not isinstance(value, Integral):
                raise InputError(f"{name} must be a whole number, not {value!r}")
            if value < least:
                raise InputError(f"{name} must be at least {least}, not {value}")


_CHOICES = {name: each.choices for name, each in declared(Settings).items() if each.choices}

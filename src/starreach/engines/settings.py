"""How a query is to be answered."""

from dataclasses import dataclass
from numbers import Integral, Real

from starreach.base.errors import InputError

METHODS = ("auto", "interval", "star", "star-lp", "exact-star", "deeppoly")
ARITHMETICS = ("real", "float32")
TRANSFORMERS = ("joint", "dac")
SOLVERS = ("highs", "cvxpy")


@dataclass(frozen=True)
class Settings:
    """A method and its options. Each option matters only to the methods that its comment names."""

    method: str = "auto"
    timeout: float = 10.0
    #: "float32" also covers the rounding of a float32 execution of the model.
    arithmetic: str = "real"
    #: deeppoly: how many time steps to substitute back; None goes to the input.
    depth: int | None = None
    #: deeppoly: take no ranges from the star.
    standalone: bool = False
    #: deeppoly: "dac" is the DAC paper's transformers, as a baseline.
    transformers: str = "joint"
    #: star-lp and exact-star.
    solver: str = "highs"
    #: exact-star: the most stars to split into (None: no limit but time), and whether the ranges
    #: of gates are split too.
    max_stars: int | None = None
    split_gates: bool = False
    #: Worker processes for one query, where its method can share the work.
    jobs: int = 1

    @property
    def uses_star(self) -> bool:
        """The DAC baseline never does, as in its paper."""
        if self.method == "deeppoly":
            return not self.standalone and self.transformers != "dac"
        return self.method != "interval"

    def __post_init__(self) -> None:
        choices = {
            "method": METHODS,
            "arithmetic": ARITHMETICS,
            "transformers": TRANSFORMERS,
            "solver": SOLVERS,
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"unknown {name} {value!r}; choose from {', '.join(allowed)}")
        if not (isinstance(self.timeout, Real) and self.timeout > 0):
            raise InputError(f"the timeout must be above 0 seconds, not {self.timeout!r}")
        for name, least in (("depth", 0), ("max_stars", 1), ("jobs", 1)):
            if (value := getattr(self, name)) is None and name != "jobs":
                continue
            if not isinstance(value, Integral):
                raise InputError(f"{name} must be a whole number, not {value!r}")
            if value < least:
                raise InputError(f"{name} must be at least {least}, not {value}")

"""The fields of `Settings` as keyword arguments, for type checkers and help()."""

from typing import TypedDict


class TuningKeywords(TypedDict, total=False):
    """Options of the method:

    timeout: seconds for each query.
    arithmetic: "real", or "float32" to cover the rounding of a float32 execution too.
    depth: for deeppoly, the time steps to substitute back; None goes to the input.
    standalone: for deeppoly, take no ranges from the star.
    transformers: for deeppoly, "joint", or "dac" for the DAC paper's baseline.
    solver: for star-lp and exact-star, "highs" or "cvxpy".
    max_stars: for exact-star, the most stars to split into.
    split_gates: for exact-star, split the ranges of gates too.
    jobs: worker processes.
    """

    timeout: float
    arithmetic: str
    depth: int | None
    standalone: bool
    transformers: str
    solver: str
    max_stars: int | None
    split_gates: bool
    jobs: int

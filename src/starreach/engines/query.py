"""The interface of the engines: `decide` takes a `Query` and returns an `Outcome`.

Studies pass the same `Outcome` on, through the runtime cross-check and over the members of a union,
until it becomes a row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Bools, Floats
from starreach.ir.nodes import Graph
from starreach.perturbations.distribution import Distribution
from starreach.perturbations.inputs import InputSet
from starreach.perturbations.signal import Signal
from starreach.properties.linear import Property
from starreach.sets.box import Box

#: The note of a query that ends because nothing can prove or refute it.
TIE = "the least margin in the set is 0, to within rounding, so it is a tie and has no proof"


@dataclass(frozen=True, eq=False)
class Query:
    """The question whether a property holds for every input in a set.

    Attributes:
        graph: The model, traced so that it is valid on the whole set.
        inputs: The set of inputs.
        prop: The property of the graph's logits, or of its output if `logits` is false.
        violates: Runs the deployed model on one input and says whether the property fails there.
        dtype: The type of the inputs that `violates` and `broken` take.
        logits: Whether the property is about the values before a trailing softmax or sigmoid.
        broken: Says which clauses the deployed model breaks on one input. With it, every clause
            gets an answer of its own, and a counterexample to one does not end the query.
        failing: Does what `violates` does, for inputs that are stacked on a first axis, in batches.
        distribution: The distribution on `inputs`. Without one, no points are drawn and no share of
            the set is measured.
    """

    graph: Graph
    inputs: InputSet | Box
    prop: Property
    violates: Callable[[Array], bool]
    dtype: type[np.floating] = np.float32
    logits: bool = True
    broken: Callable[[Array], Bools] | None = None
    failing: Callable[[Array], Bools] | None = None
    distribution: Distribution | None = None

    def fails(self, points: Array) -> Bools:
        """Tell at which of the points [points, *input shape] the deployed model fails."""
        return self.failing(points) if self.failing else np.array([*map(self.violates, points)])


@dataclass(frozen=True, eq=False)
class Outcome:
    """What is known about a query: a proved bound on its margin, and any counterexample.

    Attributes:
        margin_lower: A lower bound on the margin over the whole set. It is −inf if there is none.
        stage: What decided the query, or what gave the bound if nothing did.
        counterexample: An input on which the deployed model was seen to fail.
        timed_out: Whether the time ended before the query was settled.
        parameters: The parameters θ of the counterexample, for a set that has any.
        weakest: With a proof, an input of the set, in float64, where the bound is weakest.
        clause_lower: A lower bound on each clause, [clauses].
        clause_refuted: For a query with `broken`, whether each clause was refuted, [clauses].
        counterexamples: Each input that refuted a further clause.
        branches: How many branches were bounded by branch and bound.
        proved_share: A lower bound on the share of the parameters' range on which the property is
            proved, in the units that a counterexample shows. It is read only of an open query.
        draws: How many random points of the set the deployed model ran without a failure.
        note: Why the query was refused or its proof not accepted, or else a remark on the method.
        member: The member of a perturbation's union that holds the counterexample.
        seconds: The time that the query took.
        fixed_verdict: A verdict that does not follow from the bound, such as `error`.
        weights: Under noise on the weights, the tensors with which the counterexample fails.
        model: The model with those tensors.
        model_file: Its ONNX file, if it has one.
    """

    margin_lower: float = -np.inf
    stage: str = ""
    counterexample: Array | None = None
    timed_out: bool = False
    parameters: Floats | None = None
    weakest: Floats | None = None
    clause_lower: Floats | None = None
    clause_refuted: Bools | None = None
    counterexamples: tuple[Array, ...] = ()
    branches: int = 0
    proved_share: float = 0.0
    draws: int = 0
    note: str = ""
    member: Signal | None = None
    seconds: float = 0.0
    fixed_verdict: str = ""
    weights: dict[str, Array] | None = None
    model: Any = None
    model_file: bytes | None = None

    @property
    def verdict(self) -> str:
        """The verdict. A counterexample outranks a proof, since it was seen in the real model."""
        if self.fixed_verdict:
            return self.fixed_verdict
        if self.counterexample is not None:
            return "falsified"
        return "verified" if self.margin_lower > 0 else "unknown"

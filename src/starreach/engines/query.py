"""One question to an engine, and its answer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Array, Bools, Floats
from starreach.ir.nodes import Graph
from starreach.perturbations.inputs import InputSet
from starreach.properties.linear import Property
from starreach.sets.box import Box


@dataclass(frozen=True, eq=False)
class Query:
    """Does `prop` hold for all the `inputs`?

    The property is about the graph's logits, or about its output if `logits` is false. `violates`
    runs the deployed model on an input of type `dtype` and says whether the property fails there.
    """

    graph: Graph
    inputs: InputSet | Box
    prop: Property
    violates: Callable[[Array], bool]
    dtype: type[np.floating] = np.float32
    logits: bool = True
    #: Which clauses the deployed model breaks on an input. With it, every clause gets an answer of
    #: its own, and a counterexample to one does not end the query.
    broken: Callable[[Array], Bools] | None = None


@dataclass(frozen=True, eq=False)
class Outcome:
    """A proved lower bound on the margin (−inf if none, never NaN), and any counterexample.

    `stage` names what decided the query, or what gave the bound if nothing did.
    """

    margin_lower: float
    stage: str
    counterexample: Array | None = None
    timed_out: bool = False
    #: The parameters θ of the counterexample, for a set that has any.
    parameters: Floats | None = None
    #: With a proof: an input of the set, in float64, where the bound is weakest.
    weakest: Floats | None = None
    #: A lower bound on each clause, and for a query with `broken`, whether each was refuted.
    clause_lower: Floats | None = None
    clause_refuted: Bools | None = None
    #: Each input that refuted a further clause.
    counterexamples: tuple[Array, ...] = ()
    #: How many branches the search bounded.
    branches: int = 0
    #: Says so if the method bounded a larger set than the one asked about.
    note: str = ""

    @property
    def verdict(self) -> str:
        # A replayed counterexample outranks a proof over the reals: the deployed model is wrong.
        if self.counterexample is not None:
            return "falsified"
        return "verified" if self.margin_lower > 0 else "unknown"

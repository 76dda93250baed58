"""The methods that make one pass: intervals, the star and DeepPoly."""

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.base.errors import UnsupportedError
from starreach.engines.bounders.zonotope.passes import finished_pass, generator_types
from starreach.engines.settings import Settings
from starreach.graph.lowering import lower
from starreach.graph.nodes import Graph
from starreach.graph.ops import Program
from starreach.specs.box import Box
from starreach.specs.property import Property


def program_for(graph: Graph, logits: bool, settings: Settings) -> Program:
    if graph.not_float32 and settings.arithmetic == "float32":
        raise UnsupportedError(graph.not_float32)
    baseline = settings.method == "deeppoly" and settings.transformers == "dac"
    return lower(graph, logits=logits, bands=not baseline)


def forward_bounds(
    program: Program, box: Box, prop: Property, settings: Settings, deadline: Deadline
) -> Floats:
    """Lower bounds on the atoms from the star, or from intervals if the settings say so."""
    result = finished_pass(
        program, box, settings.arithmetic, deadline, variables=settings.uses_star
    )
    return np.full(len(prop.bias), -np.inf) if result is None else result.bound(prop).lower


def deeppoly_bounds(
    program: Program, box: Box, prop: Property, settings: Settings, deadline: Deadline
) -> Floats:
    from starreach.engines.bounders.backward.analysis import DeepPoly

    for dtype in generator_types(program):
        analysis = DeepPoly(program, box, settings, dtype)
        if analysis.run(deadline):
            return analysis.bound(prop)
    return np.full(len(prop.bias), -np.inf)

"""Checks on a case's network beside a copy with other weights: differences, and weight noise."""

from dataclasses import replace

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.domains.trace_partitioning import TracePartitioning
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.engines.problem import Problem
from starreach.ir.differences import with_differences
from starreach.ir.lowering import lower
from starreach.ir.nodes import Graph, Linear, Vector
from starreach.ir.uncertain_weights import with_uncertain_weights
from starreach.relaxations.vectors.attention import MatrixProduct
from starreach.sets.box import Box
from tests.campaign.checks import clauses_hold
from tests.campaign.execution import execute
from tests.campaign.oracle import Oracle


def _changed_nodes(case):
    """The case's nodes, with each matrix moved at random."""
    draw, share = case.draw, case.draw.pick([0, 1e-6, 1e-2, 0.5])

    def moved(weight):
        return draw.stored(weight * (1 + share * draw.rng.choice([-1, 1], weight.shape)))

    nodes = case.graph.nodes
    return [replace(n, weight=moved(n.weight)) if isinstance(n, Linear) else n for n in nodes]


def _holds(case, name, graph, program, outputs, exact):
    """Whether the program has bounds. They must hold `exact` of the graph's values."""
    points, arithmetic = case.oracle.points, case.settings.arithmetic
    low, high, _ = (end[outputs] for end in star_ranges(program, case.inputs.box, arithmetic))
    executed = execute(graph, points, case.rng) if arithmetic == "float32" else None
    if not np.isfinite([low, high]).all() or (arithmetic == "float32" and executed is None):
        return False
    oracle = Oracle(graph, points, executed)
    oracle.refute(name, lambda v, _: ~((exact(v) >= low) & (exact(v) <= high)))
    return True


def two_runs(case):
    graph, first = case.graph, case.slots
    slot = np.arange(graph.starts[-1])
    slot[graph.input_size :] += graph.starts[-1] - graph.input_size
    nodes = (*graph.nodes, *(node.renumbered(slot) for node in _changed_nodes(case)))
    outputs = np.stack([first, slot[first]])
    both = Graph(graph.input_shape, nodes, 2 * graph.sources, outputs, outputs)
    program = lower(both, real=case.settings.arithmetic == "real")
    slack = star_ranges(program, case.inputs.box, case.settings.arithmetic).slack
    if not np.isfinite(slack).all():
        return False
    new = with_differences(program, *program.outputs, slack, {})

    def difference(v):
        return v[:, outputs[1]] - v[:, outputs[0]]

    return _holds(case, "a difference", both, new, new.outputs[outputs.size :], difference)


def uncertain_weights(case):
    graph, changed, n = case.graph, _changed_nodes(case), case.graph.input_size
    pairs = [(a.weight, b.weight) for a, b in zip(graph.nodes, changed, strict=True) if a is not b]
    if not pairs:
        return False
    centre, moved = (np.concatenate(each, axis=None) for each in zip(*pairs, strict=True))
    slot, nodes, at = np.arange(graph.starts[-1]), [], n
    slot[n:] += len(centre)
    for node in (node.renumbered(slot) for node in graph.nodes):
        if isinstance(node, Linear):
            rows = at + np.arange(node.weight.size).reshape(node.weight.shape)
            node, at = Vector(MatrixProduct(), np.vstack([node.x, rows]), len(rows)), at + rows.size
        nodes.append(node)
    outputs = slot[case.slots]
    joint = Graph((at,), tuple(nodes), graph.sources, outputs, outputs)
    radius = np.abs(moved - centre) * (1 + 1e-15)
    program = lower(with_uncertain_weights(joint, graph.input_shape, centre, radius))
    other = Graph(graph.input_shape, tuple(changed), graph.sources, case.slots, case.slots)
    return _holds(case, "weights", other, program, program.outputs, lambda v: v[:, case.slots])


def partitioned_traces(case):
    """The domain that bounds two runs of a sequence takes any program of scalar operations."""
    program, box = lower(case.graph, logits=case.logits), case.inputs.box
    if any(isinstance(op, Vector) for op in program.ops):
        return None
    problem = Problem(program, Box(box.lower.ravel(), box.upper.ravel()), case.prop, case.settings)
    bounds = TracePartitioning(problem).bound(Deadline(), case.draw.count(2, 6))
    return clauses_hold(case, "trace partitioning", bounds.lower)


TWIN_CHECKS = {
    "two runs": (two_runs, 0.2),
    "uncertain weights": (uncertain_weights, 0.1),
    "trace partitioning": (partitioned_traces, 0.1),
}

"""The campaign's checks of the mesh domain, on random meshes with points between their nodes."""

from dataclasses import replace
from functools import reduce

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.branching.mesh_splitting import MeshSplitting
from starreach.engines.domains.mesh import passes
from starreach.engines.findings import Findings
from starreach.engines.problem import Problem
from starreach.engines.query import Query
from starreach.ir.lowering import lower
from starreach.sets.box import Box
from tests.campaign.execution import execute
from tests.campaign.oracle import Oracle
from tests.networks import heuristics

POINTS = 48


def _weights(ticks, points, lift):
    """Each point's multilinear weights on the nodes, as [point, node]."""
    weights = lift(np.ones((len(points), 1)))
    for along, x in zip(ticks, points.T, strict=True):
        cell = np.searchsorted(along, x, side="right").clip(1, len(along) - 1) - 1
        start, end, rows = lift(along[cell]), lift(along[cell + 1]), np.arange(len(x))
        own = lift(np.zeros((len(x), len(along))))
        own[rows, cell + 1] = (lift(x) - start) / (end - start)
        own[rows, cell] = 1 - own[rows, cell + 1]
        weights = (weights[:, :, None] * own[:, None]).reshape(len(x), -1)
    return weights


def _meshed(case):
    """A part of the case's box, up to three axes with their ticks, and an oracle for that part.

    Mostly the other inputs are fixed, so that no noise hides the errors between the nodes.
    """
    draw, rng, box = case.draw, case.rng, case.inputs.box
    low, high = box.lower.ravel().copy(), box.upper.ravel().copy()
    axes = np.sort(rng.permutation(np.flatnonzero(low < high))[: draw.pick([1, 1, 2, 3])])
    if not len(axes):
        return None
    fixed = ~np.isin(np.arange(len(low)), axes) & (rng.random(len(low)) < draw.pick([1, 1, 0.8, 0]))
    low[fixed] = high[fixed] = draw.pick(case.oracle.points)[fixed]

    def between(shares, a, b):
        return np.clip(a * (1 - shares) + b * shares, a, b)

    ticks = [
        np.unique(between(np.r_[0, 1, rng.random(draw.count(0, 5))], low[k], high[k])) for k in axes
    ]
    points = between(rng.choice([0, 1, 0.3, 0.5], (POINTS, len(low))), low, high)
    for k, along in zip(axes, ticks, strict=True):  # A gap is widest in the middle of a cell.
        cell = rng.integers(len(along) - 1, size=POINTS)
        shares = np.where(
            rng.random(POINTS) < 0.5, rng.random(POINTS), rng.choice([0, 0.5], POINTS)
        )
        points[:, k] = between(shares, along[cell], along[cell + 1])
    points = np.clip(draw.stored(points), low, high)
    executed = execute(case.graph, points, rng) if case.settings.arithmetic == "float32" else None
    arithmetic = "real" if executed is None else "float32"
    return Box(low, high), axes, ticks, Oracle(case.graph, points, executed), arithmetic


def mesh_pass(margins_of, case):
    """Each value must be within its deviation of its interpolant, and above its cell's bound."""
    if (meshed := _meshed(case)) is None:
        return None
    box, axes, ticks, oracle, arithmetic = meshed
    program, prop = lower(case.graph, logits=case.logits, bands=False), case.prop
    problem = Problem(program, box, prop, replace(case.settings, arithmetic=arithmetic))
    with heuristics(mesh_blow_up=np.inf, mesh_symbol_share=case.draw.pick([0, 0.02, 0.5])):
        domain = passes.MeshPass(problem, axes)
    domain._packed = domain._packed._replace(homes=np.arange(program.first[-1]))  # keeps all nodes
    found = list(domain.bounds(ticks, np.arange(prop.clause_count), Deadline()))
    mesh, ended = domain.mesh, domain.zonotope
    done = slice(program.first[max(ended.op - ended.failed, 0)])
    v, local = mesh.values[done], np.repeat(mesh.roles["local"], np.diff(program.first))[done]
    theta = oracle.points[:, axes]

    def off_mesh(values, lift):
        # The exact check gets the suspects one at a time.
        at = theta if len(values) == len(theta) else theta[suspects.pop(0)][None]
        weights, x = _weights(ticks, at, lift), values[:, done]
        # The weights are rounded, by far less than any number in the pass.
        gap = abs(x - weights @ lift(mesh.nodes[done].T)) - lift(v["size"]) * 2.0**-61
        room = np.where(
            local, weights @ lift(np.where(local, mesh.radii[done].T, 0)), v["deviation"]
        )
        wrong = ~((gap <= room) & (gap <= v["deviation"]) & (x >= v["lower"]) & (x <= v["upper"]))
        if len(values) == len(theta):
            suspects[:] = np.flatnonzero(wrong.any(axis=1))
        return wrong

    suspects = []
    oracle.refute("mesh: a value", off_mesh, program)
    cell = [
        np.searchsorted(t, x, "right").clip(1, len(t) - 1) - 1
        for t, x in zip(ticks, theta.T, strict=True)
    ]
    bounds = np.full((len(theta), prop.clause_count), -np.inf)
    for clauses, cells, _ in found:
        bounds[:, clauses] = cells[(slice(None), *cell)].T

    def under(values, lift):
        own = bounds if len(values) == len(theta) else bounds[suspects.pop(0)][None]
        wrong = ~(margins_of(prop, values[:, case.slots]) >= own) & (own > -np.inf)
        if len(values) == len(theta):
            suspects[:] = np.flatnonzero(wrong.any(axis=1))
        return wrong

    oracle.refute("mesh: a cell's bound", under)
    return bool(bounds.min() > -np.inf)


def mesh_search(clauses_hold, case):
    """Some turns of input splitting on coarse meshes, with no other stage to hide it."""
    bounds, dtype = [], np.float32 if case.network.single else np.float64
    for inputs in case.inputs.members:
        query = Query(case.graph, inputs, case.prop, lambda _: False, dtype, case.logits)
        findings = Findings(query, case.settings)
        problem = replace(findings.problem, program=findings.concrete_program())
        if not len(problem.mesh_axes) or problem.own_prop:
            return None
        nodes = (case.draw.pick([2, 16, 100]),) * 4
        with heuristics(mesh_nodes=nodes, mesh_first_length=1e9, mesh_shortening=1e99):
            strategy = MeshSplitting(problem, problem.mesh_axes)
            steps = [strategy.roots(np.full(case.prop.clause_count, -np.inf), Deadline())]
            for _ in range(case.draw.count(1, 3)):
                bounds += [step.closed for step in steps]
                steps = [strategy.split(each, Deadline()) for step in steps for each in step.open]
        bounds += [step.closed for step in steps] + [b.lower for s in steps for b in s.open]
    return clauses_hold(case, "a search on meshes", reduce(np.minimum, bounds))

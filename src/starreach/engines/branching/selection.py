"""Chooses the branching strategies for a problem, and sets up the search that runs them.

Each strategy is imported only when it is chosen, since its kernels or its solver are slow to load.
"""

from dataclasses import replace

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Ints
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.branching.driver import BranchAndBound
from starreach.engines.branching.strategy import BoxSplitting, BranchingStrategy
from starreach.engines.domains.zonotope.ellipsoidal_reduction import pays
from starreach.engines.findings import Findings
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.problem import Problem
from starreach.ir.packing import pack


def _relu_strategies(problem: Problem, deadline: Deadline) -> list[BranchingStrategy]:
    """Return ReLU splitting by LP, which is complete, and the compiled strategies that apply."""
    with clock.paused():
        from starreach.engines.branching.relu_splitting import compiled_strategies
        from starreach.engines.branching.relu_splitting_lp import LpReluSplitting
        from starreach.engines.domains import star_lp
    if (walk := star_lp.walk_for(problem, deadline)).overflowed:
        return []
    return [*compiled_strategies(walk, problem), LpReluSplitting(walk, problem)]


def _mesh_pays(problem: Problem) -> bool:
    """Whether a mesh's many nodes cost less than the zonotope passes that they save."""
    count = len(problem.mesh_axes)
    return count > 0 and (count <= HEURISTICS.mesh_few_axes or pays(pack(problem.program)))


def _mesh_splitting(findings: Findings, problem: Problem, positions: Ints) -> BoxSplitting:
    with clock.paused():
        from starreach.engines.branching.mesh_splitting import MeshSplitting
    unfused = replace(problem, program=findings.concrete_program())
    return MeshSplitting(unfused, positions, findings.per_clause)


def _input_splitting(findings: Findings, attack: Attack, scale: float) -> list[BranchingStrategy]:
    """Return input splitting with the mesh domain, with the zonotope, or both."""
    problem, strategies = findings.problem, list[BranchingStrategy]()
    if _mesh_pays(problem):
        strategies.append(_mesh_splitting(findings, problem, problem.mesh_axes))
    # A mesh splits where the program bends. A clause of several atoms also needs splits where one
    # atom takes over from another, and in a small program nothing else leads to those.
    has_choices = len(problem.prop.bias) > problem.prop.clause_count
    if strategies and problem.suits_mesh_alone and (not has_choices or pays(pack(problem.program))):
        return strategies
    with clock.paused():
        from starreach.engines.branching.input_splitting import input_splitting_for
    return input_splitting_for(problem, attack, scale) + strategies


def box_splitting(
    findings: Findings, problem: Problem, positions: Ints, scale: float
) -> BoxSplitting:
    """Return the one strategy that best splits these parameters into boxes.

    The problem is that of the findings, with any property.
    """
    if (
        _mesh_pays(problem)
        and problem.suits_mesh_alone
        and np.array_equal(positions, problem.mesh_axes)
    ):
        return _mesh_splitting(findings, problem, positions)
    with clock.paused():
        from starreach.engines.branching.input_splitting import InputSplitting
    return InputSplitting(problem, positions, scale)


def _hyperplane_splitting(problem: Problem) -> list[BranchingStrategy]:
    if problem.has_few_parameters:
        return []
    with clock.paused():
        from starreach.engines.branching.hyperplanes.splitting import HyperplaneSplitting
    return [HyperplaneSplitting(problem)]


def search_for(findings: Findings, attack: Attack, deadline: Deadline) -> BranchAndBound:
    """Set up branch and bound for the open clauses of a query."""
    problem = findings.problem
    # The attack's margin is the best estimate of the true one, unless it is all but 0.
    lack = -float(findings.lower[findings.open].min())
    least = 1e-4 * lack if 0 < lack < np.inf else 1e-9
    scale = float(np.clip(np.abs(attack.best[findings.open]).min(), least, 1e100))
    if problem.settings.method == "exact-star":
        strategies = _relu_strategies(problem, deadline)
    elif problem.is_piecewise_linear:
        strategies = _relu_strategies(problem, deadline)
        if not any(each.prior >= 1 and not each.needs_processes for each in strategies):
            strategies += _input_splitting(findings, attack, scale)
    else:
        strategies = _input_splitting(findings, attack, scale) + _hyperplane_splitting(problem)
    return BranchAndBound(findings, strategies, attack, scale, problem.settings.jobs)

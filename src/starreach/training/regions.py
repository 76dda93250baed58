"""A set of inputs as the network behind the front end sees it."""

from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.engines.domains.zonotope.passes import problem_sources
from starreach.engines.forward import star_ranges
from starreach.engines.parameterisation import composed
from starreach.engines.problem import Problem
from starreach.engines.settings import Settings
from starreach.ir.lowering import lower
from starreach.ir.nodes import Graph
from starreach.perturbations.inputs import InputSet
from starreach.properties.linear import Property
from starreach.relaxations.norms import Norm
from starreach.sets.ball import Ball
from starreach.sets.box import Box

#: Where a front end's value has no bound, as under a logarithm of 0, it moves this far.
UNBOUNDED = 10.0
#: Neighbouring bands overlap, so a noise's energy counts about twice.
OVERLAP = 2**0.5


def region(front: Graph | None, inputs: InputSet, clean: Array) -> dict[str, Any]:
    """The fields of an `Item` that describe the set. They follow it, but need not enclose it.

    Each parameter is a direction: the chord between its two ends, through the front end. What the
    chords miss, at those ends and at two corners, is added to the box of the noise.
    """
    middle, count = inputs.parameters.centre, inputs.parameters.lower.size
    signs = np.vstack(
        [np.zeros(count), np.eye(count), -np.eye(count), *np.outer([1, -1], np.ones(count))]
    )
    moves = np.zeros((1, *inputs.shape))
    if count:
        thetas = middle + signs * (inputs.parameters.upper - middle)
        moves = inputs.moved(thetas)
    points = np.concatenate([clean[None], inputs.offset.centre + moves])
    values = (points if front is None else front.evaluate(points)).reshape(len(points), -1)
    point, centre = values[:2]
    fields: dict[str, Any] = {"clean": point, "centre": centre, "box": np.zeros(len(centre))}
    if count:
        directions = (values[2 : 2 + count] - values[2 + count : 2 + 2 * count]) / 2
        missed = values[1:] - signs @ directions
        low, high = missed.min(axis=0), missed.max(axis=0)
        fields |= {"directions": directions.T, "centre": (low + high) / 2, "box": (high - low) / 2}
    core = inputs.offset if inputs.ball is None else inputs.ball.core
    noise = Box(core.lower + moves[0], core.upper + moves[0])
    low, high = _ends(front, InputSet(noise), centre)
    fields["centre"] = fields["centre"] + (low + high) / 2 - centre
    fields["box"] += (high - low) / 2
    if inputs.ball is not None:
        fields["ball"] = _ball(front, points[1], inputs.ball.norm, centre)
    order = inputs.ball.norm.order if inputs.ball and front is None else 2
    return {name: np.asarray(value, np.float32) for name, value in fields.items()} | {
        "order": order
    }


def _ball(front: Graph | None, x: Floats, norm: Norm, centre: Floats) -> Floats:
    """How far the ball moves each value. Bands and frames share its energy, as samples do."""
    if front is None:
        return np.full(len(centre), norm.radius)
    ball = Ball(Box(x, x), norm)
    low, high = _ends(front, InputSet(ball.hull, ball=ball), centre)
    return OVERLAP * (high - low) / 2


def _ends(front: Graph | None, noise: InputSet, centre: Floats) -> tuple[Floats, Floats]:
    """The star's ranges of the front end's values."""
    if front is None:
        return noise.offset.lower.ravel(), noise.offset.upper.ravel()
    if (noise.offset.lower == noise.offset.upper).all():
        return centre, centre
    over = composed(lower(front), noise, "real")
    problem = Problem(over.program, over.box, Property.classified_as(0, 1), Settings(), over.ball)
    ranges = star_ranges(over.program, problem_sources(problem))
    low, high = (ends[over.program.outputs[: len(centre)]] for ends in ranges[:2])
    return (
        np.where(np.isfinite(low), low, centre - UNBOUNDED),
        np.where(np.isfinite(high), high, centre + UNBOUNDED),
    )

"""Turns a finished `Signal`, in the sample's shape, into the `InputSet` that the engines take."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.perturbations.inputs import InputSet, Limits, Saturation, coefficient_graph
from starreach.perturbations.polynomials import passes, polynomial_bounds, sum_up
from starreach.perturbations.signal import BallNoise, Monomial, Signal
from starreach.sets.ball import Ball
from starreach.sets.box import Box


def input_set(signal: Signal, arrange: Callable[[Array], Array] = np.asarray) -> InputSet:
    """Returns a signal's set for an engine. Its θ are the values of the signal's `parameters`.

    Args:
        signal: The set, in the sample's shape.
        arrange: Moves an array of the sample's shape into the model's input shape.
    """

    def arranged(box: Box) -> Box:
        return Box(arrange(box.lower), arrange(box.upper))

    hull = signal.box()  # This refuses an infinite set.
    if signal.is_box:
        return InputSet(arranged(hull))
    parameters, zero = signal.parameters, np.zeros(signal.shape)
    index = {factor: i for i, factor in enumerate(signal.factors)}
    phasors = tuple((index[each.cos], index[each.sin]) for each in signal.phasors)
    keys = {tuple(map(index.__getitem__, m)): m for m in signal.terms if m}
    if linear := all(len(key) == 1 for key in keys):
        keys = {(i,): (factor,) for factor, i in index.items()}
    monomials, graph = tuple(sorted(keys)), None
    if phasors or not linear:
        graph = coefficient_graph(len(index), monomials, phasors)
    order = arrange(np.arange(zero.size).reshape(signal.shape))

    def basis(terms: Mapping[Monomial, Floats], at: Ints) -> Floats:
        rows = [terms.get(keys[m], zero).ravel()[at] for m in monomials]
        return np.reshape(rows, (len(monomials), *at.shape))

    (level, before), error, saturation = signal.saturation or (math.inf, {}), signal.error, None
    if before:
        positions = np.flatnonzero(arrange(passes(level, polynomial_bounds(before, zero, zero))))
        at = order.ravel()[positions]
        centre = before.get((), zero).ravel()[at]
        saturation = Saturation(level, positions, centre, basis(before, at))
    slack, offset = zero if parameters else error, hull
    fixed: dict[Monomial, Floats] = {(): signal.terms.get((), zero)}
    if parameters or signal.ball:
        offset = polynomial_bounds(fixed, -sum_up(-signal.low, slack), sum_up(signal.high, slack))
    ball = signal.ball and Ball(arranged(offset), signal.ball)
    limits = None
    if signal.limits:
        matrix = [[row.get(p, 0.0) for p in parameters] for row, _ in signal.limits]
        limits = Limits(np.array(matrix), np.array([bound for _, bound in signal.limits]))

    def realise(theta: Floats, delta: Floats) -> Floats:
        x = np.empty(signal.shape)
        x.ravel()[order] = delta
        return arrange(_point(signal, theta, x, offset))

    # The formula would miss full scale by a rounding, which `value` does not.
    by_formula = (signal.exact and parameters and math.isinf(signal.peak)) or signal.is_plain
    return InputSet(
        ball.hull if ball else arranged(offset),
        signal.window or signal.ranges,
        basis(signal.terms, order),
        coefficient_graph=graph,
        error=arrange(error) if parameters and error.any() else 0.0,
        limits=limits,
        phasors=phasors,
        knees=np.array([parameter.knee for parameter in parameters]),
        realise=None if by_formula else realise,
        ball=ball,
        saturation=saturation if before and len(positions) else None,
    )


def _point(signal: Signal, theta: Floats, delta: Floats, offset: Box) -> Floats:
    """Returns a true point, whose sources of noise lean as δ does within the offset."""
    width = offset.upper - offset.lower
    share = np.divide(delta - offset.lower, width, np.full(signal.shape, 0.5), where=width > 0)
    values = signal.values_at(theta)
    beyond = delta - np.clip(delta, offset.lower, offset.upper)
    direction = beyond / (signal.ball.radius if signal.ball else 1.0)
    for source, where in signal.sources.items():
        rest, lean = (0.0, direction) if isinstance(source, BallNoise) else (0.5, share.clip(0, 1))
        values[source] = np.full(signal.shape, rest)
        values[source].ravel()[where[where >= 0]] = lean[where >= 0]
    return signal.value(values)

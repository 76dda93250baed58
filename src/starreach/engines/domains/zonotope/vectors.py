"""The zonotope transformer for vector operations, which numpy runs while the compiled loop pauses.

The function's `Linearisation` maps the operands' generators. The ball in its remainder becomes new
noise symbols that lie in a ball, and the rest joins the results' errors.
"""

from dataclasses import replace

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import gamma
from starreach.engines.domains.zonotope.affine import add_own
from starreach.engines.domains.zonotope.balls import add_balls, held_balls, trim
from starreach.engines.domains.zonotope.rows import add_row, clear, position, row_at, tiles_at
from starreach.engines.domains.zonotope.state import State
from starreach.ir.nodes import Vector
from starreach.ir.packed import Packed
from starreach.jit.blas import add_product
from starreach.jit.compiler import kernel
from starreach.jit.simd import TILE
from starreach.relaxations.balls import SHARED
from starreach.relaxations.vectors import Linearisation, OperandSet, ellipsoids


@kernel
def _gather(program: Packed, state: State, i: int, slots: Ints, out: Array) -> int:
    """Write these values' rows, laid out as operation i's are. Counts the balls in that layout."""
    arena, places = state.arena, state.scratch.places
    for n, slot in enumerate(slots):
        owner, v = program.slots[slot].owner, state.values[slot]
        block, op = state.blocks[owner], program.ops[owner]
        clear(out[n])
        row, tiles = arena[row_at(block, slot - op.first)], arena[tiles_at(block, op.size)]
        add_row(out[n], 1.0, row, tiles, places)
        if v.own != 0:
            out[n, position(v.own_column, places)] += v.own
    return held_balls(state, arena[tiles_at(state.blocks[i], program.ops[i].size)])


def _operand(program: Packed, state: State, i: int, slots: Ints) -> OperandSet:
    """Describe the values in a matrix of slots as an operand of vector operation i."""
    v, control = state.values.take(slots), state.control[0]
    lower, upper, radius = v["lower"], v["upper"], v["radius"]
    # An input's own generator is rounded to the generators' type when it joins a row.
    centre, error = v["centre"], v["error"] + 2 * control["unit"] * np.abs(v["own"])
    error = (error + control["tiny"] * (v["own"] != 0)) * (1 + gamma(2))
    if not radius.all():  # with no generators, the interval is all that is known
        centre = np.where(radius == 0, lower / 2 + upper / 2, centre)
        half = np.maximum(upper - centre, centre - lower) * (1 + gamma(1))
        error = np.where(radius == 0, half, error)

    def gather() -> tuple[Array, Ints]:
        rows = np.empty((slots.size, state.blocks["width"][i]), state.arena.dtype)
        count = _gather(program, state, i, slots.ravel(), rows)
        return rows.reshape(*slots.shape, rows.shape[1]), state.scratch.balls[:count].copy()

    shared = bool(state.balls[: control["balls"], SHARED].any())
    return OperandSet(centre, error, radius, lower, upper, gather, shared)


def _map_rows(block: Array, linear: Linearisation, x: OperandSet, y: OperandSet | None) -> None:
    """Write the linear part of the operands' generators to the block [row, result, column]."""
    np.matmul(
        linear.gradient.astype(block.dtype), x.generators[0][..., : block.shape[2]], out=block
    )
    if y is not None and linear.mixing is not None:
        mixing, n = np.ascontiguousarray(linear.mixing, block.dtype).ravel(), block[0].size
        rows = y.generators[0].reshape(-1)
        add_product(block.reshape(-1), n, mixing, x.terms, rows, n, len(block), n, x.terms, False)


def _ball(block: Array, at: int, linear: Linearisation, x: OperandSet, error: Floats) -> Floats:
    """Write each row's ellipsoid to its columns, from `at` on, and return the errors that are left.

    The ellipsoid takes in what its operands' errors become. Of it and the box of the other errors,
    the larger then takes in the smaller, so that a row needs only one kind of new noise symbol.
    """
    assert linear.shapes is not None
    carried = ellipsoids.around(linear.gradient * x.error[:, None])
    main = ellipsoids.added(linear.shapes, carried)
    half = ellipsoids.half_widths(main)
    joins = (error.sum(axis=1) <= half.sum(axis=1))[:, None]
    shapes = ellipsoids.added(main, ellipsoids.around_box(error))
    factors = np.zeros(shapes.shape)
    factors[joins[:, 0]] = ellipsoids.factors(shapes[joins[:, 0]])
    height, width, _ = block.shape
    columns = block[:, :, at : at + height * width].reshape(height, width, height, width)
    columns[np.arange(height), :, np.arange(height)] = factors
    unit, tiny = ellipsoids.limits(block)
    return np.where(joins, 2 * unit * np.abs(factors).sum(axis=2) + width * tiny, error + half)


@np.errstate(all="ignore")
def apply_vector(program: Packed, state: State, op: Vector) -> Linearisation:
    """Fill in the values and the block of the operation at hand, and return its relaxation."""
    control = state.control[0]
    i, unit, tiny = control["op"], control["unit"], control["tiny"]
    record, width = program.ops[i], state.blocks["width"][i]
    x = _operand(program, state, i, op.left)
    y = _operand(program, state, i, op.right) if op.columns else None
    linear = op.function.linearise(x, y, control["model_unit"], control["model_tiny"])
    sizes, terms = linear.magnitudes(), 2 * x.terms + 8
    exact, rounded = gamma(terms), 1.1 * terms * unit if terms * unit < 0.05 else np.inf
    underflow = tiny * (width + 1)

    def carried_error(v: OperandSet) -> Floats:
        """A value's error, and its share in the rounding of a result's centre and row."""
        return np.asarray(v.error + exact * np.abs(v.centre) + rounded * v.radius + underflow)

    balls = bool(record["balls"] and control["symbols"] and width)
    error = sizes.of(carried_error, replace(x, error=0 * x.error) if balls else x, y)
    error += (linear.high - linear.low) / 2 + exact * (np.abs(linear.low) + np.abs(linear.high))
    error += 2 * (terms * underflow + tiny * (x.radius.sum() + (y.radius.sum() if y else 0)))
    error *= 1 + exact
    sharing = np.empty(0, np.int64)
    if record["budget"] and control["symbols"] and width:
        sharing = sharing if linear.budget is None else np.flatnonzero(linear.budget)
        width = trim(state, op.size, len(sharing))
    block = state.arena[state.blocks["offset"][i] :][: op.size * width].reshape(*op.shape, width)
    owners = program.slots["owner"][op.x]
    if len(block) == 1 and y is None and not state.blocks["width"][owners].any():
        block[:] = 0  # a frame of inputs has only its own noise symbols
        add_own(program, state, i, op.x.ravel(), linear.gradient.astype(block.dtype).ravel())
    elif width:
        _map_rows(block, linear, x, y)
    tile, within = divmod(control["columns"], TILE)
    if balls:
        error = _ball(block, state.scratch.places[tile] + within, linear, x, error)
        add_balls(state, *op.shape, 2)
    elif linear.budget is not None and len(sharing):
        at = state.scratch.places[tile] + within + np.arange(len(sharing))
        block[0, sharing, at] = linear.budget[0, sharing]
        error += 2 * unit * linear.budget + tiny
        add_balls(state, 1, len(sharing), 1)
    else:
        error += linear.ball_radii()
    v = state.values[record["first"] :][: op.size].reshape(op.shape)
    v["centre"] = linear.of(lambda each: each.centre, x, y) + (linear.low / 2 + linear.high / 2)
    v["error"], v["mass"] = error * (1 + exact), sizes.of(lambda each: each.size, x, y)
    v["lower"], v["upper"], v["slack"] = linear.lower, linear.upper, linear.slack
    return linear

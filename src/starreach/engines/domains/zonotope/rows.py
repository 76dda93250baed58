"""Vectorised loops over one row of generators, and the allocator of the arena that rows live in."""

import math
from typing import Any

from starreach.base.arrays import Array, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.tiles import extent
from starreach.jit.compiler import kernel, summing_kernel

#: Sums in the generators' own type are this short, so their error stays small in float32.
CHUNK = 512


@kernel
def inflation(width: int, unit: float) -> float:
    """Return the factor that turns a computed sum of magnitudes along a row into an upper bound."""
    return 1.0 + 1.01 * (min(width, CHUNK) + 8) * unit + (width // CHUNK + 8) * 2 * UNIT


@summing_kernel
def norm(x: Array) -> float:
    """Return Σ|x|, before rounding. `inflation` covers that."""
    total = 0.0
    for start in range(0, len(x), CHUNK):
        chunk, part = x[start : start + CHUNK], x.dtype.type(0)
        for k in range(len(chunk)):
            part += abs(chunk[k])
        total += part
    return total


@summing_kernel
def diagonal_norms(x: Array, y: Array, kx: float, ky: float) -> tuple[float, float]:
    """Return Σ|kx·x + ky·y| and Σ|kx·x − ky·y|, before rounding."""
    plus = minus = 0.0
    a, b = x.dtype.type(kx), x.dtype.type(ky)
    for start in range(0, len(x), CHUNK):
        xs, ys = x[start : start + CHUNK], y[start : start + CHUNK]
        part_plus = part_minus = x.dtype.type(0)
        for k in range(len(xs)):
            part_plus += abs(a * xs[k] + b * ys[k])
            part_minus += abs(a * xs[k] - b * ys[k])
        plus += part_plus
        minus += part_minus
    return plus, minus


@summing_kernel
def combine(out: Array, a: float, x: Array, b: float, y: Array) -> None:
    """Write a·x + b·y to `out`, in the type of `out`."""
    p, q = out.dtype.type(a), out.dtype.type(b)
    for k in range(len(out)):
        out[k] = p * x[k] + q * y[k]


@summing_kernel
def add_scaled(out: Array, a: float, x: Array) -> None:
    p = out.dtype.type(a)
    for k in range(len(x)):
        out[k] += p * x[k]


@kernel
def clear(x: Array) -> None:
    for k in range(len(x)):
        x[k] = 0


@kernel
def copy(out: Array, row: Array) -> None:
    for k in range(len(row)):
        out[k] = row[k]


@kernel
def is_dead(slot: Any, value: Any) -> bool:
    """Tell whether a value's one reader is constant on its interval, so that it needs no row."""
    return bool(value.upper <= slot.floor)


@kernel
def settle(values: Array, slot: int, row: Array, unit: float) -> bool:
    """Sum a value's row for its radius, and narrow its interval by that. False means overflow."""
    radius = (norm(row) + abs(values[slot].own)) * inflation(len(row), unit)
    return set_radius(values, slot, radius)


@kernel
def set_radius(values: Array, slot: int, radius: float) -> bool:
    """Store a value's radius, and narrow its interval by it. False means overflow."""
    v = values[slot]
    v.radius = radius
    half_width = v.radius + v.error
    half_width += 4 * UNIT * (abs(v.centre) + half_width) + TINY
    if not math.isfinite(half_width):
        return False
    v.lower, v.upper = max(v.lower, v.centre - half_width), min(v.upper, v.centre + half_width)
    return True


@kernel
def reserve(
    ops: Array, blocks: Array, live: Ints, count: int, i: int, size: int
) -> tuple[int, int]:
    """Drop the blocks that operation i has outlived, and find the first gap of this size.

    Returns the new number of live blocks and the gap's place among them; blocks[i] gets its offset.
    """
    kept, place, end = 0, -1, 0
    for n in range(count):
        j = live[n]
        if ops[j].last_use >= i:
            if place < 0 and blocks[j].offset - end >= size:
                place = kept
            if place < 0:
                end = blocks[j].offset + extent(ops[j].size, blocks[j].width)
            live[kept] = j
            kept += 1
    blocks[i].offset = end
    return kept, kept if place < 0 else place

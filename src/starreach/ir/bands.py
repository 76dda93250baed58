"""Fusion of band energies: non-negative sums of squares of linear functions of the input.

From a matrix with no negative weight, this pass unwinds the sums before it down to squares, and
then the affine maps before those down to the input. Each chain is composed into one matrix of a
`Bands`. Frames that are wired alike are matched together, and share that object.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.ir.draft import INPUT, Draft
from starreach.ir.nodes import Linear, Sum, Unary
from starreach.ir.ops import Energy
from starreach.relaxations.functions import Fn
from starreach.relaxations.norms import diagonal_majorant
from starreach.relaxations.vectors.energy import Bands

MAX_FRAME = 8192
MAX_DEPTH = 12
MAX_GROWTH = 1e15
#: Frames are compared with one another in runs, which are short while they are found to differ.
SHORTEST_RUN, LONGEST_RUN = 8, 64
#: Frames, and clips of every length, repeat the same few sets of bands.
_known: dict[bytes, Bands] = {}
MAX_KNOWN = 32


@dataclass(frozen=True)
class _Block:
    """Row rows[i] of a map has weight[picks[i]] in the columns columns[groups[i]], and bias[i]."""

    rows: Ints
    weight: Floats
    picks: Ints
    columns: Ints
    groups: Ints
    bias: Floats


_Level = tuple[list[_Block], int, int]  # one affine map, with its numbers of rows and columns


def _as_first(frames: Array) -> Bools:
    """Tell for each frame whether it equals the first."""
    return np.asarray((frames == frames[0]).reshape(len(frames), -1).all(axis=1))


def _leading(frames: Ints, alike: Bools) -> Ints:
    """Return the frames before the first that is not `alike`."""
    return frames if alike.all() else frames[: alike.argmin()]


def _block(draft: Draft, owner: int, rows: Ints, slots: Ints) -> tuple[_Block, Ints, Bools]:
    """Describe how the first frame's slots follow from earlier ones, or stand for themselves.

    Args:
        draft: The nodes so far.
        owner: The index of the node that writes the slots, or INPUT.
        rows: The rows of the map that they are.
        slots: The slots, [frame, row].

    Returns:
        The block, the earlier slots for each frame, and whether the block holds for each frame.
    """
    node, each = None if owner == INPUT else draft.nodes[owner], np.arange(len(rows))
    places, bias = slots - draft.starts[owner], np.zeros(len(rows))
    if isinstance(node, Linear):
        applied, picks = np.divmod(places, len(node.weight))
        _, firsts, groups = np.unique(applied[0], return_index=True, return_inverse=True)
        alike = _as_first(picks) & (applied[:, firsts[groups]] == applied).all(axis=1)
        weight, picks, columns = node.weight, picks[0], node.x[applied[:, firsts]]
    elif isinstance(node, Sum) and not node.whole:
        scales, biases, columns = node.scale.T[places], node.bias[places], node.x.T[places]
        alike = _as_first(scales) & _as_first(biases)
        weight, picks, groups, bias = scales[0], each, each, biases[0]
    else:
        alike = np.ones(len(slots), np.bool_)
        weight, picks, groups, columns = np.ones((1, 1)), 0 * each, each, slots[..., None]
    return _Block(rows, weight, picks, columns[0].copy(), groups, bias), columns, alike


def _unwind(draft: Draft, slots: Ints, signed: bool) -> tuple[list[_Level] | None, Ints]:
    """Find the affine maps that give the first frame's slots, last first, if few and small.

    `slots` has a row for each frame. So has the second result, the slots where the maps start, but
    it stops before the first frame whose maps are other ones. Unless `signed`, the maps must have
    no bias and no negative weight.
    """
    levels: list[_Level] = []
    while len(levels) < MAX_DEPTH and 0 < slots.shape[1] <= MAX_FRAME:
        slots = _leading(slots, _as_first(draft.owners(slots)))
        owners = draft.owners(slots[0])
        distinct = sorted(set(owners.tolist()))
        if not any(o != INPUT and isinstance(draft.nodes[o], Linear | Sum) for o in distinct):
            return levels, slots
        blocks, columns, alike = zip(
            *(
                _block(draft, o, np.flatnonzero(owners == o), slots[:, owners == o])
                for o in distinct
            ),
            strict=True,
        )
        read = np.hstack([each.reshape(len(slots), -1) for each in columns])
        _, firsts, inverse = np.unique(read[0], return_index=True, return_inverse=True)
        earlier = read[:, firsts]
        same_wiring = (earlier[:, inverse] == read).all(axis=1) & (np.diff(earlier) > 0).all(axis=1)
        for block in blocks:
            block.columns[:] = np.searchsorted(earlier[0], block.columns)
        levels.append((list(blocks), slots.shape[1], len(firsts)))
        slots = _leading(earlier, np.all([same_wiring, *alike], axis=0))
        if not signed and any((b.weight < 0).any() or b.bias.any() for b in blocks):
            break
    return None, slots


def _compose(
    levels: list[_Level], first: Floats | None, entry: Callable[[Floats], Floats]
) -> tuple[Floats, Floats]:
    """Multiply `first` by all the levels, and return the matrix and the offset.

    `entry` is applied to every coefficient first, so that `np.abs` gives a bound for rounding.
    """
    from scipy.sparse import coo_array

    product, offset = first, np.zeros(1)
    for blocks, height, width in levels:
        bias = np.zeros(height)
        for block in blocks:
            bias[block.rows] = entry(block.bias)
        values = np.concatenate([entry(b.weight[b.picks]).ravel() for b in blocks])
        rows = np.concatenate([np.repeat(b.rows, b.weight.shape[1]) for b in blocks])
        columns = np.concatenate([b.columns[b.groups].ravel() for b in blocks])
        sparse = coo_array((values, (rows, columns)), shape=(height, width))
        if product is None:
            product, offset = sparse.toarray(), bias
        else:
            offset = offset + product @ bias
            product = product @ (sparse.toarray() if 20 * len(values) > height * width else sparse)
    assert product is not None
    return np.ascontiguousarray(product), np.broadcast_to(offset, len(product)).copy()


def _growth(levels: list[_Level]) -> float:
    """Bound how much any run of these maps can magnify a value."""
    sizes = [
        max(np.abs(b.weight).sum(axis=1).max() + np.abs(b.bias).max() for b in blocks)
        for blocks, _, _ in levels
    ]
    return float(np.prod(np.maximum(sizes, 1.0)))


def _bands(weight: Floats, sums: list[_Level], maps: list[_Level]) -> Bands:
    """Compose the filter bank and `sums` after the squares, and the `maps` before them."""
    gain, _ = _compose(sums, weight, np.asarray)
    matrix, offset = _compose(maps, None, np.asarray)
    matrix_size, offset_size = _compose(maps, None, np.abs)
    # A dense product here adds only exact zeros to what the model's own steps add up.
    roundings = weight.shape[1] + sum(
        max(block.weight.shape[1] for block in blocks) + 32 for blocks, _, _ in sums + maps
    )
    roundings += sum(
        int(
            np.bincount(
                np.concatenate([b.columns[b.groups].ravel() for b in blocks]), minlength=1
            ).max()
        )
        for blocks, _, _ in sums + maps[1:]
    )
    growth = _growth(maps), _growth(sums) * max(weight.sum(axis=1).max(), 1.0)
    majorant = np.array([diagonal_majorant(np.sqrt(g[g > 0, None]) * matrix[g > 0]) for g in gain])
    return Bands(
        matrix, offset, gain, majorant, matrix_size.max(axis=1), offset_size, roundings, *growth
    )


def _fingerprint(weight: Floats, levels: list[_Level], digests: dict[int, Any]) -> bytes:
    """Hash a filter bank and its maps. `digests` caches the hash of each array."""
    arrays = [weight, np.array([size for _, *sizes in levels for size in sizes])]
    arrays += [a for blocks, _, _ in levels for block in blocks for a in vars(block).values()]
    total = hashlib.sha256()
    for array in arrays:
        if id(array) not in digests:  # the array is kept, so that its id is not used again
            content = repr(array.shape).encode() + array.tobytes()
            digests[id(array)] = array, hashlib.sha256(content).digest()
        total.update(digests[id(array)][1])
    return total.digest()


def _find(
    draft: Draft, weight: Floats, frames: Ints, digests: dict[int, Any]
) -> tuple[Bands | None, Ints]:
    """Return the first frame's bands or None, and the inputs of each leading frame like it."""
    sums, squares = _unwind(draft, frames, signed=False)
    if sums is None:
        return None, squares
    owners, z = draft.owners(squares[0]), np.empty_like(squares)
    for owner in set(owners.tolist()):
        node = None if owner == INPUT else draft.nodes[owner]
        if not isinstance(node, Unary) or node.function != Fn.SQUARE:
            return None, squares
        z[:, owners == owner] = node.x[squares[:, owners == owner] - draft.starts[owner]]
    maps, x = _unwind(draft, z, signed=True)
    # The bound treats x's elements as independent, which only the input's are.
    if not maps or (draft.owners(x[0]) != INPUT).any():
        return None, x
    key = bytes([len(sums)]) + _fingerprint(weight, sums + maps, digests)
    if (bands := _known.pop(key, None)) is None:
        with np.errstate(all="ignore"):
            bands = _bands(weight, sums, maps)
    _known[key] = bands  # as the latest used
    for old in list(_known)[:-MAX_KNOWN]:
        _known.pop(old, None)
    return bands if max(bands.map_growth, bands.gain_growth) < MAX_GROWTH else None, x


def fuse_bands(draft: Draft, node: Linear, digests: dict[int, Any]) -> list[Energy | Linear]:
    """Return a node for each frame that a filter bank reads, or just the node if it is none.

    `digests` is a cache that lasts for one lowering.
    """
    if node.weight.flat[0] < 0 or node.weight.min() < 0:
        return [node]
    parts: list[Energy | Linear] = []
    run = LONGEST_RUN
    while len(frames := node.x[len(parts) :][:run]):
        clock.check()
        bands, x = _find(draft, node.weight, frames, digests)
        if bands is None:
            parts += [Linear(node.weight, frame[None]) for frame in frames[: len(x)]]
        else:
            parts += [Energy(bands, frame) for frame in x]
        run = min(max(2 * len(x), SHORTEST_RUN), LONGEST_RUN)
    return parts if any(isinstance(part, Energy) for part in parts) else [node]

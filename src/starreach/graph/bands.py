"""Finds band energies: non-negative sums of squares of linear functions of the input."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.graph.draft import INPUT, Draft
from starreach.graph.nodes import Linear, Sum, Unary
from starreach.graph.ops import Bands, Energy
from starreach.relaxations.functions import Fn
from starreach.relaxations.quadratic import diagonal_majorant

MAX_FRAME = 8192
MAX_DEPTH = 12
MAX_GROWTH = 1e15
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


def _block(draft: Draft, owner: int, rows: Ints, slots: Ints) -> _Block:
    """How these slots follow from earlier ones. Those of a non-linear node stand for themselves."""
    node, each = None if owner == INPUT else draft.nodes[owner], np.arange(len(rows))
    places, zero = slots - draft.starts[owner], np.zeros(len(rows))
    if isinstance(node, Linear):
        frames, groups = np.unique(places // len(node.weight), return_inverse=True)
        return _Block(rows, node.weight, places % len(node.weight), node.x[frames], groups, zero)
    if isinstance(node, Sum):
        return _Block(rows, node.scale.T[places], each, node.x.T[places], each, node.bias[places])
    return _Block(rows, np.ones((1, 1)), 0 * each, slots[:, None], each, zero)


def _unwind(draft: Draft, slots: Ints) -> tuple[list[_Level], Ints] | None:
    """The affine maps that give these slots, last first, and the slots where they start."""
    levels: list[_Level] = []
    while len(levels) < MAX_DEPTH and 0 < len(slots) <= MAX_FRAME:
        owners = draft.owners(slots)
        distinct = np.unique(owners).tolist()
        if not any(o != INPUT and isinstance(draft.nodes[o], Linear | Sum) for o in distinct):
            return levels, slots
        blocks = [
            _block(draft, o, np.flatnonzero(owners == o), slots[owners == o]) for o in distinct
        ]
        earlier = np.unique(np.concatenate([block.columns.ravel() for block in blocks]))
        for block in blocks:
            block.columns[:] = np.searchsorted(earlier, block.columns)
        levels.append((blocks, len(slots), len(earlier)))
        slots = earlier
    return None


def _compose(
    levels: list[_Level], first: Floats | None, entry: Callable[[Floats], Floats]
) -> tuple[Floats, Floats]:
    """The matrix and offset of `first` times all the levels, with `entry` applied to each."""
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
    sizes = [
        max(np.abs(b.weight).sum(axis=1).max() + np.abs(b.bias).max() for b in blocks)
        for blocks, _, _ in levels
    ]
    return float(np.prod(np.maximum(sizes, 1.0)))


def _bands(weight: Floats, sums: list[_Level], maps: list[_Level]) -> Bands:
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
    arrays = [weight, np.array([size for _, *sizes in levels for size in sizes])]
    arrays += [a for blocks, _, _ in levels for block in blocks for a in vars(block).values()]
    total = hashlib.sha256()
    for array in arrays:
        if id(array) not in digests:  # the array is kept, so that its id is not used again
            content = repr(array.shape).encode() + array.tobytes()
            digests[id(array)] = array, hashlib.sha256(content).digest()
        total.update(digests[id(array)][1])
    return total.digest()


def _energy(draft: Draft, weight: Floats, slots: Ints, digests: dict[int, Any]) -> Energy | None:
    if (unwound := _unwind(draft, slots)) is None:
        return None
    sums, squares = unwound
    if any((b.weight < 0).any() or b.bias.any() for blocks, _, _ in sums for b in blocks):
        return None
    owners, z = draft.owners(squares), np.empty_like(squares)
    for owner in np.unique(owners).tolist():
        node = None if owner == INPUT else draft.nodes[owner]
        if not isinstance(node, Unary) or node.function != Fn.SQUARE:
            return None
        z[owners == owner] = node.x[squares[owners == owner] - draft.starts[owner]]
    if (unwound := _unwind(draft, z)) is None:
        return None
    maps, x = unwound
    # The bound treats x's elements as independent, which only the input's are.
    if not maps or (draft.owners(x) != INPUT).any():
        return None
    key = bytes([len(sums)]) + _fingerprint(weight, sums + maps, digests)
    if (bands := _known.get(key)) is None:
        if len(_known) >= MAX_KNOWN:
            _known.clear()
        with np.errstate(all="ignore"):
            bands = _known[key] = _bands(weight, sums, maps)
    return Energy(bands, x) if max(bands.map_growth, bands.gain_growth) < MAX_GROWTH else None


def fuse_bands(draft: Draft, node: Linear, digests: dict[int, Any]) -> list[Energy | Linear]:
    """A node for each row of a filter bank, or the node alone if it is no filter bank."""
    if node.weight.flat[0] < 0 or (node.weight < 0).any():
        return [node]
    energies = [_energy(draft, node.weight, frame, digests) for frame in node.x]
    if not any(energies):
        return [node]
    return [energy or Linear(node.weight, node.x[r : r + 1]) for r, energy in enumerate(energies)]

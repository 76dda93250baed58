"""Deep, wide networks: how to tell one, and which of its bounds are worth a back-substitution.

Such a network makes more noise symbols than a zonotope can keep, so DeepPoly must tighten its
pre-activation bounds, and cannot afford to tighten them all.

An element is *unstable* if its bounds hold a kink or, for a smooth function, are wide. Bounds are
sound whether they are tightened or not, so these rules decide only time and tightness.
docs/convolutions.md describes them.
"""

from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.nodes import Binary, Unary
from starreach.ir.ops import Program
from starreach.ir.packed import OpKind, Packed
from starreach.ir.packing import pack
from starreach.jit.compiler import allocating_kernel
from starreach.relaxations.functions import is_piecewise_linear, kinks
from starreach.relaxations.polygon import DL, DU, KX, KY, XL, XU, YL, YU

_depths: WeakKeyDictionary[Program, Ints] = WeakKeyDictionary()


def straddles(op: Unary | Binary, preactivations: Floats) -> Bools | None:
    """Tell which elements' bounds hold a kink, or give None for a smooth function."""
    low, high = preactivations[:, XL], preactivations[:, XU]
    if not is_piecewise_linear(op.function):
        return None
    if isinstance(op, Unary):
        at = np.array(kinks(op.function, op.p, op.q))[:, None]
        return np.asarray(((low < at) & (high > at)).any(axis=0))
    ordered = (preactivations[:, DL] >= 0) | (preactivations[:, DU] <= 0)
    ordered &= preactivations[:, KX] == preactivations[:, KY]
    return (low < preactivations[:, YU]) & (high > preactivations[:, YL]) & ~ordered


def _widths(preactivations: Floats) -> Floats:
    return (
        preactivations[:, XU]
        - preactivations[:, XL]
        + (preactivations[:, YU] - preactivations[:, YL])
    )


def _is_open(op: Unary | Binary, preactivations: Floats) -> Bools:
    kinked = straddles(op, preactivations)
    return _widths(preactivations) > HEURISTICS.triage_smooth_width if kinked is None else kinked


@dataclass
class _Layer:
    """How a layer has fared: counts of its elements, and the total share of width that was kept."""

    seen: int = 0
    open: int = 0
    tried: int = 0
    left_open: int = 0
    kept: float = 0.0
    dropped: bool = False


class Triage:
    """Chooses the bounds to tighten, layer by layer, by how the layer has fared so far.

    Args:
        depths: The layer of each operation.
    """

    def __init__(self, depths: Ints) -> None:
        self._depths = depths
        self._layers: dict[int, _Layer] = defaultdict(_Layer)
        self._chosen, self._widths = np.empty(0, np.bool_), np.empty(0)

    def choose(self, i: int, op: Unary | Binary, preactivations: Floats) -> Bools | None:
        """Return which of operation i's elements to tighten, or None for none."""
        if (layer := self._layers[self._depths[i]]).dropped:
            return None
        is_open = _is_open(op, preactivations)
        count = int(np.count_nonzero(is_open))
        layer.seen, layer.open = layer.seen + len(preactivations), layer.open + count
        if not count:
            return None
        self._chosen = is_open | (layer.open > HEURISTICS.triage_whole_layer * layer.seen)
        self._widths = _widths(preactivations)
        return self._chosen

    @np.errstate(all="ignore")
    def note(self, i: int, op: Unary | Binary, preactivations: Floats) -> None:
        """Record what became of the chosen bounds, and give the layer up if they hardly moved."""
        kept = np.fmin(_widths(preactivations) / self._widths, 1)[self._chosen]
        layer = self._layers[self._depths[i]]
        layer.tried, layer.kept = layer.tried + len(kept), layer.kept + kept.sum()
        layer.left_open += int(np.count_nonzero(_is_open(op, preactivations)))
        futile = (
            layer.kept > HEURISTICS.triage_kept_width * layer.tried
            or layer.left_open > HEURISTICS.triage_unstable_share * layer.seen
        )
        layer.dropped = futile and layer.tried >= HEURISTICS.triage_trials


@allocating_kernel
def _fill_depths(packed: Packed, depths: Ints) -> None:
    for i in range(len(depths)):
        op = packed.ops[i]
        for slot in packed.reads[op.reads : op.reads + op.read_count * (op.kind != OpKind.LOAD)]:
            depths[i] = max(depths[i], depths[packed.slots[slot].owner])
        depths[i] += op.kind == OpKind.ELEMENTWISE or op.kind == OpKind.VECTOR


def depths(program: Program) -> Ints:
    """Return, for each operation, the most non-linear ones on a path to it, itself included."""
    if program not in _depths:
        _fill_depths(pack(program), found := np.zeros(len(program.ops), np.int64))
        _depths[program] = found
    return _depths[program]


def is_deep_and_wide(program: Program) -> bool:
    """Tell whether a program's layers make more noise symbols than a zonotope can keep."""
    packed = pack(program)
    shared, steps = np.count_nonzero(packed.slots["shared"]), packed.ops["step"][-1] + 1
    many, layer_steps = HEURISTICS.deep_min_symbols, HEURISTICS.deep_layer_steps
    if shared * steps <= many * layer_steps:
        return False
    depth = depths(program).max()
    deep = HEURISTICS.deep_min_layers <= depth <= steps / layer_steps
    return bool(deep and shared * depth > many)

"""Which ranges of a deep, wide network are worth a substitution. See docs/convolutions.md."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.ir.nodes import Binary, Unary
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.polygon import DL, DU, KX, KY, XL, XU, YL, YU

#: A smooth function's range is open from this width on.
BENT = 0.01
#: Once this share of a layer is open all of it is narrowed, which helps the next layers' intervals.
MOSTLY_OPEN = 0.5
#: A layer is judged once this many of its ranges have been narrowed. The rest are left alone if
#: those have kept over KEPT of their width on average, or over HOPELESS of the layer stays open.
TRIALS, KEPT, HOPELESS = 8, 0.8, 0.25


def straddles(op: Unary | Binary, regions: Floats) -> Bools | None:
    """For a function with kinks, which regions hold one."""
    low, high = regions[:, XL], regions[:, XU]
    if op.function is Fn.LEAKY_RELU:
        return (low < 0) & (high > 0)
    if isinstance(op, Unary) and op.function is Fn.CLIP:
        return ((low < op.p) & (high > op.p)) | ((low < op.q) & (high > op.q))
    if op.function is Fn2.MAXIMUM:
        ordered = (regions[:, DL] >= 0) | (regions[:, DU] <= 0)
        ordered &= regions[:, KX] == regions[:, KY]
        return (low < regions[:, YU]) & (high > regions[:, YL]) & ~ordered
    return None


def _widths(regions: Floats) -> Floats:
    return regions[:, XU] - regions[:, XL] + (regions[:, YU] - regions[:, YL])


def _is_open(op: Unary | Binary, regions: Floats) -> Bools:
    kinked = straddles(op, regions)
    return _widths(regions) > BENT if kinked is None else kinked


@dataclass
class _Layer:
    """Counts of ranges, and the sum of the shares of their widths that the tried ones kept."""

    seen: int = 0
    open: int = 0
    tried: int = 0
    left_open: int = 0
    kept: float = 0.0
    dropped: bool = False


class Triage:
    """Chooses the ranges to narrow, layer by layer, by how the layer has fared so far."""

    def __init__(self, depths: Ints) -> None:
        self._depths = depths
        self._layers: dict[int, _Layer] = defaultdict(_Layer)
        self._chosen, self._widths = np.empty(0, np.bool_), np.empty(0)

    def choose(self, i: int, op: Unary | Binary, regions: Floats) -> Bools | None:
        if (layer := self._layers[self._depths[i]]).dropped:
            return None
        is_open = _is_open(op, regions)
        count = int(np.count_nonzero(is_open))
        layer.seen, layer.open = layer.seen + len(regions), layer.open + count
        if not count:
            return None
        self._chosen = is_open | (layer.open > MOSTLY_OPEN * layer.seen)
        self._widths = _widths(regions)
        return self._chosen

    @np.errstate(all="ignore")
    def note(self, i: int, op: Unary | Binary, regions: Floats) -> None:
        """Take note of what became of the chosen ranges."""
        kept = np.fmin(_widths(regions) / self._widths, 1)[self._chosen]
        layer = self._layers[self._depths[i]]
        layer.tried, layer.kept = layer.tried + len(kept), layer.kept + kept.sum()
        layer.left_open += int(np.count_nonzero(_is_open(op, regions)))
        futile = layer.kept > KEPT * layer.tried or layer.left_open > HOPELESS * layer.seen
        layer.dropped = futile and layer.tried >= TRIALS

"""The handler of Resize and Upsample, by nearest neighbour or by linear interpolation."""

from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Ints
from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.registry import Call, operator
from starreach.ir.tensor import Tensor
from starreach.model.shapes import check_size

HALF = Fraction(1, 2)
#: Where output i of m lies among n inputs, for a scale s.
COORDINATES: dict[str, Callable[[int, int, int, Fraction], Fraction]] = {
    "half_pixel": lambda i, n, m, s: (i + HALF) / s - HALF,
    "pytorch_half_pixel": lambda i, n, m, s: (i + HALF) / s - HALF if m > 1 else Fraction(0),
    "align_corners": lambda i, n, m, s: Fraction(i * (n - 1), max(m - 1, 1)),
    "asymmetric": lambda i, n, m, s: i / s,
}


@operator("Resize", "Upsample")
def _resize(call: Call, x: Tensor, *options: Array | None) -> Tensor:
    old, mode = call.node.opset < 11, call.get("mode", "nearest")
    coordinates = call.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    policy = call.get("keep_aspect_ratio_policy", "stretch")
    plain = coordinates in COORDINATES and policy == "stretch" and not call.get("antialias")
    modes = ("nearest", "linear") if plain else ("nearest",)
    if coordinates == "tf_crop_and_resize" or mode not in modes:
        raise UnsupportedError(
            "only the modes 'nearest' and plain 'linear' are supported, with no cropping"
        )
    given = [value for value in options if value is not None and value.size]
    wanted = given[-1] if given else np.array(call.get("scales"), np.float32)
    axes = call.get("axes", range(x.ndim))
    lengths = np.take(x.shape, axes)
    if wanted.dtype.kind == "i":
        scales = [Fraction(int(m), int(n)) for m, n in zip(wanted, lengths, strict=True)]
        sizes = wanted
    else:
        scales = [Fraction(float(scale)) for scale in wanted]
        sizes = np.floor(lengths.astype(np.float32) * wanted)
    growth = max(scales) ** len(scales) if policy == "not_smaller" else np.prod(np.array(scales))
    check_size([x.slots.size * growth])
    if mode == "nearest" and not old:
        return x.move(lambda s: call.reference(s.astype(float), *options)[0].round().astype(int))
    if (sizes == lengths).all():
        return x
    for axis, scale, size in zip(axes, scales, map(int, sizes), strict=True):
        if mode == "nearest":
            x = Tensor(x.builder, _nearest(x.slots, axis, np.float32(scale), size))
        elif scale != 1:
            n, place = x.shape[axis], COORDINATES[coordinates]
            # Only a power of two gives places, and so weights, that float32 does not round.
            doubles = (scale.numerator * scale.denominator).bit_count() == 1
            if not doubles or coordinates == "align_corners" or max(n, size) > 2**20:
                x.builder.not_float32 = (
                    f"{x.builder.source}: float32 proofs do not cover linear interpolation, but "
                    "by a power of two and without align_corners"
                )
            x = _interpolated(x, axis, (place(i, n, size, scale) for i in range(size)))
    return x


def _nearest(slots: Ints, axis: int, scale: np.float32, size: int) -> Ints:
    """Pick nearest neighbours as the first opsets do: down to enlarge, and up to shrink."""
    source = np.arange(size, dtype=np.float32) / scale
    return slots.take((np.ceil(source) if scale < 1 else source).astype(int), axis, mode="clip")


def _interpolated(x: Tensor, axis: int, places: Iterable[Fraction]) -> Tensor:
    """Interpolate linearly. Fractions keep the relative error of a weight near 0 small."""
    last, lefts, weights = x.shape[axis] - 1, [], []
    for place in places:
        clock.check()
        left, share = divmod(min(max(place, Fraction(0)), Fraction(last)), 1)
        lefts.append(left)
        weights.append((float(1 - share), float(share)))
    moved, at = x.move(lambda slots: np.moveaxis(slots, axis, -1)), np.array(lefts, np.int64)
    sides = moved[..., at], moved[..., np.minimum(at + 1, last)]
    mixed = x.builder.combine(list(zip(np.reshape(weights, (-1, 2)).T, sides, strict=True)))
    return mixed.move(lambda slots: np.moveaxis(slots, -1, axis))

"""The handlers of DFT and STFT, as matrices. Complex values end in an axis (real, imaginary)."""

from functools import lru_cache

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.importers.onnx.registry import Call, operator
from starreach.ir.tensor import Tensor
from starreach.layers.windows import Window, patches
from starreach.model.shapes import check_size


def _sine(quarters: Ints, n: int) -> Floats:
    """Compute sin(π/2 · quarters/n). Reducing in integers keeps the error relative near zeros."""
    turn = (quarters + n) % (4 * n) - n
    return np.asarray(np.sin(np.pi / 2 * (np.where(turn > n, 2 * n - turn, turn) / n)))


@lru_cache(4)
def _fourier(n: int, used: int, parts: int, bins: int, inverse: bool) -> Floats:
    """Build the DFT of length n on its first `used` values, as [bins · 2, used · parts]."""
    check_size([bins, 2, used, parts])
    quarters = 4 * np.outer(np.arange(bins), np.arange(used))
    cos, sin = _sine(quarters + n, n), _sine(quarters if inverse else -quarters, n)
    matrix = np.array([[cos, -sin], [sin, cos]])[:, :parts].transpose(2, 0, 3, 1)
    return np.asarray(matrix.reshape(2 * bins, -1) / (n if inverse else 1))


def _inverse_real(n: int, used: int) -> Floats:
    """Build the inverse DFT of length n from the first bins of a real signal, as [n, used · 2].

    Each bin also stands for its conjugate, apart from those at 0 and n/2, which are their own.
    """
    copies = np.where(2 * np.arange(used) % n, 2.0, 1.0)
    return _fourier(n, used, 2, n, True)[::2] * copies.repeat(2)


def _windowed(window: Array, parts: int, bins: int) -> Floats:
    return _fourier(len(window), len(window), parts, bins, False) * window.repeat(parts)


def _mark_fft(x: Tensor) -> None:
    x.builder.not_float32 = (
        f"{x.builder.source}: float32 proofs do not cover FFT kernels; export it as a MatMul or "
        "Conv"
    )


@operator("STFT")
def _stft(
    call: Call, x: Tensor, step: Array, window: Array | None = None, length: Array | None = None
) -> Tensor:
    _mark_fft(x)
    signal = x[..., None] if x.ndim == 2 else x
    n, parts = length.item() if window is None else len(window), signal.shape[-1]  # type: ignore[union-attr]
    bins = n // 2 + 1 if call.get("onesided", 1) else n
    if window is None:
        matrix = _fourier(n, n, parts, bins, False)
    else:
        matrix = call.walker.prepared(window, _windowed, parts, bins)
    frames = Tensor(x.builder, patches(signal.slots, [Window(n, step.item())]))
    return frames.reshape(*frames.shape[:2], -1).linear(matrix).reshape(*frames.shape[:2], bins, 2)


@operator("DFT")
def _dft(call: Call, x: Tensor, length: Array | None = None, axis: Array | None = None) -> Tensor:
    _mark_fft(x)
    along = call.get("axis", 1 if call.node.opset < 20 else -2) if axis is None else axis.item()
    inverse, onesided = bool(call.get("inverse")), call.get("onesided")
    signal = x.move(lambda slots: np.moveaxis(slots, along, -2))
    *lead, given, parts = signal.shape
    if inverse and onesided:
        n = 2 * (given - 1) if length is None else length.item()
        used, shape = min(given, n // 2 + 1), (n, 1)
        matrix = _inverse_real(n, used)
    else:
        n = given if length is None else length.item()
        used, shape = min(given, n), (n // 2 + 1 if onesided else n, 2)
        matrix = _fourier(n, used, parts, shape[0], inverse)
    y = signal[..., :used, :].reshape(*lead, -1).linear(matrix)
    return y.reshape(*lead, *shape).move(lambda slots: np.moveaxis(slots, -2, along))

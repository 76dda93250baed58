"""Band energies of frames that move with a few coefficients α, as sums of a few squares.

A band's weighted spectrum is Z·(α, 1) + N·δ, where δ is any box noise. With Z = QR its energy is

    ‖R·(α, 1) + QᵀN·δ‖² + (what N·δ has outside the span of Q)²,

so it has m + 1 components, and one more with noise. The input parameterisation writes frames
in this way. docs/parameters.md has the derivation.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.base.rounding import TINY, gamma
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.ops import Energy
from starreach.relaxations.norms import Norm
from starreach.relaxations.vectors.energy import Bands, execution_error


class Amplitudes(NamedTuple):
    """Component i of band j is row i·bands + j of rows @ (α, 1) + noise_rows @ δ, ± error."""

    bands: int
    rows: Floats
    noise_rows: Floats | None
    error: Floats


def _norm(x: Floats) -> Floats:
    """Bounds the length of each band's vector, which lies along the last axis, from above."""
    return np.asarray(np.sqrt((x * x).sum(axis=-1) + TINY) * (1 + gamma(x.shape[-1])))


@np.errstate(all="ignore")
def _factorised(
    bands: Bands,
    forms: Floats,
    errors: Floats,
    noise: Floats,
    unit: float,
    tiny: float,
    ball: Norm | None,
) -> list[Amplitudes]:
    """Factorises frames [frame, sample, (α, 1)], with each sample's error and noise."""
    (count, _, m), gain = forms.shape, bands.gain
    # Each band keeps its own bins, padded with others whose gain is 0.
    width = int(np.count_nonzero(gain, axis=1).max(initial=1))
    bins = np.argsort(gain == 0, axis=1, kind="stable")[:, :width]
    root = np.sqrt(np.take_along_axis(gain, bins, axis=1))
    z = np.tensordot(forms, bands.matrix, (1, 1))
    z[:, -1] += bands.offset
    z = z[..., bins].transpose(0, 2, 3, 1) * root[..., None]
    model = execution_error(bands, np.abs(forms).sum(axis=2) + errors + noise, unit, tiny)
    if not (np.isfinite(z).all() and np.isfinite(model.spectrum).all()):
        raise UnsupportedError("the band energies overflow on this set of inputs; lower eps")
    q, r = np.linalg.qr(z)
    # Nothing is assumed of the factors: what they miss is measured.
    exact, n = gamma(width + m + 8), q.shape[-1]
    skew = np.abs(q.swapaxes(2, 3) @ q - np.eye(n)).sum(axis=(2, 3)) + n * n * exact
    skew = np.where(skew < 1e-6, skew, np.inf)
    longest = _norm(np.abs(r).sum(axis=3)) * (1 + exact)
    missed = _norm((np.abs(z - q @ r) + exact * (np.abs(z) + np.abs(q) @ np.abs(r))).sum(axis=3))
    spectrum = model.spectrum + errors @ bands.magnitudes.T
    swing = _norm((noise @ bands.magnitudes.T)[:, bins] * root)
    error = missed + _norm(spectrum[:, bins] * root) + np.sqrt(model.underflow)
    error += (skew + model.relative * (1 + n)) * (longest + swing + error)
    error = np.repeat(error[:, None] * (1 + model.exact), n, axis=1)
    rows, noise_rows = r.swapaxes(1, 2), [None] * count
    if noise.any():
        outside = np.minimum(swing, np.sqrt((noise * noise + TINY) @ bands.majorant.T))
        if ball is not None:
            rest = np.maximum(noise * (1 + gamma(1)) - ball.radius, 0.0)
            rest = np.sqrt((rest * rest + TINY) @ bands.majorant.T)
            outside = np.minimum(outside, rest + ball.radius * bands.stretch(ball.order))
        error = np.concatenate([error, (error[:, 0] + outside * (1 + model.exact))[:, None]], 1)
        along = (q.transpose(1, 0, 3, 2) * root[:, None, None]).reshape(len(gain), -1, width)
        along = (along @ bands.matrix[bins]).reshape(len(gain), count, n, -1).transpose(1, 2, 0, 3)
        rows, along = (np.pad(a, ((0, 0), (0, 1), (0, 0), (0, 0))) for a in (rows, along))
        noise_rows = list(along.reshape(count, -1, along.shape[-1]))
    return [
        Amplitudes(len(gain), rows[t].reshape(-1, m), noise_rows[t], error[t].ravel())
        for t in range(count)
    ]


def amplitudes(
    frames: list[Energy],
    samples: Callable[[Ints], tuple[Floats, Floats, Floats]],
    limits: tuple[float, float],
    ball: Norm | None = None,
) -> dict[Energy, Amplitudes]:
    """Factorises the band energies of each frame.

    Args:
        frames: The operations, whose operands are all linear in α.
        samples: Gives, for some slots, their rows (α, 1), their errors and their radii of noise.
        limits: The unit roundoff and the least number of the model's arithmetic, or zeros.
        ball: The ball in which a part of the noise lies. Each radius of noise includes its radius.
    """
    groups: dict[Bands, list[Energy]] = defaultdict(list)
    found: dict[Energy, Amplitudes] = {}
    for frame in frames:
        groups[frame.bands].append(frame)
    for bands, group in groups.items():
        forms = samples(group[0].x)[0]
        each = forms.shape[1] * (len(forms) + bands.gain.size)
        step = max(HEURISTICS.frame_batch_values // each, 1)
        for start in range(0, len(group), step):
            clock.check()
            part = group[start : start + step]
            factors = _factorised(
                bands, *samples(np.array([frame.x for frame in part])), *limits, ball
            )
            found.update(zip(part, factors, strict=True))
    return found

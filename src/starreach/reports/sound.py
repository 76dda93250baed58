"""A clean and a disturbed clip, to hear and to see."""

import base64
import io

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

from starreach.base.arrays import Array, Floats
from starreach.reports.figures import panels, plain

#: Of all channels together: 10 s at 16 kHz, or 430 kB on a page.
MOST_VALUES = 160_000
WINDOW_SECONDS, MOST_FRAMES, RANGE_DB = 0.032, 1000, 80


def players(clips: dict[str, Array], rate: int) -> str:
    """HTML that plays each [samples, channel] clip. One scale keeps their levels comparable."""
    import soundfile

    peak = max(1.0, *(float(np.abs(clip).max()) for clip in clips.values()))
    parts = []
    for name, clip in clips.items():
        kept, wav = clip[: MOST_VALUES // clip.shape[1]], io.BytesIO()
        soundfile.write(wav, kept.astype(float) / peak, rate, "PCM_16", format="WAV")
        cut = f" (the first {len(kept) / rate:.3g} s)" if len(kept) < len(clip) else ""
        source = f"data:audio/wav;base64,{base64.b64encode(wav.getvalue()).decode()}"
        parts.append(
            f'<figure><figcaption>{name}{cut}</figcaption><audio controls src="{source}"></audio>'
            "</figure>"
        )
    return f'<div class="players">{"".join(parts)}</div>'


def _levels(clip: Floats, rate: int) -> Floats:
    """[frequency, frame], in decibels from a full-scale sine."""
    width = int(np.clip(WINDOW_SECONDS * rate, 4, max(len(clip), 4)))
    padded = np.pad(clip, width // 2)
    frames = sliding_window_view(padded, width)[:: max(width // 8, len(clip) // MOST_FRAMES, 1)]
    window = np.hanning(width)
    magnitudes = np.abs(np.fft.rfft(frames * window)) * 2 / window.sum()
    return np.asarray(20 * np.log10(magnitudes.T + 1e-15))


def spectrograms(found: Array, original: Array, rate: int, heading: str) -> Figure:
    clean, disturbed = original.mean(axis=1, dtype=float), found.mean(axis=1, dtype=float)
    clips = {"clean": clean, "disturbed": disturbed, "difference": disturbed - clean}
    levels = {name: _levels(clip, rate) for name, clip in clips.items()}
    top = max(each.max() for each in levels.values())
    # Deep enough to show even a difference that nobody can hear.
    bottom = min(top - RANGE_DB, max(levels["difference"].max() - 20, top - 2 * RANGE_DB))
    figure, axes = panels(1, 3, height=3.0)
    figure.set_figwidth(9.3)
    extent = (0, len(clean) / rate, 0, rate / 2)
    for ax, (name, each) in zip(axes, levels.items(), strict=True):
        image = ax.imshow(
            each, "magma", origin="lower", aspect="auto", extent=extent, vmin=bottom, vmax=top
        )
        ax.grid(False)
        ax.set_title(name, fontsize="medium")
        ax.set(xlabel="time (s)", ylabel="frequency (Hz)")
        ax.label_outer()
    figure.colorbar(image, ax=axes, label="dB from full scale", pad=0.02)
    figure.suptitle("\n".join(map(plain, heading.split("\n"))), fontsize="medium", wrap=True)
    return figure

"""The part of a page that shows failures: each in words, and a few to see and hear.

A long recording is cut to the seconds around the moment at which the model fails.
"""

import io
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import soundfile

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.reports import markup, plots
from starreach.reports.cells import as_counted
from starreach.reports.figures import panels
from starreach.reports.names import finding, grade, moves_weights, refuted_at
from starreach.reports.tables import Table
from starreach.results.folder import EXCERPT_SECONDS, SECONDS_BEFORE, clean_failure, load_array
from starreach.results.rows import Row
from starreach.results.steps import STEP_LETTERS

#: The rows of one list. The details of a page have the rest.
_MOST_LISTED = 20
#: The samples of a player, of all channels together: 5 s at 48 kHz, or 640 kB on a page.
_MOST_SOUND = 240_000


def failures(report: Any, most_shown: int) -> str:
    """Return the HTML of a report's failures and open queries, or "" if it has none.

    Args:
        report: A `Report`, or `Radii`.
        most_shown: How many counterexamples are drawn and played.
    """
    rows = list(map(as_counted, report.rows))
    refuted = [row for row in rows if row.verdict == "falsified"]
    # A sample is wrong without noise on every line of the table, and is listed once.
    wrong = list({row.sample: row for row in rows if row.verdict == "misclassified"}.values())
    open_ = [row for row in rows if row.verdict in ("unknown", "error") and isinstance(row, Row)]
    parts = list(
        islice(filter(None, (failure_without_noise(report, row) for row in wrong)), most_shown)
    )
    shown = examples(report, max(most_shown - len(parts), 1))
    parts += [counterexample(report, row) for row in shown]
    if any(row not in shown for row in refuted):
        lines = [[row.name, _heading(report, row), _in_brief(row)] for row in refuted]
        parts.append(listed("Refuted", ["sample", "perturbation", "counterexample"], lines))
    lines = [[row.name, _clean_answer(report, row)] for row in wrong]
    parts.append(listed("Wrong without noise", ["sample", "answer"], lines))
    lines = [
        [row.name, _span(start, end), _heading(report, row) if why == "falsified" else "none"]
        for row in rows
        for start, end, why in (row.failures() if isinstance(row, Row) else ())
    ]
    lines = list(map(list, dict.fromkeys(map(tuple, lines))))
    parts.append(listed("Moments of failure", ["sample", "time", "perturbation"], lines))
    lines = [[row.name, _heading(report, row), _known(row)] for row in open_]
    parts.append(listed("Open", ["sample", "perturbation", "what is known"], lines))
    return "".join(parts)


def examples(report: Any, most: int) -> list[Any]:
    """Choose the rows to show: each perturbation's mildest, and then those of other samples."""
    chosen = list(report.mildest())
    for row in sorted(report.rows, key=refuted_at):
        if len(chosen) >= most:
            break
        if all(row.sample != each.sample for each in chosen) and report.has_counterexample(row):
            chosen.append(row)
    return chosen[:most]


def listed(heading: str, header: list[str], lines: Sequence[list[str]]) -> str:
    """Return the first lines of a list under a heading that counts them all, or "" for none."""
    if not lines:
        return ""
    cut = f", of which the first {_MOST_LISTED} are here" * (len(lines) > _MOST_LISTED)
    table = Table(header, list(lines[:_MOST_LISTED]), labels=len(header))
    return markup.element("h4", f"{heading}: {len(lines)}{cut}") + markup.table(table)


def clock_time(seconds: float) -> str:
    """Write a time as an audio player shows it.

    Example:
        >>> clock_time(0.768), clock_time(75), clock_time(3599.999)
        ('0.77 s', '1:15.00', '1:00:00.00')
    """
    minutes, seconds = divmod(round(seconds, 2), 60)
    hours, minutes = divmod(int(minutes), 60)
    if hours:
        return f"{hours}:{minutes:02}:{seconds:05.2f}"
    return f"{minutes}:{seconds:05.2f}" if minutes else f"{seconds:.2f} s"


def _span(start: float, end: float) -> str:
    return " to ".join(dict.fromkeys(map(clock_time, (start, end))))


def _heading(report: Any, row: Any) -> str:
    return str(report.names.heading(row.perturbation, row.options, refuted_at(row)))


def _in_brief(row: Any) -> str:
    """Word a counterexample with only its first few parameters."""
    return finding(replace(row, parameters=textwrap.shorten(row.parameters, 70, placeholder=" …")))


def _clean_answer(report: Any, row: Any) -> str:
    """Say what the model does with a sample that it gets wrong without noise."""
    if steps := getattr(row, "steps", ""):
        count = steps.count(STEP_LETTERS["misclassified"])
        return f"wrong at {count} of {len(steps)} steps"
    classes = report.manifest.get("classes") or []
    if row.class_name and row.predicted in range(len(classes)):
        return f"{classes[row.predicted]}, where the label is {row.class_name}"
    return str(row.note or "it breaks the goal")


def _known(row: Row) -> str:
    """Say how far an open query came. None of it counts as a proof."""

    def parts() -> Iterator[str]:
        if row.verdict == "error":
            yield "it ended in an error"
        if row.steps:
            yield f"{row.steps_verified} of {len(row.steps)} steps are proved"
        if words := grade(row):
            yield words
        if row.note:
            yield row.note

    return "; ".join(parts()) or f"not decided in {row.timeout:g} s"


def counterexample(report: Any, row: Any) -> str:
    """Return the HTML of one counterexample: what happens, its picture, and any sound."""
    what = finding(row) or "the answer changes"
    stored = f"stored as {row.counterexample}" * bool(row.counterexample)
    try:
        if moves_weights(row):
            raise InputError("The changed weights are stored beside the input, under its name.")
        found, original, _ = report.along_time(row)
    except InputError as error:
        body = markup.element("p", error)
    else:
        if rate := report.manifest.get("sample_rate"):
            body = _sound(found, original, rate, _moment(report, row), row.excerpt_start or 0)
        else:
            body = markup.image(plots.counterexample(found, original, None, ""), what)
    return _card(
        row, what, "; ".join(filter(None, [_heading(report, row), row.note, stored])), body
    )


def failure_without_noise(report: Any, row: Any) -> str:
    """Return the HTML of a recording's first failure without noise, if its folder keeps that."""
    rate = report.manifest.get("sample_rate")
    if report.folder is None or (failure := clean_failure(row, rate)) is None:
        return ""
    try:
        clip = load_array(report.folder, failure.path)
    except InputError:
        return ""
    what = f"the model fails at {clock_time(failure.moment)}, with no disturbance"
    body = _sound(None, clip, rate, failure.moment, failure.start)
    return _card(row, what, f"stored as {failure.path}", body)


def _card(row: Any, what: str, small_print: str, body: str) -> str:
    name = markup.element("strong", f"Sample {row.name}" if row.name.isdigit() else row.name)
    words = f"{name}: {markup.text(what)}<br>{markup.element('small', small_print)}"
    return f'<div class="failure"><p>{words}</p>{body}</div>'


def _moment(report: Any, row: Any) -> float | None:
    """Return the second at which a counterexample first fails, if the model answers over time."""
    if isinstance(row, Row) and row.moment is not None:
        return row.moment
    step, times = re.search(r" at step (\d+)", row.becomes), report.manifest.get("step_seconds")
    return times[0] + times[1] * int(step[1]) if step and times else None


def _sound(
    found: Array | None, original: Array, rate: int, moment: float | None, start: int
) -> str:
    """Draw and play an excerpt of a clean clip and of its counterexample.

    Args:
        found: The counterexample, as [samples, channel], or None if the clean clip itself fails.
        original: The clean clip, likewise.
        rate: Their sample rate.
        moment: The second at which the model fails. If it is not known, the excerpt lies around
            the largest change.
        start: The sample of the recording at which the two arrays start.
    """
    length = min(round(EXCERPT_SECONDS * rate), _MOST_SOUND // original.shape[1], len(original))
    clips = [original] if found is None else [original, found]
    change = np.abs(clips[-1] - original).max(axis=1)
    at = change.argmax() if moment is None else moment * rate - start
    first = int(np.clip(at - length * SECONDS_BEFORE / EXCERPT_SECONDS, 0, len(original) - length))
    clips = [clip[first : first + length].astype(float) for clip in clips]
    # One scale for both players keeps their levels comparable.
    peak = max(1.0, *(np.abs(clip).max() for clip in clips))
    players = [_player(clip / peak, rate) for clip in clips] + [""] * (found is not None)
    figures, axes = zip(*(panels(height=2.3) for _ in players), strict=True)
    disturbed, begins = None if found is None else clips[1], (start + first) / rate
    image = plots.draw_spectrograms([ax for (ax,) in axes], disturbed, clips[0], rate, begins)
    low, high = image.get_clim()
    note = f"Colours run from {low:.0f} to {high:.0f} dB of full scale."
    if moment is not None:
        note = f"The dashed line marks the failure, at {moment:.2f} s. {note}"
    parts = []
    for figure, (ax,), below in zip(figures, axes, players, strict=True):
        figure.set_figwidth(3.2)
        if moment is not None:
            ax.axvline(moment, color="white", linestyle="--", linewidth=1.2)
        parts.append(markup.image(figure, f"Spectrogram: {ax.get_title()}", below))
    return f'<div class="panels">{"".join(parts)}</div>{markup.element("small", note)}'


def _player(clip: Array, rate: int) -> str:
    soundfile.write(wav := io.BytesIO(), clip, rate, "PCM_16", format="WAV")
    return f'<audio controls src="{markup.embedded("audio/wav", wav.getvalue())}"></audio>'

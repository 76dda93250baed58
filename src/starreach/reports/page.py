"""Writes a report as one HTML page that needs no other file, no script and no network."""

import base64
import html
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from matplotlib.figure import Figure

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.base.files import head
from starreach.base.text import one_line
from starreach.reports.cells import as_counted, is_implied
from starreach.reports.figures import rendered
from starreach.reports.names import Names, finding
from starreach.reports.tables import Table
from starreach.results.rows import Row

_MOST_ROWS = 2000
_MOST_COUNTEREXAMPLES = 6
#: The samples of a player, of all channels together: 10 s at 16 kHz, or 430 kB on a page.
_MOST_SOUND = 160_000
#: How every page begins, by which `is_page` knows one, together with the rule under its headings.
_START = (
    '<!doctype html>\n<html lang="en">\n<head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1"><title>'
)
_MARK = "h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 2px solid #0072b2; }"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; overflow-wrap: anywhere; }
table { border-collapse: collapse; display: block; overflow-x: auto; font-size: 14px;
        font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #dde3ea; vertical-align: top; }
td[style$="right"] { white-space: nowrap; }
th { background: #eef3f8; }
img { max-width: 100%; margin-top: 1rem; }
.players { display: flex; flex-wrap: wrap; gap: .5rem 2rem; margin-bottom: 1.5rem; }
figure { margin: 0; }
summary { cursor: pointer; margin: .6rem 0; color: #0072b2; }
"""
_VERDICTS = (
    "A sample is <em>verified</em> if it is proved right for the whole set of perturbations, "
    "<em>falsified</em> if one of them was run and gave a wrong answer, <em>unknown</em> if "
    "neither was found in time, and <em>misclassified</em> if it is wrong without noise."
)
_ROWS = (
    "margin_lower is a proved lower bound on how far the output stays from a wrong answer, and is "
    "above 0 for a verified sample. stage is the method that decided it."
)


def page(report: Any) -> str:
    """Return the page of a `Report` or of `Radii`."""
    title = _text(str(report.manifest.get("title")))
    body = "\n".join([f"<h1>{title}</h1>", *_sections(report)])
    style = f"<style>{_STYLE}{_MARK}</style>"
    return f"{_START}{title}</title>{style}</head>\n<body>\n{body}\n</body></html>\n"


def is_page(path: Path) -> bool:
    """Tell whether a file is a page that `page` made."""
    start = head(path, 1 << 16)
    return start.startswith(_START.encode()) and _MARK.encode() in start


def _sections(report: Any) -> Iterator[str]:
    yield "<h2>The claim</h2>" + _list(report.claim.sentences())
    yield "<h3>Not covered</h3>" + _list(report.claim.not_covered())
    yield "<h2>Results</h2>" + report.table().to_html()
    yield f"<p>{_text(' '.join(report.legend))} {_VERDICTS if report.kind is Row else ''}</p>"
    yield _list([*report.manifest.get("remarks", []), *report.notes])
    if report.rows:
        picture = _image(report.plot_pr(), "percentage robustness against epsilon")
        yield f"<h2>Robustness</h2>{picture}"
    if report.rows and report.kind is Row:
        if any(row.label is not None for row in report.rows):
            yield _folded("Percentage robustness of each class", report.table(by_class=True))
        if any(row.steps for row in report.rows):
            yield "<h2>Steps</h2>" + _image(report.plot_steps(), "each step's verdict over time")
        yield "<h2>Runtime</h2>" + _image(report.plot_runtime(), "total runtime against epsilon")
    if pictures := list(_counterexamples(report)):
        yield "<h2>Counterexamples</h2>"
        yield from pictures
    yield "<h2>Samples</h2>" + (f"<p>{_ROWS}</p>" if report.kind is Row else "")
    counted = list(map(as_counted, report.rows))
    for verdict in report.kind.verdicts:
        if rows := [row for row in counted if row.verdict == verdict]:
            cut = f" (the first {_MOST_ROWS} are listed)" if len(rows) > _MOST_ROWS else ""
            yield _folded(
                f"{verdict}: {len(rows)} rows{cut}", _row_table(rows[:_MOST_ROWS], report.names)
            )
    facts = [
        ["starreach", str(report.manifest.get("starreach"))],
        ["SHA-256 of the data", str(report.claim.data_sha256)],
        ["digest of the model, with all that is around it", str(report.claim.model_digest)],
        *([name, _fact(value)] for name, value in report.claim.settings.items()),
    ]
    yield "<h2>The run</h2>" + Table(["field", "value"], facts, labels=2).to_html()


def _counterexamples(report: Any) -> Iterator[str]:
    for row in report.mildest()[:_MOST_COUNTEREXAMPLES]:
        try:
            yield _counterexample(report, row)
        except InputError as error:
            yield f"<p>{_text(str(error))}</p>"


def _counterexample(report: Any, row: Any) -> str:
    found, original, heading = report.along_time(row)
    if not (rate := report.manifest.get("sample_rate")):
        return _image(report.plot_counterexample(row), heading)
    clips = {"clean": original, "disturbed": found}
    return _image(report.plot_spectrograms(row), heading) + _players(clips, rate)


def _players(clips: dict[str, Array], rate: int) -> str:
    """Return HTML that plays each [samples, channel] clip. One scale keeps levels comparable."""
    peak = max(1.0, *(float(np.abs(clip).max()) for clip in clips.values()))
    parts = []
    for name, clip in clips.items():
        kept, wav = clip[: _MOST_SOUND // clip.shape[1]], io.BytesIO()
        soundfile.write(wav, kept.astype(float) / peak, rate, "PCM_16", format="WAV")
        cut = f" (the first {len(kept) / rate:.3g} s)" if len(kept) < len(clip) else ""
        source = f"data:audio/wav;base64,{base64.b64encode(wav.getvalue()).decode()}"
        parts.append(
            f'<figure><figcaption>{name}{cut}</figcaption><audio controls src="{source}"></audio>'
            "</figure>"
        )
    return f'<div class="players">{"".join(parts)}</div>'


def _row_table(rows: list[Any], names: Names) -> Table:
    def radii(row: Any) -> dict[str, str]:
        if isinstance(row, Row):
            return {"eps": names.size(row.perturbation, row.eps)}
        proved, refuted = names.radii(row.perturbation, row.proved, row.refuted)
        return {"proved": proved, "refuted": refuted}

    def column(row: Any, name: str) -> str:
        if name == "seconds" and not row.seconds:
            return "implied" if isinstance(row, Row) and is_implied(row) else ""
        return _fact(getattr(row, name))

    others = [name for name in ("margin_lower", "stage", "seconds") if hasattr(rows[0], name)]
    if any(row.note for row in rows):
        others.append("note")
    found = any(map(finding, rows))
    lines = [
        [row.name, row.class_name, names.title(row.perturbation, row.options)]
        + ([finding(row)] if found else [])
        + [str(row.sample), *radii(row).values()]
        + [column(row, name) for name in others]
        for row in rows
    ]
    labels = ["name", "class", "perturbation", *(["counterexample"] if found else [])]
    return Table([*labels, "sample", *radii(rows[0]), *others], lines, labels=len(labels))


def _fact(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "none" if value is None else str(value)


def _text(text: str) -> str:
    return html.escape(one_line(text))


def _list(lines: Iterable[object]) -> str:
    return f"<ul>{''.join(f'<li>{_text(str(line))}</li>' for line in lines)}</ul>"


def _folded(summary: str, table: Table) -> str:
    return f"<details><summary>{_text(summary)}</summary>{table.to_html()}</details>"


def _image(figure: Figure, description: str) -> str:
    data = base64.b64encode(rendered(figure)).decode()
    return f'<div><img alt="{_text(description)}" src="data:image/png;base64,{data}"></div>'

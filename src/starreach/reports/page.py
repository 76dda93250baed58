"""A report as one HTML page that needs no other file, no script and no network."""

import base64
import html
from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from starreach.base.errors import InputError
from starreach.perturbations import KINDS
from starreach.reports.figures import png
from starreach.reports.names import Names, finding
from starreach.reports.sound import players
from starreach.reports.tables import Table
from starreach.results.rows import Row, one_line

_MOST_ROWS = 2000
_MOST_COUNTEREXAMPLES = 6
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; overflow-wrap: anywhere; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 2px solid #0072b2; }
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
_PR = (
    "Of the samples that are right without noise, percentage robustness (PR) is the share that "
    "stay right under every perturbation of size ε. The true PR lies between the share that is "
    "proved and the share that no counterexample refutes. Certified accuracy is the share of "
    "all the samples that are proved."
)
_VERDICTS = (
    "A sample is <em>verified</em> if it is proved right for the whole set of perturbations, "
    "<em>falsified</em> if one of them was run and gave a wrong answer, <em>unknown</em> if "
    "neither was found in time, and <em>misclassified</em> if it is wrong without noise."
)
_ROWS = (
    "margin_lower is a proved lower bound on how far the output stays from a wrong answer, and is "
    "above 0 for a verified sample. stage is the method that decided it."
)
_RADII = (
    "Each sample is proved robust up to one ε, and has a counterexample at a larger one. Its true "
    "radius lies between the two, and is called tight where they agree within the precision."
)


def page(report: Any) -> str:
    """The page of a `Report` or of `Radii`."""
    heading = _text(str(report.manifest.get("title")))
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{heading}</title><style>{_STYLE}</style>"
    )
    body = "\n".join([f"<h1>{heading}</h1>", *_sections(report)])
    return (
        f'<!doctype html>\n<html lang="en">\n<head>{head}</head>\n<body>\n{body}\n</body></html>\n'
    )


def _sections(report: Any) -> Iterator[str]:
    yield _question(report)
    yield f"<p>{_PR if report.kind is Row else f'{_RADII} {_PR}'}</p>"
    yield report.table().to_html()
    if report.kind is Row:
        yield f"<p>{_VERDICTS}</p>"
    remarks = [*report.manifest.get("remarks", []), *report.notes]
    yield f"<ul>{''.join(f'<li>{_text(line)}</li>' for line in remarks)}</ul>"
    if report.rows:
        yield "<h2>Robustness</h2>" + _image(report.plot_pr(), "PR against epsilon")
    if report.rows and report.kind is Row:
        if any(row.label is not None for row in report.rows):
            yield _folded("PR of each class", report.table(by_class=True))
        if any(row.steps for row in report.rows):
            yield "<h2>Steps</h2>" + _image(report.plot_steps(), "each step's verdict over time")
        yield "<h2>Runtime</h2>" + _image(report.plot_runtime(), "total runtime against epsilon")
    if pictures := list(_counterexamples(report)):
        yield "<h2>Counterexamples</h2>"
        yield from pictures
    yield "<h2>Samples</h2>" + (f"<p>{_ROWS}</p>" if report.kind is Row else "")
    for verdict in report.kind.verdicts:
        if rows := [row for row in report.rows if row.verdict == verdict]:
            cut = f" (the first {_MOST_ROWS} are listed)" if len(rows) > _MOST_ROWS else ""
            yield _folded(
                f"{verdict}: {len(rows)} rows{cut}", _row_table(rows[:_MOST_ROWS], report.names)
            )
    facts = [
        [key, _fact(value)]
        for key, value in report.manifest.items()
        if value is not None and key not in ("remarks", "title", "perturbations")
    ]
    yield "<h2>The run</h2>" + Table(["field", "value"], facts, labels=2).to_html()


def _question(report: Any) -> str:
    """The goal, and the definition of each built-in perturbation."""
    goal = _text(str(report.manifest.get("goal")))
    used = {part for row in report.rows for part in row.perturbation.split("+")}
    names, items = report.names, ""
    for name, kind in KINDS.items():
        # A user's kind may have taken the name.
        if name in used and names[name].stored() == kind.description.stored():
            definition = " ".join((kind.__doc__ or "").split("\n\n")[0].replace("`", "").split())
            items += f"<li>{_text(names.title(name))}: {_text(definition)}</li>"
    asked = f"<p>The goal is that {goal}, when a sample x is perturbed by up to ε.</p>"
    return asked + (f"<ul>{items}</ul>" if items else "")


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
    return _image(report.plot_spectrograms(row), heading) + players(clips, rate)


def _row_table(rows: list[Any], names: Names) -> Table:
    def radii(row: Any) -> dict[str, str]:
        if isinstance(row, Row):
            return {"eps": names[row.perturbation].text(row.eps)}
        proved, refuted = names.radii(row.perturbation, row.proved, row.refuted)
        return {"proved": proved, "refuted": refuted}

    others = [name for name in ("margin_lower", "stage", "seconds") if hasattr(rows[0], name)]
    if any(row.note for row in rows):
        others.append("note")
    found = any(map(finding, rows))
    lines = [
        [row.name, row.class_name, names.title(row.perturbation, row.options)]
        + ([finding(row)] if found else [])
        + [str(row.sample), *radii(row).values()]
        + [_fact(getattr(row, name)) for name in others]
        for row in rows
    ]
    labels = ["name", "class", "perturbation", *(["counterexample"] if found else [])]
    return Table([*labels, "sample", *radii(rows[0]), *others], lines, labels=len(labels))


def _fact(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_fact(each)}" for name, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:.4g}" if isinstance(value, float) else "none" if value is None else str(value)


def _text(text: str) -> str:
    return html.escape(one_line(text))


def _folded(summary: str, table: Table) -> str:
    return f"<details><summary>{_text(summary)}</summary>{table.to_html()}</details>"


def _image(figure: Figure, description: str) -> str:
    data = base64.b64encode(png(figure)).decode()
    return f'<div><img alt="{_text(description)}" src="data:image/png;base64,{data}"></div>'

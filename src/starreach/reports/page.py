"""The HTML pages: that of a sign-off, of one results folder, and of a comparison.

All three are written for a reviewer, in one order: the outcomes, the claim and what it does not
cover, the failures, and then the details. A results folder is shown as a single requirement that
has no name and no floor.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from starreach import __version__
from starreach.claims.claim import Claim
from starreach.reports import markup
from starreach.reports.cells import PRCell, as_counted, is_implied, line_key, percent_text
from starreach.reports.failures import (
    clock_time,
    counterexample,
    failure_without_noise,
    failures,
    listed,
)
from starreach.reports.markup import bullets, element, folded
from starreach.reports.names import Names, finding, probability_cells
from starreach.reports.requirements import FAILED, MET, UNDECIDED, Gate, Requirement, counts, tally
from starreach.reports.tables import Table
from starreach.results.rows import ProbabilityRow, Row
from starreach.results.steps import wakes_an_hour

_MOST_ROWS = 2000
#: The counterexamples that are drawn and played, for one requirement and for a page. Each
#: requirement that has any gets at least one.
_MOST_SHOWN, _MOST_SHOWN_IN_ALL = 4, 12
#: The fields of a claim that say what is asked of the model. The others say under what conditions.
_ASKED = ("sets", "goal", "threshold")
#: The fields that a page shows in another form than their sentences.
_SHOWN_APART = ("model_sha256", "samples", "front_end")
_SHARE_NAMES = {"pr": "Percentage robustness", "accuracy": "Certified accuracy"}
_BANNERS = {
    MET: "Every requirement is met",
    FAILED: "The sign-off has failed",
    UNDECIDED: "The sign-off is undecided",
}
_VERDICTS = (
    "A sample is proved if the goal holds for every disturbance in the stated range, and refuted "
    "if one of them was run on the model and broke it. An open query has neither answer, and "
    "counts as not proved."
)
_DEFINITIONS = {
    "accuracy": "Certified accuracy is the proved share of all samples.",
    "pr": "Percentage robustness leaves out the samples that the model gets wrong anyway.",
}
_OUTCOMES = (
    "A requirement is met if enough samples are proved, and has failed if too few would be even "
    "with every open query proved. Otherwise it is undecided."
)
_ROWS = (
    "margin_lower is a proved lower bound on how far the output stays from a wrong answer, and is "
    "above 0 for a verified sample. stage is the method that decided it."
)


def signoff_page(signoff: Any) -> str:
    """Return the page of a `SignOff`."""
    parts, plan = signoff.requirements, signoff.plan
    banner = f"{_BANNERS[signoff.outcome]} ({signoff.summary})."
    # Where PR counts every sample, its usual definition would mislead.
    used = {g.share for part in parts for g in part.gates if g.share != "pr" or not g.counts_all}
    run = [("Plan", plan["name"]), ("SHA-256 of the plan", plan["sha256"])]
    run += [("Date", _date(signoff.date)), ("starreach", signoff.version)]
    sections = {
        "Requirements": _outcomes(parts) + _terms(used, _OUTCOMES),
        "The claim": _claim(parts, run),
        "Failures": _failures(parts),
        "Details": _details(parts)
        + folded(f"The plan, {plan['name']}", markup.listing(plan["text"])),
        "Signature": _signature(parts, ("SHA-256 of the plan", plan["sha256"])),
    }
    opening = element("p", f"{plan['name']}, run on {_date(signoff.date)}", "quiet")
    opening += element("p", banner, f"banner {signoff.outcome}")
    return markup.document(signoff.title, opening, sections)


def report_page(report: Any) -> str:
    """Return the page of a `Report`, of `Radii` or of `Probabilities`."""
    parts = [Requirement("", report)]
    if report.kind is Row:
        results = _lines(parts[0]) + _terms(_DEFINITIONS if report.claim.has_accuracy else ["pr"])
    else:
        results = markup.table(report.table()) + element("p", " ".join(report.legend), "quiet")
    run = [("This page", _written_now()), ("starreach", report.manifest.get("starreach"))]
    sections = {
        "Results": results,
        "The claim": _claim(parts, run),
        "Failures": _failures(parts),
        "Details": _details(parts),
        "Signature": _signature(parts),
    }
    return markup.document(str(report.manifest.get("title")), "", sections)


def comparison_page(changes: Any) -> str:
    """Return the page of `Changes`, which are those between two sign-offs or results folders."""
    sides = {"Before": changes.before, "After": changes.after}
    before = [each.before for each in changes.requirements if each.before]
    after = [each.after for each in changes.requirements if each.after]
    outcomes, lost, details = [], [], []
    for each in changes.requirements:
        badges = " → ".join(
            _badge(side.outcome) if side else "not in the plan"
            for side in (each.before, each.after)
        )
        heading = f"<h3>{element('span', each.name)}<span>{badges}</span></h3>" * bool(each.name)
        body = element("p", f"Proofs: {each.summary}.") * bool(each.name)
        title = element("h3", each.name) * bool(each.name)
        if (comparison := each.comparison) is not None:
            body += markup.table(comparison.table())
            lost.append(_under(title, _lost(comparison)))
            gained = _changed("Gained", comparison, comparison.gained)
            details.append(_under(title, bullets(comparison.notes()) + gained))
        outcomes.append(f'<div class="requirement">{heading}{body}</div>')
    run: list[tuple[str, object]] = [(side, str(folder)) for side, folder in sides.items()]
    run += [*_hashes(before, "model", " before"), *_hashes(after, "model", " after")]
    run += [*_hashes(after, "data"), ("This page", _written_now())]
    compared = (each.comparison for each in changes.requirements if each.after)
    differences = bullets(_merged(each.differences() if each else [] for each in compared))
    claim = markup.facts(run) + _under("<h3>Where the claims differ</h3>", differences)
    sections = {
        "Changes": "".join(outcomes) + _terms(()),
        "The claim": claim + "<h3>What is claimed after the change</h3>" + _sentences(after),
        "Lost proofs": "".join(lost) or element("p", "No sample that both runs have lost a proof."),
        "Details": "".join(details) + _front_ends(after),
        "Signature": _signature(after),
    }
    outcome = FAILED if changes.has_loss else MET
    banner = element("p", f"Proofs: {changes.summary}.", f"banner {outcome}")
    title = f"{changes.after.resolve().name} compared with {changes.before.resolve().name}"
    return markup.document(title, banner, sections)


def _lost(comparison: Any) -> str:
    """Show how the later run fails where the earlier had a proof, and list all lost proofs."""
    after, rows = comparison.after, [pair.after for pair in comparison.lost]
    cards = (
        failure_without_noise(after, row)
        or (counterexample(after, row) if after.has_counterexample(row) else "")
        for row in rows
    )
    shown = dict.fromkeys(islice(filter(None, cards), _MOST_SHOWN))
    return "".join(shown) + _changed("Lost", comparison, comparison.lost)


def _changed(heading: str, comparison: Any, pairs: list[Any]) -> str:
    """List the samples whose verdicts changed, in fewer columns than a terminal has."""
    lines = [
        [name, f"{kind} at {size}", f"{before} → {after}", found]
        for kind, size, _, name, _, before, after, found in comparison.listing(pairs).rows
    ]
    return listed(heading, ["sample", "perturbation", "verdict", "counterexample"], lines)


def _terms(shares: Collection[str], *more: str) -> str:
    """Define the verdicts and these shares, for a reader who has not met them."""
    definitions = (text for share, text in _DEFINITIONS.items() if share in shares)
    return element("p", " ".join([_VERDICTS, *definitions, *more]), "quiet")


def _signature(parts: Sequence[Requirement], *more: tuple[str, object]) -> str:
    """Return lines to sign on, under hashes that tie them to this report if they print alone."""
    lines = "".join(element("span", each) for each in ("Reviewer", "Decision", "Date", "Signature"))
    hashes = markup.facts([*_hashes(parts, "model"), *more])
    return f'{hashes}<div class="signature">{lines}</div>'


def _under(heading: str, body: str) -> str:
    """Put HTML under a heading, unless there is none to put."""
    return body and heading + body


def _date(iso: str) -> str:
    return f"{datetime.fromisoformat(iso):%Y-%m-%d at %H:%M} UTC"


def _written_now() -> str:
    return f"written on {_date(datetime.now(UTC).isoformat())} by starreach {__version__}"


def _badge(outcome: str) -> str:
    return element("span", outcome, f"outcome {outcome}")


def _titled(parts: Sequence[Requirement], tag: str = "h3") -> Iterator[tuple[str, Requirement]]:
    """Yield each requirement with its numbered heading. One with no name has none."""
    for number, part in enumerate(parts, 1):
        yield element(tag, f"{number}. {part.name}") * bool(part.name), part


def _outcomes(parts: Sequence[Requirement]) -> str:
    """List the requirements. One that has failures or open queries links to them."""
    items = []
    for number, part in enumerate(parts, 1):
        name = element("span", f"{number}. {part.name}")
        if any(as_counted(row).verdict != "verified" for row in part.report.rows):
            name = f'<a href="#failures-{number}">{name}</a>'
        heading = f"<h3>{name}{_badge(part.outcome)}</h3>"
        items.append(f'<div class="requirement">{heading}{_lines(part)}</div>')
    return "".join(items)


def _lines(part: Requirement) -> str:
    """Show each perturbation and ε of a requirement, with its shares and a bar of its verdicts."""
    report, names, lines = part.report, part.report.names, []
    for cell in report.cells:
        gates = [gate for gate in part.gates if gate.cell.key == cell.key]
        heading = names.heading(*cell.key) + (f", on {part.files['data']}" if part.files else "")
        shares = "<br>".join(map(_share, gates)) or _ungated(cell)
        bar = "".join(
            f'<i class="{word.split()[0]}" style="flex:{count}"></i>'
            for word, count in counts(cell).items()
            if count
        )
        words = "<br>".join(element("small", line) for line in _tallies(report, cell))
        lines.append(
            f'<div class="line"><div>{element("span", heading, "quiet")}<br>{shares}</div>'
            f'<div><div class="bar">{bar}</div>{words}</div></div>'
        )
    warnings = [line for line in report.manifest.get("remarks", []) if line.startswith("warning")]
    lines += [element("p", line, "undecided") for line in [_left_out(report), *warnings] if line]
    return "".join(lines) or element("p", "No query has finished.")


def _left_out(report: Any) -> str:
    """Say so if the rows cover only a part of the data."""
    sizes = Counter(row.key[1:] for row in report.rows).values()
    if (fewest := min(sizes, default=0)) < (report.claim.samples or 0):
        return f"Only {fewest} of the data's {report.claim.samples} samples were run."
    return ""


def _tallies(report: Any, cell: PRCell) -> Iterator[str]:
    yield f"Samples: {tally(cell)}"
    steps = {
        "proved": cell.steps_verified,
        "open": cell.steps_unknown,
        "refuted": cell.steps_falsified,
        "wrong without noise": cell.steps_misclassified,
    }
    if any(steps.values()):
        yield "Steps: " + ", ".join(f"{count:,} {word}" for word, count in steps.items() if count)
    if wakes := wakes_an_hour(rows := [r for r in report.rows if line_key(r) == cell.key]):
        found, possible = (f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}" for rate in wakes)
        heard = clock_time(sum(row.duration or 0 for row in rows))
        bracket = (
            f"{found} found, and up to {possible} not excluded" if found != possible else found
        )
        yield f"False wakes an hour: {bracket}, in {heard} of audio"


def _bracket(name: str, proved: float | None, possible: float) -> str:
    at_most = f", {percent_text(possible)} not refuted" * (possible > (proved or 0))
    return f"{name}: <strong>{percent_text(proved)}</strong> proved{at_most}"


def _share(gate: Gate) -> str:
    bracket = _bracket(_SHARE_NAMES[gate.share], gate.proved, gate.possible)
    return f"{bracket}; {gate.required:g}% required"


def _ungated(cell: PRCell) -> str:
    shares = _bracket(_SHARE_NAMES["pr"], cell.pr, cell.pr_upper)
    if cell.has_accuracy:
        shares += "<br>" + _bracket(_SHARE_NAMES["accuracy"], cell.certified_accuracy, 0)
    return shares


def _claim(parts: Sequence[Requirement], run: Iterable[tuple[str, object]]) -> str:
    """State what is claimed, of which files, and what is not. `run` has further facts to list."""
    versions = sorted({row.version for part in parts for row in part.report.rows})
    pairs = [*_hashes(parts, "model"), *_hashes(parts, "data"), *run]
    if versions != [dict(pairs)["starreach"]] and versions:
        pairs.append(("Queries answered by", f"starreach {', '.join(versions)}"))
    return _sentences(parts) + "<h3>Files and versions</h3>" + markup.facts(pairs)


def _hashes(parts: Sequence[Requirement], what: str, side: str = "") -> list[tuple[str, object]]:
    """List the hash of each "model" or "data" once, under its name if the plan gave one."""
    term = f"SHA-256 of the {what}{' as read' * (what == 'data')}{side}"
    pairs = (
        (
            term + (f", {part.files[what]}" if part.files else ""),
            getattr(part.report.claim, f"{what}_sha256") or "not recorded",
        )
        for part in parts
    )
    return list(dict.fromkeys(pairs))


def _said(claim: Claim, chosen: Callable[[str], bool]) -> list[str]:
    """Return the sentences of those fields of a claim whose names are chosen."""
    fields = {name: value for name, value in claim.to_json().items() if chosen(name)}
    return Claim.from_json(fields).sentences()


def _conditions(claim: Claim) -> list[str]:
    lines = ["Audio reaches the model through the MFCC front end that the details describe."]
    return lines * bool(claim.front_end) + _said(claim, lambda n: n not in _ASKED + _SHOWN_APART)


def _sentences(parts: Sequence[Requirement]) -> str:
    """Word what each requirement asks, and then the conditions and the limits of them all."""
    claims, html = [part.report.claim for part in parts], []
    for (heading, part), claim in zip(_titled(parts, "h4"), claims, strict=True):
        model, data = part.files.get("model", "the model"), part.files.get("data", "the data")
        count = len({row.sample for row in part.report.rows})
        start = f"The claim is about {model}, on {count:,} sample{'s' * (count != 1)} of {data}."
        asked = _said(claim, _ASKED[:1].__contains__) + _said(claim, _ASKED[1:].__contains__)
        html.append(heading + element("p", " ".join([start, *asked])))
    html.append(_under("<h3>Conditions</h3>", bullets(_merged(map(_conditions, claims)))))
    return "".join(
        [*html, "<h3>Not covered</h3>", bullets(_merged(map(Claim.not_covered, claims)))]
    )


def _merged(sentences: Iterable[list[str]]) -> Iterator[str]:
    """Join each requirement's sentences. One that not all of them have gets their numbers."""
    lists = list(sentences)
    for line in dict.fromkeys(line for each in lists for line in each):
        numbers = [str(number) for number, each in enumerate(lists, 1) if line in each]
        which = f" (Requirement{'s' * (len(numbers) > 1)} {', '.join(numbers)})"
        yield line + which * (len(numbers) < len(lists))


def _failures(parts: Sequence[Requirement]) -> str:
    having = sum(bool(part.report.mildest()) for part in parts)
    most = min(_MOST_SHOWN, max(_MOST_SHOWN_IN_ALL // max(having, 1), 1))
    html = [
        f'<div id="failures-{number}">{heading}{body}</div>'
        for number, (heading, part) in enumerate(_titled(parts), 1)
        if (body := failures(part.report, most))
    ]
    return "".join(html) or element("p", "No sample has failed.")


def _details(parts: Sequence[Requirement]) -> str:
    html = [heading + "".join(_details_of(part.report)) for heading, part in _titled(parts)]
    legend = dict.fromkeys(line for part in parts for line in part.report.legend)
    if parts[0].report.kind is Row:
        html.append(element("p", " ".join(legend), "quiet"))
    return "".join(html) + _front_ends(parts)


def _front_ends(parts: Sequence[Requirement]) -> str:
    lines = _merged(_said(part.report.claim, "front_end".__eq__) for part in parts)
    return _under("<h3>The front end</h3>", "".join(element("p", line, "quiet") for line in lines))


def _details_of(report: Any) -> Iterator[str]:
    """Yield a report's table, notes and charts, and fold away its rows and settings."""
    rows, is_verify = list(map(as_counted, report.rows)), report.kind is Row
    if is_verify:
        yield markup.table(report.table())
    yield bullets([*report.manifest.get("remarks", []), *report.notes])
    # A chart needs more than one point on some line.
    sizes = {(row.key[1:3], row.eps if is_verify else row.sample) for row in rows}
    points = Counter(line for line, _ in sizes)
    if max(points.values(), default=0) > 1 and report.kind is not ProbabilityRow:
        yield markup.image(report.plot_pr(), "Percentage robustness against epsilon")
    if is_verify and any(row.steps and row.verdict != "verified" for row in rows):
        yield markup.image(report.plot_steps(), "Each step's verdict over time")
    if is_verify and any(row.label is not None for row in rows):
        yield folded("Each class", markup.table(report.table(by_class=True)))
    lists = [element("p", _ROWS, "quiet")] * is_verify
    for verdict in report.kind.verdicts:
        if some := [row for row in rows if row.verdict == verdict]:
            cut = f", of which the first {_MOST_ROWS} are here" * (len(some) > _MOST_ROWS)
            lists.append(element("h4", f"{verdict}: {len(some)}{cut}"))
            lists.append(markup.table(_row_table(some[:_MOST_ROWS], report.names)))
    yield folded("Each sample", "".join(lists))
    settings = [(name, _fact(value)) for name, value in report.claim.settings.items()]
    settings.append(("digest of the model, with all that is around it", report.claim.model_digest))
    settings += [(key, json.dumps(each["identity"])) for key, each in report.claim.sets.items()]
    settings += [("results folder", report.folder.name)] if report.folder else []
    yield folded("Settings", markup.facts(settings))


def _row_table(rows: list[Any], names: Names) -> Table:
    def radii(row: Any) -> dict[str, str]:
        if isinstance(row, Row):
            return {"eps": names.size(row.perturbation, row.eps)}
        if isinstance(row, ProbabilityRow):
            return {"eps": names.size(row.perturbation, row.eps)} | probability_cells(row)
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

"""Tables 1 to 4 and Figures 4 to 6 of Pal and Johnson, FMAS 2023, as brackets on the true PR."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from starreach.base.arrays import Array
from starreach.datasets import Dataset, case_studies
from starreach.importers import load_model
from starreach.model.base import Model
from starreach.papers.fmas_published import ACCURACY, TABLES
from starreach.papers.write_up import Setting, WriteUp
from starreach.perturbations import MFAI, MFSI, SFAI, SFSI, Perturbation
from starreach.reports.figures import COLOURS, GREY, panels
from starreach.reports.report import Report
from starreach.reports.tables import Table

QUICK, FULL = Setting("quick", 10, 0.25), Setting("full", 1, 0.5)
KINDS = SFSI, SFAI, MFSI, MFAI
FRACTIONS = [kind.name for kind in KINDS]
#: The paper's 50 to 90%, and below them the range in which MFAI changes.
EPSILONS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9)
NETWORKS = {
    "noise_lstm": ("Table 2 and Figure 4: audio noise, LSTM", case_studies.noise),
    "vowels_lstm": ("Table 3 and Figure 5: Japanese Vowels, LSTM", case_studies.vowels),
    "vowels_cnn_lstm": ("Table 4 and Figure 6: Japanese Vowels, CNN-LSTM", case_studies.vowels),
}
_READING = (
    "The true percentage robustness (PR) lies between **proved** and **not refuted**. "
    "**Two corners** is our recomputation, on our networks, of the estimate behind the **paper**'s "
    "figures: it runs only x − εμ and x + εμ, where μ is each feature's mean, and compares the "
    "logits between those two results. It is not a proof, and no verdict uses it. Seconds are "
    "totals over the samples. A proof also settles every smaller ε and a counterexample every "
    "larger one, which then take no time. The paper's seconds are for its whole test set, on its "
    "own machine."
)


def reproduce(page: WriteUp) -> None:
    page.start("The FMAS experiments")
    page.text(_READING)
    tests = {name: source("test") for name, (_, source) in NETWORKS.items()}
    models = {name: load_model(case_studies.model_path(name)) for name in NETWORKS}
    page.text("## Table 1: accuracy on the whole test sets")
    lines = [
        [name, str(len(data)), f"{_accuracy(models[name], data):.2f}", f"{ACCURACY[name]:.2f}"]
        for name, data in tests.items()
    ]
    page.table("accuracy", Table(["network", "samples", "ours (%)", "paper (%)"], lines))
    asked: list[Perturbation] = [kind(eps) for kind in KINDS for eps in EPSILONS]
    for name, (heading, _) in NETWORKS.items():
        data = page.setting.choose(tests[name])
        report = page.run(name, name, data, asked, timeout=page.setting.timeout)
        by_key = {(p.name, p.eps): p for p in asked}
        passed = [
            row
            for row in report.rows
            if row.verdict != "misclassified"
            and two_corners(
                models[name], data.sequences[row.sample], row.label, by_key[row.key[1], row.eps]
            )
        ]
        correct = report.cells[0].correct
        estimate = {
            key: 100 * sum((row.perturbation, row.eps) == key for row in passed) / correct
            for key in by_key
        }
        refuted = sum(row.verdict == "falsified" for row in passed)
        page.text(f"## {heading}")
        page.text(
            f"{correct} of the {len(data)} samples are right without noise. The two-corner "
            f"estimate passes {len(passed)} queries, and {refuted} of those have a counterexample."
        )
        page.figure(name, _figure(report, estimate, name), f"PR and runtime of {name}")
        page.table(name, _table(report, estimate, name))


def two_corners(model: Model, x: Array, label: int | None, perturbation: Perturbation) -> bool:
    """The paper's estimate of robustness for one sample. It is NOT a proof.

    Its scripts step by the signed mean, so a feature with a negative mean goes the other way.
    """
    box, negative = perturbation.box(x), x.mean(axis=0) < 0
    corners = np.where(negative, [box.upper, box.lower], [box.lower, box.upper])
    logits = np.array([_logits(model, corner) for corner in corners])
    own = np.arange(logits.shape[1]) == label
    return bool(logits[:, own].min() > logits[:, ~own].max())


def _logits(model: Model, x: Array) -> Array:
    return np.ravel(model.replay(x[None].astype(model.dtype)))


def _accuracy(model: Model, data: Dataset) -> float:
    answers = np.array([_logits(model, x).argmax() for x in data.sequences])
    return 100 * float(np.mean(answers == data.labels))


def _table(report: Report, estimate: Mapping[tuple[str, float], float], name: str) -> Table:
    lines = []
    for cell in report.cells:
        kind, published = cell.perturbation, TABLES[name].get(cell.eps)
        pr, seconds = ("", "")
        if published:
            pr, seconds = (f"{value:.2f}" for value in published[FRACTIONS.index(kind) :: 4])
        ours = (f"{value:.2f}" for value in (cell.pr, cell.pr_upper, cell.seconds))
        corners = f"{estimate[kind, cell.eps]:.2f}"
        lines.append(
            [
                report.names.title(kind),
                report.names[kind].text(cell.eps),
                *ours,
                corners,
                pr,
                seconds,
            ]
        )
    header = ["perturbation", "eps", "proved (%)", "not refuted (%)", "seconds"]
    return Table([*header, "two corners (%, no proof)", "paper (%)", "paper's seconds"], lines)


def _figure(report: Report, estimate: Mapping[tuple[str, float], float], name: str) -> Figure:
    figure, (ours, theirs, runtime) = panels(1, 3, height=4.2)
    figure.set_figwidth(12)
    report.plot_pr(ours)
    report.plot_runtime(runtime)
    for k, (kind, colour) in enumerate(zip(FRACTIONS, COLOURS, strict=False)):
        theirs.plot(EPSILONS, [estimate[kind, eps] for eps in EPSILONS], ":", color=colour)
        published = [(eps, values[k]) for eps, values in TABLES[name].items()]
        theirs.plot(*np.transpose(published), "x", color=colour, markersize=12 - 2 * k)
    theirs.plot([], [], ":", color=GREY, label="two corners")
    theirs.plot([], [], "x", color=GREY, label="paper")
    theirs.sharex(ours)
    theirs.set(xlabel=ours.get_xlabel(), ylabel="estimated PR (%)", ylim=ours.get_ylim())
    titles = ("Proved, and up to not refuted", "Estimates, which are not proofs", "Runtime")
    for ax, text in zip((ours, theirs, runtime), titles, strict=True):
        ax.set_title(text, fontsize="medium")
        ax.legend().remove()
    entries = [
        a + b
        for a, b in zip(*(ax.get_legend_handles_labels() for ax in (ours, theirs)), strict=True)
    ]
    figure.legend(*entries, loc="outside lower center", ncols=7, frameon=False)
    return figure

"""Tables 1 to 4 and Figures 4 to 6 of the FMAS paper, with proved bounds on the true PR.

The paper is Pal and Johnson, "Formal Verification of Long Short-Term Memory based Audio
Classifiers: A Star based Approach", Formal Methods for Autonomous Systems, 2023.
"""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from starreach.base.arrays import Array
from starreach.datasets import Dataset, case_studies
from starreach.importers import load_model
from starreach.model.base import Model
from starreach.papers.write_up import Setting, WriteUp
from starreach.perturbations import MFAI, MFSI, SFAI, SFSI, Perturbation
from starreach.reports.cells import by_eps
from starreach.reports.comparison import pr_table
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
#: The paper's Table 1, and its Tables 2 to 4.
ACCURACY = {"noise_lstm": 100.0, "vowels_lstm": 93.51, "vowels_cnn_lstm": 96.49}
#: By ε: the PR of SFSI, SFAI, MFSI and MFAI, and then the total seconds of each.
TABLES: dict[str, dict[float, tuple[float, ...]]] = {
    "noise_lstm": {
        0.5: (98, 80.33, 98, 80.33, 0.3071, 0.2626, 0.3018, 0.2625),
        0.6: (96, 71.67, 96, 71.67, 0.3034, 0.2571, 0.3018, 0.2578),
        0.7: (94, 25.67, 94, 25.67, 0.3039, 0.2637, 0.3070, 0.2663),
        0.8: (85.33, 12.33, 85.33, 12.33, 0.3073, 0.2559, 0.3111, 0.2556),
        0.9: (63.33, 8.33, 63.33, 8.33, 0.3060, 0.2504, 0.3093, 0.2537),
    },
    "vowels_lstm": {
        0.5: (100, 68.21, 100, 74.86, 1.1502, 1.0398, 1.0392, 1.0442),
        0.6: (100, 60.40, 100, 50.29, 0.9989, 0.9992, 0.9970, 0.9966),
        0.7: (100, 50.29, 100, 27.17, 0.9981, 0.9968, 0.9965, 0.9952),
        0.8: (100, 43.93, 100, 13.01, 0.9920, 0.9930, 0.9978, 0.9882),
        0.9: (100, 39.02, 100, 8.38, 1.0044, 1.0083, 1.004, 0.9985),
    },
    "vowels_cnn_lstm": {
        0.5: (96.82, 49.13, 97.39, 65.89, 5.5019, 4.2007, 4.2197, 4.1148),
        0.6: (96.82, 40.75, 97.39, 43.64, 4.5148, 3.9238, 3.9123, 3.9200),
        0.7: (96.82, 34.68, 97.10, 18.78, 4.6223, 4.0966, 4.0778, 4.0626),
        0.8: (96.82, 30.63, 97.10, 3.17, 4.5658, 4.0998, 4.0550, 4.0714),
        0.9: (96.82, 26.58, 97.10, 0, 4.5773, 4.0785, 4.0715, 4.0605),
    },
}
_READING = (
    "Where queries stay open, percentage robustness (PR) is a range, from the share that is proved "
    "to the share that is not refuted. "
    "**Two corners** is our recomputation, on our networks, of the estimate behind the **paper**'s "
    "figures: it runs only x − εμ and x + εμ, where μ is each feature's mean, and compares the "
    "logits between those two results. It is not a proof, and no verdict uses it. Seconds are "
    "totals over the samples. A proof also settles every smaller ε and a counterexample every "
    "larger one, which are then **implied** and not run. The paper's seconds are for its whole "
    "test set, on its own machine."
)


def reproduce(page: WriteUp) -> None:
    """Run the four perturbations on the three networks, and add the results to the page."""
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
        page.table(name, pr_table(report))
        page.text("The estimates, and the paper's times:")
        page.table(f"{name}-estimates", _estimates(report, estimate, name))


def two_corners(model: Model, x: Array, label: int | None, perturbation: Perturbation) -> bool:
    """Return the paper's estimate of robustness for one sample, which is not a proof.

    The paper's scripts step by the signed mean, so a feature with a negative mean goes the other
    way.

    Args:
        model: The classifier.
        x: The sample, as [time, feature].
        label: Its class.
        perturbation: Gives the box, of which two corners are run.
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


def _estimates(report: Report, estimate: Mapping[tuple[str, float], float], name: str) -> Table:
    keys = [cell.key for cell in report.cells]

    def published(start: int) -> dict[tuple[str, str, float], str]:
        return {
            (kind, options, eps): f"{TABLES[name][eps][start + FRACTIONS.index(kind)]:.2f}"
            for kind, options, eps in keys
            if eps in TABLES[name]
        }

    corners = {key: f"{estimate[key[0], key[2]]:.2f}" for key in keys}
    blocks = {"two corners (%)": corners, "paper (%)": published(0), "paper (s)": published(4)}
    return by_eps({(heading,): block for heading, block in blocks.items()}, report.names)


def _figure(report: Report, estimate: Mapping[tuple[str, float], float], name: str) -> Figure:
    figure, (ours, theirs, runtime) = panels(1, 3, height=4.2)
    figure.set_figwidth(13)
    report.plot_pr(ours)
    report.plot_runtime(runtime)
    for k, (kind, colour) in enumerate(zip(FRACTIONS, COLOURS, strict=False)):
        theirs.plot(EPSILONS, [estimate[kind, eps] for eps in EPSILONS], ".:", color=colour)
        published = [(eps, values[k]) for eps, values in TABLES[name].items()]
        theirs.plot(*np.transpose(published), "x", color=colour, markersize=12 - 2 * k)
    theirs.plot([], [], ":", color=GREY, label="two corners")
    theirs.plot([], [], "x", color=GREY, label="paper")
    spacing = ours.xaxis.get_transform()  # Sharing an axis copies its ticks, but not its spacing.
    theirs.set_xscale("function", functions=(spacing.transform, spacing.inverted().transform))
    theirs.sharex(ours)
    theirs.set(xlabel=ours.get_xlabel(), ylabel="estimated PR (%)", ylim=ours.get_ylim())
    titles = ("Proved, and up to not refuted", "Estimates, which are not proofs", "Runtime")
    for ax, text in zip((ours, theirs, runtime), titles, strict=True):
        ax.set_title(text, fontsize="medium")
        ax.legend().remove()
    entries = {
        label: handle
        for ax in (ours, theirs, runtime)
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=8, frameon=False)
    return figure

"""The DAC paper's experiments on spoken digits: its Figures 5 and 9, and its Table 2.

The paper is "Certifying Neural Network Audio Classifiers", an anonymous submission. `volumes` has
its Figures 7 and 8.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import InputError
from starreach.datasets import Dataset
from starreach.papers import volumes
from starreach.papers.write_up import Setting, WriteUp
from starreach.perturbations import Decibel, Perturbation
from starreach.reports.figures import BLUE, GREY, ORANGE, panels
from starreach.reports.report import Report
from starreach.reports.tables import Table
from starreach.results.rows import Row
from starreach.studies.sweep import Bisection

QUICK, FULL = Setting("quick", 15, 0.25), Setting("full", 1, 0.25)
LEVELS = (-100, -90, -80, -70, -60, -50, -40)
SHUFFLES, DEPTH_LEVEL = 10, -80
MODELS = {"plain": "fsdd_plain", "defended": "fsdd_defended"}
#: Each curve's name in files, its name on the page, its colour and its options.
METHODS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "interval": ("intervals", GREY, {"method": "interval"}),
    "dac": ("DAC", ORANGE, {"method": "deeppoly", "transformers": "dac", "depth": 3}),
    "deeppoly": ("our deeppoly", BLUE, {"method": "deeppoly"}),
}
#: The paper's Table 2, by depth: provability and seconds a clip. It gives no level.
PUBLISHED_DEPTHS: dict[int | None, tuple[int, float]] = {
    0: (27, 8.33),
    1: (35, 18.95),
    2: (37, 40.83),
    3: (39, 87.92),
    4: (40, 166.19),
    5: (41, 328.92),
}
# A single pass always ends, and one that was cut short would count against its method.
_NO_LIMIT = 600.0


def reproduce(page: WriteUp, test: Dataset, flags: str = "") -> None:
    """Run every method on the plain and the defended model, and add the results to the page.

    Args:
        page: Takes the tables and figures, and says how much to run.
        test: Clips of spoken digits at 8 kHz.
        flags: The command's flags that chose these clips, for the page to quote.
    """
    page.start("The DAC experiments", flags)
    data, asked = page.setting.choose(test), list[Perturbation](map(Decibel, LEVELS))
    # The paper takes 100 of FSDD's 300 test clips; fewer clips keep a like share.
    count = 100 if len(data) >= 200 else max(len(data) // 2, 1)
    reports = {
        (model, method): page.run(
            f"{model}-{method}",
            bundled,
            data,
            asked,
            Bisection,
            timeout=_NO_LIMIT,
            **options,
        )
        for model, bundled in MODELS.items()
        for method, (_, _, options) in METHODS.items()
    }
    chosen = {model: selections(reports[model, "interval"].rows, count) for model in MODELS}
    curves = {key: provability(report.rows, chosen[key[0]]) for key, report in reports.items()}
    ceilings = {}
    for model, bundled in MODELS.items():
        attacked = page.run(f"{model}-auto", bundled, data, asked, timeout=page.setting.timeout)
        ceilings[model] = 100 - provability(attacked.rows, chosen[model], "falsified")
    page.text("## Figures 5 and 9: provability, plain and defended")
    page.text(
        f"Provability is the percentage proved among the first {count} correctly classified of "
        f"{len(data)} clips, after a shuffle. Each figure is the mean ± the standard deviation "
        f"over {SHUFFLES} seeded shuffles. A method's loudest proved level is found for each "
        "clip by bisection, and seconds are the mean of the queries that this takes. "
        "**DAC** is the paper's transformers, at its depth of 3. "
        "**Intervals** include our bound on a band's energy, which the paper's intervals and DAC "
        "lack, so they can beat DAC. **Not refuted** counts the clips for which `auto` found no "
        "counterexample, a ceiling for every verifier. Noise at −90 dB and under is less than "
        "about one step of a 16-bit file."
    )
    page.figure("provability", _figure(curves, ceilings), "Provability against the noise level")
    for model in MODELS:
        own = {METHODS[method][0]: curve for (m, method), curve in curves.items() if m == model}
        right = reports[model, "interval"].cells[0].correct
        page.text(f"### The {model} model: {right} of {len(data)} clips right without noise")
        seconds = [_mean_seconds(reports[model, method]) for method in METHODS]
        page.table(model, _table(own | {"not refuted": ceilings[model]}, seconds))

    first = data.subset(np.sort(chosen["plain"][0]))
    page.text("## Table 2: the depth of back-substitution")
    page.text(
        f"DeepPoly alone, without the zonotope, on the plain model at {DEPTH_LEVEL} dB and the "
        f"{len(first)} clips of the first shuffle. Depth counts time steps, and seconds are for "
        "one clip. The paper's figures are for its own model and machine, at a level that it does "
        "not state."
    )
    page.table("depth", _depths(page, first))
    volumes.reproduce(page, MODELS["plain"], first, Decibel(DEPTH_LEVEL))


def selections(rows: Sequence[Row], count: int) -> Ints:
    """Return the first correctly classified samples of each shuffle, as [shuffle, count]."""
    right = {row.sample: row.verdict != "misclassified" for row in rows}
    if not any(right.values()):
        raise InputError("the bundled model classifies none of the clips; give FSDD's folder")
    orders = (np.random.default_rng(seed).permutation(sorted(right)) for seed in range(SHUFFLES))
    return np.array([[sample for sample in order if right[sample]][:count] for order in orders])


def provability(rows: Sequence[Row], chosen: Ints, verdict: str = "verified") -> Floats:
    """Return the percentage of the chosen samples with this verdict, as [level, shuffle]."""
    good = np.array([(row.eps, row.sample) for row in rows if row.verdict == verdict]).reshape(
        -1, 2
    )
    return np.array(
        [100 * np.isin(chosen, good[good[:, 0] == level, 1]).mean(axis=1) for level in LEVELS]
    )


def _mean_seconds(report: Report) -> str:
    return f"{np.mean([row.seconds for row in report.rows if row.seconds]):.3f}"


def _table(curves: Mapping[str, Floats], seconds: list[str]) -> Table:
    lines = [
        [f"{level} dB", *(f"{c[k].mean():.1f} ± {c[k].std(ddof=1):.1f}" for c in curves.values())]
        for k, level in enumerate(LEVELS)
    ]
    return Table(["noise", *curves], [*lines, ["seconds a query", *seconds, ""]])


def _figure(curves: Mapping[tuple[str, str], Floats], ceilings: Mapping[str, Floats]) -> Figure:
    figure, axes = panels(1, len(MODELS), height=4.2)
    for ax, model in zip(axes, MODELS, strict=True):
        for (method, (label, colour, _)), marker in zip(METHODS.items(), "os^", strict=True):
            curve = curves[model, method]
            mean, spread = curve.mean(axis=1), curve.std(axis=1, ddof=1)
            ax.errorbar(LEVELS, mean, spread, color=colour, marker=marker, capsize=3, label=label)
        ax.plot(LEVELS, ceilings[model].mean(axis=1), "k:", label="not refuted")
        ax.set(xlabel="noise (dB from the peak)", ylabel="provability (%)", ylim=(-3, 103))
        ax.set_title(f"The {model} model", fontsize="medium")
    entries = axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _depths(page: WriteUp, data: Dataset) -> Table:
    lines = []
    for depth in (*PUBLISHED_DEPTHS, None):
        line = ["all" if depth is None else str(depth)]
        for transformers in ("dac", "joint"):
            report = page.run(
                f"depth-{line[0]}-{transformers}",
                MODELS["plain"],
                data,
                [Decibel(DEPTH_LEVEL)],
                method="deeppoly",
                standalone=True,
                transformers=transformers,
                depth=depth,
                timeout=_NO_LIMIT,
                jobs=page.jobs if len(data) > 30 else 1,  # Workers take seconds to start.
            )
            line += [f"{report.cells[0].pr:.0f}", _mean_seconds(report)]
        lines.append(line + list(map(str, PUBLISHED_DEPTHS.get(depth, ("", "")))))
    header = ["DAC (%)", "DAC (s)", "ours (%)", "ours (s)", "paper (%)", "paper (s)"]
    return Table(["depth", *header], lines)

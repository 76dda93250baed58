"""The DAC paper's Appendix E: the volume between a transformer's planes, relative to intervals."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from matplotlib.figure import Figure

from starreach.base.arrays import Floats
from starreach.datasets import Dataset, case_studies
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.importers import load_model
from starreach.ir.lowering import lower
from starreach.ir.nodes import Binary, Unary
from starreach.papers.write_up import WriteUp
from starreach.perturbations import Decibel
from starreach.relaxations import dac, planes
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.planes import LinearRelaxation, box_bounds, image
from starreach.reports.figures import BLUE, GREY, ORANGE, panels
from starreach.reports.tables import Table

Transformer = Callable[[Fn | Fn2, Floats], tuple[LinearRelaxation, LinearRelaxation]]
TRANSFORMERS: dict[str, Transformer] = {"DAC": dac.planes, "ours": planes.planes}
# By name: as integers, members of Fn and Fn2 can be equal.
FUNCTIONS: dict[str, Fn | Fn2] = {
    "σ·tanh": Fn2.GATE_TANH,
    "σ·y": Fn2.GATE,
    "square": Fn.SQUARE,
    "log": Fn.LOG,
}
_BOXES, _CLIPS = 2000, 10


def reproduce(page: WriteUp, model: str, data: Dataset, noise: Decibel) -> None:
    """Measure the volumes on random boxes and on those met in a bundled model under noise."""
    rng = np.random.default_rng(0)
    ends = np.sort(rng.uniform(-2, 2, (2, _BOXES, 2)))
    random = box_bounds(*ends[0].T, *ends[1].T)
    met = _boxes_met(model, data.subset(slice(_CLIPS)), noise)
    boxes = {(name, "random"): random for name in ("σ·tanh", "σ·y")}
    boxes |= {(name, "real"): rng.permutation(met[name])[:_BOXES] for name in FUNCTIONS}
    volumes = {
        key: [relative_volume(t, FUNCTIONS[key[0]], region) for t in TRANSFORMERS.values()]
        for key, region in boxes.items()
    }
    page.text("## Figures 7 and 8: the volume between the planes")
    page.text(
        "The volume between a function's lower and upper plane over a box, where that of intervals "
        "is 1. **Random** boxes have their ends uniform in [−2, 2], as in the paper, which reports "
        "0.37 for two parts σ·tanh and one part σ·y. **Real** boxes are drawn from the ranges "
        f"in the plain model at {noise.eps:g} dB. Both transformers get the same boxes here; in a "
        "proof, ours also cuts the boxes' corners and bounds a band's squares together. Our "
        "planes lean towards each box's extremes, so they do not aim at the least volume. The "
        "paper's lower line for a log is flat on a range under 10⁻⁴ wide. That is most ranges for "
        "samples in [−1, 1], and weakens DAC here more than it would on 16-bit integers."
    )
    page.figure("volumes", _figure(volumes), "Volume between the planes, relative to intervals")
    lines = [
        [*key, str(len(pair[0]))]
        + [f"{statistic(v):.3f}" for statistic in (np.mean, np.median) for v in pair]
        for key, pair in volumes.items()
    ]
    header = [f"{statistic}, {name}" for statistic in ("mean", "median") for name in TRANSFORMERS]
    page.table("volumes", Table(["function", "boxes", "count", *header], lines, labels=2))


def relative_volume(transformer: Transformer, function: Fn | Fn2, region: Floats) -> Floats:
    """Return the volume between a transformer's planes, where that of an interval is 1.

    The mean distance between two planes over a box is their distance at its centre.

    Args:
        transformer: Gives the lower and the upper plane.
        function: The function that they enclose.
        region: The boxes, one a row, as `box_bounds` makes them.

    Returns:
        A ratio for each box on which the function varies by more than rounding.
    """
    below, above = transformer(function, region)
    x, y = region[:, :2].mean(axis=1), region[:, 2:4].mean(axis=1)
    gap = (above.a - below.a) * x + (above.b - below.b) * y + above.high - below.low
    low, high = image(function, region)
    varies = np.isfinite(high - low) & (high - low > 1e-9 * np.maximum(abs(low), abs(high)))
    return np.asarray(gap[varies] / (high - low)[varies])


def _boxes_met(name: str, data: Dataset, noise: Decibel) -> dict[str, Floats]:
    """Collect the pre-activation bounds of each function, from a zonotope pass on each clip."""
    model, found = load_model(case_studies.model_path(name)), defaultdict(list)
    for x in data.sequences:
        box = noise.box(x[None])
        program = lower(model.graph(box.lower.shape, box), bands=False)
        low, high, _ = star_ranges(program, box)
        for op in program.ops:
            for label, function in FUNCTIONS.items():
                if isinstance(op, Unary | Binary) and op.function is function:
                    sides = [end[slots] for slots in np.atleast_2d(op.x) for end in (low, high)]
                    found[label].append(box_bounds(*sides))
    return {label: np.vstack(regions) for label, regions in found.items()}


def _figure(volumes: Mapping[tuple[str, str], list[Floats]]) -> Figure:
    figure, (ax,) = panels()
    figure.set_figwidth(8.5)
    at = np.arange(len(volumes))
    for k, (name, colour) in enumerate(zip(TRANSFORMERS, (ORANGE, BLUE), strict=True)):
        drawn = ax.boxplot(
            [pair[k] for pair in volumes.values()],
            positions=at + 0.36 * k - 0.18,
            widths=0.3,
            showfliers=False,
            patch_artist=True,
            boxprops={"facecolor": colour},
            medianprops={"color": "black"},
        )
        drawn["boxes"][0].set_label(name)
    ax.axhline(1, color=GREY, linestyle=":", label="intervals")
    ax.set_xticks(at, [f"{function}\n{source}" for function, source in volumes])
    ax.set(ylabel="volume relative to intervals", yscale="log")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure

"""The main entry points: `verify`, `radius`, `probability` and `reach`.

The first three prepare a problem and its claim (`claims`), have its queries answered and stored
(`studies`), and return a report (`reports`).
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from starreach.base.errors import InputError
from starreach.base.options import lists_options
from starreach.claims.options import VerifyOptions, split_options
from starreach.engines.settings import Settings
from starreach.importers import load_model
from starreach.perturbations import Perturbation, first_guesses, listed
from starreach.reports.report import Probabilities, Radii, Report
from starreach.results.rows import ProbabilityRow, RadiusRow, Row
from starreach.sets.algebra import StarSet
from starreach.sets.star import Star, StarUnion
from starreach.studies.probabilities import ProbabilitySearch
from starreach.studies.radii import RadiusSearch, check_precision
from starreach.studies.run import run_study
from starreach.studies.study import Study
from starreach.studies.sweep import StepSweep, Sweep


@lists_options(Settings, VerifyOptions)
def verify(
    model: Any,
    data: Any,
    perturbations: Perturbation | Star | Iterable[Perturbation | Star],
    **options: Any,
) -> Report:
    """Give each sample a verdict under each perturbation, and count the percentage robustness.

    A sample is `verified` only if every input in its set is proved to meet the goal, which by
    default is to keep the class.

    Args:
        model: A `Model`, or what `load_model` takes.
        data: A `Dataset`, or what `load_dataset` takes.
        perturbations: One or several, each with its ε.

    Raises:
        InputError: The input cannot be used, or the files leave a choice open. The message names
            the options that settle it.

    Example:
        >>> import starreach as sr
        >>> first_wins = sr.Dense([[1.0, -1.0], [0.0, 0.0]])
        >>> data = sr.Dataset([[3.0, 1.0], [2.0, 1.0]], [0, 0])
        >>> [row.verdict for row in sr.verify(first_wins, data, sr.Linf(0.75)).rows]
        ['verified', 'falsified']
    """
    return swept(Sweep, model, data, perturbations, options)


def swept(
    sweep: type[Sweep], model: Any, data: Any, perturbations: Any, options: dict[str, Any]
) -> Report:
    """Run `verify` with the given task for each sample's values of ε. `papers` has its own."""
    study = Study(model, data, listed(perturbations), *split_options(options), divides=True)
    if study.by_step:
        sweep, study.cases = StepSweep, list(map(StepSweep.opened, study.cases))
    asked = {(p.name, p.options, p.eps): p for p in study.perturbations}
    return Report(*run_study(study, study.claim("verify"), Row, asked, sweep))


@lists_options(Settings, VerifyOptions)
def radius(
    model: Any,
    data: Any,
    perturbations: Perturbation | type[Perturbation] | Iterable[Perturbation | type[Perturbation]],
    *,
    precision: float = 0.01,
    **options: Any,
) -> Radii:
    """Find, for each sample, the largest ε that is proved and the smallest that is refuted.

    Args:
        model: A `Model`, or what `load_model` takes.
        data: A `Dataset`, or what `load_dataset` takes.
        perturbations: One or several. Each one's ε is the first guess, and a class such as `MFAI`
            stands for its usual one.
        precision: A search ends when the two radii are within the ratio 1 + `precision`, or after
            `timeout`.

    Example:
        >>> import starreach as sr
        >>> first_wins = sr.Dense([[1.0, -1.0], [0.0, 0.0]])
        >>> row = sr.radius(first_wins, sr.Dataset([[3.0, 1.0]], [0]), sr.Linf).rows[0]
        >>> 0.99 < row.proved < 1 <= row.refuted < 1.01
        True
    """
    check_precision(precision)
    study = Study(
        model, data, first_guesses(perturbations), *split_options(options), moves_weights=True
    )
    asked = {(p.name, p.options): p for p in study.perturbations}
    search = partial(RadiusSearch, precision=precision)
    return Radii(*run_study(study, study.claim("radius", precision), RadiusRow, asked, search))


@lists_options(Settings, VerifyOptions)
def probability(
    model: Any,
    data: Any,
    perturbations: Perturbation | Star | Iterable[Perturbation | Star],
    *,
    distribution: str = "uniform",
    precision: float = 0.01,
    **options: Any,
) -> Probabilities:
    """Prove, for each sample, bounds on the probability that a random disturbance breaks the goal.

    Each row has the proved `low` and `high`, and an estimate from random draws with its
    Clopper-Pearson interval. Parameters are independent, each in the unit that a counterexample
    shows, and the cases of a set such as a shift are equally likely.

    Args:
        model: A `Model`, or what `load_model` takes.
        data: A `Dataset`, or what `load_dataset` takes.
        perturbations: One or several, each with its ε.
        distribution: "uniform", or "normal", which is cut off at the ends of each range. Those lie
            three deviations from its middle.
        precision: A search ends when the two bounds are within the ratio 1 + `precision`, or after
            `timeout`.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0, 0.0], [0.0, 1.0]]), sr.Dataset([[3.0, 1.0]], [0])
        >>> (row,) = sr.probability(model, data, sr.Directions(2, [[-1.0, 1.0]])).rows
        >>> 0.245 < row.low <= 0.25 <= row.high < 0.255
        True
    """
    check_precision(precision)
    if distribution not in ("uniform", "normal"):
        raise InputError(f"the distribution must be uniform or normal, not {distribution!r}")
    study = Study(model, data, listed(perturbations), *split_options(options))
    asked = {(p.name, p.options, p.eps): p for p in study.perturbations}
    search = partial(ProbabilitySearch, normal=distribution == "normal", precision=precision)
    claim = replace(study.claim("probability", precision), distribution=distribution)
    return Probabilities(*run_study(study, claim, ProbabilityRow, asked, search))


@lists_options(Settings)
def reach(model: Any, star: StarSet, method: str = "auto", **options: Any) -> Star | StarUnion:
    """Compute a set that contains `model(x)` for every x in `star`.

    Args:
        model: A `Model`, or the path of its file.
        star: A `Star` or a `StarUnion`, in the shape of the model's input.
        method: "auto" makes a zonotope pass, and goes on to DeepPoly if its bounds blow up. The
            others are "interval", "star", "deeppoly", "exact-star" and "star-lp", which NNV calls
            "approx-star".

    Returns:
        A `Star` in the output's shape. A union gives a `StarUnion`, and so does "exact-star".

    Example:
        >>> import starreach as sr
        >>> inputs = sr.Star.from_bounds([0, 0], [1, 2])
        >>> low, high = sr.reach(sr.Dense([[1.0, -1.0]]), inputs).bounds()
        >>> low.round(9).tolist(), high.round(9).tolist()
        ([-2.0], [1.0])
    """
    return load_model(model).reach(star, method, **options)

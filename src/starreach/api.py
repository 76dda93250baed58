"""`verify` and `radius`: plan what a folder still lacks, have it done, and keep every result."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from starreach.base.errors import InputError
from starreach.base.options import lists_options
from starreach.claims.options import Options, split_options
from starreach.engines.settings import Settings
from starreach.importers import load_model
from starreach.perturbations import Perturbation
from starreach.perturbations.asking import first_guesses, listed
from starreach.reports.report import Radii, Report
from starreach.results.rows import RadiusRow, Row
from starreach.sets.algebra import StarSet
from starreach.sets.star import Star, StarUnion
from starreach.studies.radii import RadiusSearch
from starreach.studies.run import Key, run_study
from starreach.studies.study import Study
from starreach.studies.sweep import StepSweep, Sweep

_with_options = lists_options(Settings, Options)


@_with_options
def verify(
    model: Any,
    data: Any,
    perturbations: Perturbation | Star | Iterable[Perturbation | Star],
    **options: Any,
) -> Report:
    """Give each sample a verdict under each perturbation, and count the percentage robustness.

    `model` and `data` are what `load_model` and `load_dataset` take or give. `perturbations` is one
    or several, each with its ε. A sample is `verified` only if every input in its set is proved to
    meet the goal, which by default is to keep the class.

    >>> import starreach as sr
    >>> first_wins = sr.Dense([[1.0, -1.0], [0.0, 0.0]])
    >>> data = sr.Dataset([[3.0, 1.0], [2.0, 1.0]], [0, 0])
    >>> [row.verdict for row in sr.verify(first_wins, data, sr.Linf(0.75)).rows]
    ['verified', 'falsified']
    """
    asked = _by_key(perturbations)
    study = Study(model, data, asked.values(), *split_options(options))
    if steps := study.options.every_step:
        study.cases = list(map(StepSweep.opened, study.cases))
    return Report(
        *run_study(study, study.claim("verify"), Row, asked, StepSweep if steps else Sweep)
    )


def swept(
    sweep: type[Sweep], model: Any, data: Any, perturbations: Any, options: dict[str, Any]
) -> Report:
    """`verify`, with another way through each sample's ε."""
    asked = _by_key(perturbations)
    study = Study(model, data, asked.values(), *split_options(options))
    return Report(*run_study(study, study.claim("verify"), Row, asked, sweep))


@_with_options
def radius(
    model: Any,
    data: Any,
    perturbations: Perturbation | type[Perturbation] | Iterable[Perturbation | type[Perturbation]],
    *,
    precision: float = 0.01,
    **options: Any,
) -> Radii:
    """For each sample, the largest ε that is proved and the smallest that is refuted.

    A perturbation's ε is the first guess; a class, such as `MFAI`, will do. A search ends when the
    two radii are within the ratio 1 + `precision`, or after `timeout`.

    >>> import starreach as sr
    >>> first_wins = sr.Dense([[1.0, -1.0], [0.0, 0.0]])
    >>> row = sr.radius(first_wins, sr.Dataset([[3.0, 1.0]], [0]), sr.Linf).rows[0]
    >>> 0.99 < row.proved < 1 <= row.refuted < 1.01
    True
    """
    if not 1e-9 <= precision < math.inf:
        raise InputError(f"the precision must be at least 1e-9, not {precision}")
    guesses = first_guesses(perturbations)
    asked = {(p.name, p.options): p for p in guesses}
    study = Study(model, data, guesses, *split_options(options))
    search = partial(RadiusSearch, precision=precision)
    return Radii(*run_study(study, study.claim("radius", precision), RadiusRow, asked, search))


@lists_options(Settings)
def reach(model: Any, star: StarSet, method: str = "auto", **options: Any) -> Star | StarUnion:
    """Return a set that contains `model(x)` for every x in `star`, in the output's shape.

    `model` is a `Model` or the path of its file, and `star` is a `Star` or a `StarUnion`. A union
    gives a union, and so does "exact-star". The `method` "auto" makes a zonotope pass, and goes on
    to DeepPoly if its bounds blow up. The others are "interval", "star", "deeppoly" and "star-lp",
    which NNV calls "approx-star".

    >>> import starreach as sr
    >>> low, high = sr.reach(sr.Dense([[1.0, -1.0]]), sr.Star.from_bounds([0, 0], [1, 2])).bounds()
    >>> low.round(9).tolist(), high.round(9).tolist()
    ([-2.0], [1.0])
    """
    return load_model(model).reach(star, method, **options)


def _by_key(perturbations: Any) -> dict[Key, Perturbation]:
    return {(p.name, p.options, p.eps): p for p in listed(perturbations)}

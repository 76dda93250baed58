"""`verify` and `radius`: plan what a folder still lacks, have it done, and keep every result."""

import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import joblib

from starreach.base.errors import InputError
from starreach.base.options import lists_options
from starreach.claims.cases import Case
from starreach.claims.options import Options, split_options
from starreach.engines.settings import Settings
from starreach.importers import load_model
from starreach.perturbations import Perturbation
from starreach.perturbations.asking import first_guesses, listed
from starreach.reports.report import Radii, Report
from starreach.results.folder import open_folder
from starreach.results.rows import AnyRow, RadiusRow, Result, Row
from starreach.sets.star import Star, StarUnion
from starreach.studies.radii import RadiusSearch
from starreach.studies.resuming import Key, needs_query, standing_rows
from starreach.studies.steps import StepSweep, with_right_steps_open
from starreach.studies.study import Study
from starreach.studies.sweep import Sweep
from starreach.studies.workers.ahead import compiling_ahead
from starreach.studies.workers.pool import Processes, Task, run_here, run_on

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
        study.cases = list(map(with_right_steps_open, study.cases))
    return Report(*_run(study, "verify", Row, asked, StepSweep if steps else Sweep))


def swept(
    sweep: type[Sweep], model: Any, data: Any, perturbations: Any, options: dict[str, Any]
) -> Report:
    """`verify`, with another way through each sample's ε."""
    asked = _by_key(perturbations)
    study = Study(model, data, asked.values(), *split_options(options))
    return Report(*_run(study, "verify", Row, asked, sweep))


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
    return Radii(
        *_run(study, "radius", RadiusRow, asked, partial(RadiusSearch, precision=precision))
    )


@lists_options(Settings)
def reach(model: Any, star: Star, method: str = "star", **options: Any) -> Star | StarUnion:
    """A set that contains `model(x)` for every x in `star`, in the output's shape.

    `model` is a `Model` or the path of an ONNX file. `method` is "star", "interval", "star-lp",
    "deeppoly" or "exact-star", which gives a `StarUnion`.

    >>> import starreach as sr
    >>> low, high = sr.reach(sr.Dense([[1.0, -1.0]]), sr.Star.from_bounds([0, 0], [1, 2])).bounds()
    >>> low.round(9).tolist(), high.round(9).tolist()
    ([-2.0], [1.0])
    """
    return load_model(model).reach(star, method, **options)


def _by_key(perturbations: Any) -> dict[Key, Perturbation]:
    return {(p.name, p.options, p.eps): p for p in listed(perturbations)}


def _run(
    study: Study,
    command: str,
    kind: type[AnyRow],
    asked: Mapping[Any, Perturbation],
    work: Callable[[Case, list[Perturbation]], Task],
) -> tuple[list[AnyRow], dict[str, Any], Path | None, dict[Key, Result[AnyRow]]]:
    options, manifest = study.options, study.manifest(command)
    path = None if options.out is None else Path(options.out)
    found: dict[Key, Result[AnyRow]] = {}
    with ExitStack() as stack:
        folder = path and stack.enter_context(open_folder(path, kind, manifest))
        rows: dict[Key, AnyRow] = folder.rows if folder else {}
        study.announce()
        keys = _keys(study.cases, asked)
        stored = standing_rows(folder, study.context, study.cases, asked) if folder else {}
        left = {key for key in keys if needs_query(stored.get(key), study.context.settings.timeout)}
        if options.progress and len(left) < len(keys):
            print(f"resuming: {len(keys) - len(left)} of {len(keys)} rows are done", flush=True)
        tick = stack.enter_context(_progress(len(keys), options.progress))
        tick(len(keys) - len(left))
        # Equal lengths together share a graph, and the longest first leaves no worker a late one.
        plans = [
            (case, todo)
            for case in sorted(study.cases, key=lambda case: -case.x.size)
            if (todo := [asked[key[1:]] for key in _keys([case], asked) if key in left])
        ]
        for result in stack.enter_context(closing(_results(study, plans, work))):
            key: Key = result.row.key
            if key in stored:
                result = result._replace(row=result.row.after(stored[key]))
            stored[key] = result.row
            if folder:
                folder.add(result)
            else:
                rows[key] = result.row
                if result.counterexample is not None:
                    found[key] = result
            left.discard(key)
            tick(len(keys) - len(left))
    return [rows[key] for key in keys], manifest, path, found


def _keys(cases: list[Case], asked: Iterable[Key]) -> list[Key]:
    return [(case.sample, *rest) for case in cases for rest in asked]


def _results(
    study: Study,
    plans: list[tuple[Case, list[Perturbation]]],
    work: Callable[[Case, list[Perturbation]], Task],
) -> Generator[Result[Any]]:
    options, context = study.options, study.context
    for case, todo in plans:
        if case.verdict is not None:
            settled = work(case, todo)
            while not settled.done:
                yield from settled.step(context)
    if not (count := sum(case.verdict is None for case, _ in plans)):
        return
    works = (work(case, todo) for case, todo in plans if case.verdict is None)
    if options.scheduler is not None:
        from starreach.studies.workers.cluster import Cluster

        yield from run_on(Cluster(context, options.scheduler), context, works)
        return
    jobs = joblib.cpu_count() if options.jobs == -1 else options.jobs
    # Jobs beyond one a sample go to the methods that can share out a single query.
    lanes = min(jobs, count)
    context = replace(context, settings=replace(context.settings, jobs=jobs // lanes))
    if lanes == 1 and not options.isolate:
        with compiling_ahead(context.settings):
            yield from run_here(context, works)
    else:
        yield from run_on(Processes(context, lanes), context, works)


@contextmanager
def _progress(total: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    if not (wanted and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        "queries",
        *columns,
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)

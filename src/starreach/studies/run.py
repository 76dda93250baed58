"""Runs a study: finds the rows that its folder still lacks, has them done, and keeps each result.

`verify` and `radius` prepare the samples and the claim, and then call `run_study`. Each sample's
queries are one task (a `Sweep` or a `RadiusSearch`), which runs here or in a worker pool.
"""

import sys
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from starreach import __version__
from starreach.base.errors import InputError
from starreach.claims.cases import Case
from starreach.claims.claim import Claim
from starreach.perturbations import Perturbation
from starreach.results.folder import Folder, load_array, open_folder
from starreach.results.manifest import FORMAT
from starreach.results.rows import UNCHECKED, AnyRow, RadiusRow, Result, Row
from starreach.studies.context import Context
from starreach.studies.study import Study
from starreach.studies.workers.pool import ProcessPool, Task, run_here, run_on

Key = tuple[Any, ...]


def run_study(
    study: Study,
    claim: Claim,
    kind: type[AnyRow],
    asked: Mapping[Any, Perturbation],
    make_task: Callable[[Case, list[Perturbation]], Task],
) -> tuple[list[AnyRow], dict[str, Any], Path | None, dict[Key, Result[AnyRow]]]:
    """Give every sample a row for each perturbation.

    Args:
        study: The model, the samples and the options.
        claim: What the rows are about. A folder with another claim is refused.
        kind: The class of the rows.
        asked: The perturbations, by the key of their rows less the sample.
        make_task: Makes the task for one sample and the perturbations that it still lacks.

    Returns:
        The arguments of a report: the rows that were asked for, the manifest, the folder, and the
        counterexamples if there is no folder to hold them.
    """
    options, timeout = study.options, study.context.settings.timeout
    manifest = {"format": FORMAT, "starreach": __version__, "title": options.title}
    manifest |= claim.to_json() | {
        "model_sha256": claim.model_digest,
        "step_seconds": study.step_seconds(),
        "perturbations": {p.name: p.description.stored() for p in asked.values()},
        "remarks": study.remarks + [f"warning: {warning}" for warning in study.warnings],
    }
    path = None if options.out is None else Path(options.out)
    found: dict[Key, Result[AnyRow]] = {}
    with ExitStack() as stack:
        folder = path and stack.enter_context(open_folder(path, kind, manifest))
        study.announce()
        keys = [(case.sample, *rest) for case in study.cases for rest in asked]
        rows = standing_rows(folder, study.context, study.cases, asked) if folder else {}
        left = {key for key in keys if needs_query(rows.get(key), timeout)}
        if options.progress and len(left) < len(keys):
            print(f"resuming: {len(keys) - len(left)} of {len(keys)} rows are done", flush=True)
        tick = stack.enter_context(_progress(len(keys), options.progress))
        tick(len(keys) - len(left))
        # Equal lengths together share a graph, and the longest first leaves no worker a late one.
        plans = [
            (case, todo)
            for case in sorted(study.cases, key=lambda case: -case.x.size)
            if (todo := [p for rest, p in asked.items() if (case.sample, *rest) in left])
        ]
        for result in stack.enter_context(closing(_results(study, plans, make_task))):
            key: Key = result.row.key
            if key in rows:
                result = result._replace(row=result.row.after(rows[key]))
            rows[key] = folder.add(result) if folder else result.row
            if not folder and result.counterexample is not None:
                found[key] = result
            left.discard(key)
            tick(len(keys) - len(left))
    return [rows[key] for key in keys], manifest, path, found


def needs_query(row: Row | RadiusRow | None, timeout: float) -> bool:
    if row is None or row.verdict == "error":
        return True
    return row.is_open and timeout > row.timeout


def standing_rows(
    folder: Folder[AnyRow], context: Context, cases: list[Case], asked: Collection[Key]
) -> dict[Key, AnyRow]:
    """The stored rows that are asked for, less what an unchecked release may have got wrong.

    Its proofs are done again. The rest of a row stands if the model, as read now, bears it out.
    """
    standing: dict[Key, AnyRow] = {}
    rest: Key
    for case, rest in product(cases, asked):
        if (row := folder.rows.get((case.sample, *rest))) is None:
            continue
        if row.version != UNCHECKED:
            standing[row.key] = row
        elif _borne_out(folder, context, case, row):
            # As an error it is asked again, and keeps only a refuted radius.
            standing[row.key] = replace(row.unproved(), verdict="error") if row.has_proof else row
    return standing


def _borne_out(folder: Folder[AnyRow], context: Context, case: Case, row: AnyRow) -> bool:
    if (row.label, row.predicted) != (case.label, case.predicted):
        return False
    if (row.verdict == "misclassified") != (case.verdict == "misclassified"):
        return False
    try:
        x = load_array(folder.path, row.counterexample) if row.counterexample else None
        return x is None or context.violates(case)(x)
    except InputError:
        return False


def _results(
    study: Study,
    plans: list[tuple[Case, list[Perturbation]]],
    make_task: Callable[[Case, list[Perturbation]], Task],
) -> Generator[Result[Any]]:
    """Run each sample's task where the options say, and yield the results as they finish."""
    options, context = study.options, study.context
    for case, todo in plans:
        if case.verdict is not None:  # Its rows need no engine, so no worker is started for them.
            settled = make_task(case, todo)
            while not settled.done:
                yield from settled.step(context)
    if not (count := sum(case.verdict is None for case, _ in plans)):
        return
    tasks = (make_task(case, todo) for case, todo in plans if case.verdict is None)
    if options.scheduler is not None:
        from starreach.studies.workers.cluster import ClusterPool

        yield from run_on(ClusterPool(context, options.scheduler), context, tasks)
        return
    if (jobs := options.jobs) == -1:
        from joblib import cpu_count

        jobs = cpu_count()
    # Jobs beyond one a sample go to the methods that can share out a single query.
    workers = min(jobs, count)
    context = replace(context, settings=replace(context.settings, jobs=jobs // workers))
    if workers == 1 and not options.isolate:
        yield from run_here(context, tasks)
    else:
        yield from run_on(ProcessPool(context, workers), context, tasks)


@contextmanager
def _progress(total: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal, and yield the function that sets how much is done."""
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

"""Runs a study: finds the rows that its folder still lacks, has them done, and keeps each result.

`verify` and `radius` prepare the samples and the claim, and then call `run_study`. Each sample's
queries are one task (a `Sweep` or a `RadiusSearch`), which runs here or in a worker pool. A long
recording has a task for each piece, which `studies.recordings` makes.
"""

import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import product
from math import inf
from pathlib import Path
from typing import Any

from starreach import __version__
from starreach.base import clock
from starreach.base.errors import InputError
from starreach.claims.cases import Case
from starreach.claims.claim import Claim
from starreach.model.tracer import has_rounding_terms
from starreach.perturbations import Perturbation
from starreach.properties.decisions import Decision
from starreach.results.folder import Folder, clean_failure, load_array, open_folder, time_first
from starreach.results.migrations import FORMAT, doubted_rows
from starreach.results.rows import UNCHECKED, AnyRow, Key, RadiusRow, Result
from starreach.studies.context import Context
from starreach.studies.radii import is_too_coarse
from starreach.studies.recordings import PieceSchedule, recording_row
from starreach.studies.study import Study
from starreach.studies.workers.pool import ProcessPool, Task, WorkerPool, run_here, run_on

_LOG_SECONDS = 15


def run_study(
    study: Study,
    claim: Claim,
    kind: type[AnyRow],
    asked: Mapping[Any, Perturbation],
    make_task: Callable[[Case, list[Key]], Task],
) -> tuple[list[AnyRow], dict[str, Any], Path | None, dict[Key, Result[AnyRow]]]:
    """Give every sample a row for each perturbation.

    Args:
        study: The model, the samples and the options.
        claim: What the rows are about. A folder with another claim is refused.
        kind: The class of the rows.
        asked: The perturbations, by the key of their rows less the sample.
        make_task: Makes the task for one sample and the keys in `asked` that it still lacks.

    Returns:
        The arguments of a report: the rows that were asked for, the manifest, the folder, and the
        counterexamples if there is no folder to hold them.
    """
    options = study.options
    manifest = {"format": FORMAT, "starreach": __version__, "title": options.title}
    manifest |= claim.to_json() | {
        "step_seconds": study.step_seconds(),
        "perturbations": {p.name: p.description.stored() for p in asked.values()},
        "remarks": study.remarks + [f"warning: {warning}" for warning in study.warnings],
    }
    path = None if options.out is None else Path(options.out)
    found: dict[Key, Result[AnyRow]] = {}
    with ExitStack() as stack:
        folder = path and stack.enter_context(open_folder(path, kind, manifest))
        study.announce(claim)
        keys = [(case.sample, *rest) for case in study.cases for rest in asked]
        rows, done = _take_stock(folder, study, claim, asked) if folder else ({}, set())
        left = set(keys) - done
        if options.progress and len(left) < len(keys):
            print(f"resuming: {len(keys) - len(left)} of {len(keys)} rows are done", flush=True)
        tick = stack.enter_context(_progress(len(keys), options.progress))
        tick(len(keys) - len(left), "")
        # Equal lengths together share a graph, and the longest first leaves no worker a late one.
        plans = [
            (case, todo)
            for case in sorted(study.cases, key=lambda case: -case.x.size)
            if (todo := [rest for rest in asked if (case.sample, *rest) in left])
        ]
        cases = {case.sample: case for case, _ in plans}
        results = _results(study, asked, plans, make_task, rows, folder or None)
        for result, is_last in stack.enter_context(closing(results)):
            key: Key = result.row.key
            if (old := rows.get(key)) is not None:
                replaces = folder and result.counterexample is not None and folder.has_lost(old)
                old = replace(old, refuted=inf) if replaces and isinstance(old, RadiusRow) else old
                result = result._replace(row=result.row.after(old))
            result = result._replace(row=study.timed(result.row))
            rows[key] = folder.add(result) if folder else result.row
            if not folder and result.counterexample is not None:
                found[key] = result
            if is_last:
                left.discard(key)
                if folder:
                    _keep_clean_failure(folder, study, cases[result.row.sample], rows[key])
            tick(len(keys) - len(left), "" if is_last else _steps_so_far(result.row))
    return [rows[key] for key in keys], manifest, path, found


def _keep_clean_failure(folder: Folder[AnyRow], study: Study, case: Case, row: AnyRow) -> None:
    """Store the audio around a stream's first failure without noise, for a page to play."""
    if (failure := clean_failure(row, study.sample_rate)) is None:
        return
    layout = study.layout
    if case.recording is None:
        clip = time_first(layout.to_model(case.x), layout.axes)[failure.start : failure.stop]
    else:
        whole = case.recording.whole
        clip = whole.excerpt(failure.start, min(failure.stop, whole.length))
    folder.save_array(failure.path, clip.reshape(len(clip), -1))


def _take_stock(
    folder: Folder[AnyRow], study: Study, claim: Claim, asked: Mapping[Any, Perturbation]
) -> tuple[dict[Key, AnyRow], set[Key]]:
    """Go through the stored rows that this run asks for.

    Returns:
        What still stands of each, which a new row is joined with, and the keys of those that need
        no further query.
    """
    if doubted := doubted_rows(folder.rows, lambda: _rounds_coarsely(study)):
        folder.rows.update(doubted)
        folder.tidy()
    standing, done = {}, set()
    for case, (rest, perturbation) in product(study.cases, asked.items()):
        if (row := folder.rows.get((case.sample, *rest))) is None:
            continue
        if row.version == UNCHECKED and not _borne_out(folder, study.context, case, row):
            continue
        standing[row.key] = row.unproved() if row.is_unchecked else row
        longer = row.needs_time and study.context.settings.timeout > row.timeout
        longer |= folder.has_checkpoint(row.key)
        # A migrated folder does not say to what precision its radii were sought.
        coarse = isinstance(row, RadiusRow) and is_too_coarse(row, perturbation, claim.precision)
        if not (longer or coarse or row.verdict == "error" or row.is_unchecked):
            done.add(row.key)
    return standing, {key for key in done if not folder.has_lost(standing[key])}


def _rounds_coarsely(study: Study) -> bool:
    """Whether the model can round scores to a tie, or has a constant that absorbs other values."""
    if isinstance(study.goal, Decision) and study.goal.may_tie:
        return True
    case, context = study.cases[0], study.context
    return has_rounding_terms(context.model_for(case).graph_at(context.layout.to_model(case.x)))


def _borne_out(folder: Folder[AnyRow], context: Context, case: Case, row: AnyRow) -> bool:
    """Whether the model, as it is read now, gives the row's clean answer and its counterexample."""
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
    asked: Mapping[Key, Perturbation],
    plans: list[tuple[Case, list[Key]]],
    make_task: Callable[[Case, list[Key]], Task],
    stored: Mapping[Key, Any],
    folder: Folder[Any] | None,
) -> Generator[tuple[Result[Any], bool]]:
    """Run the tasks where the options say, and yield each result with whether it ends its row."""
    options, context = study.options, replace(study.context, perturbations=asked)
    for case, todo in plans:
        if case.verdict is not None:  # Its rows need no engine, so no worker is started for them.
            settled = make_task(case, todo)
            while not settled.done:
                yield from ((result, True) for result in settled.step(context))
    if not (plans := [(case, todo) for case, todo in plans if case.verdict is None]):
        return
    tasks = (make_task(case, todo) for case, todo in plans if case.recording is None)
    divided = [(case, key) for case, todo in plans if case.recording for key in todo]
    pool: WorkerPool | None = None
    if options.scheduler is not None:
        from starreach.studies.workers.cluster import ClusterPool

        pool = ClusterPool(context, options.scheduler)
    else:
        if (jobs := options.jobs) == -1:
            from joblib import cpu_count

            jobs = cpu_count()
        # Jobs beyond one a task go to the methods that can share out a single query.
        workers = min(jobs, sum(_side_by_side(case, todo) for case, todo in plans))
        context = replace(context, settings=replace(context.settings, jobs=jobs // workers))
        if workers > 1 or options.isolate:
            pool = ProcessPool(context, workers)
    prepared = (clock.now_with_set_up() - study.began) / max(len(divided), 1)
    recordings = (
        recording_row(context, case, key, stored.get((case.sample, *key)), folder, prepared)
        for case, key in divided
    )
    # A cluster has two slots for each of its threads.
    schedule = PieceSchedule(tasks, recordings, pool.count // (1 + pool.shared) if pool else 1)
    with closing(run_on(pool, context, schedule) if pool else run_here(context, schedule)) as done:
        yield from schedule.rows(done)


def _side_by_side(case: Case, keys: list[Key]) -> int:
    """How many of a sample's tasks can run at once."""
    if (recording := case.recording) is None:
        return 1
    return len(keys) * (1 if recording.is_sequential else -(-recording.windows // recording.size))


def _steps_so_far(row: Any) -> str:
    decided = len(row.steps) - row.steps_unknown
    return f"{row.name}: {decided:,} of {len(row.steps):,} steps are decided"


@contextmanager
def _progress(total: int, wanted: bool) -> Iterator[Callable[[int, str], None]]:
    """Show progress, and yield the function that takes the rows done and words on a recording.

    A terminal gets a bar. A log gets only those words, every `_LOG_SECONDS`.
    """
    last = time.monotonic()

    def log(_: int, words: str) -> None:
        nonlocal last
        if wanted and words and time.monotonic() > last + _LOG_SECONDS:
            print(words, file=sys.stderr, flush=True)
            last = time.monotonic()

    if not (wanted and sys.stderr.isatty()):
        yield log
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        "queries",
        *columns,
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, words: bar.update(task, completed=done, description=words)

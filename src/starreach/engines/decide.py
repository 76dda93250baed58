"""The entry to the engines: it answers one query by running a method's stages in turn."""

from collections.abc import Sequence
from dataclasses import replace

from starreach.base.clock import Deadline
from starreach.engines.findings import Findings
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.methods import METHODS, SharedWork, Stage
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings


def decide(query: Query, settings: Settings, stages: Sequence[Stage] = ()) -> Outcome:
    """Run stages under one deadline, until the query is proved or refuted.

    Args:
        query: The graph, the set of inputs and the property.
        settings: The method and its options. The first stage runs even if the time is up.
        stages: Stages to run in place of the method's.

    Returns:
        The best bounds that any stage proved, and any counterexample that was replayed.
    """
    deadline = Deadline(settings.timeout)
    findings = Findings(query, settings)
    work = SharedWork(findings)
    for k, stage in enumerate(stages or METHODS[settings.method].stages):
        if k and (deadline.passed or (findings.settled and not stage.refines)):
            break
        if stage.suits(work):
            findings.stage = stage.name or settings.method
            stage.run(work, deadline.share(stage.share))
    if findings.is_tied and not deadline.passed:  # The model's rounding may still break the tie.
        findings.sample(deadline.share(HEURISTICS.branch_sampling_share), HEURISTICS.tie_draws)
    if work.search is not None and (findings.is_tied or not findings.settled):
        work.search.measure()
    note = METHODS[settings.method].enclosure if findings.problem.ball and not stages else ""
    outcome = findings.outcome(deadline.passed)
    return replace(outcome, note=outcome.note or note)

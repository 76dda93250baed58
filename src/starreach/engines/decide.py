"""Answers a query by any method."""

from collections.abc import Sequence
from dataclasses import replace

from starreach.base.clock import Deadline
from starreach.engines.findings import Findings
from starreach.engines.methods import METHODS, Stage, Work
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings


def decide(query: Query, settings: Settings, stages: Sequence[Stage] = ()) -> Outcome:
    """Runs the method's stages, or those given, under one deadline until the query is settled."""
    deadline = Deadline(settings.timeout)
    findings = Findings(query, settings)
    work = Work(findings)
    for k, stage in enumerate(stages or METHODS[settings.method].stages):
        if k and (deadline.passed or (findings.settled and not stage.refines)):
            break
        if stage.suits(work):
            findings.stage = stage.name or settings.method
            stage.run(work, deadline.share(stage.share))
    note = METHODS[settings.method].enclosure if findings.problem.ball and not stages else ""
    return replace(findings.outcome(deadline.passed), note=note)

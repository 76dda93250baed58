"""The campaign of files with the mesh domain alone.

In `auto`, sampling or the attack would refute a false claim before a mesh could prove it.
"""

import pytest

from starreach.engines import methods
from starreach.engines.branching import mesh_splitting
from starreach.engines.branching.driver import BranchAndBound
from starreach.engines.branching.selection import _mesh_splitting
from starreach.studies import cross_check
from tests.campaign import disturbances
from tests.campaign.files import models, trial
from tests.campaign.files.runner import run
from tests.campaign.test_files import keep

FILES = range(30)


def only_meshes(work, deadline):
    findings = work.findings
    findings.sampler = None
    if len(axes := findings.problem.mesh_axes):
        strategy = _mesh_splitting(findings, findings.problem, axes)
        BranchAndBound(findings, [strategy], None).run(deadline)


@pytest.fixture(autouse=True)
def blind_meshes(monkeypatch):
    monkeypatch.setitem(methods.METHODS, "auto", methods.Method((methods.Stage("", only_meshes),)))
    monkeypatch.setattr(mesh_splitting.MeshSplitting, "_candidates", lambda *_: [])
    monkeypatch.setattr(cross_check.CrossCheck, "confirm", lambda _, proof: proof)
    monkeypatch.setattr(cross_check, "CLEARANCE", 0)
    monkeypatch.setattr(models, "AUDIO", 1)
    monkeypatch.setattr(trial, "ROUNDING", 0)
    keep(monkeypatch, trial, "METHODS", "auto")
    keep(monkeypatch, disturbances, "AUDIO", disturbances.gain, disturbances.mix, disturbances.hum)


def test_no_verdict_from_a_mesh_is_false():
    tally = run(0, FILES, only=["verify"])
    assert tally.findings == []
    assert tally.answers["verify", False, "verified"] > 1


def test_a_mesh_that_misses_a_part_of_its_box_is_found(monkeypatch):
    ticks = mesh_splitting.MeshSplitting._ticks

    def faulty(*arguments):
        along, factors = ticks(*arguments)
        return [each.mean() + 0.7 * (each - each.mean()) for each in along], factors

    monkeypatch.setattr(mesh_splitting.MeshSplitting, "_ticks", faulty)
    assert any(run(0, [k], only=["verify"]).false for k in FILES)

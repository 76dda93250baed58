"""The boxes that a split on a mesh leaves open must not overlap, since their masses are added."""

from itertools import combinations

import numpy as np
import pytest
from scipy.integrate import quad

import starreach as sr
from starreach.engines.branching.mesh_splitting import MeshSplitting
from tests.networks import heuristics


@pytest.mark.parametrize("nodes", [30, 320])
def test_the_parts_of_a_hum_do_not_overlap(monkeypatch, nodes):
    """The class is 0 while the clip's first sample, which is 0.5, stays above 0.275."""
    split, pairs = MeshSplitting.split, []

    def recorded(*arguments):
        progress = split(*arguments)
        pairs.extend(combinations([branch.content for branch in progress.open], 2))
        return progress

    monkeypatch.setattr(MeshSplitting, "split", recorded)
    model = sr.Dense(np.outer([1, 0], np.eye(64)[0]), [0, 0.275])
    data = sr.Dataset([0.5 * np.cos(np.arange(64) * np.pi / 4)], [0], sample_rate=8000)
    with heuristics(mesh_nodes=(nodes,) * 4, mesh_fill=0.9):
        (row,) = sr.probability(model, data, sr.Hum(0), precision=0.05, timeout=120).rows
    assert len(pairs) > 20
    assert all(
        (np.maximum(a.lower, b.lower) >= np.minimum(a.upper, b.upper)).any() for a, b in pairs
    )
    assert row.verdict == "tight"
    assert row.low <= quad(lambda a: np.arccos(0.45 / a), 0.45, 1)[0] / np.pi <= row.high

"""The campaign catches faults in the mesh domain. Each runs from an edited copy of its source."""

import numpy as np
import pytest

from starreach.engines.branching import mesh_splitting
from starreach.engines.domains.mesh import elementwise, passes, rows, transformers, vectors
from starreach.engines.domains.zonotope.state import DONE
from starreach.ir.packed import OpKind
from starreach.jit import tables
from starreach.jit.interpreter import interpreted
from starreach.relaxations import interpolation
from tests.campaign import meshes
from tests.campaign.runner import run
from tests.campaign.test_mutants import assert_caught, edited

FAULTS = {
    "a curvature at 90%": (interpolation, "(max(most, 0.0) + TINY)", "(0.9 * max(most, 0.0))"),
    "a kink on the wrong side": (interpolation, "p, q) == high:", "p, q) != high:"),
    "a local variance at 90%": (rows, "inner[n] * 0.25", "inner[n] * 0.225"),
    "no neighbouring cells": (
        rows,
        "ahead[n] = there if (inner[n] > 0) & (there > here) else here",
        "pass",
    ),
    "a slope's range at 90%": (
        elementwise,
        "(high - low) / 2 * x.deviation",
        "(high - low) * 0.45 * x.deviation",
    ),
    "a gate's gap in y left out": (elementwise, "fxy * xy + fyy * yy", "fxy * xy"),
    "a product's gap at 50%": (elementwise, "dx * dy / 4", "dx * dy / 8"),
    "a magnitude without its gap": (
        elementwise,
        "radii[n] = gap[n] / 2 + xr[n]",
        "radii[n] = xr[n]",
    ),
    "radii through signed weights": (
        transformers,
        "i, mesh.magnitudes, mesh.radii",
        "i, program.weights, mesh.radii",
    ),
    "a local deviation at 90%": (transformers, "slack = v.deviation", "slack = 0.9 * v.deviation"),
}


def spoil(patch, module, old, new):
    """Run the mesh's kernels as plain Python, with one edit."""
    names = {}
    for each in (interpolation, rows, elementwise, transformers):
        copy = edited(each, *((old, new) if each is module else ()), **names)
        names |= {k: v for k, v in copy.items() if getattr(v, "__module__", "") == each.__name__}
    advance, transform = passes.advance, interpreted(names["transform"])
    patch.setattr(tables, "INTERPRETED", True)

    def stepwise(program, deviations, state, mesh, addresses, stop):
        while (i := int(state.control["op"][0])) < stop:
            if mesh.control["transformed"] != i and program.ops["kind"][i] != OpKind.VECTOR:
                if (status := transform(program, deviations, mesh, i)) != DONE:
                    return status
                mesh.control["transformed"] = i
            if (status := advance(program, deviations, state, mesh, addresses, i + 1)) != DONE:
                return status
        return DONE

    patch.setattr(passes, "advance", stepwise)


def test_the_copy_passes_without_an_edit(monkeypatch):
    spoil(monkeypatch, None, "", "")
    tally = run(0, range(300), effort=np.inf, only=["mesh pass"])
    assert tally.findings == []
    assert tally.bounded["mesh pass"] > 100


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoilt_transformer_is_caught(monkeypatch, fault):
    spoil(monkeypatch, *FAULTS[fault])
    assert_caught(monkeypatch, range(4000), "mesh pass")


def test_a_vector_remainder_that_is_left_out_is_caught(monkeypatch):
    faulty = edited(vectors, "error = (linear.high - linear.low) / 2 +", "error =")
    monkeypatch.setattr(passes, "DeviationFunction", faulty["DeviationFunction"])
    assert_caught(monkeypatch, range(4000), "mesh pass")


def test_a_float32_proof_over_the_reals_is_caught(monkeypatch):
    monkeypatch.setattr(passes, "model_limits", lambda *_: (0.0, 0.0))
    assert_caught(monkeypatch, range(4000), "mesh pass")


def test_a_mesh_that_stops_at_the_chords_is_caught(monkeypatch):
    faulty = edited(mesh_splitting, "ticks[amplitude][1:] /= factors[amplitude]", "pass")
    monkeypatch.setattr(meshes, "MeshSplitting", faulty["MeshSplitting"])
    assert_caught(monkeypatch, range(4000), "disturbed, mesh")

"""Proved bounds on matrices, at every scale and when the eigenvalue solver is wrong."""

import numpy as np
import pytest

from starreach.relaxations.norms import diagonal_majorant, spectral_norm

MATRIX = np.random.default_rng(0).normal(size=(4, 7))


@pytest.mark.parametrize("scale", [1e-120, 1.0, 1e120])
def test_the_bounds_hold_at_any_scale(scale):
    assert spectral_norm(scale * MATRIX) / scale >= np.linalg.norm(MATRIX, 2)
    diagonal = diagonal_majorant(scale * MATRIX) / scale**2
    assert np.linalg.eigvalsh(np.diag(diagonal) - MATRIX.T @ MATRIX).min() >= 0


def test_an_eigenvalue_that_is_too_small_is_not_believed(monkeypatch):
    truth, solve = np.linalg.norm(MATRIX, 2), np.linalg.eigvalsh
    assert spectral_norm(MATRIX) == pytest.approx(truth, rel=1e-5)
    monkeypatch.setattr(np.linalg, "eigvalsh", lambda gram: 0.99 * solve(gram))
    assert spectral_norm(MATRIX) >= truth

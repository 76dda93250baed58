"""Every code vector that a set gives is listed at every point that gives it, and few others."""

import os
import subprocess
import sys

import numpy as np
import pytest

import starreach as sr
from starreach.engines.enumeration.cells import Enumerator, Precision
from starreach.engines.enumeration.scalar_program import scalar_programs
from starreach.perturbations.conversion import input_set
from tests.engines.enumeration import containment

THRESHOLDS = np.arange(255) - 127.5


@pytest.mark.parametrize("name", containment.SETS)
@pytest.mark.parametrize("front_end", containment.FRONT_ENDS)
def test_a_dense_grid_finds_no_other_vector(front_end, name):
    for seed, tolerance in enumerate([0.02, 1e-4, 0.1]):
        missed, listed = containment.escapes(front_end, name, seed, tolerance=tolerance, count=500)
        assert missed == 0
        assert listed < 20_000


@pytest.mark.parametrize("front_end", ["magnitude", "power"])
def test_a_background_is_listed_down_to_digital_silence(front_end):
    assert containment.escapes(front_end, "mix", 3, tolerance=1e-3)[0] == 0


def test_each_mutant_of_the_kernels_is_caught():
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run(
        [sys.executable, containment.__file__], env=variables, capture_output=True
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")


def listed(x, perturbation, band, limits=()):
    """The distinct vectors of a series with no front end, less the codes of 0, and any left out."""
    (member,) = perturbation.signals(sr.Sample(np.array(x)))
    inputs, box = input_set(member, lambda a: a[None]), np.zeros((2, 2))
    ranges = inputs.parameters
    box[: len(ranges.lower)] = np.column_stack([ranges.lower, ranges.upper])
    programs = scalar_programs(containment.Identity().graph(inputs.shape), inputs)
    enumerator, vectors, covered = (
        Enumerator(programs, THRESHOLDS, np.reshape(limits, (-1, 3))),
        [],
        True,
    )
    for batch in enumerator.vectors(box, Precision(band, 1e-6, 0.0)):
        vectors += (batch.levels[:, programs[1].copies].astype(int) - 128).tolist()
        covered &= batch.covered.all()
    return set(map(tuple, vectors)), covered


def test_codes_change_one_at_a_time_unless_they_are_within_the_band():
    x, bias = [[0.3], [0.31]], sr.Bias(0.25)
    assert listed(x, bias, 0.001) == ({(0, 0), (0, 1), (1, 1)}, True)
    assert listed(x, bias, 0.006) == ({(0, 0), (0, 1), (1, 0), (1, 1)}, True)


def test_codes_saturate():
    vectors, _ = listed([[126.2], [-500.0]], sr.Bias(5), 0.001)
    assert vectors == {(code, -128) for code in range(121, 128)}


def test_equal_values_cross_a_threshold_together():
    assert listed([[0.3]] * 96, sr.Bias(0.25), 0.001) == ({(0,) * 96, (1,) * 96}, True)


def test_too_many_combinations_leave_a_cell_uncovered():
    vectors, covered = listed(0.3 + np.arange(96)[:, None] * 1e-9, sr.Bias(0.25), 0.001)
    assert not covered
    assert {(0,) * 96, (1,) * 96} <= vectors


def test_two_parameters_give_each_pair_that_the_constraints_allow():
    square = {(a, b) for a in (-1, 0, 1) for b in (-1, 0, 1)}
    assert listed([[0.0, 0.0]], sr.Bias(1), 0.001)[0] == square
    assert listed([[0.0, 0.0]], sr.Bias(1), 0.001, [1, 1, 0.9])[0] == square - {(1, 1)}

"""Under NUMBA_DISABLE_JIT the kernels compute what they do when compiled."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.folders import ROOT
from starreach.base.clock import Deadline
from starreach.engines.branching.input_splitting import InputSplitting
from starreach.engines.decide import decide
from starreach.engines.settings import Settings
from starreach.jit.compiler import kernel
from starreach.jit.interpreter import interpreted
from tests.networks import around, heuristics, log_bands, lstm, problem, query


def awkward(records, terms, zero):
    total = 0.0
    for term in terms:
        total += term
    records[0].size += 1
    return total, 1.0 / zero, math.exp(1e3 + zero), math.log(zero), records[0].size


def test_sums_overflows_and_records_behave_as_in_a_kernel():
    terms = np.array([2.0**24, 1.0], np.float32)  # In float32 the 1 is lost.
    for run in (interpreted(awkward), kernel(awkward)):
        records = np.array([(6,)], [("size", np.int64)])
        assert run(records, terms, 0.0) == (2.0**24 + 1, np.inf, np.inf, -np.inf, 7)


def margins():
    """Bounds whose kernels use BLAS, SIMD, structs, the table of functions and `call_at`."""
    asked = [query(graph, around(graph, 0.01)) for graph in (lstm(3, units=8), log_bands())]
    found = [decide(each, Settings("star")).margin_lower for each in asked]
    found.append(decide(asked[0], Settings("deeppoly", 1e3, standalone=True)).margin_lower)
    with heuristics(float32_min_work=0):
        posed = problem(asked[0])
        root = InputSplitting(posed, posed.free, 1.0).roots(np.full(2, -np.inf), Deadline())
    return [*found, float(np.min([root.closed, *(branch.lower for branch in root.open)]))]


def test_the_engines_give_the_same_margins():
    code = "from tests.jit.test_interpreter import margins; print(margins())"
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=variables)
    assert json.loads(printed) == pytest.approx(margins(), rel=1e-5)

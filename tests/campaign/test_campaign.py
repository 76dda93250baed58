"""A quick slice of the campaign, and tests of its generator and oracle."""

import numpy as np
import pytest

from starreach.ir.lowering import lower
from starreach.ir.nodes import Binary, Unary, Vector
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.vectors.energy import Bands
from tests.campaign.cases import Case, numbered_network
from tests.campaign.networks import BLOCKS, FRONT_ENDS
from tests.campaign.oracle import EXACT, LONG, VECTOR, evaluate
from tests.campaign.runner import CHECKS, run


@pytest.mark.parametrize(
    ("cases", "effort"),
    [
        pytest.param(range(1000), 1.0, id="as-in-the-campaign"),
        pytest.param(range(1000, 1200, 5), np.inf, id="every-check"),
    ],
)
def test_no_value_escapes(cases, effort):
    tally = run(0, cases, effort=effort)
    assert tally.escapes + tally.crashes == []
    # An engine that gave up everywhere would be sound too.
    assert set(tally.runs) == set(CHECKS)
    assert all(tally.bounded[name] > 0.6 * tally.runs[name] for name in CHECKS)


def test_the_slice_holds_every_block_and_primitive():
    networks = [numbered_network(0, k) for k in range(200)]
    ops = [op for network in networks for op in lower(network.graph).ops]
    assert {name for network in networks for name in network.blocks} == {*BLOCKS, *FRONT_ENDS}
    functions = {op.function.name for op in ops if isinstance(op, Unary | Binary)}
    assert functions == {f.name for f in (*Fn, *Fn2)}
    assert {type(op.function) for op in ops if isinstance(op, Vector)} == {Bands, *VECTOR}


@np.errstate(all="ignore")
def test_the_three_precisions_agree():
    compared = 0
    for case in (Case(0, k) for k in range(0, 500, 5)):
        graph, point = case.graph, case.oracle.points[:1]
        y = graph.evaluate(point.reshape(graph.input_shape))
        if case.network.regime == "plain" and np.abs(y).max() < 1e3:
            long, exact = (evaluate(m, graph, point)[0, graph.output] for m in (LONG, EXACT))
            if np.isnan(exact.astype(float)).any():
                continue  # 1 / (1 / 0) is undefined, but 0 in floating point
            np.testing.assert_allclose(y, exact.astype(float), rtol=1e-9, atol=1e-9)
            np.testing.assert_allclose(long.astype(float), exact.astype(float), 1e-11, 1e-11)
            compared += 1
    assert compared > 40

"""The campaign can fail: it catches each relaxation whose error term is cut to 99%.

The term that is cut is the proved one. That is at least the true worst residual, so these faults
are no easier to see than 99% of the truth.
"""

from collections import defaultdict
from functools import partialmethod

import numpy as np
import pytest

from starreach.engines.bounders.backward.analysis import TRANSFORMERS
from starreach.engines.bounders.lp import walk as lp_walk
from starreach.engines.bounders.zonotope import passes
from starreach.engines.bounders.zonotope.state import DONE
from starreach.engines.search.cuts import passes as cut_passes
from starreach.graph.lowering import lower
from starreach.graph.nodes import Binary, Unary
from starreach.graph.ops import Energy
from starreach.graph.packed import Kind
from starreach.relaxations import planes
from starreach.relaxations.functions import Fn, Fn2
from tests.campaign.cases import SETS_PER_NETWORK, numbered_network
from tests.campaign.runner import run

SEED, NETWORKS = 0, 600
RELAXATIONS = {f.name.lower(): f for f in (*Fn, *Fn2)} | {"energy": None}
LOW, HIGH, BOTH = (1, 0), (0, 1), (1, 1)


@pytest.fixture(scope="module")
def cases_with():
    """For each relaxation, the campaign's first cases that use it."""
    cases = defaultdict(list)
    for k in range(NETWORKS):
        ops = lower(numbered_network(SEED, k).graph, logits=False).ops
        names = {op.function.name.lower() for op in ops if isinstance(op, Unary | Binary)}
        for name in names | {"energy" for op in ops if isinstance(op, Energy)}:
            cases[name] += range(k * SETS_PER_NETWORK, (k + 1) * SETS_PER_NETWORK)
    return cases


def cut(strip, sides):
    """The strip, with these sides 1% nearer to its middle."""
    step = np.nan_to_num(0.01 * (strip.high - strip.low) / 2, posinf=0)
    return strip._replace(low=strip.low + sides[0] * step, high=strip.high - sides[1] * step)


def spoil_star(patch, function, sides):
    """The kernel is compiled, so each result is given the cut strip just after it is made."""
    kernel = passes.run

    def spoil(state, op):
        regions = state.regions[op["curves"] :][: op["size"]]
        proved = planes.strip(function, regions, op["p"], op["q"])
        faulty, values = cut(proved, sides), state.values[op["first"] :][: op["size"]]
        raised, lowered = faulty.low - proved.low, proved.high - faulty.high
        # A narrow gate is bounded by Taylor's theorem, not by this strip.
        used = values["own"] + values["error"] >= 0.999 * (proved.high - proved.low) / 2
        values["centre"] += used * (raised - lowered) / 2
        for name in ("own", "error"):
            values[name] -= used * (values[name] > 0) * (raised + lowered) / 2

    def stepwise(packed, state, stop, measure):
        while (i := state.control["op"][0]) < stop:
            if (status := kernel(packed, state, i + 1, False)) != DONE:
                return status
            if packed.ops[i]["kind"] == Kind.CURVE and packed.ops[i]["function"] == function:
                spoil(state, packed.ops[i])
        return kernel(packed, state, stop, measure)

    patch.setattr(passes, "run", stepwise)
    patch.setattr(passes.Pass, "__init__", partialmethod(passes.Pass.__init__, keep_regions=True))


def spoil_deeppoly(patch, function, sides):
    def faulty(f, *arguments):
        both = planes.planes(f, *arguments)
        return [cut(strip, sides) for strip in both] if f is function else both

    patch.setitem(TRANSFORMERS, "joint", faulty)


def spoil_lp(patch, function, sides):
    strip = planes.strip
    patch.setattr(
        planes, "strip", lambda f, *rest: cut(strip(f, *rest), sides if f is function else (0, 0))
    )


def spoil_energy(patch, module, sides):
    strip = module.energy_strip
    patch.setattr(module, "energy_strip", lambda *arguments: cut(strip(*arguments), sides))


def assert_caught(patch, cases, check):
    """Some case must escape, and must do so because of the fault."""
    checked = (k for k in cases if run(SEED, [k], effort=np.inf, only=[check]).escapes)
    caught = next(checked, None)
    assert caught is not None
    patch.undo()
    tally = run(SEED, [caught], effort=np.inf, only=[check])
    assert tally.escapes + tally.crashes == []


ENGINES = {
    "star pass": (spoil_star, passes),
    "deeppoly pass": (spoil_deeppoly, passes),
    "reach star-lp": (spoil_lp, lp_walk),
}


@pytest.mark.parametrize("name", RELAXATIONS)
@pytest.mark.parametrize(
    ("check", "sides"),
    [
        pytest.param("star pass", LOW, id="star-low"),
        pytest.param("star pass", HIGH, id="star-high"),
        pytest.param("deeppoly pass", LOW, id="deeppoly-low"),
        pytest.param("deeppoly pass", HIGH, id="deeppoly-high"),
        pytest.param("reach star-lp", BOTH, id="star-lp"),
    ],
)
def test_an_error_term_at_99_percent_is_caught(monkeypatch, cases_with, name, check, sides):
    spoil, energy_user = ENGINES[check]
    if name == "energy":
        spoil_energy(monkeypatch, energy_user, sides)
    else:
        spoil(monkeypatch, RELAXATIONS[name], sides)
    assert_caught(monkeypatch, cases_with[name], check)


def test_a_fold_that_pays_99_percent_is_caught(monkeypatch):
    fold = passes.fold

    def faulty(packed, state, *limits):
        before = state.values["error"].copy()
        kept = fold(packed, state, *limits)
        state.values["error"] -= 0.01 * (state.values["error"] - before)
        return kept

    monkeypatch.setattr(passes, "fold", faulty)
    assert_caught(monkeypatch, range(1000), "star pass")


def test_a_cut_that_is_1_percent_too_deep_is_caught(monkeypatch):
    with_cut = cut_passes.with_cut

    def faulty(*arguments):
        slabs = with_cut(*arguments)
        return slabs and slabs._replace(limits=slabs.limits + np.array([0.01, -0.01]))

    monkeypatch.setattr(cut_passes, "with_cut", faulty)
    assert_caught(monkeypatch, range(1000), "cut pass")


def test_a_float32_proof_over_the_reals_is_caught(monkeypatch):
    build = passes.Pass.__init__

    def faulty(*arguments, **options):
        build(*arguments, **options | {"arithmetic": "real"})

    monkeypatch.setattr(passes.Pass, "__init__", faulty)
    assert_caught(monkeypatch, range(1000), "decide star")

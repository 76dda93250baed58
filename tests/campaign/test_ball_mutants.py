"""The campaign catches faults in what lies in a norm ball: ellipsoids, budgets and noise."""

import itertools

import numpy as np
import pytest

from starreach.engines.domains.zonotope import ellipsoidal_reduction, passes
from starreach.ir.levels import with_levels
from starreach.ir.lowering import lower
from starreach.relaxations.functions import Fn
from starreach.relaxations.norms import Norm
from starreach.relaxations.vectors.energy import Bands
from starreach.relaxations.vectors.levels import Levels
from starreach.sets.box import Box
from tests.campaign.cases import SETS_PER_NETWORK, is_disturbed
from tests.campaign.checks import support
from tests.campaign.test_mutants import assert_caught, edited
from tests.networks import traced
from tests.relaxations.test_levels import DFT, FUNCTIONS, WAVES, N

DISTURBED = [k for k in range(5000) if is_disturbed(k // SETS_PER_NETWORK)]

ELLIPSOID_FAULTS = {
    "a radius at 99%": ("k + n] = factor", "k + n] = 0.99 * factor"),
    "the axes alone": ("k + n] = factor", "k + n] = np.diag(np.diag(factor))"),
    "a 1-ball": ("k, k + n, 2, 0", "k, k + n, 1, 0"),
    "a kept symbol lost": ("= rows[:, kept], 0.0", "= rows[:, kept] * (kept > 0), 0.0"),
}


@pytest.mark.parametrize("fault", ELLIPSOID_FAULTS)
def test_a_spoilt_ellipsoidal_reduction_is_caught(monkeypatch, fault):
    faulty = edited(ellipsoidal_reduction, *ELLIPSOID_FAULTS[fault])["reduce_to_ellipsoid"]
    monkeypatch.setattr(ellipsoidal_reduction, "reduce_to_ellipsoid", faulty)
    assert_caught(monkeypatch, range(1000), "ellipsoidal pass")


def band_errors_escape():
    """Whether the zonotope of a frame's log energies misses a point that presses on their budget.

    The campaign's random points spread their energy over all the bands, so they never do. These
    are square waves, which put it into one.
    """
    symbolic, exact = FUNCTIONS["added"]
    graph = traced((N,), lambda x: symbolic(x.linear(DFT).apply(Fn.SQUARE)))
    program, rng, escapes = with_levels(lower(graph)), np.random.default_rng(0), False
    for scale, radius in itertools.product([0.0, 0.01, 0.3], [0.001, 0.003, 0.03]):
        centre, alpha = scale * rng.normal(size=N), np.sign(WAVES) * (1 - 1e-9)
        run = passes.ZonotopePass(program, Box(centre - radius, centre + radius))
        assert run.run()
        slots, origins = run.packed.outputs, run.state.origins[: run.columns]
        inputs = np.flatnonzero(origins >= 0)
        rest = exact(((centre + radius * alpha) @ DFT.T) ** 2) - run.state.values["centre"][slots]
        rest -= alpha[:, origins[inputs]] @ run.rows(slots)[:, inputs].T
        # The directions are each band alone, and each run of neighbours.
        ends, bands = itertools.combinations(range(len(slots) + 1), 2), np.arange(len(slots))
        directions = np.array([(start <= bands) & (bands < stop) for start, stop in ends], float)
        escapes |= (abs(rest @ directions.T) > support(run, slots, directions, inputs)).any()
    return escapes


BUDGET_FAULTS = {
    "a budget at 50%": (
        Levels,
        "linearise",
        lambda linear: linear._replace(budget=linear.budget / 2),
    ),
    "half the noise's energy": (Bands, "wholes", lambda wholes: wholes / 2),
}


@pytest.mark.parametrize("fault", BUDGET_FAULTS)
def test_a_spoilt_budget_of_band_errors_is_caught(monkeypatch, fault):
    assert not band_errors_escape()
    owner, name, spoil = BUDGET_FAULTS[fault]
    method = getattr(owner, name)

    def faulty(*arguments):
        result = method(*arguments)
        return result if getattr(result, "budget", 0) is None else spoil(result)

    monkeypatch.setattr(owner, name, faulty)
    assert band_errors_escape()


def wrong_dual(sources):
    sources["order"][sources["order"] == 2] = 1


def short(order):
    def fault(sources):
        sources["own"][sources["order"] == order] *= 0.9

    return fault


@pytest.mark.parametrize(
    "fault", [wrong_dual, short(1), short(2)], ids=["that of the 1-norm", "L1 at 90%", "L2 at 90%"]
)
def test_a_spoilt_dual_norm_in_the_zonotope_is_caught(monkeypatch, fault):
    """The kernels take each dual norm of these generators, by this order."""
    build = passes.ZonotopePass.__init__

    def faulty(self, *arguments, **options):
        build(self, *arguments, **options)
        fault(self.state.sources)

    monkeypatch.setattr(passes.ZonotopePass, "__init__", faulty)
    assert_caught(monkeypatch, DISTURBED, "disturbed, star")


def test_a_dual_norm_at_90_percent_in_a_front_end_is_caught(monkeypatch):
    reach = Norm.support
    monkeypatch.setattr(Norm, "support", lambda *arguments: 0.9 * reach(*arguments))
    assert_caught(monkeypatch, DISTURBED, "disturbed, star")

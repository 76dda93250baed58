import numpy as np
import pytest
from scipy.optimize import linprog

from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.branching.hyperplanes.slabs import EmptyBranch, StateCut, ranges, with_cut
from starreach.engines.branching.hyperplanes.splitting import HyperplaneSplitting
from starreach.engines.branching.input_splitting import InputSplitting
from starreach.engines.branching.strategy import Frontier
from starreach.engines.decide import decide
from starreach.engines.domains.zonotope.passes import ZonotopePass
from starreach.engines.findings import Findings
from starreach.engines.settings import METHODS, Settings
from starreach.ir.lowering import lower
from starreach.properties.linear import Property
from starreach.sets.box import Box
from tests.networks import around, lstm, points, problem, query, traced


def above(graph, box, level):
    """The property that the first output stays above `level`."""
    weight = np.eye(1, graph.output.size)
    return query(graph, box, Property(weight, np.array([-level]), np.zeros(1, int)))


def least(graph, box):
    attack = Attack(Findings(above(graph, box, -1e3), Settings()))
    for _ in range(4):
        attack.round(40, Deadline())
    return attack.best[0] - 1e3


def margins_by_turn(strategy):
    """The bound after each split of the weakest branch, until it is above 0."""
    frontier, known = Frontier(strategy, 1, 1.0), np.full(1, -np.inf)
    frontier.take_back(frontier.lend(0, known), strategy.roots(known, Deadline()), 0.0)
    margins = [frontier.lower()[0]]
    while frontier.waiting and frontier.count < 3000:
        lent = frontier.lend(1, known)
        frontier.take_back(lent, strategy.explore(list(lent), 0.0, Deadline()), 0.0)
        margins.append(frontier.lower()[0])
    return margins


def test_the_attack_beats_sampling_and_its_counterexample_is_in_the_box():
    graph = lstm(gain=2)
    box = around(graph, 0.3)
    sampled = graph.evaluate(points(box, 2000))[:, 0].min()
    outcome = decide(above(graph, box, (sampled + least(graph, box)) / 2), Settings())
    assert outcome.verdict == "falsified"
    assert box.contains(outcome.counterexample)
    assert graph.evaluate(outcome.counterexample)[0] < sampled


def test_a_witness_on_the_edge_stays_inside_in_float32():
    box = Box(np.array([0.1]), np.array([0.7]))
    for edge in (box.lower, box.upper):
        point = box.snap(edge, np.float32)
        assert point.dtype == np.float32
        assert box.contains(point)
        assert abs(point - edge) < 1e-7
    assert Box(box.lower, box.lower).snap(box.lower, np.float32) is None


@pytest.mark.parametrize(("varying", "size"), [(2, 0.5), (24, 0.03)], ids=["inputs", "hyperplanes"])
def test_branching_closes_a_gap_and_its_bound_only_rises(varying, size):
    graph = lstm(steps=8, units=8, gain=2.5)
    radius = np.where(np.arange(24) < varying, size, 0).reshape(8, 3)
    box = around(graph, radius)
    truth, one_pass = least(graph, box), decide(above(graph, box, 0), Settings("star")).margin_lower
    level = (truth + 2 * one_pass) / 3
    ask = above(graph, box, level)
    posed = problem(ask)
    margins = margins_by_turn(
        HyperplaneSplitting(posed) if varying > 2 else InputSplitting(posed, posed.free, 1.0)
    )
    assert margins == sorted(margins)
    assert one_pass < level
    assert 0 < margins[-1] <= truth - level


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("inputs", [1, 12])
def test_a_violation_too_narrow_to_sample_is_never_verified(method, inputs):
    """Two steep sigmoids leave a notch 1e-9 wide in an otherwise constant output."""

    def build(x):
        s = x.linear(np.full((1, inputs), 1e10 / inputs))
        return 1 - 2 * ((s - 3141592650.0).sigmoid() - (s - 3141592660.0).sigmoid())

    graph = traced((inputs,), build)
    assert graph.evaluate(np.full(inputs, 0.3141592655)) < 0
    ask = above(graph, Box(np.zeros(inputs), np.ones(inputs)), 0)
    assert decide(ask, Settings(method, timeout=0.5)).margin_lower < 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ranges_under_cuts_hold_and_are_near_the_lp(dtype):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(20, 4)) @ rng.normal(size=(4, 60)) + rng.normal(size=(20, 60)) / 4
    box = Box(-np.ones(60), np.ones(60))
    forward = ZonotopePass(lower(traced((60,), lambda x: x.linear(weight))), box, dtype=dtype)
    assert forward.run()
    slots, normals, slabs = forward.packed.outputs, rng.normal(size=(3, 20)), None
    for normal in normals:
        slabs = with_cut(slabs, forward, StateCut(forward.op, slots, normal, -np.inf, -20.0))
    low, high = ranges(slabs, forward, slots, np.eye(20), forward.rows(slots)).T
    exact = [
        [s * linprog(s * w, normals @ weight, [-20] * 3, bounds=(-1, 1)).fun for w in weight]
        for s in (1, -1)
    ]
    assert (low <= exact[0]).all()
    assert (exact[1] <= high).all()
    assert (high - low).sum() < 1.1 * np.ptp(exact, axis=0).sum() < 1.7 * np.abs(weight).sum()
    for limits in ((20.0, np.inf), (-np.inf, -20.0)):
        slabs = with_cut(slabs, forward, StateCut(forward.op, slots, np.eye(20)[0], *limits))
    with pytest.raises(EmptyBranch):
        ranges(slabs, forward, slots, np.eye(20), forward.rows(slots))

"""The campaign can fail: it catches each relaxation whose error term is cut to 99%.

The term that is cut is the proved one. That is at least the true worst residual, so these faults
are no easier to see than 99% of the truth.
"""

import inspect
from collections import defaultdict
from functools import partialmethod

import numpy as np
import pytest

import starreach as sr
from starreach.engines.branching import relu_splitting as relu
from starreach.engines.branching import relu_splitting_deeppoly
from starreach.engines.branching import relu_splitting_kernel as relu_kernel
from starreach.engines.branching.hyperplanes import passes as cut_passes
from starreach.engines.domains.deeppoly import slopes
from starreach.engines.domains.deeppoly.analysis import TRANSFORMERS
from starreach.engines.domains.relu import substitution
from starreach.engines.domains.zonotope import passes
from starreach.engines.domains.zonotope.state import DONE
from starreach.ir.lowering import lower
from starreach.ir.nodes import Binary, Unary, Vector
from starreach.ir.ops import Energy
from starreach.ir.packed import OpKind
from starreach.relaxations import planes
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.vectors import energy
from starreach.solvers import lp
from tests.campaign import checks, disturbances
from tests.campaign.cases import SETS_PER_NETWORK, is_disturbed, numbered_network
from tests.campaign.oracle import VECTOR
from tests.campaign.runner import run
from tests.networks import heuristics

SEED, NETWORKS = 0, 600
RELAXATIONS = {f.name.lower(): f for f in (*Fn, *Fn2)} | {"energy": None}
LOW, HIGH, BOTH = (1, 0), (0, 1), (1, 1)


@pytest.fixture(scope="module")
def cases_with():
    """For each relaxation, the campaign's first cases that use it."""
    cases = defaultdict(list)
    for k in range(NETWORKS):
        if is_disturbed(k):
            continue
        program = lower(numbered_network(SEED, k).graph, logits=False)
        ops = program.ops
        names = {op.function.name.lower() for op in ops if isinstance(op, Unary | Binary)}
        names |= {"piecewise"} if names and program.is_piecewise_linear() else set()
        names |= {type(op.function) for op in ops if isinstance(op, Vector)}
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
        preactivations = state.preactivations[op["elements"] :][: op["size"]]
        proved = planes.parallel(function, preactivations, op["p"], op["q"])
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
            if (
                packed.ops[i]["kind"] == OpKind.ELEMENTWISE
                and packed.ops[i]["function"] == function
            ):
                spoil(state, packed.ops[i])
        return kernel(packed, state, stop, measure)

    patch.setattr(passes, "run", stepwise)
    patch.setattr(
        passes.ZonotopePass,
        "__init__",
        partialmethod(passes.ZonotopePass.__init__, keep_preactivations=True),
    )


def spoil_deeppoly(patch, function, sides):
    def faulty(f, *arguments):
        both = planes.planes(f, *arguments)
        return [cut(strip, sides) for strip in both] if f is function else both

    patch.setitem(TRANSFORMERS, "joint", faulty)


def spoil_lp(patch, function, sides):
    strip = planes.parallel
    patch.setattr(
        planes,
        "parallel",
        lambda f, *rest: cut(strip(f, *rest), sides if f is function else (0, 0)),
    )


def spoil_energy(patch, sides):
    strip = energy.energy_relaxation
    patch.setattr(energy, "energy_relaxation", lambda *arguments: cut(strip(*arguments), sides))


def assert_caught(patch, cases, check):
    """Some case must escape, and must do so because of the fault."""
    checked = (k for k in cases if run(SEED, [k], effort=np.inf, only=[check]).escapes)
    caught = next(checked, None)
    assert caught is not None
    patch.undo()
    tally = run(SEED, [caught], effort=np.inf, only=[check])
    assert tally.escapes + tally.crashes == []


ENGINES = {"star pass": spoil_star, "deeppoly pass": spoil_deeppoly, "reach star-lp": spoil_lp}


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
    if name == "energy":
        spoil_energy(monkeypatch, sides)
    else:
        ENGINES[check](monkeypatch, RELAXATIONS[name], sides)
    assert_caught(monkeypatch, cases_with[name], check)


@pytest.mark.parametrize("function", VECTOR, ids=lambda function: function.__name__)
@pytest.mark.parametrize(("check", "kept"), [("star pass", 0.5), ("reach star-lp", 0.1)])
def test_a_shrunken_vector_remainder_is_caught(monkeypatch, cases_with, function, check, kept):
    """An ellipsoid around a sum of sets is not reached to within 1%, and an LP takes its box."""
    linearise = function.linearise

    def faulty(*arguments):
        linear = linearise(*arguments)
        half = np.nan_to_num((linear.high - linear.low) / 2, posinf=0)
        step = (1 - kept) * half * linear.gradient.any(axis=2)
        shapes = None if linear.shapes is None else linear.shapes * kept**2
        return linear._replace(low=linear.low + step, high=linear.high - step, shapes=shapes)

    monkeypatch.setattr(function, "linearise", faulty)
    assert_caught(monkeypatch, cases_with[function], check)


def test_a_fold_that_pays_99_percent_is_caught(monkeypatch):
    fold = passes.reduce_order

    def faulty(packed, state, *limits):
        before = state.values["error"].copy()
        kept = fold(packed, state, *limits)
        state.values["error"] -= 0.01 * (state.values["error"] - before)
        return kept

    monkeypatch.setattr(passes, "reduce_order", faulty)
    assert_caught(monkeypatch, range(1000), "star pass")


def test_a_cut_that_is_1_percent_too_deep_is_caught(monkeypatch):
    with_cut = cut_passes.with_cut

    def faulty(*arguments):
        slabs = with_cut(*arguments)
        return slabs and slabs._replace(limits=slabs.limits + np.array([0.01, -0.01]))

    monkeypatch.setattr(cut_passes, "with_cut", faulty)
    assert_caught(monkeypatch, range(1000), "cut pass")


def test_a_float32_proof_over_the_reals_is_caught(monkeypatch):
    build = passes.ZonotopePass.__init__

    def faulty(*arguments, **options):
        build(*arguments, **options | {"arithmetic": "real"})

    monkeypatch.setattr(passes.ZonotopePass, "__init__", faulty)
    assert_caught(monkeypatch, range(1000), "decide star")


def test_generators_whose_rounding_is_not_paid_for_are_caught(monkeypatch):
    build = passes.ZonotopePass.__init__

    def faulty(self, *arguments, **options):
        build(self, *arguments, **options)
        self.state.control["unit"] = 0.0

    monkeypatch.setattr(passes.ZonotopePass, "__init__", faulty)
    assert_caught(monkeypatch, range(1000), "star pass")


@pytest.mark.parametrize("check", ["interval pass", "star pass"])
def test_an_affine_map_without_its_rounding_term_is_caught(monkeypatch, check):
    """Where a value's error is all rounding, it is taken back just after it is made."""
    kernel = passes.run

    def stepwise(packed, state, stop, measure):
        while (i := state.control["op"][0]) < stop:
            if (status := kernel(packed, state, i + 1, False)) != DONE:
                return status
            v = state.values[packed.ops[i]["first"] :][: packed.ops[i]["size"]]
            if packed.ops[i]["kind"] == OpKind.AFFINE:
                v["error"] *= v["error"] > 1e-12 * np.abs(v["centre"])
                exact = v["upper"] - v["lower"] < 1e-12 * np.abs(v["centre"])
                for end in ("lower", "upper"):
                    v[end] = np.where(exact, v["centre"], v[end])
        return kernel(packed, state, stop, measure)

    monkeypatch.setattr(passes, "run", stepwise)
    assert_caught(monkeypatch, range(1000), check)


def edited(module, old="", new="", **imported):
    """The names in a copy of a module's source with one edit. Its kernels stay plain Python."""
    source = inspect.getsource(module)
    assert not old or source.count(old) == 1
    lines = [line for line in source.replace(old, new).splitlines() if not line.endswith("kernel")]
    names = {"__name__": module.__name__}
    exec("\n".join(lines), names)
    names.update(imported)
    return names


RELU_FAULTS = {
    "the chord's offset": ("total -= factor * l", "total -= 0.9 * factor * l"),
    "a slope above 1": ("min(moved, 1.0) if", "min(moved, 1.5) if"),
    "a multiplier's sign": ("moved * np.sign(beta) > TINY", "abs(moved) > TINY"),
    "a box contracted too far": ("room / abs(c[i]) * (1 + 8 * UNIT)", "room / abs(c[i]) * 0.9"),
    "a mix that loses weight": ("mix[j] -= moved", "mix[j] -= 2 * moved"),
    "no rounding term": ("factor * bias[j] - abs(factor) * error[j]", "factor * bias[j]"),
}


@pytest.mark.parametrize("fault", RELU_FAULTS)
def test_a_spoilt_relu_bound_is_caught(monkeypatch, cases_with, fault):
    bounds = edited(substitution, *RELU_FAULTS[fault])
    kernels = {name: bounds[name] for name in ("bound_clause", "tighten", "dot_row")}
    monkeypatch.setattr(relu, "explore", edited(relu_kernel, **kernels)["explore"])
    monkeypatch.setattr(relu, "tighten", bounds["tighten"])
    with heuristics(relu_call_work=8000):  # four branches a call
        assert_caught(monkeypatch, cases_with["piecewise"], "relu search")


def test_a_turned_plane_that_keeps_its_offsets_is_caught(monkeypatch):
    turn = slopes._turn

    def faulty(packed, preactivations, relaxations, *rest):
        before = relaxations.copy()
        turn(packed, preactivations, relaxations, *rest)
        relaxations[..., 2:] = before[..., 2:]

    monkeypatch.setattr(slopes, "_turn", faulty)
    assert_caught(monkeypatch, range(1000), "optimised slopes")


SPLIT_FAULTS = {
    "one side alone": ("for side in (1, 0):", "for side in (0,):"),
    "the ranges of the last branch": (
        "slopes.preactivations[self._kinks] = self._preactivations",
        "pass",
    ),
}


@pytest.mark.parametrize("fault", SPLIT_FAULTS)
def test_a_spoilt_split_of_a_kink_is_caught(monkeypatch, cases_with, fault):
    faulty = edited(relu_splitting_deeppoly, *SPLIT_FAULTS[fault])["DeepPolyReluSplitting"]
    monkeypatch.setattr(checks, "DeepPolyReluSplitting", faulty)
    assert_caught(monkeypatch, cases_with["piecewise"], "optimised slopes")


LP_FAULTS = {
    "rows 1% too tight": (
        "1) - weights @ limit",
        "1) - weights @ (limit - 0.01 * self._size[rows])",
    ),
    "no reduced costs": ("value = least.sum(axis=1) -", "value = -"),
    "rounding the wrong way": ("down(value - error)", "value + error"),
}


@pytest.mark.parametrize("fault", LP_FAULTS)
def test_a_spoilt_lp_certificate_is_caught(monkeypatch, cases_with, fault):
    faulty = edited(lp, *LP_FAULTS[fault])["LinearProgram"]
    monkeypatch.setattr(lp.LinearProgram, "_certify", faulty._certify)
    assert_caught(monkeypatch, cases_with["piecewise"], "decide star-lp")


@pytest.mark.parametrize(
    "kind",
    ["Gain", "Mix", "Hum", "Equaliser", "Echo", "Reverb", "Bias", "Scale", "Drift", "Directions"],
)
def test_a_set_at_90_percent_is_caught(monkeypatch, kind):
    make, is_level = getattr(sr, kind), kind in ("Mix", "Hum", "Echo", "Reverb")

    def smaller(eps, *arguments, **options):
        return make(eps - 0.9 if is_level else 0.9 * eps, *arguments, **options)

    stage = getattr(disturbances, kind.lower())
    for name in ("AUDIO", "SERIES"):  # only so that the test is quick
        if stage in getattr(disturbances, name):
            monkeypatch.setattr(disturbances, name, {stage: 1})
    with monkeypatch.context() as fault:
        fault.setattr(sr, kind, smaller)
        indices = (k for k in range(5000) if is_disturbed(k // SETS_PER_NETWORK))
        assert_caught(fault, indices, "disturbed, star")

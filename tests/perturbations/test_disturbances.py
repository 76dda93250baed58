"""The sets that engines get, against points drawn from the definitions."""

import itertools
from dataclasses import dataclass

import mpmath
import numpy as np
import pytest
import soundfile
from scipy.optimize import linprog

import starreach as sr
from starreach.perturbations.containment import beyond, holds
from starreach.perturbations.conversion import input_set
from starreach.sets.box import Box
from tests.perturbations import definitions as d

RNG = np.random.default_rng(0)
# Too quiet to reach full scale, so that its sets are linear. test_saturation.py has loud ones.
CLIP, SERIES = RNG.uniform(-0.9, 0.9, 24) / 8, RNG.uniform(-0.9, 0.9, (5, 3))
FAN, RAIN = RNG.normal(size=7), RNG.normal(size=50)


def shared_stages(x):
    basis = np.random.default_rng(1).normal(size=(2, *x.shape))
    return [
        *(d.shift(2), d.drop(1), d.directions(0.1, basis), d.triangle(0.1, basis)),
        *(d.linf(0.01), d.linf(0.2, clip=(-0.9, 0.9)), d.mfsi(0.5)),
    ]


AUDIO = [
    *(d.gain(6), d.mix(-10, FAN, RAIN), d.hum(-10, 50, 900), d.eq(3, 1000, 2500)),
    *(d.echo(-10, 0.5, 1.1), d.reverb(-6, FAN[:9], RAIN), d.decibel(-40), *shared_stages(CLIP)),
]
SENSORS = [d.bias(0.1), d.scale(0.2, [0, 2]), d.drift(0.1), *shared_stages(SERIES)]
SINGLES = [(CLIP, stage) for stage in AUDIO] + [(SERIES, stage) for stage in SENSORS]


def members(perturbation, x):
    return list(perturbation.signals(sr.Sample(x, d.RATE if x.ndim == 1 else None)))


def distance(inputs, y):
    """How far y is from the set, with each coefficient free over its range at θ's corners."""
    sides = list(zip(*vars(inputs.parameters).values(), strict=True))
    for _, phase in inputs.phasors:
        sides[phase] = np.linspace(*sides[phase], 5)
    ends = np.array(list(itertools.product(*sides)))
    coefficients = np.array([inputs.coefficients(theta) for theta in ends])
    basis = inputs.basis.reshape(coefficients.shape[1], y.size).T
    rows = np.c_[np.r_[basis, -basis], -np.ones(2 * y.size)]
    limits = np.r_[(y - inputs.offset.lower).ravel(), (inputs.offset.upper - y).ravel()]
    if inputs.limits is not None and inputs.coefficient_graph is None:
        rows = np.r_[rows, np.c_[inputs.limits.matrix, np.zeros(len(inputs.limits.bound))]]
        limits = np.r_[limits, inputs.limits.bound]
    ranges = [*zip(coefficients.min(0), coefficients.max(0), strict=True), (0, None)]
    return linprog(np.eye(len(ranges))[-1], rows, limits, bounds=ranges).fun


def check_holds(x, *stages, draws):
    perturbation, draw = d.chain(*stages)
    rng, parts = np.random.default_rng(2), members(perturbation, x)
    boxes = [perturbation.box(x), perturbation.box(x, d.RATE) if x.ndim == 1 else None]
    for _ in range(draws):
        y = draw(x, rng)

        def near(box, y=y):
            return np.abs(np.clip(y, box.lower, box.upper) - y).max() < 1e-12

        assert all(map(near, filter(None, boxes))), perturbation.options
        found = (distance(input_set(part), y) < 1e-7 for part in parts if near(part.box()))
        assert any(found), (perturbation.name, perturbation.options)


@pytest.mark.parametrize(("x", "stage"), SINGLES, ids=lambda v: v[0].name if len(v) == 2 else "")
def test_each_set_holds_the_points_of_its_definition(x, stage):
    check_holds(x, stage, draws=8)


@pytest.mark.parametrize(
    ("x", "stages"), [(CLIP, AUDIO), (SERIES, SENSORS)], ids=["clip", "series"]
)
def test_any_two_kinds_chain_in_any_order(x, stages):
    for pair in itertools.product(stages, repeat=2):
        if sum(stage[0].name == "drop" for stage in pair) < 2 or x is SERIES:
            check_holds(x, *pair, draws=1)


def test_a_chain_gives_the_exact_point_for_its_parameters():
    (member,) = members(sr.Mix(-10, FAN).then(sr.Gain(6)).then(sr.Hum(-20, 400)), CLIP)
    inputs, theta = (
        input_set(member),
        np.array([0.25, 0.55, 0.1, 2 * np.pi + np.arctan2(-0.8, 0.6)]),
    )
    fan = np.resize(FAN, 24) / d.rms(np.resize(FAN, 24)) * d.rms(CLIP)
    angle = 2 * np.pi * 400 * np.arange(24) / d.RATE + np.arctan2(-0.8, 0.6)
    expected = 0.55 * (CLIP + 0.25 * fan) + 0.1 * np.sqrt(2) * d.rms(CLIP) * np.sin(angle)
    assert np.allclose(inputs.point(theta, inputs.offset.centre, float), expected, 0, 1e-12)
    assert inputs.phasors == ((2, 3),)
    assert inputs.limits is None
    assert np.isfinite(inputs.knees).tolist() == [True, True, True, False]
    assert member.words(theta) == (
        "mix -12.04 dB, gain -5.19 dB, hum 400 Hz -20.0 dB at a phase of 307 degrees"
    )
    (other,) = members(sr.Mix(-30, RAIN, 0).then(sr.Gain(1)).then(sr.Hum(-25)), CLIP[:20])
    assert input_set(other).coefficient_graph is inputs.coefficient_graph


def test_points_behind_scaled_or_moved_noise_are_true_points():
    rng = np.random.default_rng(3)
    (member,) = members(sr.Linf(0.1).then(sr.Gain(6)), CLIP)
    inputs = input_set(member)
    assert inputs.offset.upper.max() == pytest.approx(0.1 * 10**0.3)
    assert np.allclose(
        inputs.point(np.array([0.6]), inputs.offset.upper, float), 0.6 * (CLIP + 0.1)
    )
    for lost, member in enumerate(members(sr.Linf(0.1).then(sr.Drop(1)), SERIES)[1:], 1):
        y = input_set(member).point(np.empty(0), rng.normal(size=SERIES.shape), float)
        assert (y[lost] == y[lost - 1]).all()
        assert np.abs(y - d.dropped(SERIES, [lost])).max() == pytest.approx(0.1)
    (member,) = members(sr.Gain(0.5).then(sr.Linf(0.5, clip=(-1, 1))), 8 * CLIP)
    inputs = input_set(member)
    y = inputs.point(inputs.parameters.upper, inputs.offset.upper, float)
    assert y.max() == 1


@pytest.mark.parametrize("steps", [23, 24])
def test_the_error_covers_the_rounding_of_the_basis(steps):
    x, mp = CLIP[:steps], mpmath.mp.clone()
    mp.dps = 40
    level = mp.sqrt(mp.fsum(mp.mpf(v) ** 2 for v in x) / steps) * mp.sqrt(2) / 10
    tone = [x[t] + level * mp.sin(2 * mp.pi * 3999 * t / d.RATE) for t in range(steps)]
    # Twice the band under 1000 Hz: bins 0 to 2. With 24 steps, bin 3 is on the edge.
    kernel = [
        mp.fsum(mp.cospi(mp.mpf(2 * k * t) / steps) for k in range(-2, 3)) for t in range(steps)
    ]
    louder = [
        x[t] + mp.fdot(x, [kernel[t - s] for s in range(steps)]) / steps for t in range(steps)
    ]
    for kind, exact in ((sr.Hum(-20, 3999), tone), (sr.Equaliser(7, [1000]), louder)):
        (member,) = members(kind, x)
        inputs = input_set(member)
        first = 1 if kind.name == "eq" else mp.mpf(1) / 10
        assert first <= inputs.parameters.upper[0]
        gaps = [abs(x[t] + first * mp.mpf(inputs.basis[0, t]) - exact[t]) for t in range(steps)]
        assert max(gaps) > 0
        assert (np.array(gaps, float) <= inputs.error).all()
        assert inputs.error.max() < 1e-8


def test_finite_kinds_list_every_case_once():
    lost = [c for n in range(3) for c in itertools.combinations(range(1, 5), n)]
    for kind, x, expected in (
        (sr.Drop(2), SERIES, [d.dropped(SERIES, each) for each in lost]),
        (sr.Shift(2), SERIES, [d.shifted(SERIES, k) for k in (0, 1, -1, 2, -2)]),
        (sr.Shift(1), CLIP, [d.shifted(CLIP, k) for k in (0, 1, -1)]),
    ):
        boxes = [input_set(member).offset for member in members(kind, x)]
        assert np.array_equal([box.lower for box in boxes], expected)
        assert np.array_equal([box.upper for box in boxes], expected)
        assert kind.combinations(sr.Sample(x)) == len(expected)
    assert len(members(sr.Drop(10**9), SERIES)) == 16
    assert not members(sr.Shift(10**9), CLIP)[-1].box().upper.any()


@pytest.mark.parametrize(("x", "stage"), SINGLES, ids=lambda v: v[0].name if len(v) == 2 else "")
def test_a_larger_eps_holds_a_smaller_one_and_not_the_reverse(x, stage):
    first = sr.Gain(1) if x is CLIP else sr.Scale(0.01)
    for wide in (stage[0], first.then(stage[0])):
        outer, inner = members(wide, x), members(wide.scaled(0.4), x)
        assert not all(any(holds(a, b) for a in inner) for b in outer)
        if stage[0].name != "star":  # whose directions grow, and not its ranges
            assert all(any(holds(a, b) for a in outer) for b in inner)


def test_recordings_and_bases_are_part_of_the_identity(tmp_path):
    soundfile.write(tmp_path / "fan.wav", FAN / 9, d.RATE)
    before = sr.Mix(-20, tmp_path / "fan.wav")
    soundfile.write(tmp_path / "fan.wav", RAIN / 9, d.RATE)
    assert before.options.startswith("noise=fan.wav@")
    assert before.at(-10).options == before.options != sr.Mix(-20, tmp_path / "fan.wav").options
    kinds = [sr.Directions(1, [[1, k]]) for k in (1, 2)] + [sr.Gain(k).then(before) for k in (1, 2)]
    kinds += [sr.UserStar(sr.Star([0, 0], [[1], [k]])) for k in (1, 2)]
    assert len({kind.options for kind in kinds}) == 6


@dataclass(frozen=True)
class Fade(sr.Perturbation):
    name = "fade"
    eps: float

    def disturb(self, signal, sample):
        ramp = sample.along_time(np.linspace(0, 1, len(sample.x)))
        return signal - sr.Parameter("fade", 0, self.eps) * (signal * ramp)


@dataclass(frozen=True)
class Upwards(sr.Perturbation):
    name = "up"
    eps: float

    def box(self, x):
        return Box(x, np.add(x, self.eps))


@dataclass(frozen=True)
class Doubled(sr.Perturbation):
    name = "doubled"
    eps: float

    def box(self, x):
        return sr.Linf(2 * self.eps).box(x)


def test_kinds_of_your_own_chain_like_any_other():
    box = Fade(0.5).then(Upwards(1)).then(Doubled(0.25)).box([4.0, 4.0, 4.0])
    assert np.allclose([box.lower, box.upper], [[3.5, 2.5, 1.5], [5.5, 5.5, 5.5]])
    assert Upwards(1).scaled(2).box([1.0]).upper == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sr.Gain(-3), "negative"),
        (lambda: sr.verify(sr.Dense([[1.0], [0]]), [[9.0]], sr.Scale(1e308)), "infinite"),
        (lambda: sr.Shift(1.5), "whole number"),
        (lambda: sr.Gain(3).then(0.1), "then takes a perturbation"),
        (lambda: sr.Mix(-20, np.zeros(9)), "is silent"),
        (lambda: sr.Mix(-20, np.ones((9, 2))), "2 channels"),
        (lambda: sr.Mix(-20, "nowhere.wav"), "no noise file"),
        (lambda: sr.Mix(-20, __file__), "not audio"),
        (lambda: sr.Mix(-20, np.r_[np.zeros(30), 1], 0).box(CLIP), "silent for the clip's 24"),
        (lambda: sr.Hum(-20, 4001).box(CLIP, 8000), "above half the sample rate"),
        (lambda: sr.Hum(-20, []), "numbers above 0"),
        (lambda: sr.Echo(-20, 0.03).box(CLIP, 8000), "in milliseconds"),
        (lambda: next(sr.Hum(-20).signals(sr.Sample(CLIP))), "needs the clips' sample rate"),
        (lambda: sr.Equaliser(3, [500, 5000]).box(CLIP, 8000), "above half the sample rate"),
        (lambda: sr.Bias(1).then(sr.Gain(3)).box(SERIES), "gain disturbs audio"),
        (lambda: sr.Bias(1, [3]).box(SERIES), "no feature 3"),
        (lambda: sr.Directions(1, np.ones((2, 3, 5))).box(SERIES), r"needs \[directions, 5, 3\]"),
        (lambda: sr.Directions(1, [1, 2]), "even for one direction"),
        (lambda: sr.Drop(4).box(np.ones((100, 2))), "limit of 100,000"),
        (lambda: sr.UserStar(sr.Star([5, 5], [[1], [1]])).box([0, 0]), "does not contain"),
    ],
)
def test_bad_input_gets_one_line(make, message):
    with pytest.raises(sr.InputError, match=message):
        make()


def test_what_lies_beyond_a_smaller_set_is_covered_by_slabs():
    kind = sr.Mix(-10, FAN).then(sr.Equaliser(6, [1000]))
    (outer,), (inner,) = members(kind, CLIP), members(kind.at(2), CLIP)
    slabs = [input_set(part).parameters for part in beyond(outer, inner, 4)]
    whole, known = input_set(outer).parameters, input_set(inner).parameters
    for theta in np.random.default_rng(4).uniform(whole.lower, whole.upper, (500, 3)):
        assert sum(box.contains(theta) for box in (known, *slabs)) == 1
    assert beyond(outer, inner, 3) == [outer]
    (outer,), (inner,) = members(sr.Hum(-20), CLIP), members(sr.Hum(-40), CLIP)
    (ring,) = [input_set(part).parameters for part in beyond(outer, inner, 4)]
    assert np.allclose([ring.lower, ring.upper], [[0.01, 0], [0.1, 2 * np.pi]])
    for other in (sr.Gain(1).then(sr.Linf(0.1)), sr.Linf(0.1).then(sr.Gain(2))):
        (outer,), (inner,) = members(other, CLIP), members(other.scaled(0.5), CLIP)
        assert beyond(outer, inner, 99) == [outer]

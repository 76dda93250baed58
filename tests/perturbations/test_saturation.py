"""Audio saturates at full scale: in sets, in the composed program, and in verdicts."""

import itertools

import numpy as np
import onnxruntime
import pytest

import starreach as sr
from starreach.engines.domains.zonotope.passes import ZonotopePass
from starreach.engines.parameterisation import composed
from starreach.ir.lowering import lower
from starreach.perturbations.containment import holds
from starreach.perturbations.conversion import input_set
from starreach.sets.box import Box
from tests.networks import log_bands
from tests.perturbations import definitions as d

RNG = np.random.default_rng(0)
LOUD, FAN = RNG.uniform(-0.95, 0.95, 24), RNG.normal(size=50)
HEARD = [d.gain(6), d.mix(-6, FAN), d.hum(-6, 900), d.eq(4, 2000), d.echo(-6, 0.5)]
HEARD.append(d.reverb(-6, FAN[:7]))
OTHERS = [d.decibel(-30), d.shift(1), d.scale(0.2), d.bias(0.1), d.linf(0.2, clip=(-1, 1))]


def members(perturbation, x):
    return list(perturbation.signals(sr.Sample(x, d.RATE)))


def test_the_box_of_any_pair_of_kinds_holds_the_points_of_its_definition():
    rng = np.random.default_rng(1)
    for pair in itertools.product(HEARD + OTHERS, repeat=2):
        kind, draw = d.chain(*pair)
        box = kind.box(LOUD, d.RATE)
        for y in (draw(LOUD, rng) for _ in range(10)):
            assert np.abs(y.clip(box.lower, box.upper) - y).max() < 1e-12, kind.name
        if pair[1] in HEARD:
            assert max(box.upper.max(), -box.lower.min()) == 1, kind.name


def test_only_the_audio_kinds_saturate_and_only_after_the_last():
    x = np.array([0.8, -0.8, 0.1])
    assert sr.Decibel(-6).box(x).upper[0] > 1.2
    assert sr.Gain(6).then(sr.Linf(0.25)).box(x).upper[0] == pytest.approx(1.25)
    (member,) = members(sr.Gain(20).then(sr.Gain(20)), x)
    inputs = input_set(member)
    there_and_back = inputs.point(np.array([10, 0.1]), inputs.offset.centre, float)
    assert there_and_back == pytest.approx(x)
    assert inputs.point(np.array([2, 2]), inputs.offset.centre, float).tolist() == [1, -1, 0.4]


def test_the_level_comes_from_all_the_clips_or_from_the_user():
    quiet, gain = np.array([0.5]), sr.Gain(20)
    for clips, level, options, top in (
        ([quiet], None, "", 1),
        ([quiet, np.array([3000.0])], None, "full_scale=inf", 5),
        ([quiet], np.inf, "full_scale=inf", 5),
        ([quiet], 0.75, "full_scale=0.75", 0.75),
    ):
        bound = gain.bound(clips, None, level).at(3).at(20).scaled(1)
        assert (bound.options, bound.box(quiet).upper[0]) == (options, pytest.approx(top))
    assert sr.Decibel(-20).bound([quiet], None, 0.5).options == ""
    for level in (0, -1, np.nan, "1"):
        with pytest.raises(sr.InputError, match="above 0"):
            gain.bound([quiet], None, level)


def test_a_clip_that_cannot_reach_full_scale_has_the_program_of_no_saturation():
    graph = log_bands()
    x = np.random.default_rng(2).uniform(-0.4, 0.4, graph.input_shape).ravel()
    programs = []
    for level in (1, np.inf):
        (member,) = members(sr.Gain(6).bound([x], None, level), x)
        inputs = input_set(member, lambda y: y.reshape(graph.input_shape))
        assert (inputs.saturation, inputs.realise) == (None, None)
        programs.append(composed(lower(graph), inputs, "real").program)
    assert np.array_equal(programs[0].first, programs[1].first)
    assert np.array_equal(programs[0].slack, programs[1].slack)


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize(
    "stages",
    [
        *([stage] for stage in HEARD),
        [d.mix(-6, FAN), d.gain(6)],
        [d.gain(6), d.hum(-10, 900), d.bias(0.01)],
        [d.gain(6), d.shift(1)],
    ],
    ids=lambda stages: "+".join(part.name for part, _ in stages),
)
def test_the_program_at_each_point_is_the_model_on_the_clipped_audio(stages, arithmetic):
    graph, rng = log_bands(), np.random.default_rng(3)
    x = rng.uniform(-1.5, 1.5, graph.input_size).clip(-0.97, 0.97)
    x[len(x) // 2 :] /= 8  # Some frames then stay linear in the parameters.
    kind = d.chain(*stages)[0]
    member, linear = (members(kind.bound([x], None, level), x)[-1] for level in (1, np.inf))
    inputs, plain = (input_set(m, lambda y: y.reshape(graph.input_shape)) for m in (member, linear))
    program = composed(lower(graph), inputs, arithmetic).program
    whole = ZonotopePass(program, inputs.parameters, arithmetic=arithmetic)
    assert whole.run()
    everywhere, clipped = whole.state.values[whole.packed.outputs][: graph.output.size], 0
    for theta in rng.uniform(
        inputs.parameters.lower, inputs.parameters.upper, (12, len(member.parameters))
    ):
        theta = inputs.allowed(theta)
        bias = theta[-1] if kind.name.endswith("bias") else 0.0
        loud = plain.point(theta, plain.offset.centre, float) - bias
        y, clipped = loud.clip(-1, 1) + bias, clipped + (np.abs(loud) > 1).any()
        assert np.allclose(inputs.point(theta, inputs.offset.centre, float), y, 0, 1e-12)
        assert np.allclose(inputs.offset.centre + inputs.moved(theta), y, 0, 1e-12)
        moved = inputs.saturated_graph().evaluate(inputs.coefficients(theta))
        assert np.allclose(inputs.offset.centre + moved, y, 0, 1e-12)
        here = ZonotopePass(program, Box(theta, theta), arithmetic=arithmetic)
        assert here.run()
        near, true = here.state.values[here.packed.outputs][: graph.output.size], graph.evaluate(y)
        for v in (everywhere, near):
            assert ((v["lower"] - 1e-9 <= true.ravel()) & (true.ravel() <= v["upper"] + 1e-9)).all()
        assert (near["upper"] - near["lower"]).max() < (1e-5 if arithmetic == "real" else 0.1)
    assert clipped


def test_a_louder_set_holds_a_quieter_one_only_at_the_same_full_scale():
    def member(eps, level):
        return members(sr.Gain(eps).bound([LOUD], None, level), LOUD)[0]

    assert holds(member(6, 1), member(3, 1))
    assert holds(member(6, 1), member(0.1, 1))
    assert not holds(member(6, 1), member(3, np.inf))
    assert not holds(member(6, np.inf), member(3, 1))
    assert not holds(member(6, 1), member(3, 1.1))


@pytest.mark.parametrize("method", ["auto", "star", "deeppoly", "star-lp", "exact-star"])
def test_a_verdict_follows_the_clipped_audio(method):
    # The first value is ahead of the second at any gain, until it saturates and 0.9·g passes 1.2.
    ahead, data = sr.Dense([[1.2, 0.0], [0.0, 1.8]]), sr.Dataset([[0.8, 0.5]], [0], sample_rate=8)
    turn = 20 * np.log10(1.2 / 0.9)
    safe, unsafe = sr.verify(
        ahead, data, [sr.Gain(turn - 0.4), sr.Gain(turn + 0.1)], method=method
    ).rows
    assert safe.verdict == "verified"
    assert unsafe.verdict == ("falsified" if method in ("auto", "exact-star") else "unknown")


def test_gain_past_full_scale_is_refuted_by_a_clip_that_a_file_can_hold():
    path, data = sr.case_studies.model_path("fsdd_defended"), sr.case_studies.synthetic_digits(3)
    report = sr.verify(path, data, sr.Gain(12), samples=[4], timeout=60)
    (row,), session = report.rows, onnxruntime.InferenceSession(path)
    assert row.verdict == "falsified"
    found = report.counterexample(row)
    assert np.abs(found).max() == 1
    assert session.run(None, {session.get_inputs()[0].name: found})[0].argmax() != row.label

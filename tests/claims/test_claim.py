"""The claim holds all that a verdict depends on, says it in words, and is a folder's key."""

import hashlib
import json
from dataclasses import dataclass, fields, replace

import numpy as np
import onnx
import onnxruntime
import pytest

import starreach as sr
from starreach.claims.claim import Claim
from starreach.claims.options import split_options
from starreach.claims.problem import VerificationProblem
from tests.importers.oracles import model, node

FIRST_WINS, DATA = sr.Dense(np.eye(2)), sr.Dataset([[3.0, 1.0]], [0])


def claim_of(model, data, *perturbations, **options):
    return VerificationProblem(model, data, perturbations, *split_options(options)).claim("verify")


@pytest.fixture
def keyword_spotter(tmp_path):
    """A file behind a front end, in a stream, with a fixed input; and its claim."""
    nodes = [
        node("ReduceMean", "x axes", "m", keepdims=0),
        node("Mul", "m k", "s"),
        node("MatMul", "s w"),
    ]
    proto = model(nodes, [1, "T", 3], {"axes": [1], "w": np.eye(3, 2)}, inputs={"k": []})
    onnx.save(proto, path := tmp_path / "m.onnx")
    front = sr.MFCC(sample_rate=8000, frame_length=64, frame_step=32, filters=6, coefficients=3)
    stream = sr.Stream(front.before(sr.load_model(path, inputs={"k": 2.0})), 128, 64)
    data = sr.Dataset([np.sin(np.arange(256.0)) / 2], sample_rate=8000)
    return path, claim_of(stream, data, sr.Gain(3), sr.Gain(6), never=1)


def test_the_claim_says_what_is_deployed(keyword_spotter):
    path, claim = keyword_spotter
    assert claim.model_sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    text = "\n".join(claim.sentences())
    for words in (
        claim.model_sha256,
        f"onnxruntime {onnxruntime.__version__}",
        "frame_step = 32",
        "a window of 128 samples or time steps every 64",
        "the input k is 2",
        "8000 Hz",
        "input axes: batch, time",
        "never fires",
        "by up to 3 dB or 6 dB. Samples saturate at ±1.",
        "real arithmetic",
    ):
        assert words in text
    assert "does not show accuracy" in " ".join(claim.not_covered())


def test_every_field_is_part_of_the_key_and_survives_storage(keyword_spotter):
    _, claim = keyword_spotter
    assert Claim.from_json(json.loads(json.dumps(claim.to_json())) | {"title": "t"}) == claim
    assert claim.difference(claim) is None
    claim = replace(claim, trace_sha256="a")
    other = {"sets": {"gain": {"identity": {}}}, "settings": {"arithmetic": "float32"}}
    for name in {each.name for each in fields(Claim)} - {"unrecorded"}:
        changed = replace(claim, **{name: other.get(name, "other")})
        assert claim.difference(changed).startswith("another "), name


def test_what_an_old_folder_did_not_record_matches_anything_and_is_said(keyword_spotter):
    _, claim = keyword_spotter
    old = Claim.from_json({k: v for k, v in claim.to_json().items() if k != "front_end"})
    assert old.difference(claim) is None
    assert old.not_covered()[-1].endswith("no record of the front end.")
    assert old.joined(claim) == claim


def test_a_folder_gains_sets_and_sizes():
    first = claim_of(FIRST_WINS, DATA, sr.Linf(0.5))
    second = claim_of(FIRST_WINS, DATA, sr.Linf(2), sr.L2(1))
    assert first.difference(second) is None
    sets = first.joined(second).sets
    assert {key: each["sizes"] for key, each in sets.items()} == {"linf": ["0.5", "2"], "l2": ["1"]}


def test_the_claim_is_printed_before_a_run(capsys):
    report = sr.verify(FIRST_WINS, DATA, sr.Linf(0.5), progress=True)
    printed = capsys.readouterr().out
    assert all(line in printed for line in report.claim.sentences() + report.claim.not_covered())


def offset(default):
    @dataclass(frozen=True)
    class Offset(sr.Perturbation):
        name = "offset"
        eps: float
        size: float = default

        def disturb(self, signal, sample):
            return signal + sr.Parameter("offset", 0, self.eps) * np.array([0, self.size])

    return Offset(1.0)


def test_an_edited_kind_does_not_resume(tmp_path):
    assert sr.verify(FIRST_WINS, DATA, offset(1.0), out=tmp_path).rows[0].verdict == "verified"
    assert sr.verify(FIRST_WINS, DATA, offset(5.0), out=tmp_path).rows[0].verdict == "falsified"


@pytest.mark.parametrize("rates", [(8000, None), (None, 8000), (8000, 16000)])
def test_a_sample_rate_that_is_left_out_is_another_claim(tmp_path, rates):
    given = FIRST_WINS, DATA, sr.Bias(1.5)
    sr.verify(*given, layout="bf", sample_rate=rates[0], out=tmp_path)
    with pytest.raises(sr.InputError, match="another sample rate"):
        sr.verify(*given, layout="bf", sample_rate=rates[1], out=tmp_path)


def test_a_coarse_radius_does_not_resume_as_a_tight_one(tmp_path):
    sr.radius(FIRST_WINS, DATA, sr.Linf, precision=0.5, out=tmp_path)
    with pytest.raises(sr.InputError, match=r"another precision \(0.5, not 0.01\)"):
        sr.radius(FIRST_WINS, DATA, sr.Linf, out=tmp_path)


@pytest.mark.parametrize("function", [sr.verify, sr.radius])
def test_full_scale_reaches_the_set_and_its_rows(function):
    # Class 1 starts where the first sample passes 1.2, which saturation at 1 never lets it.
    given = sr.Dense([[0.0, 0], [1, 0]], [1.2, 0]), sr.Dataset([[0.9, 0.1]], [0]), sr.Gain(6)
    rows = [function(*given, full_scale=level, timeout=2).rows[0] for level in (None, 2, np.inf)]
    assert [row.options for row in rows] == ["", "full_scale=2", "full_scale=inf"]
    assert [bool(row.becomes) for row in rows] == [False, True, True]
    with pytest.raises(sr.InputError, match="`full_scale=` is for the audio kinds"):
        function(*given[:2], sr.Linf(0.1), full_scale=1)


def test_a_session_configuration_is_part_of_the_runtime():
    proto, entries = model([node("Relu", "x")], [1, 2]), {"session.disable_quant_qdq": "1"}
    plain, other = (claim_of(sr.load_model(proto, session_config=c), DATA) for c in (None, entries))
    assert other.runtime == f"{plain.runtime} with session.disable_quant_qdq=1"

"""What tells one set from another, and how a set reads."""

import json
import sys
import types
from dataclasses import dataclass
from functools import cache

import cloudpickle
import numpy as np
import pytest

import starreach as sr
from starreach.perturbations import KINDS

SOURCE = """
from dataclasses import dataclass
import numpy as np
import starreach as sr

TABLE = np.array([0.0, {table}])

def helper():
    return TABLE * {helper}  {comment}

def make(closed):
    @dataclass(frozen=True)
    class Offset(sr.Perturbation):
        name = "offset"
        eps: float
        size: float = {default}
        FACTOR = {attribute}

        def disturb(self, signal, sample):
            return signal + sr.Parameter("offset", 0, self.eps) * (helper() {sign} closed)

    return Offset
"""
PLAIN = {"table": 1, "helper": 1, "comment": "", "default": 1.0, "attribute": 1, "sign": "+"}


def offset(closed=1.0, **changes):
    module = types.ModuleType("users_own")
    exec(SOURCE.format(**PLAIN | changes), vars(module))
    return module.make(closed)(0.5)


@pytest.fixture(autouse=True)
def users_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "users_own", types.ModuleType("users_own"))


def test_a_kind_of_your_own_is_known_by_all_that_its_code_reads():
    edits = [{"table": 2}, {"helper": 2}, {"default": 2.0}, {"attribute": 2}, {"sign": "-"}]
    kinds = [offset(), offset(closed=2.0), *(offset(**edit) for edit in edits)]
    assert len({kind.options for kind in kinds}) == len(kinds)
    assert len({sr.Gain(1).then(kind).options for kind in kinds}) == len(kinds)
    same = offset(comment="# A comment\n").at(3)
    assert (same.options, same.identity()) == (kinds[0].options, kinds[0].identity())


def test_a_file_that_a_kind_names_and_a_cached_helper_count_too(tmp_path):
    def kind(factor):
        @cache
        def helper():
            return factor

        @dataclass(frozen=True)
        class Response(sr.Perturbation):
            name = "response"
            eps: float
            path: str

            def disturb(self, signal, sample):
                return signal * np.load(self.path) * helper()

        return Response(1, str(tmp_path / "response.npy"))

    np.save(tmp_path / "response.npy", 1.0)
    before = kind(1).options
    assert before == kind(1).options != kind(2).options
    np.save(tmp_path / "response.npy", 2.0)
    assert kind(1).options != before


def test_a_bound_set_keeps_its_options_in_a_worker():
    kind = sr.Gain(1).then(offset()).bound([np.zeros(2)], 8000, 2)
    assert cloudpickle.loads(cloudpickle.dumps(kind)).at(9).options == kind.options


def test_an_identity_has_every_field_and_is_plain_json():
    chain = sr.Mix(-20, [1.0, 2.0]).then(sr.Linf(1, clip=(0, np.inf))).then(sr.SFSI(0.1))
    identity = chain.identity()
    assert json.loads(json.dumps(identity, allow_nan=False)) == identity == chain.at(1).identity()
    mix, linf, sfsi = identity["parts"]
    assert (mix["eps"], mix["offsets"], len(mix["noise"][0]["sha256"])) == (-20, None, 64)
    assert (linf["clip"], sfsi) == ([0, "inf"], {"kind": "sfsi", "feature": 0, "step": -1})


def test_each_set_reads_as_a_sentence():
    assert all("ε" in kind.description.definition for kind in KINDS.values())
    assert sr.Gain(3).then(sr.SNR(-40)).sentence() == (
        "The clip is louder or quieter by up to 3 dB; then noise of any shape is added at up to "
        "-40 dB (40 dB SNR). Samples saturate at ±1 after gain."
    )
    assert sr.Scale(0.1).sentence([0.1, 0.2]) == (
        "Each feature is scaled up or down by up to 10% or 20%."
    )
    assert sr.Gain(3).bound([], None, np.inf).sentence([]) == (
        "The clip is louder or quieter by up to ε. Samples do not saturate."
    )


def test_a_series_without_a_rate_is_never_shifted_as_audio():
    x = np.array([10.0, 11, 12, 11])
    series, audio = sr.Shift(1).bound([x]), sr.Shift(1).bound([x], 8000)
    assert (series.options, series.box(x).lower.min()) == ("fill=edge", 10)
    assert (audio.options, audio.box(x, 8000).lower.min()) == ("", 0)
    assert sr.Gain(0).then(sr.Shift(1)).box(x).lower.min() == 0

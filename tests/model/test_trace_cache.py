"""Whatever way a weight changes, the next call and the next proof use the new one."""

import pickle
import threading

import numpy as np
import pytest

import starreach as sr
from starreach.model.trace_cache import graph_digest, unchanging

SAFE, WEAK = np.array([[1.0, 0], [0, 0]]), np.array([[1.0, 0], [0, 2]])
GLOBAL = SAFE.copy()


class Private(sr.Model):
    def __init__(self, weight):
        self._layer, self._lock = sr.Dense(weight), threading.Lock()

    def build(self, x):
        return self._layer.build(x)


class Global(sr.Model):
    def build(self, x):
        return x.linear(GLOBAL)


def in_place():
    layer = sr.Dense(SAFE)
    return layer, lambda weight: np.copyto(layer.weight, weight)


def assigned():
    layer = sr.Dense(SAFE)
    return layer, lambda weight: setattr(layer, "weight", weight.tolist())


def nested():
    layer, edit = in_place()
    return sr.Sequential(sr.Sequential(layer), sr.Activation("softmax")), edit


def private():
    model = Private(SAFE)
    return sr.Sequential(model), lambda weight: np.copyto(model._layer.weight, weight)


def closure():
    weights = [SAFE]

    class Closure(sr.Model):
        def build(self, x):
            return x.linear(weights[-1])

    return Closure(), weights.append


def in_a_global():
    GLOBAL[:] = SAFE
    return Global(), lambda weight: np.copyto(GLOBAL, weight)


WAYS = [in_place, assigned, nested, private, closure, in_a_global]


def verdict(model, **options):
    return sr.verify(model, sr.Dataset([[3.0, 1.0]], [0]), sr.Linf(1), **options).rows[0].verdict


@pytest.mark.parametrize("way", WAYS)
def test_the_next_proof_uses_the_new_weights(way):
    model, edit = way()
    star = sr.Star.from_bounds([0, 2], [0.5, 3])
    for weight, expected in (SAFE, "verified"), (WEAK, "falsified"), (SAFE, "verified"):
        edit(weight)
        assert verdict(model) == expected
        assert model([0.25, 2.5]).argmax() == (weight is WEAK)
        assert sr.reach(model, star).bounds()[0].argmax() == (weight is WEAK)


def test_a_restored_copy_does_not_revive_the_edited_array():
    layer = sr.Dense(SAFE)
    assert layer([3.0, 1.0]).tolist() == [3, 0]
    saved = layer.weight.copy()
    layer.weight[:] = WEAK
    layer.weight = saved
    assert layer([3.0, 1.0]).tolist() == [3, 0]


def test_an_unchanged_model_is_traced_once():
    layer, mine = sr.Dense(SAFE), Private(SAFE)
    assert layer.graph((1, 2)) is layer.graph((1, 2))
    with unchanging(object()):
        assert mine.graph((1, 2)) is mine.graph((1, 2))


def test_private_weights_survive_pickling_and_a_lock_does_not_stop_it():
    copy = pickle.loads(pickle.dumps(Private(WEAK)))
    digests = [graph_digest(model.graph((1, 2))) for model in (copy, Private(WEAK), Private(SAFE))]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("way", WAYS)
def test_a_folder_is_refused_once_the_weights_change(way, tmp_path):
    model, edit = way()
    assert verdict(model, out=tmp_path) == verdict(model, out=tmp_path) == "verified"
    edit(WEAK)
    with pytest.raises(sr.InputError, match="another model"):
        verdict(model, out=tmp_path)


def test_a_worker_proves_nothing_about_other_weights():
    model, edit = in_a_global()
    edit(WEAK)
    (row,) = sr.verify(model, sr.Dataset([[3.0, 1.0]], [0]), sr.Linf(1), isolate=True).rows
    assert row.verdict == "error"
    assert "differs from the caller's" in row.note


def test_a_loaded_file_is_traced_once():
    model = sr.load_model(sr.case_studies.model_path("vowels_lstm"))
    assert model.graph((1, 2, 12)) is model.graph((1, 2, 12))

import subprocess

import joblib
import numpy as np
import pytest
from numba.core import event

import starreach as sr
from starreach.engines.settings import Settings
from starreach.studies.workers import ahead


def rehearsed(dtype):
    calls = {}
    ahead.rehearse(
        dtype, lambda entry, kinds: calls.update({entry.py_func.__name__: (entry, kinds)})
    )
    return calls


@pytest.mark.parametrize(("dtype", "units"), [("float64", 3), ("float32", 48)])
def test_the_rehearsal_has_the_types_of_a_real_query(dtype, units):
    rng = np.random.default_rng(0)
    cell = sr.LSTM(rng.normal(size=(4 * units, 2)), rng.normal(size=(4 * units, units)))
    model, data = sr.Sequential(cell, sr.Dense(np.ones((1, units)))), sr.Dataset([np.zeros((6, 2))])
    # True, since each h is in (−1, 1), but too close for any stage to end the query early.
    reached = max(model(rng.uniform(-2, 2, (6, 2))).max() for _ in range(300))
    prop = sr.Property(-np.ones((1, 1)), np.array([(reached + 3 * units) / 4]), np.zeros(1, int))
    sr.verify(model, data, sr.Linf(2.0), prop=prop, timeout=1)

    calls = rehearsed(dtype)
    for name in "run", "bound_group", "forward", "substitute", "explore", "tighten":
        entry, kinds = calls[name]
        assert kinds in entry.signatures, name


@pytest.mark.parametrize(
    ("method", "kernel", "cores", "starts"),
    [
        ("auto", "run", 2, 1),
        ("star", "run", 2, 0),
        ("auto", "explore", 2, 0),
        ("auto", "run", 1, 0),
    ],
)
def test_a_process_starts_with_the_first_pass_and_ends_with_the_study(
    monkeypatch, method, kernel, cores, starts
):
    entry, kinds = rehearsed("float32")[kernel]
    started, start = [], subprocess.Popen
    monkeypatch.setattr(joblib, "cpu_count", lambda: cores)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    with (
        ahead.compiling_ahead(Settings(method=method)),
        event.trigger_event("numba:compile", data={"dispatcher": entry, "args": kinds}),
    ):
        assert [process.args[-1] for process in started] == ["float32"] * starts
    assert all(process.returncode is not None for process in started)

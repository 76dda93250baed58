import pickle
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import starreach as sr
from starreach.engines import decide
from starreach.engines.query import Outcome
from starreach.studies.sweep import Sweep
from tests.studies.models import Faulty, first_wins, pairs

DATA = pairs(2, 3, 0.5, -1, 4, 5)
SWEEP = [sr.Linf(0.25), sr.Linf(1), sr.Linf(2.5)]
#: Only sample 1 at ε = 1 reaches it.
TRIGGER = 7


def answers(report):
    return {row.key: (row.verdict, row.margin_lower) for row in report.rows}


def expected(*errors):
    clean = answers(sr.verify(first_wins(), DATA, SWEEP, method="star"))
    return clean | dict.fromkeys(errors, ("error", float("-inf")))


def test_a_query_that_kills_its_worker_is_one_error_row():
    report = sr.verify(Faulty("kill", TRIGGER), DATA, SWEEP, method="star", jobs=2)
    assert answers(report) == expected((1, "linf", "", 1))
    assert "worker process died" in str(report)


def test_a_worker_that_joblib_replaces_gets_the_model_again(recwarn):
    pytest.importorskip("psutil")
    report = sr.verify(Faulty("grow", TRIGGER), DATA, SWEEP, method="star", isolate=True)
    assert answers(report) == expected()
    assert not recwarn


def test_one_job_uses_one_blas_thread(monkeypatch):
    from threadpoolctl import threadpool_limits

    def count_threads(*_):
        return Outcome(max(pool["num_threads"] for pool in threadpool_info()), "test")

    monkeypatch.setattr(decide, "decide", count_threads)
    with threadpool_limits(2):
        assert sr.verify(first_wins(), pairs(1), sr.Linf(0)).rows[0].margin_lower == 1


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"allowed_failures": 1, "dashboard_address": "127.0.0.1:0"},
        silence_logs=100,
    ) as cluster:
        yield cluster


def test_a_cluster_loses_nothing_with_a_worker(cluster, tmp_path):
    model = Faulty("kill", TRIGGER, once=str(tmp_path / "killed"))
    report = sr.verify(model, DATA, SWEEP, method="star", scheduler=cluster.scheduler_address)
    assert (tmp_path / "killed").exists()
    assert answers(report) == expected()
    assert not [name for name in cluster.scheduler.worker_plugins if "starreach" in name]


def test_a_query_that_kills_every_worker_of_a_cluster_is_one_error_row(cluster):
    cluster.scheduler.allowed_failures = 0
    model, address = Faulty("kill", TRIGGER), cluster.scheduler_address
    report = sr.verify(model, DATA, SWEEP, method="star", scheduler=address)
    assert answers(report) == expected((1, "linf", "", 1))


def test_a_cluster_with_no_workers_left_says_so(monkeypatch):
    distributed = pytest.importorskip("distributed")
    from starreach.studies.workers import cluster as module

    monkeypatch.setattr(module, "WARN_AFTER", 0)
    monkeypatch.setattr(module, "GIVE_UP_AFTER", 0)
    here = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **here) as local:
        pool = module.ClusterPool(None, local.scheduler_address)
        local.scale(0)
        time.sleep(1.1)
        with pytest.warns(UserWarning, match="no workers left; waiting"):
            pool.check()
        with pytest.raises(sr.InputError, match="no workers left; start some"):
            pool.check()
        pool.close()


def test_a_task_travels_without_its_recording(monkeypatch):
    sizes, real = [], Sweep.step

    def step(task, context):
        sizes.append(len(pickle.dumps(task)))
        return real(task, context)

    monkeypatch.setattr(Sweep, "step", step)
    fan, data = np.cos(np.arange(100_000)), sr.Dataset([[0.5, 0.1]], [0], sample_rate=8000)
    report = sr.verify(first_wins(), data, [sr.Mix(-40, fan), sr.Mix(-30, fan)], method="star")
    assert [row.verdict for row in report.rows] == ["verified"] * 2
    assert max(sizes) < fan.nbytes / 100

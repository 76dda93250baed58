"""Workers share a search, and neither a dead worker nor Ctrl-C gives a traceback."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor

import joblib
import numpy as np
import pytest

from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.branching.driver import BranchAndBound
from starreach.engines.branching.hyperplanes.splitting import HyperplaneSplitting
from starreach.engines.branching.workers import WorkerPools
from starreach.engines.decide import decide
from starreach.engines.findings import Findings
from starreach.engines.settings import Settings
from tests.engines.branching.test_search import above, least
from tests.networks import around, eager_workers, lstm


class Fatal(HyperplaneSplitting):
    """Any worker process that explores it is killed, as the system does when memory runs out."""

    def explore(self, *arguments):
        if multiprocessing.parent_process():
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return super().explore(*arguments)


def proved_by_two_workers(kind, needs_processes):
    graph = lstm(steps=8, units=8, gain=2.5)
    box = around(graph, 0.03)
    truth, one_pass = least(graph, box), decide(above(graph, box, 0), Settings("star")).margin_lower
    level = (truth + 2 * one_pass) / 3
    findings = Findings(above(graph, box, level), Settings())
    strategy = kind(findings.problem)
    strategy.needs_processes = needs_processes
    search = BranchAndBound(findings, [strategy], Attack(findings), jobs=2)
    with eager_workers():
        search.run(Deadline(300))
    assert 0 < findings.lower[0] <= truth - level
    return search


@pytest.mark.parametrize(
    ("needs_processes", "up"),
    [(False, True), (True, True), (True, False)],
    ids=["threads", "processes", "processes that never start"],
)
def test_workers_share_a_search(monkeypatch, needs_processes, up):
    monkeypatch.setattr(WorkerPools, "has_processes", lambda _: up)
    search = proved_by_two_workers(HyperplaneSplitting, needs_processes)
    assert bool(search._in_processes) == (needs_processes and up)
    assert joblib.Parallel(2)(joblib.delayed(abs)(k) for k in (-1, -2)) == [1, 2]


def test_the_search_goes_on_when_a_worker_is_killed(monkeypatch, capfd):
    pools = set()
    monkeypatch.setattr(WorkerPools, "has_processes", lambda self: not pools.add(self))
    proved_by_two_workers(Fatal, True)
    assert [each.broken for each in pools] == [True]
    assert "Traceback" not in capfd.readouterr().err


def test_a_worker_that_died_between_queries_is_replaced():
    with WorkerPools(2) as pools:
        assert isinstance(pools.processes.submit(os._exit, 1).exception(), BrokenExecutor)
    with WorkerPools(2) as pools:
        deadline = Deadline(300)
        while not (pools.has_processes() or pools.broken or deadline.passed):
            time.sleep(0.05)
        assert pools.has_processes()
        assert pools.processes.submit(np.abs, -3).result() == 3


INTERRUPTED = """
import os, signal, sys, threading, time
from starreach.engines.branching.workers import WorkerPools

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with WorkerPools(2) as pools:
        pools.processes
        threading.Timer(float(sys.argv[1]), os.killpg, (0, signal.SIGINT)).start()
        pools.has_processes()
        time.sleep(300)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.skipif(os.name != "posix", reason="Ctrl-C is sent to a process group")
@pytest.mark.parametrize("delay", [0.005, 0.5])
def test_ctrl_c_while_the_processes_start_prints_no_traceback(delay):
    """The pipes close only once every worker has ended too."""
    command = [sys.executable, "-c", INTERRUPTED, str(delay)]
    run = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "interrupted\n", "")

"""The scripts in vnncomp_scripts/, called as the competition calls them."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.folders import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="they are shell scripts")


def call(script, *words):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "vnncomp_scripts" / script, *map(str, words)]
    return subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)


def test_an_instance_with_a_list_of_networks(evidence, tmp_path):
    pytest.importorskip("vnnlib")
    for name in ("onnx", "vnnlib"):
        shutil.copytree(evidence / "cases/vnnlib-2", tmp_path / name)
    networks, out = [("f", "onnx/model.onnx"), ("g", "onnx/model.onnx")], tmp_path / "out.txt"
    done = call("run_instance.sh", "v1", "any", networks, tmp_path / "vnnlib/prop.vnnlib", out, 100)
    assert (done.returncode, out.read_text()) == (0, "unsat\n")


def test_bad_input_leaves_no_earlier_answer(tmp_path):
    (out := tmp_path / "out.txt").write_text("unsat\n")
    done = call("run_instance.sh", "v1", "any", "no.onnx", tmp_path / "no.vnnlib", out, 10)
    assert (done.returncode, out.read_text()) == (1, "error\n")
    assert done.stderr.startswith("starreach: error: cannot read")


@pytest.mark.parametrize("script", ["install_tool.sh", "prepare_instance.sh", "run_instance.sh"])
def test_another_version_of_the_interface_is_refused(script):
    done = call(script, "v2")
    assert (done.returncode, done.stderr[:6]) == (2, "usage:")


def test_the_warm_up_s_networks_load_and_have_equal_outputs():
    warm_up = runpy.run_path(str(ROOT / "vnncomp_scripts/warm_up.py"))
    for layer in warm_up["LAYERS"].values():
        ((a, b),) = warm_up["network"](layer, 2)(np.random.default_rng(0).normal(size=(1, 4, 2, 2)))
        assert a == pytest.approx(b)
        assert a != 0


def test_the_warm_up_searches_for_longer_on_a_slower_machine(monkeypatch):
    warm_up, timeouts = runpy.run_path(str(ROOT / "vnncomp_scripts/warm_up.py")), {}
    for seconds in (0.1, 1.0):

        def verify(*_, timeout, method="auto", seconds=seconds):
            timeouts[method, seconds] = timeout
            return SimpleNamespace(seconds=seconds)

        monkeypatch.setattr(warm_up["sr"], "verify_vnnlib", verify)
        warm_up["compile_for"](None, None)
    assert timeouts["auto", 1.0] == pytest.approx(10 * timeouts["auto", 0.1])


def test_the_result_replaces_no_file_of_another_kind(tmp_path):
    (out := tmp_path / "notes.txt").write_text("mine")
    done = call("run_instance.sh", "v1", "any", "no.onnx", tmp_path / "no.vnnlib", out, 10)
    assert (done.returncode, out.read_text()) == (1, "mine")

"""benchmarks/download.py, against a server on this machine that stands in for the makers'."""

import csv
import hashlib
import importlib
import io
import os
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import onnxruntime
import pytest
import soundfile

from benchmarks.folders import EVIDENCE, ROOT
from starreach.datasets import speech

VOTE = "acasxu,./benchmarks/acasxu/n.onnx,./benchmarks/acasxu/./p.vnnlib,0.1,{},1.0\n"
FILES = {
    "starv/a.onnx": "a",
    "starv/b.onnx": "b",
    "acasxu/onnx/n.onnx": "n",
    "acasxu/published_instances.csv": "n.onnx,p.vnnlib,116\nother.onnx,p.vnnlib,116\n",
    **{f"answers/2021/{a}.csv": VOTE.format(a) for a in ("holds", "UNSAT", "violated", "timeout")},
}


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def download(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("download")


class Makers:
    def __init__(self, folder, download, capsys):
        self.site, self.got, self.list = folder / "site", folder / "got", folder / "list.csv"
        self.download, self.capsys = download, capsys
        rows = [f"{name},o/r,c,{name},{sha256(text.encode())}" for name, text in FILES.items()]
        self.list.write_text("\n".join(["name,repository,commit,path,sha256", *rows]))
        for name, text in FILES.items():
            self.publish(name, text.encode())
        self.server = HTTPServer(
            ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=self.site)
        )
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, name, content, under="raw.githubusercontent.com/o/r/c"):
        (path := self.site / under / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def __call__(self, *names):
        mirror = f"http://127.0.0.1:{self.server.server_port}"
        words = ["--to", self.got, "--list", self.list, "--mirror", mirror, "--only", *names]
        return self.download.main(list(map(str, words))), self.capsys.readouterr().out


@pytest.fixture
def makers(tmp_path, download, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("STARREACH_DATA", str(tmp_path / "cache"))
    yield (result := Makers(tmp_path, download, capsys))
    result.stop()


def test_files_are_fetched_derived_and_repaired(makers):
    status, out = makers("starv", "acasxu")
    assert (status, out.splitlines()[:2]) == (0, ["starv: ready", "acasxu: ready"])
    assert "kws/*: not obtainable" in out
    expected = (makers.got / "acasxu/expected.csv").read_text().splitlines()
    assert expected == ["onnx,vnnlib,expected", "onnx/n.onnx,vnnlib/p.vnnlib,unsat"]
    (makers.got / "starv/a.onnx").write_text("spoilt")
    assert makers("starv")[0] == 0
    assert (makers.got / "starv/a.onnx").read_text() == "a"
    makers.stop()
    assert makers("starv", "acasxu")[0] == 0


def test_it_says_what_it_could_not_get_and_goes_on(makers):
    makers.publish("starv/a.onnx", b"changed")
    makers.publish("starv/b.onnx", b"").unlink()
    status, out = makers("starv", "fsdd", "acasxu")
    starv, fsdd, acasxu, *_ = out.splitlines()
    assert (status, acasxu) == (1, "acasxu: ready")
    assert "COULD NOT GET 2 of 2 files: starv/a.onnx (wrong checksum), starv/b.onnx (404" in starv
    assert fsdd.startswith("fsdd: COULD NOT GET")
    assert not any((makers.got / "starv").iterdir())
    makers.stop()
    assert "starv/b.onnx (no connection)" in makers("starv")[1]


def test_an_archive_and_a_wheel_are_checked_and_unpacked(makers, monkeypatch):
    with tarfile.open(makers.publish("f.tar.gz", b"", "host"), "w:gz") as tar:
        tar.add(makers.publish("0_a_0.wav", b"clip"), "f/recordings/0_a_0.wav")
    archive = replace(speech.FSDD, url="https://host/f.tar.gz", clips_sha256=sha256(b"clip"))
    monkeypatch.setattr(speech, "FSDD", archive)
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as packed:
        packed.writestr("silero_vad/data/silero_vad.onnx", "model")
        packed.writestr(
            "mock-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mock\nVersion: 1"
        )
        packed.writestr("mock-1.dist-info/WHEEL", "Wheel-Version: 1.0")
    makers.publish("mock-1-py3-none-any.whl", wheel.getvalue(), "simple/mock")
    monkeypatch.setattr(makers.download, "SILERO", ("mock==1", sha256(b"model")))
    assert makers("fsdd", "silero")[0] == 0
    assert (makers.got / "fsdd/recordings/0_a_0.wav").read_bytes() == b"clip"
    assert (makers.got / "silero/silero_vad.onnx").read_bytes() == b"model"


def test_every_listed_file_is_pinned_and_belongs_to_a_set(download):
    with (EVIDENCE / "downloads.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {(len(row["commit"]), len(row["sha256"])) for row in rows} == {(40, 64)}
    assert {row["name"].partition("/")[0] for row in rows} < {*download.SETS, "answers"}


def test_prover_s_network_is_derived_as_its_authors_compute_it(download, public, tmp_path):
    pytest.importorskip("torch")
    reference = np.load(public("prover/fsdd_reference.npz"))
    for name in download.derive.PROVER:
        (tmp_path / f"{name}.pt").write_bytes(public(f"prover/{name}.pt").read_bytes())
    download.derive.prover_networks(tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "fsdd_waveform.onnx")
    for path, logits in zip(reference["path"][::10], reference["logits"][::10], strict=True):
        clip, _ = soundfile.read(public("fsdd/recordings") / path.split("/")[-1], dtype="float32")
        np.testing.assert_allclose(
            session.run(None, {"waveform": clip[None]})[0][0], logits, 0, 1e-4
        )

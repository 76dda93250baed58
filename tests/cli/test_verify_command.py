"""The command line's contract, end to end, judged by onnxruntime."""

import csv
import hashlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile

import starreach as sr
from starreach import cli
from starreach.cli.perturb import parse_eps
from starreach.engines import decide
from starreach.perturbations import KINDS
from starreach.studies import run
from tests.studies.models import first_wins, mean_classifier, pairs, save_onnx

X = np.array([[[3, 1]] * 3, [[1, 3]] * 3, [[1.1, 1]] * 3, [[1, 2]] * 3], np.float32)
Y = np.array([0, 1, 0, 0])
COMMAND = [sys.executable, "-m", "starreach"]
PATHS = [str(Path(__file__).parents[2]), str(Path(sr.__file__).parents[1])]
WITH_TESTS = os.environ | {"PYTHONPATH": os.pathsep.join(PATHS)}
VERIFY = "verify m.onnx d.npz --out out --perturb mfai --eps 10%"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mean_classifier("m.onnx", head="Softmax")
    np.savez("d.npz", x=X, y=Y)
    # Starting a worker costs seconds. The tests that start the real program have one.
    monkeypatch.setattr(run, "run_on", lambda _, context, works: run.run_here(context, works))


def main(line):
    return cli.main(line.split())


def rows(name="out/results.csv"):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def replay(model, row):
    x = np.load(f"out/{row['counterexample']}")
    session = onnxruntime.InferenceSession(model)
    return x, session.run(None, {session.get_inputs()[0].name: x})[0]


def test_the_program_on_a_real_lstm():
    model, data = str(sr.case_studies.model_path("vowels_lstm")), sr.case_studies.vowels()
    samples = [x.astype(np.float32) for x in data.sequences if len(x) <= 10][:3]
    labels = [int(sr.load_model(model)(x[None]).argmax()) for x in samples]
    padded = [np.pad(x, [(0, 10 - len(x)), (0, 0)]) for x in samples]
    np.savez("v.npz", x=padded, y=labels, lengths=[len(x) for x in samples])
    line = "v.npz --perturb SFSI mfai --eps 0.001 90% --timeout 1 --jobs 2 --out out"
    done = subprocess.run(
        [*COMMAND, "verify", model, *line.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "PR proved" in done.stdout
    assert [(r["sample"], r["perturbation"], r["eps"]) for r in rows()] == [
        (str(i), kind, eps)
        for i in range(3)
        for kind in ("mfai", "sfsi")
        for eps in ("0.001", "0.9")
    ]
    assert {row["verdict"] for row in rows()} >= {"verified", "falsified"}
    for row in rows():
        assert (row["verdict"] == "verified") == (float(row["margin_lower"]) > 0)
        assert (row["verdict"] == "falsified") == bool(row["counterexample"])
        if row["counterexample"]:
            x, y = replay(model, row)
            clean = samples[int(row["sample"])].astype(float)
            radius = float(row["eps"]) * np.abs(clean.mean(axis=0))
            assert ((clean - radius <= x[0]) & (x[0] <= clean + radius)).all()
            assert y.argmax() != int(row["label"])


@pytest.mark.parametrize(
    ("shape", "layout"), [((1, "time", 2), "btf"), (("time", 1, 2), "tbf"), ((1, 2, "time"), "bft")]
)
@pytest.mark.parametrize("given", [True, False])
def test_verdicts_in_each_layout(shape, layout, given, capsys):
    mean_classifier("m.onnx", shape=shape)
    assert main(VERIFY + f" --layout {layout}" * given) == 0
    assert [r["verdict"] for r in rows()] == ["verified", "verified", "falsified", "misclassified"]
    assert [(r["label"], r["predicted"]) for r in rows()][2:] == [("0", "0"), ("0", "1")]
    assert float(rows()[0]["margin_lower"]) == pytest.approx(1.6)
    assert replay("m.onnx", rows()[2])[1].argmax() == 1
    out = capsys.readouterr().out
    assert "66.67%" in out
    assert (
        "input axes: " + ", ".join({"b": "batch", "t": "time", "f": "feature"}[k] for k in layout)
        in out
    )
    assert "0 -> 0, 1 -> 1" in out


def test_a_witness_on_the_edge_survives_float32():
    # Only the last few float32 values before the box's edge are wrong.
    mean_classifier("m.onnx", [[1], [0]])
    np.savez("d.npz", x=np.array([[[0.1, 0]]], np.float32), y=[1])
    assert main("verify m.onnx d.npz --out out --perturb linf --eps 0.100000002 --threshold 0") == 0
    x, y = replay("m.onnx", rows()[0])
    assert float(np.float32(0.1)) - 0.100000002 <= float(x[0, 0, 0])
    assert y.item() <= 0


def test_one_relu_with_one_input_pinned_gives_a_counterexample():
    nodes = [("Relu", "x", "r", {}), ("MatMul", "r w", "m", {}), ("Add", "m b", "y", {})]
    save_onnx("m.onnx", nodes, (1, 1, 2), w=np.eye(2), b=[0, 0])
    np.savez("d.npz", x=[[[-1.0, 0.5]]], y=[1])
    np.savez("box.npz", lower=[-1, 0.5], upper=[1, 0.5])
    assert main("verify m.onnx d.npz --out out --perturb box --box box.npz --layout btf") == 0
    x, y = replay("m.onnx", rows()[0])
    assert (x[0, 0, 1], y.argmax()) == (0.5, 0)


@pytest.mark.parametrize("method", ["interval", "auto"])
def test_a_loose_bound_is_no_violation(method):
    # y₀ = tanh(x) − tanh(x) + 1/8 is constant, but no interval shows it.
    nodes = [("Tanh", "x", "a", {}), ("Neg", "x", "n", {}), ("Tanh", "n", "b", {})]
    nodes += [("Add", "a b", "s", {}), ("Add", "s c", "y", {})]
    save_onnx("m.onnx", nodes, (1, 2), c=[0.125, 0])
    np.savez("d.npz", x=np.zeros((1, 1, 2)), y=[0])
    line = f"verify m.onnx d.npz --out out --perturb linf --eps 3 --timeout 60 --method {method}"
    assert main(line) == 0
    assert rows()[0]["verdict"] == ("verified" if method == "auto" else "unknown")
    assert float(rows()[0]["margin_lower"]) <= 0.125


def test_eps_zero_and_overflow_give_no_nan():
    assert (
        main("verify m.onnx d.npz --out out --perturb linf --eps 0 1e-300 1e300 --method star") == 0
    )
    assert [row["verdict"] for row in rows()[:3]] == ["verified", "verified", "unknown"]
    assert not np.isnan([float(row["margin_lower"]) for row in rows()]).any()


def test_an_engine_that_raises_exits_with_1_even_under_a_gate(monkeypatch):
    monkeypatch.setattr(decide, "decide", lambda *_: 1 / 0)
    assert main(VERIFY + " --require-pr 50") == 1
    assert [row["verdict"] for row in rows()] == ["error"] * 3 + ["misclassified"]


def test_the_gate(capsys):
    assert main(VERIFY + " --require-pr 66%") == 0
    assert main(VERIFY + " --require-pr 67") == 3
    assert "66.67%" in capsys.readouterr().err
    assert main(VERIFY + " --require-pr 0 --samples 3") == 3


def write_clips(rate=8000):
    time = np.arange(400) / 8000
    for name, clip in {"low": np.sin(2000 * time), "high": np.sin(20000 * time)}.items():
        soundfile.write(f"{name}.wav", clip / 4, rate, "PCM_16")
    soundfile.write("silent.wav", 0 * time, rate, "PCM_16")
    with open("clips.csv", "w") as file:
        file.write("path,label\nlow.wav,0\nhigh.wav,1\nsilent.wav,1\n")
    with open("mfcc.toml", "w") as file:
        file.write("version = 1\nsample_rate = 8000\nfilters = 2\ndct = false\n")


def test_audio_through_a_front_end(capsys):
    write_clips()
    mean_classifier("m.onnx", shape=(1, 2, "time"))
    line = "verify m.onnx clips.csv --front-end mfcc.toml --out out --perturb db --timeout 2"
    assert main(f"{line} --eps -9e1 -60dB 0") == 0
    assert [row["eps"] for row in rows()[:3]] == ["-90.0", "-60.0", "0.0"]
    assert [row["verdict"] for row in rows()[:3]] == ["verified", "verified", "falsified"]
    assert soundfile.info(f"out/{rows()[2]['counterexample'][:-3]}wav").subtype == "DOUBLE"
    out = capsys.readouterr().out
    assert "PCM resolution" in out
    assert "radius is 0" in out


def test_percentages_are_the_same_numbers_as_fractions():
    assert all(parse_eps(f"{n}%", "mfai") == float(f"0.{n:02}") for n in range(100))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("m.onnx", "absent.onnx", "absent.onnx"),
        ("m.onnx", "cut.onnx", "cut.onnx"),
        ("d.npz", "absent.npz", "absent.npz"),
        ("d.npz", "cut.npz", "cut.npz"),
        ("d.npz", "wide.npz", "features"),
        ("d.npz", "nan.npz", "NaN"),
        ("d.npz", "huge.npz", "too large"),
        ("d.npz", "label.npz", "label 7"),
        ("d.npz", "real.npz", "--tolerance"),
        ("10%", "-0.1", "negative"),
        ("10%", "-5%", "negative"),
        ("10%", "nan", "finite"),
        ("10%", "0,5", "0,5"),
        ("--eps 10%", "", "--eps"),
        ("mfai", "linf", "10%"),
        ("mfai", "gauss", "gauss"),
        ("mfai", "sfsi --feature 2", "no feature 2"),
        ("mfai", "mfai --step 1", "--step"),
        ("mfai", "box --box cut.npz", "cut.npz"),
        ("mfai", "mfai --timeout 0", "timeout"),
        ("mfai", "mfai --layout bt", "layout"),
        ("mfai", "mfai --require-pr 101", "percentage"),
        ("mfai", "mfai --front-end absent.toml", "absent.toml"),
        ("--out out", "--out d.npz", "d.npz"),
    ],
)
def test_bad_input_is_one_line_and_status_2(old, new, cause, capsys, tmp_path):
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "m.onnx").read_bytes()[:60])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "d.npz").read_bytes()[:200])
    np.savez("wide.npz", x=np.ones((4, 3, 5)), y=Y)
    np.savez("nan.npz", x=X * np.nan, y=Y)
    np.savez("huge.npz", x=np.full(X.shape, 1e200), y=Y)
    np.savez("label.npz", x=X, y=7 * Y)
    np.savez("real.npz", x=X, y=Y + 0.5)
    assert main(VERIFY.replace(old, new)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


def test_radius_report_and_plot(tmp_path, capsys):
    assert main("radius m.onnx d.npz --perturb mfai --out out") == 0
    first = rows("out/radii.csv")[0]
    assert float(first["proved"]) < 0.5 <= float(first["refuted"]) < 0.51
    assert main("report out") == 0
    assert "m.onnx on d.npz" in (tmp_path / "out/report.html").read_text("utf-8")
    assert main("report out --out t.tex") == 0
    assert "tabular" in (tmp_path / "t.tex").read_text("utf-8")
    assert main("plot set m.onnx d.npz --perturb mfai --eps 5% --outputs 1 0 --out p.svg") == 0
    assert "<svg" in (tmp_path / "p.svg").read_text("utf-8")
    capsys.readouterr()
    assert main("report .") == 2
    assert "not a results folder" in capsys.readouterr().err


def program(fault):
    """The real program, on a model that hangs or dies at its third query."""
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
from starreach import cli

def parse(words, real=cli._parse, **options):  # It runs after the fork, as the imports must.
    from starreach.cli import arguments
    from tests.studies.models import Faulty, pairs
    arguments.inputs = lambda _: (Faulty({fault!r}, trigger=9), pairs(2, 3, 4, 5))
    return real(words, **options)

cli._parse = parse
sys.exit(cli.main())
"""
    line = "verify m d --out out --perturb linf --eps 1"
    return [sys.executable, "-c", script, *line.split()]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("ending", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_an_interrupted_run_goes_on_where_it_stopped(tmp_path, ending, status):
    table = tmp_path / "out/results.csv"
    process = subprocess.Popen(program("hang"), stderr=subprocess.PIPE, text=True, env=WITH_TESTS)
    while process.poll() is None and not (table.exists() and table.read_text().count("\n") == 3):
        time.sleep(0.02)
    process.send_signal(getattr(signal, ending))
    # The hanging child shares this pipe, which closes only when that has ended too.
    _, errors = process.communicate(timeout=60)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    kept = rows()
    sr.verify(first_wins(), pairs(2, 3, 4, 5), sr.Linf(1), out="out")
    assert rows()[:2] == kept
    assert [row["verdict"] for row in rows()] == ["verified"] * 4


def test_a_flag_of_another_method_is_refused(capsys):
    assert main(f"{VERIFY} --transformers dac") == 2
    assert "only to --method deeppoly" in capsys.readouterr().err
    assert main(f"{VERIFY} --transformers dac --method deeppoly") == 0


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_crash_in_native_code_costs_one_row():
    done = subprocess.run(program("kill"), capture_output=True, text=True, env=WITH_TESTS)
    assert done.returncode == 1, done.stderr
    assert "going on in a worker process" in done.stderr
    assert [row["verdict"] for row in rows()] == ["verified", "verified", "error", "verified"]


def test_one_query_starts_no_worker_and_loads_no_library_for_tables_or_plots():
    command = [sys.executable, "-X", "importtime", "-m", "starreach", *VERIFY.split()]
    done = subprocess.run([*command, "--samples", "0"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    imported = [line.split("|")[-1].strip() for line in done.stderr.splitlines()]
    assert imported.count("numba") == 1
    assert not {"pandas", "matplotlib", "cvxpy", "torch"} & set(imported)


def test_nothing_is_called_accuracy_without_labels(capsys, tmp_path):
    np.savez("d.npz", x=X)
    assert main(f"{VERIFY} --require-accuracy 50") == 2
    assert "give --labels FILE" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main(f"{VERIFY} --require-pr 50") == 0
    report = sr.load_report("out")
    assert report.cells[0].certified_accuracy is None
    for text in capsys.readouterr().out, str(report), report.to_html():
        assert "certified accuracy" not in text.lower()


def test_help_defines_each_kind_after_the_most_needed_flags(capsys):
    with pytest.raises(SystemExit):
        main("verify --help")
    text = capsys.readouterr().out
    assert all(re.search(rf"^  {kind} +\w.{{10}}", text, re.M) for kind in KINDS)
    assert text.index("--require-pr") < text.index("  sfsi ") < text.index("--transformers")


def test_a_regression_has_accuracy_only_around_its_targets():
    data = sr.Dataset(np.full((4, 2), 500.0), targets=[10.0, 40, 90, 130])
    always_95 = sr.Sequential(sr.Activation("tanh"), sr.Dense([[47.5, 47.5]]))
    own, true = (
        sr.verify(always_95, data, sr.Linf(1), tolerance=10, around=around)
        for around in ("output", "target")
    )
    assert (own.cells[0].pr, true.cells[0].certified_accuracy) == (100, 25)
    assert own.cells[0].certified_accuracy is None
    assert "error against the targets" in str(own)


def test_the_claim_heads_every_report(capsys):
    write_clips()
    mean_classifier("m.onnx", shape=(1, 2, "time"))
    digest = hashlib.sha256(Path("m.onnx").read_bytes()).hexdigest()
    line = "verify m.onnx clips.csv --front-end mfcc.toml --out out --perturb db:-90"
    texts = []
    for each in (line, "report out", "compare out out"):
        assert main(each) == 0
        texts.append(capsys.readouterr().out)
    for text in *texts, Path("out/report.html").read_text("utf-8"):
        top = text[: text.index("  eps  " if text in texts else "<h2>Details")]
        assert all(fact in top for fact in (digest, "MFCC", "8000 Hz", "ot covered"))

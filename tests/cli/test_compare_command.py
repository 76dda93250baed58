import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import starreach as sr
from starreach.cli import main
from tests.studies.models import first_wins, pairs

DATA = sr.Dataset([[4.0, 0], [1, 0], [0, 4], [0, 1]], [0, 0, 1, 1], names="abcd")
#: It gives class 0 a lead of 2, which proves sample b, loses c, and gets d wrong.
BIASED = sr.Dense(np.eye(2), [2.0, 0])


@pytest.fixture
def run(tmp_path):
    def run(name, model=None, data=DATA, eps=1.25, **options):
        sr.verify(model or first_wins(), data, sr.Linf(eps), out=tmp_path / name, **options)
        return tmp_path / name

    return run


@pytest.fixture
def compare(capsys):
    def compare(*words):
        status, (out, err) = main(["compare", *map(str, words)]), capsys.readouterr()
        return status, "\n".join(" ".join(line.split()) for line in (out + err).splitlines())

    return compare


def test_both_shares_and_every_change_are_shown(run, compare):
    before, after = run("before"), run("after", BIASED)
    status, text = compare(before, after)
    assert status == 0
    assert "linf 1.25 4 50.00% 66.67% 50.00% 50.00% 1 1" in text
    lost, gained = text.split("lost:")[1].split("gained:")
    assert "linf 1.25 2 c 1 verified falsified" in lost
    assert "linf 1.25 1 b 0 falsified verified" in gained
    assert compare(before, after, "--fail-on-loss")[0] == 3  # a gain makes up for no loss
    assert compare(before, before, "--fail-on-loss")[0] == 0


def test_an_unfinished_run_passes_the_gate_only_as_the_baseline(run, compare):
    whole, part = run("whole"), run("part", samples=[0, 1])
    status, text = compare(whole, part, "--fail-on-loss")
    assert status == 3
    assert "linf 1.25 2 50.00% 50.00%" in text
    assert "1 proved before but not run after" in text
    assert "unfinished" in text
    assert compare(part, whole, "--fail-on-loss")[0] == 0


def test_a_lost_step_is_a_loss(run, compare):
    folders = run("before"), run("after")
    for folder, steps in zip(folders, ["vvf", "vuf"], strict=True):
        report = sr.load_report(folder)
        report.rows[1] = replace(report.rows[1], steps=steps)
        (folder / "results.csv").write_text(report.to_csv(), "utf-8")
    status, text = compare(*folders, "--fail-on-loss")
    assert status == 3
    assert "2 of 3 steps proved falsified, 1 of 3 steps proved" in text
    assert compare(*folders[::-1], "--fail-on-loss")[0] == 0


def test_folders_that_cannot_be_compared(run, compare, tmp_path):
    sr.radius(first_wins(), DATA, sr.Linf(1), samples=[0], out=tmp_path / "radii")
    others = {
        "different data": run("data", data=pairs(1, 2, 3, 4)),
        "different goals": run("goal", never=1),
        "one has linf 1.25, and the other linf 0.5": run("eps", eps=0.5),
        "holds radii": tmp_path / "radii",
        "not a results folder": tmp_path,
    }
    before = run("before")
    for cause, other in others.items():
        status, text = compare(before, other)
        assert (status, cause in text, text.count("\n")) == (2, True, 0)


def test_a_folder_of_format_1_is_a_baseline_and_stays_as_it_is(run, compare, tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "results/format_1", tmp_path / "old")
    stored = (old / "results.csv").read_bytes()
    new = run("new", data=pairs(2, 3, 0.5, -1, 1), eps=1, method="interval")
    status, text = compare(old, new, "--fail-on-loss")
    assert status == 0
    assert "predates" in text
    assert "method: auto before, interval after" in text
    assert (old / "results.csv").read_bytes() == stored

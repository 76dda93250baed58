import csv
import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import starreach as sr
from starreach.engines import decide
from starreach.engines.query import Outcome
from starreach.results import folder
from tests.networks import box_of
from tests.studies.models import Faulty, first_wins, pairs

DATA = pairs(2, 3, 0.5, -1, 1)
VERDICTS = ["verified", "verified", "falsified", "misclassified", "unknown"]


def run(out, model=None, data=DATA, eps=1, **options):
    options = {"timeout": 2} | options
    return sr.verify(model or first_wins(), data, sr.Linf(eps), out=out, **options)


def stored(out, name="results.csv"):
    with (out / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """The samples, by their radius, that reach an engine."""
    seen, real = [], decide.decide

    def spy(query, settings):
        seen.append(box_of(query).centre[0, 0] / 2)
        # The tie would stay open for the whole time-out.
        return Outcome(-1e-9, "star", timed_out=True) if seen[-1] == 1 else real(query, settings)

    monkeypatch.setattr(decide, "decide", spy)
    return seen


def test_rows_come_back_as_they_were_written(tmp_path):
    report = run(tmp_path)
    assert sr.load_report(tmp_path).rows == report.rows
    assert [row["verdict"] for row in stored(tmp_path)] == VERDICTS
    assert float(stored(tmp_path)[0]["margin_lower"]) == report.rows[0].margin_lower
    assert report.to_csv() == (tmp_path / "results.csv").read_text()


def test_only_a_longer_timeout_retries_and_only_the_unknown(tmp_path, asked):
    run(tmp_path)
    before = contents(tmp_path)
    asked.clear()
    run(tmp_path)
    run(tmp_path, timeout=1)
    assert asked == []
    assert contents(tmp_path) == before
    run(tmp_path, timeout=3)
    assert asked == [1]
    assert [row["timeout"] for row in stored(tmp_path)] == ["2.0"] * 4 + ["3.0"]


def test_another_eps_adds_to_the_folder(tmp_path):
    run(tmp_path)
    assert len(run(tmp_path, eps=0.1).rows) == 5
    assert [cell.eps for cell in sr.load_report(tmp_path).cells] == [0.1, 1]


def test_ctrl_c_loses_nothing(tmp_path, asked):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, Faulty(KeyboardInterrupt(), trigger=2))
    assert len(stored(tmp_path)) == 3
    assert "only 3 of 5 samples" in str(sr.load_report(tmp_path))
    asked.clear()
    assert [row.verdict for row in run(tmp_path).rows] == VERDICTS
    assert asked == [0.5, 1]


def test_error_rows_and_lost_counterexamples_are_done_again(tmp_path, asked):
    report = run(tmp_path, Faulty(MemoryError(), trigger=7))
    (tmp_path / report.rows[2].counterexample).unlink()
    asked.clear()
    assert [row.verdict for row in run(tmp_path).rows] == VERDICTS
    assert asked == [3, 0.5]


def test_no_run_removes_a_row_whose_counterexample_is_gone(tmp_path):
    before = run(tmp_path)
    shutil.rmtree(tmp_path / "counterexamples")
    run(tmp_path, eps=0.01)
    after = sr.load_report(tmp_path)
    assert [row for row in after.rows if row.eps == 1] == before.rows
    assert after.cells[1].pr == before.cells[0].pr == 50
    assert "<table" in after.to_html()
    again = run(tmp_path)
    assert first_wins()(again.counterexample(again.rows[2])).argmax() == 1


def test_a_radius_gets_a_new_counterexample_for_a_lost_one(tmp_path, monkeypatch):
    monkeypatch.undo()  # The real engines are needed.
    sr.radius(first_wins(), pairs(0.3), sr.Linf, out=tmp_path)
    shutil.rmtree(tmp_path / "counterexamples")
    table = tmp_path / "radii.csv"
    table.write_text(table.read_text().replace(stored(tmp_path, table.name)[0]["refuted"], "0.3"))
    radii = sr.radius(first_wins(), pairs(0.3), sr.Linf, out=tmp_path)
    x = radii.counterexample(row := radii.rows[0])
    assert first_wins()(x).argmax() == 1
    assert np.abs(x - [0.6, 0]).max() <= row.refuted


def test_a_table_may_lack_later_columns_but_not_the_version(tmp_path):
    rows, table = run(tmp_path).rows, tmp_path / "results.csv"
    whole = stored(tmp_path)

    def write_without(*names):
        with table.open("w", newline="") as file:
            writer = csv.DictWriter(file, [n for n in whole[0] if n not in names], "", "ignore")
            writer.writeheader()
            writer.writerows(whole)

    write_without("steps", "steps_verified", "steps_falsified", "steps_unknown")
    assert sr.load_report(tmp_path).rows == rows
    write_without("version")
    with pytest.raises(sr.InputError, match="lacks the column version"):
        sr.load_report(tmp_path)


def test_a_folder_with_files_of_the_same_names_is_left_alone(tmp_path):
    (tmp_path / "originals").mkdir()
    np.save(tmp_path / "originals/2.npy", np.arange(3))
    with pytest.raises(sr.InputError, match="originals of unknown origin"):
        run(tmp_path)
    assert np.load(tmp_path / "originals/2.npy").tolist() == [0, 1, 2]


def test_a_table_cut_at_any_byte_keeps_its_whole_lines(tmp_path):
    data = sr.Dataset(DATA.sequences[:3], [0] * 3, names=['é,"a"\nb', "ü", "c"])
    whole = run(tmp_path, data=data).rows
    table = tmp_path / "results.csv"
    content = table.read_bytes()
    for end in range(len(content)):
        table.write_bytes(content[:end])
        assert sr.load_report(tmp_path).rows == whole[: max(content[: end + 1].count(b"\n") - 1, 0)]
    assert [row.verdict for row in run(tmp_path, data=data).rows] == VERDICTS[:3]
    assert len(stored(tmp_path)) == 3


def test_a_full_disk_stops_the_run_and_keeps_its_rows(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(folder.Folder, "save_array", full)
        with pytest.raises(sr.InputError, match="No space left"):
            run(tmp_path)
        assert "falsified" not in [row["verdict"] for row in stored(tmp_path)]
        before = contents(tmp_path)
        patch.setattr(os, "fsync", full)
        with pytest.raises(sr.InputError, match="No space left"):
            run(tmp_path)
        assert contents(tmp_path) == before
    assert [row.verdict for row in run(tmp_path).rows] == VERDICTS


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": sr.Dense(2 * np.eye(2))}, "another model"),
        ({"data": pairs(2, 3, 0.5, -1, 4)}, "another data set"),
        ({"method": "star"}, "another choice of settings.*auto.*star"),
        ({"arithmetic": "float32"}, "another choice of settings"),
        ({"classes": "1,0"}, "another order of classes"),
    ],
)
def test_another_study_is_refused_and_changes_nothing(tmp_path, change, cause):
    run(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(sr.InputError, match=cause):
        run(tmp_path, **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("manifest.json", lambda text: text[:20], "damaged"),
        ("manifest.json", lambda text: json.dumps(json.loads(text) | {"format": 4}), "upgrade"),
        ("manifest.json", lambda text: "[]", "not written by starreach"),
        ("manifest.json", None, "unknown origin"),
        ("results.csv", lambda text: text.replace("verdict", "result"), "lacks the column verdict"),
        ("results.csv", lambda text: text.replace(",falsified", ",fine"), "line 4"),
    ],
)
def test_a_damaged_folder_is_named_and_left_alone(tmp_path, name, damage, cause):
    run(tmp_path)
    path = tmp_path / name
    path.write_text(damage(path.read_text())) if damage else path.unlink()
    before = contents(tmp_path)
    with pytest.raises(sr.InputError, match=cause):
        run(tmp_path)
    assert contents(tmp_path) == before


def test_a_second_run_is_kept_out(tmp_path, monkeypatch):
    monkeypatch.setattr(decide, "decide", lambda *_: run(tmp_path))
    assert "another run is writing" in run(tmp_path).rows[0].note


def test_an_audio_counterexample_is_also_a_float_wav(tmp_path):
    data = sr.Dataset([[0.5, 0.499]], [0], sample_rate=8000)
    (row,) = sr.verify(first_wins(), data, sr.Decibel(-40), out=tmp_path).rows
    path = tmp_path / row.counterexample
    samples, rate = soundfile.read(path.with_suffix(".wav"))
    assert rate == 8000
    assert samples.tolist() == np.load(path).ravel().tolist()


def test_format_1_always_opens_and_resumes(tmp_path, asked):
    """Never regenerate the fixture: users have folders like it."""
    out = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "out")
    report = sr.load_report(out)
    assert [row.verdict for row in report.rows] == VERDICTS
    assert report.cells[0].pr == 0  # Its proofs count as open.
    assert first_wins()(report.counterexample(report.rows[2])).argmax() == 1
    assert run(out, timeout=0.02).rows[2:] == report.rows[2:]
    assert asked == [2, 3]  # Only its proofs are checked again.
    assert sr.load_report(out).cells[0].pr == 50

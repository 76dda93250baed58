"""Folders that version 0.1.0 wrote, and tables that a spreadsheet has saved again.

Never regenerate the fixtures: users have folders like them. `column.onnx` gives one column of a
softmax, which 0.1.0 compared with 0.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import starreach as sr
from starreach.engines import decide
from starreach.results.reading import PREDATES
from tests.studies.models import first_wins, pairs

OLD = Path(__file__).parent / "written_by_0_1_0"
COLUMN = OLD / "column.onnx", sr.Dataset([[0, 5.0], [0, 0.5], [5.0, 0], [0, 4.0]], [1, 1, 0, 1])


def copy(name, tmp_path):
    return shutil.copytree(OLD / name, tmp_path / name)


def states(out):
    return [(row.verdict, PREDATES in row.note) for row in sr.load_report(out).rows]


def test_it_opens_as_stored_with_a_note_on_its_proofs(tmp_path):
    out = copy("column", tmp_path)
    old, wrong = ("verified", True), ("misclassified", False)
    assert states(out) == [old, old, wrong, old]
    assert f"3 rows: {PREDATES}" in sr.load_report(out).notes
    assert (out / "results.csv").read_bytes() == (OLD / "column/results.csv").read_bytes()


def test_only_the_rows_asked_for_are_checked_again(tmp_path):
    out = copy("column", tmp_path)
    rows = sr.verify(*COLUMN, sr.Linf(1), out=out, samples=[1, 2]).rows
    assert rows[0].margin_lower < 0  # The old bound was false.
    old = ("verified", True)
    assert states(out) == [old, ("falsified", False), ("verified", False), old]
    assert json.loads((out / "manifest.json").read_text())["format"] == 2
    sr.verify(*COLUMN, sr.Linf(1), out=out)
    assert not any(noted for _, noted in states(out))


def test_an_interrupted_check_goes_on(tmp_path, monkeypatch):
    out, real = copy("column", tmp_path), decide.decide
    turns = iter([real])

    def once(*arguments):
        for engine in turns:
            return engine(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(decide, "decide", once)
        with pytest.raises(KeyboardInterrupt):
            sr.verify(*COLUMN, sr.Linf(1), out=out)
    assert states(out)[:2] == [("verified", False), ("verified", True)]
    assert sr.verify(*COLUMN, sr.Linf(1), out=out).rows[1].verdict == "falsified"


def test_a_false_radius_is_replaced_and_a_true_refutation_kept(tmp_path):
    out = copy("column_radii", tmp_path)
    (old,) = sr.load_report(out).rows
    assert old.proved > 1
    assert PREDATES in old.note
    (new,) = sr.radius(*COLUMN, sr.Linf, out=out, samples=[1]).rows
    assert new.proved <= 0.25 <= new.refuted < 0.26
    out = copy("radii", tmp_path)
    (old,) = sr.load_report(out).rows
    radii = sr.radius(first_wins(), pairs(1), sr.Linf, out=out, precision=0.5)
    assert (radii.rows[0].version, radii.rows[0].note) == (sr.__version__, "")
    assert radii.rows[0].refuted <= old.refuted
    assert first_wins()(radii.counterexample(radii.rows[0])).argmax() == 1


def test_a_front_end_keeps_its_digest(tmp_path):
    network = sr.Sequential(sr.GlobalAveragePool(), sr.Dense(np.eye(2, 4)))
    model = sr.MFCC(sample_rate=8000, coefficients=4).before(network)
    clips = sr.Dataset([(np.arange(600) * 7919 % 101 - 50) / 64], [0], sample_rate=8000)
    sr.verify(
        model, clips, sr.Decibel(-90), out=(out := copy("audio", tmp_path)), method="interval"
    )
    assert states(out) == [("verified", False)]


def test_another_threshold_is_another_study(tmp_path):
    out = copy("column", tmp_path)
    with pytest.raises(sr.InputError, match="another property"):
        sr.verify(*COLUMN, sr.Linf(1), out=out, threshold=0.9)
    assert sr.verify(*COLUMN, sr.Linf(1), out=out, threshold=0.5).rows[0].verdict == "verified"
    tanh, out = sr.Sequential(sr.Dense([[-1.0, 1.0]]), sr.Activation("tanh")), tmp_path / "new"
    sr.verify(tanh, COLUMN[1], sr.Linf(1), out=out, threshold=0)
    with pytest.raises(sr.InputError, match="another threshold"):
        sr.verify(tanh, COLUMN[1], sr.Linf(1), out=out, threshold=0.1)


def spreadsheet(text, decimal=".", **dialect):
    def cell(value):
        try:
            return "#NAME?" if value == "-inf" else f"{float(value):.9G}".replace(".", decimal)
        except ValueError:
            return value

    lines = []
    writer = csv.writer(type("File", (), {"write": lines.append}), **dialect)
    writer.writerows(map(cell, row) for row in csv.reader(text.splitlines()))
    return "".join(lines)


SAVED = {
    "no last newline": str.rstrip,
    "Excel": lambda text: "\ufeff" + spreadsheet(text).rstrip(),
    "German Excel": lambda text: spreadsheet(text, ",", delimiter=";"),
    "tabs, quotes": lambda text: spreadsheet(text, delimiter="\t", quoting=csv.QUOTE_ALL),
    "spaces": lambda text: text.replace(",", ", ").replace("0.1.0,  which", "0.1.0, which"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "title, empty rows": lambda text: f"My results,,\n\n{text},,,,\n,,,,",
    "capitals": lambda text: text.replace("sample,perturbation", "Sample,Perturbation"),
}


@pytest.mark.parametrize("old", [True, False])
@pytest.mark.parametrize("saved", SAVED)
def test_a_table_saved_again_loses_no_row(tmp_path, saved, old):
    out = copy("column", tmp_path)
    if not old:
        sr.verify(*COLUMN, sr.Linf(1), out=out)
    before, table = sr.load_report(out).rows, out / "results.csv"
    table.write_bytes(SAVED[saved](table.read_text()).encode())
    after = sr.load_report(out).rows
    assert [(r.key, r.verdict, r.label, r.note) for r in after] == [
        (r.key, r.verdict, r.label, r.note) for r in before
    ]
    assert [r.margin_lower for r in after] == pytest.approx([r.margin_lower for r in before])

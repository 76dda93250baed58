"""Folders that earlier versions wrote, and tables that a spreadsheet has saved again.

Never regenerate the fixtures: users have folders like them. `column.onnx` gives one column of a
softmax, which 0.1.0 compared with 0.
"""

import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import starreach as sr
from starreach.engines import decide
from starreach.results.migrations import PREDATES
from tests.importers.oracles import model, node
from tests.results import stored_studies as stored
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
    assert json.loads((out / "manifest.json").read_text())["format"] == 3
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
    assert sr.verify(*COLUMN, sr.Linf(1), out=out, threshold=0.5).rows[0].verdict == "verified"
    with pytest.raises(sr.InputError, match="another threshold"):
        sr.verify(*COLUMN, sr.Linf(1), out=out, threshold=0.9)
    tanh, out = sr.Sequential(sr.Dense([[-1.0, 1.0]]), sr.Activation("tanh")), tmp_path / "new"
    sr.verify(tanh, COLUMN[1], sr.Linf(1), out=out, threshold=0)
    with pytest.raises(sr.InputError, match="another threshold"):
        sr.verify(tanh, COLUMN[1], sr.Linf(1), out=out, threshold=0.1)


def test_only_the_proofs_of_0_1_0_are_unchecked(tmp_path):
    out = copy("column", tmp_path)
    sr.verify(*COLUMN, sr.Linf(1), out=out, samples=[0])
    assert [row.is_unchecked for row in sr.load_report(out).rows] == [False, True, False, True]
    assert not any(row.is_unchecked for row in sr.load_report(stored.OLD / "gain").rows)


def format_2(study, tmp_path):
    """A copy of the study's folder, and the options that name its sets today."""
    out = shutil.copytree(stored.OLD / study.__name__, tmp_path / "out")
    options = {"full_scale": math.inf} if study in stored.AUDIO else {}
    return out, options | ({"offsets": [0]} if study in (stored.mix, stored.chain) else {})


def table(out):
    (path,) = out.glob("*.csv")
    with path.open(newline="", encoding="utf-8") as file:
        return [row | {"options": ""} for row in csv.DictReader(file)]


def files(out):
    return {path: path.read_bytes() for path in out.glob("*/*")}


@pytest.mark.parametrize("study", stored.AUDIO + stored.OTHERS)
def test_format_2_opens_whole_and_resumes_with_no_query(study, tmp_path, monkeypatch):
    out, options = format_2(study, tmp_path)
    before, report = table(out), sr.load_report(out)
    assert [row.verdict for row in report.rows] == [row["verdict"] for row in before]
    assert all(report.counterexample(row).size for row in report.rows if row.counterexample)
    assert "<table" in report.to_html()
    monkeypatch.setattr(decide, "decide", lambda *_: pytest.fail("a stored row was asked again"))
    assert study(out, **options).rows == report.rows == sr.load_report(out).rows
    assert [{name: row[name] for name in before[0]} for row in table(out)] == before
    assert json.loads((out / "manifest.json").read_text())["format"] == 3


@pytest.mark.parametrize("study", stored.AUDIO)
def test_the_old_options_give_the_old_verdicts(study, tmp_path):
    out, options = format_2(study, tmp_path)
    old, new = sr.load_report(out).rows, study(None, **options).rows
    assert [(row.key, row.verdict) for row in new] == [(row.key, row.verdict) for row in old]


@pytest.mark.parametrize("study", [stored.gain, stored.mix, stored.chain, stored.gain_radii])
def test_a_default_run_adds_rows_beside_those_of_the_old_sets(study, tmp_path):
    out, _ = format_2(study, tmp_path)
    old, before = sr.load_report(out).rows, files(out)
    new = study(out).rows
    assert {row.version for row in new} == {sr.__version__}
    assert sr.load_report(out).rows == sorted(old + new, key=lambda row: row.key)
    assert before.items() <= files(out).items()
    assert not {row.counterexample for row in old} & {row.counterexample for row in new} - {""}


def test_a_mix_row_says_at_how_many_stretches():
    rows = stored.mix(None).rows
    assert [row.verdict for row in rows] == ["verified", "falsified"]  # by the second stretch
    assert {row.note for row in rows} == {"the background is tried at 2 stretches"}


def test_a_run_that_dies_between_the_manifest_and_the_table_loses_nothing(tmp_path):
    out, options = format_2(stored.chain, tmp_path)
    rows = stored.chain(out, **options).rows
    shutil.copy(stored.OLD / "chain/results.csv", out)
    assert sr.load_report(out).rows == rows


def test_stored_radii_are_narrowed_to_the_precision_that_is_asked_for(tmp_path):
    out, _ = format_2(stored.radii, tmp_path)
    assert all(row.refuted > 1.05 * row.proved for row in sr.load_report(out).rows)
    for sample in (0, 1):
        (row,) = stored.radii(out, precision=0.01, samples=[sample]).rows
        assert (row.verdict, row.refuted <= 1.01 * row.proved) == ("tight", True)


def test_format_2_keeps_its_threshold_and_its_model(tmp_path):
    out, _ = format_2(stored.threshold, tmp_path)
    with pytest.raises(sr.InputError, match="another threshold"):
        stored.threshold(out, threshold=0.3)
    with pytest.raises(sr.InputError, match="another model"):
        stored.own_layer(out)


def as_if_by_0_2_0(out):
    (path,) = out.glob("*.csv")
    path.write_text(path.read_text().replace(f",{sr.__version__}\n", ",0.2.0\n"))


@pytest.mark.parametrize(("head", "doubted"), [("sigmoid", True), ("tanh", False)])
def test_compared_sigmoids_count_as_open_once_a_run_resumes(tmp_path, head, doubted):
    model = sr.Sequential(sr.Dense(np.eye(2)), sr.Activation(head))
    ask = model, sr.Dataset([[2.0, 0], [3.0, 0]], [0, 0]), sr.Linf(0.1)
    sr.verify(*ask, out=tmp_path)
    as_if_by_0_2_0(tmp_path)
    sr.verify(*ask, out=tmp_path, samples=[0])
    report = sr.load_report(tmp_path)
    assert [row.verdict for row in report.rows] == ["verified"] * 2
    assert [row.version for row in report.rows] == [sr.__version__ if doubted else "0.2.0", "0.2.0"]
    assert report.cells[0].pr == (50 if doubted else 100)
    assert sr.verify(*ask, out=tmp_path).cells[0].pr == 100


@pytest.mark.parametrize(("mask", "doubted"), [(-1e9, True), (-30.0, False)])
def test_a_proof_through_a_huge_mask_is_checked_again(tmp_path, mask, doubted):
    nodes = [node("Add", "x mask", "z"), node("Relu", "z")]
    ask = model(nodes, [1, 2], {"mask": [0, mask]}), sr.Dataset([[2.0, 0]], [0]), sr.Linf(0.1)
    sr.verify(*ask, out=tmp_path)
    as_if_by_0_2_0(tmp_path)
    (row,) = sr.verify(*ask, out=tmp_path).rows
    assert (row.verdict, row.version) == ("verified", sr.__version__ if doubted else "0.2.0")


@pytest.mark.parametrize(("bias", "doubted"), [(3.0, True), (0.3, False)])
def test_a_hum_radius_that_passed_0_db_counts_as_open(tmp_path, bias, doubted):
    model = sr.Dense([[1.0, 0, 0, 0], [0, 0, 0, 0]], [bias - 0.5, 0])
    ask = model, sr.Dataset([np.full(4, 0.5)], [0], sample_rate=4), sr.Hum(0, hz=1)
    options = {"out": tmp_path, "full_scale": math.inf, "precision": 0.5}
    sr.radius(*ask, **options)
    as_if_by_0_2_0(tmp_path)
    (row,) = sr.load_report(tmp_path).rows
    assert (row.proved >= 0, row.is_unchecked) == (doubted, doubted)
    (row,) = sr.radius(*ask, **options).rows
    assert (row.version, row.is_unchecked) == (sr.__version__ if doubted else "0.2.0", False)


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

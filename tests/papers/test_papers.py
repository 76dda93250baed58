import re
from types import SimpleNamespace

import numpy as np
import pytest

import starreach as sr
from starreach import cli
from starreach.api import swept
from starreach.papers import dac, fmas, volumes
from starreach.papers.write_up import Setting
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.planes import box_bounds
from starreach.studies.sweep import Bisection


def rows_of(page, first):
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines()]
    return [cells for cells in lines if cells and re.fullmatch(first, cells[0])]


def check_figures(page, folder, count):
    names = re.findall(r"!\[.*\]\((.*)\)", page)
    assert [(folder / name).read_bytes()[1:4] for name in names] == [b"PNG"] * count


def test_fmas_agrees_with_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(fmas, "QUICK", Setting("quick", 200, 0.1))
    monkeypatch.setattr(fmas, "EPSILONS", (0.01, 0.9))
    assert cli.main(["reproduce", "fmas", "--quick", "--jobs", "1", "--out", str(tmp_path)]) == 0
    page = (tmp_path / "fmas.md").read_text(encoding="utf-8")
    check_figures(page, tmp_path, 3)
    for _, _, ours, paper in rows_of(page, ".*lstm"):
        assert float(ours) >= float(paper) - 2
    lines = rows_of(page, "1%|90%")  # Each network has a table of PR, and one of estimates.
    for k, name in enumerate(fmas.NETWORKS):
        for cell in sr.load_report(tmp_path / "fmas-quick" / name).cells:
            text = lines[4 * k + (cell.eps == 0.9)][1 + fmas.FRACTIONS.index(cell.perturbation)]
            assert {float(end) for end in text.split("–")} == {cell.pr, cell.pr_upper}
    assert lines[7][6::4] == ["39.02", "1.01"]
    assert cli.main(["reproduce", "fmas", "--quick", "--jobs", "1", "--out", str(tmp_path)]) == 0


def test_the_estimates_are_drawn_at_the_places_of_the_proofs():
    model, data = sr.case_studies.model_path("vowels_lstm"), sr.case_studies.vowels()
    report = sr.verify(model, data, [sr.SFSI(eps) for eps in fmas.EPSILONS], samples=[0])
    estimate = {(kind, eps): 50.0 for kind in fmas.FRACTIONS for eps in fmas.EPSILONS}
    ours, theirs, _ = fmas._figure(report, estimate, "vowels_lstm").axes
    points = [(eps, 50.0) for eps in fmas.EPSILONS]
    places = [(ax.transData - ax.transAxes).transform(points) for ax in (ours, theirs)]
    assert places[1] == pytest.approx(places[0])


def test_two_corners_gives_the_recorded_estimate(evidence):
    model, data = sr.load_model(evidence / "reference/vowels_lstm.onnx"), sr.case_studies.vowels()
    pairs = zip(data.sequences, data.labels, strict=True)
    right = [(x, y) for x, y in pairs if fmas.two_corners(model, x, y, sr.MFAI(0))]
    for noise, expected in ((sr.SFAI(0.5), 63), (sr.MFAI(0.5), 52), (sr.MFAI(0.9), 10)):
        passed = [fmas.two_corners(model, x, y, noise) for x, y in right]
        assert round(100 * np.mean(passed)) == expected


def test_dac_runs_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(dac, "QUICK", Setting("quick", 150, 0.1))
    monkeypatch.setattr(dac, "LEVELS", (-120, -20))
    monkeypatch.setattr(dac, "PUBLISHED_DEPTHS", {0: dac.PUBLISHED_DEPTHS[0]})
    words = ["reproduce", "dac", "--quick", "--synthetic", "--jobs", "1", "--out", str(tmp_path)]
    assert cli.main(words) == 0
    page = (tmp_path / "dac.md").read_text(encoding="utf-8")
    assert "--synthetic" in page
    check_figures(page, tmp_path, 2)
    assert [line[3:] for line in rows_of(page, "-120 dB")] == [["100.0 ± 0.0"] * 2] * 2
    assert [line[1:4] for line in rows_of(page, "-20 dB")] == [["0.0 ± 0.0"] * 3] * 2
    assert len(rows_of(page, "0|all")) == 2


def test_bisection_gives_the_same_verdicts_in_three_queries():
    model = sr.Dense([[1.0, -1.0], [0.0, 0.0]])
    data = sr.Dataset([[2.0 * k + 1, 0.0] for k in range(8)], [0] * 8)
    asked = [sr.Linf(eps) for eps in range(1, 8)]
    rows = swept(Bisection, model, data, asked, {"method": "star"}).rows
    each = sr.verify(model, data, asked, method="star").rows
    assert [row.verdict for row in rows] == [row.verdict for row in each]
    assert sum(row.stage == "star" for row in rows) == 3 * len(data)


def test_shuffles_select_only_correct_clips():
    verdicts = ["misclassified", "verified", "unknown"] * 10
    rows = [SimpleNamespace(sample=i, eps=dac.LEVELS[0], verdict=v) for i, v in enumerate(verdicts)]
    chosen = dac.selections(rows, 5)
    assert chosen.shape == (10, 5)
    assert (chosen % 3 > 0).all()
    assert len({frozenset(shuffle) for shuffle in chosen}) > 1
    curve = dac.provability(rows, chosen)
    assert curve[0] == pytest.approx(20 * (chosen % 3 == 1).sum(axis=1))
    assert not curve[1:].any()


def test_volumes_match_the_maths_and_the_paper():
    # On [1, 3], chord and tangent of x² lie 1 apart, and the interval is 8 wide.
    baseline, joint = volumes.TRANSFORMERS.values()
    assert volumes.relative_volume(baseline, Fn.SQUARE, box_bounds(1, 3)) == pytest.approx([1 / 8])
    assert 1 / 8 <= volumes.relative_volume(joint, Fn.SQUARE, box_bounds(1, 3))[0] < 1 / 4
    x, y = np.sort(np.random.default_rng(1).uniform(-2, 2, (2, 2000, 2)))
    region = box_bounds(*x.T, *y.T)
    means = [volumes.relative_volume(baseline, f, region).mean() for f in (Fn2.GATE_TANH, Fn2.GATE)]
    assert np.average(means, weights=[2, 1]) == pytest.approx(0.37, abs=0.03)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dac", "--data", "nowhere"], "no such folder"),
        (["fmas", "--synthetic"], "are for dac"),
        (["fmas", "--timeout", "0"], "above 0"),
    ],
)
def test_bad_arguments(tmp_path, capsys, words, message):
    assert cli.main(["reproduce", *words, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()

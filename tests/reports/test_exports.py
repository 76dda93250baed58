"""No export replaces a file that is not its own kind, and tables for a paper say what was run."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import starreach as sr
from starreach.cli import main
from starreach.reports.cells import percent_text
from starreach.reports.figures import is_plot, rendered
from starreach.reports.tables import Table
from starreach.training.records import SIGNATURE
from tests.studies.models import first_wins, mean_classifier, pairs

THEIRS = {
    "to_csv": "sample,perturbation,verdict,timeout,my comment\n0,linf,verified,10,checked\n",
    "to_html": '<!doctype html>\n<html lang="en">\n<head><title>My thesis</title></head></html>',
    "to_markdown": "| class | PR proved |\n|---|---|\n| yes | 90 |\n",
    "to_latex": "\\begin{tabular}{lr}\n\\hline\nε & PR \\\\\n5 & 90.5 \\\\\n\\end{tabular}\n",
}


@pytest.fixture(scope="module")
def report():
    asked = [sr.Linf(0.5), sr.Linf(1.5), sr.Linf(0.25), sr.L2(0.5)]
    return sr.verify(first_wins(), pairs(1, 2), asked)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("export", THEIRS)
def test_an_export_replaces_only_its_own_kind(report, export):
    path, radii = Path("file"), sr.radius(first_wins(), pairs(1), sr.Linf)
    own = getattr(radii, export)(path)
    assert getattr(report, export)(path) == path.read_text("utf-8") != own
    others = [THEIRS[export], "\x08\x07onnx", report.to_csv() if export != "to_csv" else "x"]
    if export in ("to_markdown", "to_latex"):
        others.append(own + "\nA paragraph that the user added.\n")
    for text in others:
        path.write_text(text, "utf-8")
        with pytest.raises(sr.InputError, match="exists and is not"):
            getattr(report, export)(path)
        assert path.read_text("utf-8") == text


def test_a_part_of_the_rows_does_not_replace_a_folders_record():
    sr.verify(first_wins(), pairs(1, 2), sr.Linf(0.5), out="run")
    part = sr.verify(first_wins(), pairs(1, 2), sr.Linf(0.5), out="run", samples=[0])
    with pytest.raises(sr.InputError, match="exists and is not"):
        part.to_csv("run/results.csv")
    assert len(sr.load_report("run").rows) == 2


@pytest.mark.parametrize("suffix", [".png", ".pdf", ".svg"])
def test_only_our_own_plots_are_recognised(suffix):
    (path := Path(f"a{suffix}")).write_bytes(rendered(Figure((1, 1)), suffix))
    assert is_plot(path)
    Figure((1, 1)).savefig(path)
    assert not is_plot(path)


@pytest.mark.parametrize(
    "line",
    [
        "report run --out kept.html",
        "report run --out kept.md",
        "table run --out kept.tex",
        "plot ranges m.onnx d.npz --perturb linf:1 --out kept.png",
        "train vowels_lstm --out m.onnx",
        "train vowels_lstm --out hardened.onnx",
        "reproduce fmas --quick --out .",
        "demo --out kept.md",
    ],
)
def test_no_command_replaces_a_users_file(line, capsys):
    mean_classifier("m.onnx")
    np.savez("d.npz", x=[[[3.0, 1.0]]], y=[0])
    sr.verify(first_wins(), pairs(1), sr.Linf(0.5), out="run")
    for name in ("kept.html", "kept.md", "kept.tex", "kept.png", "fmas.md"):
        Path(name).write_text("my work")
    bundled = sr.case_studies.model_path("vowels_lstm").read_bytes()
    Path("hardened.onnx").write_bytes(SIGNATURE + bundled)
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert main(line.split()) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_a_papers_table_has_eps_by_perturbation_for_each_model(report):
    rows = [replace(row, verdict="unknown") if row.sample else row for row in report.rows]
    table = sr.pr_table({"a_1": report, "b": sr.Report(rows, report.manifest)}, ["pr"])
    assert table.header == ["ε", "linf", "L2", "linf", "L2"]
    assert table.rows == [
        ["0.25", "100.00", "", "50.00–100.00", ""],
        ["0.5", "100.00", "100.00", "50.00–100.00", "50.00–100.00"],
        ["1.5", "50.00", "", "0.00–50.00", ""],
    ]
    assert table.to_markdown().startswith(r"| ε    | a\_1 PR (%) linf | a\_1 PR (%) L2 |")
    lines = table.to_latex("t.tex", booktabs=True).splitlines()
    assert lines[1:4] == [
        r"\toprule",
        r"\multicolumn{1}{c}{} & \multicolumn{2}{c}{a\_1} & \multicolumn{2}{c}{b} \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}",
    ]
    assert "rule" not in table.to_latex("t.tex")
    assert table.to_latex().isascii()
    assert report.to_latex("t.tex") == Path("t.tex").read_text()


def test_no_runtime_shows_an_implied_row_as_no_time(report):
    implied = {"seconds": 0.0, "stage": "proof at eps 0.5"}
    rows = [replace(row, **implied) if row.eps == 0.25 else row for row in report.rows]
    report = sr.Report(rows, report.manifest)
    assert [cell.implied for cell in report.cells] == [2, 1, 0, 0]
    linf = [row[1] for row in sr.pr_table(report, "seconds").rows]
    assert linf[0] == "implied"
    assert linf[1].endswith(" (1 implied)")
    assert np.isnan(report.summary().seconds).tolist() == [True, False, False, False]
    drawn = report.plot_runtime().axes[0].lines[0].get_ydata()
    assert np.isnan(drawn[0])
    assert (drawn[1:] > 0).all()
    assert report.to_html().count(">implied<") == 2 + 3  # Two tables have the line, of three rows.


def test_the_table_command_names_models_by_their_folders(capsys):
    for name, radius in ("small", 0.25), ("large", 1):
        sr.verify(first_wins(), pairs(radius), sr.Linf(0.5), out=name)
    assert main(["table", "small", "large", "--columns", "pr", "--out", "t.md"]) == 0
    assert Path("t.md").read_text("utf-8").splitlines()[::2] == [
        "| ε   | small PR (%) linf | large PR (%) linf |",
        "| 0.5 |              0.00 |            100.00 |",
    ]
    assert "small" in capsys.readouterr().out


def test_a_radius_that_was_never_refuted_draws_no_drop():
    radii = sr.radius(sr.Dense(np.zeros((2, 2)), [1.0, 0.0]), pairs(1), sr.Linf)
    assert radii.rows[0].refuted == np.inf
    assert set(radii.plot_pr().axes[0].lines[0].get_ydata()) == {100}


def test_proofs_of_an_unchecked_release_count_as_open():
    old = sr.load_report(shutil.copytree(Path(__file__).parents[1] / "results/format_1", "old"))
    proofs = sum(row.verdict == "verified" for row in old.rows)
    assert proofs > 0
    assert [(cell.verified, cell.pr) for cell in old.cells] == [(0, 0)] * len(old.cells)
    assert sum(cell.unknown for cell in old.cells) >= proofs
    assert main(["compare", "old", "old", "--fail-on-loss"]) == 3


def test_only_all_samples_read_as_100_percent():
    assert [percent_text(share) for share in (99.999, 100)] == ["99.99%", "100.00%"]


def test_latex_has_true_minus_signs():
    assert "$-$20 dB & CNN-2" in Table(["a", "b"], [["-20 dB", "CNN-2"]]).to_latex()


def test_control_characters_never_reach_the_terminal(capsys):
    bad = "\x1b[2J\x07\x9b\u202e"
    mean_classifier(f"m{bad}.onnx")
    rows = [f'"s{bad}{k}",0,{1.1 - k},{k + 1},"{k}{bad}"' for k in (0, 1)]
    Path("d.csv").write_text("\n".join([f'id,time,"a{bad}",b,label', *rows]), "utf-8")
    out = f"run{bad}"
    assert main(["verify", f"m{bad}.onnx", "d.csv", "--perturb", "linf:1", "--out", out]) == 0
    for words in ["report", out], ["table", out, "--names", bad], ["compare", out, out]:
        assert main(words) == 0
    assert main(["inspect", f"m{bad}.onnx"]) == 0
    assert main(["inspect", f"absent{bad}.onnx"]) == 2
    printed = "".join(capsys.readouterr()) + str(sr.load_report(out))
    assert "[2J" in printed
    assert not set(printed) & set("\x1b\x07\x9b\u202e")

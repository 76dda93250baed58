import pytest

import starreach as sr
from starreach import cli


@pytest.mark.parametrize(
    ("study", "loader", "kinds"),
    [
        ([], "vowels", ["SFSI", "SFAI", "MFSI", "MFAI"]),
        (["audio"], "synthetic_digits", ["gain", "mix", "hum", "eq"]),
    ],
)
def test_the_demo_runs_anywhere_and_writes_nothing(
    study, loader, kinds, tmp_path, monkeypatch, capsys
):
    few = getattr(sr.case_studies, loader)().subset([1])
    monkeypatch.setattr(sr.case_studies, loader, lambda *_: few)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["demo", *study]) == 0
    table = capsys.readouterr().out.split("total runtime")[0]
    lines = [line.split() for line in table.splitlines() if line]
    assert list(dict.fromkeys(line[0] for line in lines if line[0] in kinds)) == kinds
    assert any(line[0] in kinds and "100.00%" in line for line in lines)
    assert not list(tmp_path.iterdir())

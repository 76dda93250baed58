import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def texts(notebook):
    return [output.get("text") or output.data["text/plain"] for output in outputs(notebook)]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def test_there_are_five():
    assert len(NOTEBOOKS) == 5


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_what_it_shows(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    if any("import torch" in cell.source for cell in notebook.cells):
        pytest.importorskip("torch")
    stored = pictures(notebook)
    assert stored
    for text in texts(notebook):
        assert "error in" not in text
        assert not re.search(r"(?<![\w/])/\w+/\w+", text), "an output has a path of some machine"

    monkeypatch.setenv("STARREACH_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # so that Jupyter's own back end draws
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    assert pictures(notebook) == stored
    assert not any("error in" in text for text in texts(notebook))
    assert not list(tmp_path.iterdir())

"""Every `>>>` example, in the docstrings and in the manual, gives what it shows."""

import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def with_examples(pattern):
    paths = sorted(path for path in ROOT.glob(pattern) if ">>> " in path.read_text("utf-8"))
    assert paths
    return [path.relative_to(ROOT).as_posix() for path in paths]


@pytest.mark.parametrize("path", with_examples("src/**/*.py"))
def test_docstrings(path):
    name = ".".join(Path(path).with_suffix("").parts[1:]).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize("path", with_examples("README.md") + with_examples("docs/*.md"))
def test_the_manual(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testfile(str(ROOT / path), module_relative=False, encoding="utf-8")
    assert attempted > 0
    assert failed == 0

"""The public surface is what the manual says that it is."""

import argparse
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import starreach as sr
from starreach import cli
from starreach.claims.options import DECLARED
from starreach.engines.settings import Settings

DOCS = Path(__file__).parents[1] / "docs"


def first_column(section):
    text = (DOCS / "api.md").read_text("utf-8").split(f"\n## {section}\n")[1].split("\n## ")[0]
    return {
        name
        for cell in re.findall(r"^\| (.*?) \|", text, re.M)
        for name in re.findall(r"`(\w+)", cell)
    }


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"starreach.cli.{command}").add_arguments(parser)
    return set(re.findall(r"--[a-z-]+[a-z]", parser.format_usage()))


def test_every_public_name_is_listed_and_exists():
    assert first_column("Names") == set(sr.__all__)
    assert all(getattr(sr, name).__doc__ for name in sr.__all__)


def test_every_public_function_and_class_has_an_example():
    public = [getattr(sr, name) for name in sr.__all__]
    assert not [each for each in public if callable(each) and ">>> " not in each.__doc__]


def test_every_option_is_listed_and_has_a_flag():
    assert first_column("Options") == set(DECLARED)
    python_only = {"prop", "isolate", "progress", "title"}
    assert {f"--{name.replace('_', '-')}" for name in set(DECLARED) - python_only} <= flags(
        "verify"
    )


@pytest.mark.parametrize("command", ["demo", "verify", "radius", "report", "compare", "plot"])
def test_every_flag_is_in_the_manual(command):
    assert flags(command) <= set(re.findall(r"--[a-z-]+", (DOCS / "cli.md").read_text("utf-8")))


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert f"usage: starreach {command}" in capsys.readouterr().out


def test_start_up_imports_nothing_heavy():
    code = "import sys, starreach, starreach.cli.verify; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "starreach" in loaded
    assert not {"numba", "scipy", "onnx", "onnxruntime", "matplotlib", "pandas"} & set(loaded)


@pytest.mark.parametrize("function", [sr.verify, sr.radius, sr.reach, sr.Model.reach])
def test_help_shows_every_option(function):
    names = DECLARED if function in (sr.verify, sr.radius) else vars(Settings())
    parameters = inspect.signature(function).parameters
    assert set(names) <= set(parameters)
    assert parameters["timeout"].default == Settings().timeout
    assert all(f"\n    {name}: " in function.__doc__ for name in names if name != "method")


@pytest.mark.parametrize("ask", [sr.verify, sr.radius, sr.probability])
def test_a_warning_points_at_the_caller(ask):
    with pytest.warns(UserWarning, match="no labels") as raised:
        ask(sr.Dense([[1.0, 0], [0, 1], [0, 0]]), sr.Dataset([[3.0, 1.0]]), sr.Linf(0.1))
    assert [warning.filename for warning in raised] == [__file__]

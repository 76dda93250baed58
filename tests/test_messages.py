"""Messages name options as Python does, and the command line turns them into flags that exist."""

import argparse
import ast
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import starreach as sr
from starreach import cli
from starreach.cli.terminal import with_flags
from tests.studies.models import save_onnx

SOURCE = Path(sr.__file__).parent
#: It writes out the command that made a page.
QUOTES_A_COMMAND = "write_up.py"


def strings():
    """Each string outside the command line that is no docstring, with its file."""
    for path in SOURCE.rglob("*.py"):
        if "cli" not in path.relative_to(SOURCE).parts and path.name != QUOTES_A_COMMAND:
            nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.Constant) and node not in docstrings:
                    yield path.name, str(node.value)


def test_no_message_names_a_flag():
    assert [pair for pair in strings() if re.search(r"(?<![\w-])--[a-z]", pair[1])] == []


def test_each_option_in_a_message_has_a_flag():
    flags = set()
    for command in cli.COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"starreach.cli.{command}").add_arguments(parser)
        flags |= set(re.findall(r"--[a-z-]+", parser.format_help()))
    named = {name for _, text in strings() for name in re.findall(r"`(\w+)=", text)}
    assert len(named) > 10
    assert {with_flags(f"`{name}=`") for name in named} - flags == set()


def test_one_error_reads_both_ways(tmp_path, capsys):
    model = save_onnx(tmp_path / "m.onnx", [("Relu", "x", "y", {})], (1, "time", 2))
    np.savez(data := tmp_path / "d.npz", x=np.ones((2, 3, 2)), y=[0, 1])
    with pytest.raises(sr.InputError, match="as in `output_step=-1`, or give `every_step=True`"):
        sr.verify(model, data, sr.Linf(1))
    assert cli.main(f"verify {model} {data} --perturb linf --eps 1 --out {tmp_path}/r".split()) == 2
    assert "as in --output-step -1, or give --every-step for" in capsys.readouterr().err

"""The cache never serves stale code, and its faults cost only a compilation."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core import config

import starreach
from starreach.jit import cache as kernel_cache
from starreach.jit import notice, sources, store


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An empty stand-in for starreach's source, and a way to stamp its module `inner.user`."""
    root = tmp_path / "starreach"
    (root / "inner").mkdir(parents=True)
    for name in ("__init__.py", "inner/__init__.py"):
        (root / name).touch()
    monkeypatch.setattr(sources, "_ROOT", tmp_path)
    monkeypatch.setattr(sources, "IMPORTED_AT", float("inf"))

    def forget():
        for function in (sources.stamp, sources._read, sources._path):
            function.cache_clear()

    def stamp():
        forget()
        return sources.stamp("starreach.inner.user")

    yield root, stamp
    forget()


@pytest.mark.parametrize(
    "statement",
    [
        "from starreach.inner.middle import VALUE",
        "from starreach.inner import middle",
        "from starreach.inner import (\n    user,\n    middle as other,\n)",
        "import os, starreach.inner.middle as middle",
        "from . import middle",
        "from ..inner.middle import *",
        "try:\n    pass\nexcept ImportError:\n    def f():\n        from .middle import VALUE",
    ],
)
def test_a_stamp_follows_every_spelling_of_an_import_to_any_depth(package, statement):
    root, stamp = package
    (root / "inner/user.py").write_text(statement)
    (root / "inner/middle.py").write_text("from starreach.deep import VALUE")
    (root / "deep.py").write_text("from starreach.inner import user\nVALUE = 1")
    before = stamp()
    (root / "unrelated.py").write_text("VALUE = 3")
    os.utime(root / "deep.py", (0, 0))
    assert stamp() == before
    (root / "deep.py").write_text("from starreach.inner import user\nVALUE = 2")
    assert stamp() != before


PLAIN = "def f(x):\n    y = x\n    return y + 1\n"


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ('"""A."""\n\n# B\ndef f(x):\n    """C."""\n    y = x  # D\n    return (y +\n 1)', True),
        (PLAIN.replace("1", "1.0"), False),
        (PLAIN.replace("y = x", "y = x; '1'"), False),
        (PLAIN.replace("    return", "return"), False),
    ],
)
def test_a_stamp_ignores_comments_docstrings_and_layout_and_nothing_else(package, text, same):
    root, stamp = package
    (root / "inner/user.py").write_text(PLAIN)
    before = stamp()
    (root / "inner/user.py").write_text(text)
    assert (stamp() == before) == same


def test_a_file_is_parsed_once(package, folder, monkeypatch):
    root, stamp = package
    (root / "inner/user.py").write_text(PLAIN)
    before = stamp()
    monkeypatch.delattr(sources, "_summarise")
    assert stamp() == before


def test_two_functions_of_one_name_do_not_share_a_file(folder):
    def f(x):
        return x + 1

    first = numba.njit(f)

    def f(x):
        return x + 2

    second = numba.njit(f)
    for entry in (first, second):
        kernel_cache.keep_on_disk(entry)
    assert (first(0), second(0)) == (1, 2)


def test_source_that_changed_under_a_running_process_is_shared_with_no_other(package, monkeypatch):
    root, stamp = package
    (root / "inner/user.py").write_text("VALUE = 1")
    monkeypatch.setattr(sources, "IMPORTED_AT", 0.0)
    monkeypatch.setitem(sys.modules, "starreach.inner.user", object())
    assert stamp() != stamp()


def double(x):
    return 2 * x


def compilations():
    """How many it takes to run `double`, as a new process would."""
    entry = numba.njit(double)
    kernel_cache.keep_on_disk(entry)
    assert entry(4) == 8
    return sum(entry.stats.cache_misses.values())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "folders", lambda: [tmp_path / "kernels"])
    return tmp_path / "kernels"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:900] + b"\xff" * 9 + b[909:]])
def test_a_damaged_file_is_compiled_again_and_replaced(folder, damage):
    assert compilations() == 1
    (file,) = folder.glob("*.kernel")
    file.write_bytes(damage(file.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


def test_a_folder_that_cannot_be_made_costs_a_compilation(folder):
    folder.touch()
    assert [compilations(), compilations()] == [1, 1]


def test_a_full_disk_costs_a_compilation_and_leaves_no_part_of_a_file(folder, monkeypatch):
    def fill(path, content):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert compilations() == 1
    assert {file.suffix for file in folder.iterdir()} <= {".lock"}


def test_the_files_unused_for_longest_go_first(folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 2500)
    folder.mkdir()
    for age, name in enumerate(["used", "idle"]):
        store.save(f"{name}.kernel", bytes(1000))
        os.utime(folder / f"{name}.kernel", (age, age))
    assert store.load("used.kernel")
    store.save("new.kernel", bytes(1000))
    store.prune()
    assert {file.stem for file in folder.iterdir()} == {"used", "new"}


def test_numbas_variable_chooses_the_folder(monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", "elsewhere")
    assert store.folders() == [Path("elsewhere/starreach")]


SCALED = """
from numba.core import event
from starreach import constants
from starreach.jit.compiler import kernel

@kernel
def scaled(x):
    return constants.FACTOR * x

def report():
    with event.install_recorder("numba:compile") as recorder:
        print(scaled(1), bool(recorder.buffer))
"""


def test_checkouts_that_run_at_once_compile_once_for_each_distinct_source(tmp_path):
    runs = []
    for index, factor in enumerate([2, 2, 3]):
        root = tmp_path / str(index) / "starreach"
        for name in ("base", "jit"):
            source = Path(starreach.__file__).parent / name
            shutil.copytree(source, root / name, ignore=shutil.ignore_patterns("__pycache__"))
        (root / "__init__.py").touch()
        (root / "constants.py").write_text(f"FACTOR = {factor}")
        (root / "scaled.py").write_text(SCALED)
        command = [sys.executable, "-c", "from starreach.scaled import report; report()"]
        variables = {"PYTHONPATH": str(root.parent), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        runs.append(subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE))
    printed = sorted(run.communicate()[0].decode().strip() for run in runs)
    assert printed == ["2 False", "2 True", "3 True"]


NOTICED = """
import multiprocessing, sys
from starreach.jit import notice

def compile_a_kernel(seconds):
    notice.NOTICEABLE_SECONDS = seconds
    from starreach.relaxations.balls import ball_norm
    import numpy as np
    ball_norm(np.ones(2), np.zeros((0, 4), np.int64))

if __name__ == "__main__":
    context, seconds = multiprocessing.get_context("spawn"), float(sys.argv[1])
    workers = [context.Process(target=compile_a_kernel, args=[seconds]) for _ in range(2)]
    for worker in workers:
        worker.start()
    compile_a_kernel(seconds)
    for worker in workers:
        worker.join()
"""


def test_a_run_with_workers_says_once_that_it_compiles_and_the_next_says_nothing(tmp_path):
    (script := tmp_path / "script.py").write_text(NOTICED)
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for expected in ([notice.TEXT], []):
        run = subprocess.run([sys.executable, script, "0"], env=variables, capture_output=True)
        assert run.stderr.decode().splitlines() == expected


def test_a_short_compilation_goes_unmentioned(folder, monkeypatch, caplog):
    monkeypatch.setattr(notice, "NOTICEABLE_SECONDS", 1e6)
    monkeypatch.setattr(notice, "_shown", False)
    assert compilations() == 1
    assert not caplog.records

"""With WHEEL SDIST: both hold what git does. With `installed`: the import is not the clone's."""

import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def tracked(*folders):
    command = ["git", "ls-files", "-z", *folders]
    return set(subprocess.check_output(command, cwd=ROOT, text=True).split("\0")) - {""}


def check_archives(wheel, sdist):
    with zipfile.ZipFile(wheel) as packed, tarfile.open(sdist) as tar:
        in_wheel = {f"src/{name}" for name in packed.namelist() if ".dist-info/" not in name}
        in_sdist = {name.partition("/")[2] for name in tar.getnames()} - {"PKG-INFO"}
    assert not (odd := in_wheel ^ tracked("src")), f"the wheel and git differ in {odd}"
    assert not (odd := in_sdist ^ tracked()), f"the sdist and git differ in {odd}"


def check_installed():
    import starreach

    assert Path(starreach.__file__).resolve().is_relative_to(Path(sys.prefix).resolve())
    assert starreach.__version__ == version("starreach")


if __name__ == "__main__":
    check_installed() if sys.argv[1:] == ["installed"] else check_archives(*sys.argv[1:])

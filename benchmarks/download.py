"""Download third parties' files from their makers, check them, and derive the others from them.

The exit status is 1 if a file that can be had is missing. evidence/README.md has the credits.
"""

import argparse
import csv
import hashlib
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import derive
import pooch
import requests
from folders import EVIDENCE, PUBLIC

from starreach import InputError
from starreach.datasets import speech

SILERO = "silero-vad==6.3", "f6f4407b41e05e277e7f5cfd9b9ae957b1dfe763c6076a934734c0b448e09b31"
#: What no maker publishes in this form, and no step here makes.
UNOBTAINABLE = {
    "kws/*": "ARM's and MLPerf's keyword spotters, converted with TensorFlow and tf2onnx",
    "prover/*_reference.npz": "logits from the authors' own code",
    "prover/fsdd_100_attack.csv": "a recorded attack on Prover's network",
    "prover/gsc_100.csv": "a draw of 100 Speech Commands clips",
    "tflite/*.onnx": "a keyword spotter and a reference model, quantised by onnxruntime",
    "starv/mnist_test.npz": "an excerpt of MNIST",
    "starv/published.csv": "StarV's results, which its makers keep as pickles",
}


class Downloader:
    def __init__(self, folder, listing, mirror):
        self.folder, self.mirror, self.unreachable = folder, mirror, None
        with listing.open(encoding="utf-8") as file:
            self.rows = list(csv.DictReader(file))

    def url(self, address):
        return f"{self.mirror}/{address.removeprefix('https://')}" if self.mirror else address

    def listed(self, prefix):
        """Gets every listed file under the prefix that is absent or differs."""
        failures, rows = [], [row for row in self.rows if row["name"].startswith(prefix)]
        for row in rows:
            path = self.folder / row["name"]
            if path.is_file() and pooch.file_hash(path) == row["sha256"]:
                continue
            url = "https://raw.githubusercontent.com/{repository}/{commit}/{path}".format(**row)
            try:
                if self.unreachable:  # Waiting for each file in turn would take an hour.
                    raise self.unreachable
                path.parent.mkdir(parents=True, exist_ok=True)
                pooch.retrieve(self.url(url), row["sha256"], path.name, path.parent)
            except (requests.ConnectionError, requests.Timeout) as error:
                self.unreachable = error
                failures.append(f"{row['name']} (no connection)")
            except (OSError, ValueError) as error:
                cause = "wrong checksum" if type(error) is ValueError else error
                failures.append(f"{row['name']} ({cause})")
        if failures:
            raise InputError(f"{len(failures)} of {len(rows)} files: {', '.join(failures[:3])}")

    def clips(self, archive, name):
        """The package's own download, which checks the archive and keeps it in the user's cache."""
        if not (self.folder / name).is_dir():
            source = speech.fetch(replace(archive, url=self.url(archive.url)))
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                shutil.copytree(source, Path(scratch, name)).rename(self.folder / name)

    def fsdd(self):
        self.clips(speech.FSDD, "fsdd")

    def speech_commands(self):
        self.clips(speech.SPEECH_COMMANDS, "speech_commands")

    def silero(self):
        """The model is inside its makers' wheel, which is unpacked and not installed."""
        (package, sha256), path = SILERO, self.folder / "silero/silero_vad.onnx"
        if path.is_file() and pooch.file_hash(path) == sha256:
            return
        with tempfile.TemporaryDirectory() as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            index = ["--index-url", f"{self.mirror}/simple"] if self.mirror else []
            done = subprocess.run([*pip, *index, "-d", scratch, package], capture_output=True)
            if done.returncode:
                raise InputError(f"pip could not download {package}")
            wheel = zipfile.Path(next(Path(scratch).iterdir()), "silero_vad/data/silero_vad.onnx")
            with wheel.root:
                content = wheel.read_bytes()
        if hashlib.sha256(content).hexdigest() != sha256:
            raise InputError("silero_vad.onnx (wrong checksum)")
        derive.write(path, content)

    def prover(self):
        self.listed("prover/")
        derive.prover_networks(self.folder / "prover")
        self.fsdd()
        derive.prover_clips(self.folder / "prover")

    def acasxu(self):
        self.suite_of_2021("acasxu")

    def eran_sigmoid(self):
        self.suite_of_2021("eran_sigmoid")

    def suite_of_2021(self, suite):
        self.listed(f"{suite}/")
        self.listed("answers/2021/")
        derive.instances_2021(self.folder / suite, self.folder / "answers/2021")

    def vnncomp(self):
        self.listed("vnncomp/")
        self.listed("answers/2024/")
        derive.instances_2024(self.folder / "vnncomp", self.folder / "answers/2024", self.rows)

    def starv(self):
        self.listed("starv/")

    def tflite(self):
        self.listed("tflite/")
        derive.float_keyword_spotter(self.folder / "tflite")

    def vnnlib_standard(self):
        self.listed("vnnlib_standard/")


SETS = "fsdd prover acasxu eran_sigmoid vnncomp starv silero tflite vnnlib_standard".split()  # noqa: SIM905
#: It is 2.4 GB, so it comes only when it is named.
LARGE = "speech_commands"


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=[*SETS, LARGE], default=SETS, help=f"default: all but {LARGE}")
    add("--to", type=Path, default=PUBLIC, metavar="FOLDER", help="default: %(default)s")
    add("--mirror", metavar="URL", help="get https://HOST/PATH from URL/HOST/PATH instead")
    add("--list", type=Path, default=EVIDENCE / "downloads.csv", help="files and their checksums")
    arguments = parser.parse_args(words)
    pooch.get_logger().setLevel("WARNING")
    arguments.to.mkdir(parents=True, exist_ok=True)
    downloader, failed = Downloader(arguments.to, arguments.list, arguments.mirror), False
    for name in arguments.only:
        try:
            getattr(downloader, name)()
            print(f"{name}: ready", flush=True)
        except (InputError, OSError) as error:
            failed = True
            print(f"{name}: COULD NOT GET {error}", flush=True)
    if LARGE not in arguments.only and not (arguments.to / LARGE).exists():
        print(f"{LARGE}: left out, as it is 2.4 GB; ask for it with --only {LARGE}")
    for pattern, what in UNOBTAINABLE.items():
        if not any(arguments.to.glob(pattern)):
            print(f"{pattern}: not obtainable ({what})")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

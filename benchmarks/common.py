"""What every benchmark needs. Import it first: it holds BLAS to one thread."""

import os
import resource
import sys
from pathlib import Path

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"


def shared() -> Path:
    """The folder of reference networks and public data."""
    folder = Path(os.environ.get("STARREACH_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "reference").is_dir():
        print("skipped: needs the shared folder, at ../shared or $STARREACH_SHARED")
        sys.exit(0)
    return folder


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))

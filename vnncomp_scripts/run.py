"""run.py ONNX VNNLIB RESULTS TIMEOUT: one instance, with start-up counted in its time."""

import time

BEGAN = time.monotonic()

import ast  # noqa: E402
import os  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

from starreach import InputError, verify_vnnlib  # noqa: E402
from starreach.base.files import write_atomically  # noqa: E402
from starreach.cli.vnnlib import check_result_file  # noqa: E402
from starreach.importers import vnnlib  # noqa: E402

#: Seconds kept back for loading kernels, which the search's own clock leaves out, and for ending.
RESERVE = 2
JOBS = int(os.environ.get("STARREACH_JOBS", 1))


def decide(field, query, timeout):
    """`field` is a path, or for several networks a list such as [('f', 'onnx/f.onnx'), ...]."""
    model, networks = field, {}
    if field.startswith("["):
        # The list's paths start at the benchmark's folder, and it names equal networks too.
        folder, declared = query.parent.parent, vnnlib.read(query).query.networks
        copies = {network.name for network in declared if network.source != network.name}
        model, pairs = None, ast.literal_eval(field)
        networks = {
            name: path if Path(path).exists() else folder / path
            for name, path in pairs
            if name not in copies
        }
    left = max(timeout - (time.monotonic() - BEGAN) - RESERVE, timeout / 2)
    return verify_vnnlib(model, query, networks=networks, timeout=left, jobs=JOBS)


if __name__ == "__main__":
    field, query, results, timeout = sys.argv[1:]
    try:
        check_result_file(Path(results), [field, query])
        write_atomically(results, "error\n")  # unless an answer replaces it
        result = decide(field, Path(query), float(timeout))
    except InputError as error:
        sys.exit(f"starreach: error: {error}")
    write_atomically(results, f"{result}\n")
    print(result.answer, result.note)

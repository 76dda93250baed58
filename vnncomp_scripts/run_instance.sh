#!/usr/bin/env bash
# Decides one instance, and writes the answer with any counterexample to RESULTS.
set -euo pipefail
[ $# = 6 ] && [ "$1" = v1 ] ||
    { echo "usage: $0 v1 CATEGORY ONNX VNNLIB RESULTS TIMEOUT" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)

PATH="$here/.venv/bin:$PATH" exec python3 "$here/run.py" "${@:3}"

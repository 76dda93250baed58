#!/usr/bin/env bash
# Compiles whatever kernels are not yet on disk, since the run's clock includes start-up.
# It does not look at the instance.
set -euo pipefail
[ $# = 4 ] && [ "$1" = v1 ] || { echo "usage: $0 v1 CATEGORY ONNX VNNLIB" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)

PATH="$here/.venv/bin:$PATH" exec python3 "$here/warm_up.py"

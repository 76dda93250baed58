#!/usr/bin/env bash
# install_tool.sh v1: installs starreach beside these scripts, and compiles its kernels.
set -euo pipefail
[ "${1:-}" = v1 ] || { echo "usage: $0 v1" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)

"${PYTHON:-python3}" -m venv "$here/.venv"
"$here/.venv/bin/pip" install "$here/.."
"$here/.venv/bin/python3" "$here/warm_up.py"

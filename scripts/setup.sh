#!/usr/bin/env bash
# Install gptcli into .venv, unless that is up to date.   Usage: scripts/setup.sh [EXTRA]
# PYTHON names the interpreter. TORCH_INDEX_URL names an index with the build of torch that you want.
set -euo pipefail
cd "$(dirname "$0")/.."

extra=${1:-}
stamp=.venv/installed-${extra:-base}
# Python files are used in place, so only these can make an install stale.
inputs=$({ find gptcli/kernels -type f \( -name '*.cpp' -o -name '*.h' -o -name '*.txt' \) | sort |
    xargs cat pyproject.toml CMakeLists.txt scripts/constraints.txt; pwd; } | cksum)
[[ -f $stamp && $(<"$stamp") == "$inputs" ]] && exit 0

if [[ ! -x .venv/bin/pip ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "gptcli needs Python 3.11 or newer. Name one: PYTHON=python3.12 $0" >&2
        exit 2
    fi
    "$python" -m venv .venv
fi

echo "Installing into .venv. The first time takes a few minutes." >&2
install() { .venv/bin/python -m pip install --quiet "$@" >&2; }
install --requirement scripts/constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"}
install --constraint scripts/constraints.txt --editable ".${extra:+[$extra]}"
.venv/bin/python -m compileall -q gptcli  # as pip does for a wheel
echo "$inputs" | tee "$stamp" > .venv/installed-base

#!/usr/bin/env bash
# Write constraints.txt from pyproject.toml, for every platform and every Python from 3.11.
#
#   scripts/lock.sh                          # keeps each version that still fits
#   scripts/lock.sh --upgrade-package NAME   # or --upgrade, for all but torch
set -euo pipefail
cd "$(dirname "$0")/.."

# A new torch brings a new CUDA version and gigabytes of downloads, so it moves only when this line does.
torch=2.13.0

export PATH=$PATH:$PWD/build/uv/bin
if ! command -v uv > /dev/null; then
    "${PYTHON:-python3}" -m venv build/uv
    build/uv/bin/pip install --quiet uv
fi

mkdir -p build
"${PYTHON:-python3}" - pip "torch==$torch" > build/lock.in <<'PYTHON'
import sys, tomllib
print(*sys.argv[1:], *tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")
PYTHON

cp constraints.txt build/lock.txt  # uv prefers the versions that it finds in its output file
uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --output-file build/lock.txt \
    --all-extras --group slow-tests --group wheel-tools pyproject.toml build/lock.in "$@"
{
    echo "# The versions that CI tests and scripts/setup.sh installs. Written by scripts/lock.sh."
    echo "# The CUDA libraries are left out, because each build of torch asks for its own."
    grep -vE '^(nvidia-|cuda-|triton=)' build/lock.txt
} > constraints.txt

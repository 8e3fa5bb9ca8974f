#!/usr/bin/env bash
# Install gptcli into .venv, with the versions in constraints.txt, unless that is up to date.
#
#   scripts/setup.sh [EXTRA]
#
# PYTHON names the interpreter. TORCH_INDEX_URL names an index with the build of torch that you want.
# Without it, Linux with no NVIDIA card gets the CPU build, as the default one is gigabytes of CUDA.
set -euo pipefail
cd "$(dirname "$0")/.."

extra=${1:-}
stamp=.venv/installed-${extra:-base}
# Python files are used in place, so only these can make an install stale.
inputs=$({ find gptcli/kernels -type f ! -name '*.py*' ! -name '*.so' | sort |
    xargs cat pyproject.toml CMakeLists.txt constraints.txt; pwd; } | cksum)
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
install --constraint constraints.txt pip  # the pip that comes with Python may lack --build-constraint
# torch's own indexes have few versions of other packages. The last install puts those right.
torch=$(grep '^torch==' constraints.txt)
if [[ -n ${TORCH_INDEX_URL:-} ]]; then
    install --index-url "$TORCH_INDEX_URL" "$torch"
elif [[ $(uname) == Linux ]] && ! nvidia-smi --list-gpus &> /dev/null; then
    install --index-url https://download.pytorch.org/whl/cpu --retries 1 --timeout 10 "$torch" 2> /dev/null ||
        echo "torch's index of CPU builds cannot be reached, so the default build is installed." >&2
fi
install --constraint constraints.txt --build-constraint constraints.txt --editable ".${extra:+[$extra]}"
.venv/bin/python -m compileall -q gptcli  # as pip does for a wheel

if ! .venv/bin/python -c 'import gptcli.kernels._inference' 2> /dev/null; then
    echo "The fast CPU kernels could not be built, so PyTorch will do all the work, more slowly." >&2
    echo "They need GCC or Clang, and Python's headers. Install those, delete .venv/installed-*, and run this again." >&2
fi
echo "$inputs" | tee "$stamp" > .venv/installed-base

#!/usr/bin/env bash
# Install what the slow tests and the kernel checks need, after `scripts/setup.sh dev`. For Debian and Ubuntu.
#
#   scripts/install_test_tools.sh [--programs-only]
#
# --programs-only adds no Python package to .venv, so tests can run meanwhile. Afterwards the rest is quick.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(chromium cmake g++ g++-aarch64-linux-gnu libsimde-dev qemu-user)
if ! dpkg --status "${packages[@]}" > /dev/null 2>&1; then
    as_root=$([[ $(id -u) == 0 ]] || echo sudo)
    $as_root apt-get update -qq
    $as_root apt-get install -qq -y --no-install-recommends "${packages[@]}" > /dev/null
fi

from_conda_forge() { # PACKAGE PROGRAM
    if ! command -v micromamba > /dev/null; then
        echo "No micromamba: the tests that run $2 will be skipped." >&2
    elif [[ ! -x .venv/$1/bin/$2 ]]; then
        micromamba create --quiet --yes --prefix "$PWD/.venv/$1" --channel conda-forge "$1=*=cpu*"
    fi
}
from_conda_forge llama.cpp llama-completion
from_conda_forge ollama ollama

pip() { .venv/bin/python -m pip "$@" --quiet --constraint constraints.txt --find-links .venv/wheels; }

# llama-cpp-python is built from source, which takes minutes. Python never loads llama.cpp's `common`
# library, which is nearly half of the files, but only an included file can switch it off.
mkdir -p .venv/wheels
echo 'set(LLAMA_BUILD_COMMON OFF)' > .venv/wheels/core-only.cmake
SKBUILD_CMAKE_ARGS="-DLLAVA_BUILD=OFF;-DCMAKE_PROJECT_llama.cpp_INCLUDE=$PWD/.venv/wheels/core-only.cmake" \
    pip wheel --no-deps --wheel-dir .venv/wheels llama-cpp-python

[[ ${1:-} == --programs-only ]] || pip install --group slow-tests

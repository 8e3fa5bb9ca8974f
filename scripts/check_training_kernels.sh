#!/usr/bin/env bash
# Run the tests of the training kernels on a build with AddressSanitizer and UBSan.
#
#   [PYTHON=path/to/python] scripts/check_training_kernels.sh
#
# Needs Linux, cmake and g++, and a Python that has nanobind and the test dependencies.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(command -v "${PYTHON:-.venv/bin/python}")
[[ $python = /* ]] || python=$PWD/$python
folder=build/checks/training
cmake -S . -B $folder -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_COMPILER=g++ -DPython_EXECUTABLE="$python" \
    -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" >/dev/null
cmake --build $folder --parallel "$(nproc)" --target _training >/dev/null

# Python itself is not built with the sanitizer, so its runtime has to be loaded first.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
    "$python" - $folder/gptcli/kernels/training <<'PYTHON'
import sys

import pytest

from gptcli.kernels import training

training.__path__.insert(0, sys.argv[1])  # found before any installed build
assert sys.argv[1] in training.extension().__file__
tests = ["tests/training/test_fused.py", "tests/training/test_optimizers.py"]
sys.exit(pytest.main(["-q", "--capture=sys", *tests]))
PYTHON

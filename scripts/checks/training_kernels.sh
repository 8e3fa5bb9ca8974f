#!/usr/bin/env bash
# Run the tests of the training kernels on a build with AddressSanitizer and UBSan.
#
#   [PYTHON=path/to/python] scripts/checks/training_kernels.sh
#
# Needs Linux, cmake and g++, and a Python that has nanobind and the test dependencies.
set -euo pipefail
cd "$(dirname "$0")/../.."

python=$(command -v "${PYTHON:-.venv/bin/python}")
[[ $python = /* ]] || python=$PWD/$python
folder=build/checks/training
flags=(-O1 -g1 "-fsanitize=address,undefined" -fno-sanitize-recover=all)
cmake -S . -B $folder -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_COMPILER=g++ -DPython_EXECUTABLE="$python" \
    -DCMAKE_CXX_FLAGS="${flags[*]}" >/dev/null
cmake --build $folder --parallel "$(nproc)" --target _training >/dev/null

# The products of every instruction set that this CPU has, in shapes that no small model reaches.
g++ -std=c++20 "${flags[@]}" -Igptcli/kernels/training tests/kernels/training/main.cpp \
    $folder/gptcli/kernels/libtraining.a -o $folder/check
$folder/check

# Python itself is not built with the sanitizer, so its runtime has to be loaded first.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
    "$python" - $folder <<'PYTHON'
import importlib.machinery
import importlib.util
import sys

import pytest

from gptcli.kernels import training

# Loaded by hand, since an editable install finds its own build first, whatever the path says.
spec = importlib.machinery.PathFinder.find_spec("gptcli.kernels.training._training", [sys.argv[1]])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
assert sys.argv[1] in training.extension().__file__
tests = [f"tests/training/backends/test_{name}.py" for name in ("native", "native_mixers", "large_biases")]
tests += ["tests/training/backends/test_long_examples.py::test_recomputing_the_long_sequences_changes_no_gradient"]
tests += ["tests/training/test_optimizers.py"]
# The sanitizer's own memory would count as a mixer's.
sys.exit(pytest.main(["-q", "--capture=sys", "-k", "not the_plan_knows_what_a_mixer_keeps", *tests]))
PYTHON

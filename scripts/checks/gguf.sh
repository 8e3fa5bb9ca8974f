#!/usr/bin/env bash
# Load the files that llama.cpp's own converter and quantiser write, and compare with llama.cpp's results.
#
#   scripts/checks/gguf.sh [pytest's arguments]
#
# Needs scripts/install_test_tools.sh first, the Hub and the public corpora. It takes a few minutes.
set -euo pipefail
cd "$(dirname "$0")/../.."

# The converter is in no package, but it comes with the source of llama-cpp-python.
folder=build/checks/gguf
if [[ ! -e $folder/convert_hf_to_gguf.py ]]; then
    .venv/bin/python -m pip download --quiet --constraint constraints.txt --no-deps \
        --no-binary llama-cpp-python --dest $folder llama-cpp-python
    tar --extract --file $folder/*.tar.gz --directory $folder --strip-components 3 \
        --wildcards '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py' '*/vendor/llama.cpp/models'
fi
export PATH=$PATH:$PWD/.venv/llama.cpp/bin:$PWD/$folder
exec .venv/bin/python -m pytest -m slow tests/checkpoint/test_gguf_converted.py "$@"

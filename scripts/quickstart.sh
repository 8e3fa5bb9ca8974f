#!/usr/bin/env bash
# Set up, train a model and print a sample. Arguments go to `gptcli train`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
"$root/.venv/bin/gptcli" train "$@"
echo "To have gptcli on your PATH: source $(printf %q "$root/.venv/bin/activate")" >&2

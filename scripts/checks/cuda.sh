#!/usr/bin/env bash
# Check a GPU, in two steps that are each meant to take under eight minutes. Neither uses the network.
#
#   scripts/checks/cuda.sh tests [--device cpu] [PYTEST OPTIONS]
#   scripts/checks/cuda.sh benchmarks [--device cpu] [TEXT] [--only MEASURE]
#
# It needs torch, pytest and gptcli's required packages, in $PYTHON, else .venv, else python3. gptcli itself
# need not be installed. TEXT is Tiny Shakespeare. `--device cpu` rehearses a step where there is no GPU.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-$(command -v "$root/.venv/bin/python" || echo python3)}
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

step=${1:-} device=cuda
if [[ ${2:-} == --device ]]; then
    device=${3:-}
    set -- "$step" "${@:4}"
fi
if [[ ! $step/$device =~ ^(tests|benchmarks)/(cuda|cpu)$ ]]; then
    echo "Usage: $0 tests|benchmarks [--device cpu] [OPTIONS]" >&2
    exit 2
fi
shift

if [[ $device == cuda ]]; then  # without a GPU the tests would all skip, which looks like a pass
    "$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU.")'
fi

case $step/$device in
    tests/cuda) exec "$python" -m pytest "$root/tests" -m "cuda and not slow" --durations 5 "$@" ;;
    tests/cpu) exec "$python" -m pytest "$root/tests" --rehearse-cuda --durations 5 "$@" ;;
    benchmarks/cuda) exec "$python" "$root/scripts/benchmarks/gpu.py" "$@" ;;
    benchmarks/cpu) exec "$python" "$root/scripts/benchmarks/gpu.py" --device cpu --tiny "$@" ;;
esac

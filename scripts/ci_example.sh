#!/usr/bin/env bash
# gptcli in a CI job: train, refuse a model that is not good enough, and keep a sample.
# Usage: scripts/ci_example.sh TEXT RUN_FOLDER MAX_BITS_PER_BYTE [STEPS]
set -euo pipefail
text=${1:?name the text} run=${2:?name the run folder} gate=${3:?give the most bits per byte} steps=${4:-500}

# Steps, not time, so that every job gets the same weights. A restarted job goes on where it stopped.
gptcli train "$text" --steps "$steps" --out "$run" --resume-if-exists --json

# Exits with 3, and so ends this script, if the model misses the gate.
gptcli eval -m "$run" --max-bpb "$gate" --json

gptcli generate -m "$run" --temperature 0.8 --top-p 0.9 --max-tokens 100 --seed 1 --json

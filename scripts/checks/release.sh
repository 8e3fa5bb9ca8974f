#!/usr/bin/env bash
# Check the release workflow and cibuildwheel's settings, without building a wheel.
#
# Needs micromamba and `scripts/setup.sh`. It installs the rest under build/.
set -euo pipefail
cd "$(dirname "$0")/../.."

folder=$PWD/build/checks/release
.venv/bin/python -m venv "$folder/python"
"$folder/python/bin/pip" install --quiet --constraint constraints.txt cibuildwheel
for target in linux:x86_64 linux:aarch64 macos:arm64 windows:AMD64; do
    "$folder/python/bin/cibuildwheel" --print-build-identifiers --platform "${target%:*}" --archs "${target#*:}" |
        grep '^cp311-' || { echo "cibuildwheel would build no wheel for $target." >&2 && exit 1; }
done

if ! command -v micromamba > /dev/null; then
    echo "No micromamba: the workflow is not checked by actionlint." >&2
    exit 0
fi
[[ -x $folder/actionlint/bin/actionlint ]] ||
    micromamba create --quiet --yes --prefix "$folder/actionlint" --channel conda-forge actionlint=1.7.12
"$folder/actionlint/bin/actionlint" .github/workflows/*.yml
echo "actionlint finds nothing wrong with the workflow"

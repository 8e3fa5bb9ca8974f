#!/usr/bin/env bash
# Check the native engine's C++ under sanitizers, and on CPUs that this machine only emulates.
#
#   scripts/checks/kernels.sh [sanitizers] [x86] [arm]      # all three if none is named
#
# Needs x86-64 Linux with AVX2, and Debian's cmake, g++, qemu-user, g++-aarch64-linux-gnu and libsimde-dev.
set -euo pipefail
cd "$(dirname "$0")/../.."

build() { # NAME TARGETS [CMAKE OPTIONS...]
    local folder=build/checks/$1 targets=$2
    shift 2
    cmake -S tests/kernels -B "$folder" "$@" >/dev/null
    # shellcheck disable=SC2086
    cmake --build "$folder" --parallel "$(nproc)" --target $targets >/dev/null
}

sanitizers() {
    echo "AddressSanitizer and UBSan"
    build sanitizers check -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    build/checks/sanitizers/check
}

x86() {
    build x86 "check check_emulated_avx512" -DCMAKE_BUILD_TYPE=Release
    echo "x86-64 without AVX, under qemu"
    qemu-x86_64 -cpu Nehalem build/checks/x86/check portable
    echo "This CPU"
    build/checks/x86/check
    echo "AVX-512 through SIMDe"
    build/checks/x86/check_emulated_avx512 avx512
}

arm() {
    local cross=(-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
        -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
    build arm "check check_training" "${cross[@]}"
    echo "Arm with the dot product, under qemu"
    qemu-aarch64 -cpu neoverse-n1 build/checks/arm/check neon
    echo "Arm without it, under qemu"
    qemu-aarch64 -cpu cortex-a53 build/checks/arm/check portable
    qemu-aarch64 -cpu cortex-a53 build/checks/arm/check_training
}

[ $# -gt 0 ] || set -- sanitizers x86 arm
for part in "$@"; do
    case $part in
    sanitizers | x86 | arm) "$part" ;;
    *) echo "Unknown part: $part. Choose from sanitizers, x86 and arm." >&2 && exit 2 ;;
    esac
done

#!/usr/bin/env bash
# Build both extensions for other systems, with the project's own CMake files. Nothing that is built is run.
#
#   scripts/checks/cross_compile.sh [macos] [windows]      # both if none is named
#
# Needs cmake, make and micromamba, and `scripts/setup.sh dev`. It installs the rest under build/.
set -euo pipefail
cd "$(dirname "$0")/../.."

folder=$PWD/build/checks/cross
zig=$folder/zig/ziglang/zig
[[ -x $zig ]] || .venv/bin/python -m pip install --quiet --target "$folder/zig" ziglang==0.17.1
# CMake wants each tool as one word. Zig cannot read nanobind's list of the symbols that Python provides
# on macOS (-Wl,@FILE), so Python's library takes its place, and any other undefined symbol is still an error.
for tool in c++ ar ranlib; do
    cat > "$folder/$tool" <<WRAPPER
#!/usr/bin/env bash
exec "$zig" $tool "\${@/#-Wl,@*/$folder/osx-arm64/lib/libpython3.11.dylib}"
WRAPPER
    chmod +x "$folder/$tool"
done

build() { # ZIG'S TARGET, CONDA'S PLATFORM, SYSTEM, PROCESSOR, PYTHON'S HEADERS, [CMAKE OPTIONS...]
    local python=$folder/$2
    # The system's own Python, as its headers give the sizes of the C types.
    [[ -d $python/$5 ]] ||
        micromamba create --quiet --yes --prefix "$python" --platform "$2" --channel conda-forge --no-deps python=3.11
    cmake -S . -B "$folder/$3" -DCMAKE_BUILD_TYPE=Check -DCMAKE_CXX_FLAGS="-O0 -g0 -fno-sanitize=undefined" \
        -DCMAKE_CXX_COMPILER="$folder/c++;-target;$1" -DCMAKE_AR="$folder/ar" -DCMAKE_RANLIB="$folder/ranlib" \
        -DCMAKE_SYSTEM_NAME="$3" -DCMAKE_SYSTEM_PROCESSOR="$4" \
        -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DPython_INCLUDE_DIR="$python/$5" "${@:6}" > /dev/null
    cmake --build "$folder/$3" --parallel "$(nproc)" -- --keep-going > /dev/null
    echo "$3 on $4: both extensions compile and link"
}

[ $# -gt 0 ] || set -- macos windows
for system in "$@"; do
    case $system in
    # Zig ignores -bundle, and would link a program.
    macos) build aarch64-macos.14.0 osx-arm64 Darwin arm64 include/python3.11 -DCMAKE_MODULE_LINKER_FLAGS=-shared ;;
    windows) build x86_64-windows-gnu win-64 Windows AMD64 include -DPython_LIBRARY="$folder/win-64/libs/python311.lib" ;;
    *) echo "Unknown system: $system. Choose from macos and windows." >&2 && exit 2 ;;
    esac
done

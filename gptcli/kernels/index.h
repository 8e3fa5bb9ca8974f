// The type of sizes and positions, and integer arithmetic on it.
#pragma once

#include <cstdint>

// Code that is compiled once for each instruction set must leave no shared copy for the linker to pick.
#define GPTCLI_INLINE [[gnu::always_inline]] inline

namespace gptcli {

using Index = std::int64_t;

constexpr Index kCacheLine = 64;  // in bytes

GPTCLI_INLINE constexpr Index ceil_div(Index count, Index size) { return (count + size - 1) / size; }
GPTCLI_INLINE constexpr Index round_up(Index n, Index multiple) { return ceil_div(n, multiple) * multiple; }
GPTCLI_INLINE constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }

}  // namespace gptcli

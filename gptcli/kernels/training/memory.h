// Owns the matrices that are allocated once and reused at every step.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "matrix.h"

namespace gptcli::training {

constexpr Index line = 16;  // floats in a cache line

// Leaves row slack, and puts rows an odd number of cache lines apart: at a power of two, all of a
// column would compete for the same few places in the cache.
inline Index padded_stride(Index columns) { return (round_up(columns + row_slack, line) / line | 1) * line; }

class Memory {
public:
    Matrix matrix(Index rows, Index columns) {
        return {floats(rows * padded_stride(columns)), rows, columns, padded_stride(columns)};
    }

    // Zeros, aligned to a cache line.
    float* floats(Index count) {
        const std::size_t bytes = sizeof(float) * round_up(count, line);
        Block block(static_cast<float*>(std::aligned_alloc(sizeof(float) * line, bytes)), std::free);
        if (!block) throw std::bad_alloc();
        std::memset(block.get(), 0, bytes);
        return blocks.emplace_back(std::move(block)).get();
    }

private:
    using Block = std::unique_ptr<float, void (*)(void*)>;
    std::vector<Block> blocks;
};

}  // namespace gptcli::training

// Floats times 16-bit floats, which are read row by row as their file has them. Widening a weight is exact,
// so the results are those of a float32 model.
//
// A lane sums every kLanes-th column, and the lanes are added up last, always in the same order.
#pragma once

#include "patches.h"

namespace gptcli {
namespace {

template <typename Weight>
GPTCLI_INLINE Floats load_weights(const Weight* source, Index left) {
    if (left >= kLanes) return load(source);
    Weight padded[kLanes] = {};
    std::memcpy(padded, source, left * sizeof(Weight));
    return load(padded);
}

// Memory to fetch during a patch, which moves on by `step` bytes for each vector of columns.
struct Upcoming {
    Index offset, step;  // the offset is from the start of the matrix
};

// Writes the sums of `Rows` rows from `row` on, for `Tokens` tokens that are `stride` apart in `out`.
// The last row stands in for any beyond it.
template <typename Weight, Index Rows, Index Tokens>
[[gnu::noinline]] void multiply_rows(const HalfProduct& p, Index row, Index token, Upcoming upcoming,
                                     float* out, Index stride) {
    const Weight* rows[Rows];
    UNROLLED for (Index r = 0; r < Rows; r++) {
        rows[r] = static_cast<const Weight*>(p.matrix) + smaller(row + r, p.rows - 1) * p.columns;
    }
    const float* inputs = p.inputs + token * p.input_stride;
    Floats sums[Tokens][Rows] = {};
    const auto add = [&](Index column, Index left) __attribute__((always_inline)) {
        Floats weights[Rows];
        UNROLLED for (Index r = 0; r < Rows; r++) weights[r] = load_weights(rows[r] + column, left);
        UNROLLED for (Index t = 0; t < Tokens; t++) {
            const Floats input = pinned(load(inputs + t * p.input_stride + column, left));
            UNROLLED for (Index r = 0; r < Rows; r++) {
                sums[t][r] = multiply_add(weights[r], input, sums[t][r]);
            }
        }
    };
    Index column = 0;
    for (; column + kLanes <= p.columns; column += kLanes, upcoming.offset += upcoming.step) {
        UNROLLED for (Index i = 0; i < Rows * kLanes * 2; i += kCacheLine) {
            prefetch<Tokens == kMostTokens ? kSecondCache : kFirstCache>(p.matrix, upcoming.offset + i);
        }
        add(column, kLanes);
    }
    if (column < p.columns) [[unlikely]]
        add(column, p.columns - column);

    float totals[round_up(Tokens * Rows, kLanes)];
    UNROLLED for (Index first = 0; first < Tokens * Rows; first += kLanes) {
        Floats some[kLanes];
        UNROLLED for (Index i = first; i < first + kLanes; i++) {
            some[i - first] = i < Tokens * Rows ? sums[i / Rows][i % Rows] : Floats{};
        }
        store(totals + first, fold_each(some, plus));
    }
    UNROLLED for (Index t = 0; t < Tokens; t++) {
        std::memcpy(out + t * stride, totals + t * Rows, Rows * sizeof(float));
    }
}

template <typename Weight>
struct HalfPatch {
    template <Index Tiles, Index Tokens>
    static void multiply(const HalfProduct& p, Index tile, Index token) {
        constexpr Index kHeight = Tiles * kTile, kRows = Tokens > 2 && kRegisters == 32 ? 4 : 2;
        // Memory is fastest as one stream. A lone patch fetches just ahead of itself, and several patches of
        // the same rows each fetch a share of the next rows.
        const Index first = tile * kTile, row_bytes = 2 * p.columns;
        const Index patches = ceil_div(p.tokens, kMostTokens);
        const Index ahead = patches == 1 ? kRows * row_bytes + 6144 : kHeight * row_bytes;
        const Index share = ceil_div(row_bytes, patches), step = ceil_div(kRows * kLanes * 2, patches);
        const Index start = first * row_bytes + ahead + token / kMostTokens * kHeight * share;
        Floats sums[Tokens][Tiles * kVectorsPerTile];
        for (Index r = 0; r < kHeight; r += kRows) {
            multiply_rows<Weight, kRows, Tokens>(p, first + r, token, {start + r * share, step},
                                                 reinterpret_cast<float*>(sums) + r, kHeight);
        }
        store_patch<Tokens, Tiles * kVectorsPerTile>(p.output, token, first, p.rows, sums);
    }
};

void multiply_halves(const HalfProduct& p) {
    if (p.is_bfloat16) multiply_in_patches<HalfPatch<BFloat16>>(p, 0, ceil_div(p.rows, kTile));
    else multiply_in_patches<HalfPatch<Half>>(p, 0, ceil_div(p.rows, kTile));
}

}  // namespace
}  // namespace gptcli

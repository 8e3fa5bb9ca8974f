// Floats times a matrix of 16-bit floats, which lies row by row as its file has it.
//
// Widening a weight is exact. Blocks of them are transposed in registers into the columns of a tile, so each
// sum has the bits that float_product.h gives for a float32 copy.
#pragma once

#include "float_product.h"

namespace gptcli {
namespace {

// A bfloat16 is the upper half of a float's bits.
template <bool IsBFloat16>
GPTCLI_INLINE Floats widen(const Half* source) {
    typedef Half Narrow __attribute__((vector_size(2 * kLanes)));
    return IsBFloat16 ? Floats(__builtin_convertvector(read<Narrow>(source), Words) << 16) : load(source);
}

template <int Size, int Span>
constexpr int interleaved_lane(int lane) {
    return lane / Span * Span + lane % Span / (2 * Size) * Size + lane % Size + lane / Size % 2 * kLanes;
}

// Interleaves runs of `Size` lanes of a and b, within each `Span` lanes. The first halves go to a.
template <int Size, int Span>
GPTCLI_INLINE void interleave(Words& a, Words& b) {
    const Words first = pick<interleaved_lane<Size, Span>>(a, b);
    b = pick<interleaved_lane<Size, Span>, Span / 2>(a, b), a = first;
}

// Moves whole runs of four lanes and then the lanes within them, as CPUs have an instruction for each.
GPTCLI_INLINE void transpose(Words (&block)[kLanes]) {
    UNROLLED for (Index gap = kLanes / 2; gap > 0; gap /= 2) {
        UNROLLED for (Index i = 0; i < kLanes; i++) {
            if (i & gap) continue;
            if (gap < 4) interleave<1, 4>(block[i], block[i + gap]);
            else if constexpr (kLanes > 4) interleave<4, kLanes>(block[i], block[i + gap]);
        }
    }
}

// Calls use(v, column, weights) for each vector v of a tile's rows, and for its columns in order.
// Meanwhile it fetches the next tile as one stream, which is how memory is fastest.
template <bool IsBFloat16, typename Use>
GPTCLI_INLINE void read_tile(const HalfProduct& p, Index tile, const Use& use) {
    // Two bfloat16s are transposed as one word, which halves that work.
    constexpr Index kColumns = IsBFloat16 ? 2 * kLanes : kLanes, kBytes = kColumns * sizeof(Half);
    const Index columns = p.columns, rows = smaller(kTile, p.rows - tile * kTile);
    const Half* const matrix = p.matrix + tile * kTile * columns;
    std::uintptr_t ahead = std::uintptr_t(matrix) + kTile * columns * sizeof(Half) + 1024;
    Index column = 0;
    for (; rows == kTile && column + kColumns <= columns; column += kColumns) {
        const Half* source = matrix + column;
        UNROLLED for (Index v = 0; v < kVectorsPerTile; v++, ahead += kLanes * kBytes) {
            Words block[kLanes];
            UNROLLED for (Words& words : block) {
                words = IsBFloat16 ? read<Words>(source) : Words(load(source));
                source += columns;
                asm("" : "+r"(source));  // or the compiler keeps a pointer for each row, on the stack
            }
            transpose(block);
            UNROLLED for (Index i = 0; i < kLanes; i++) {
                // Not through `prefetch`, whose calls GCC drops here as having no effect.
                if (i * kBytes % kCacheLine == 0)
                    __builtin_prefetch(reinterpret_cast<void*>(ahead + i * kBytes));
                asm volatile("" ::: "memory");  // keeps the prefetches apart, as a burst of them stalls
                if constexpr (IsBFloat16) {
                    use(v, column + 2 * i, Floats(block[i] << 16));
                    use(v, column + 2 * i + 1, Floats(block[i] & 0xFFFF0000));
                } else {
                    use(v, column + i, Floats(block[i]));
                }
            }
        }
    }
    for (; column < columns; column++) {  // what is left over goes number by number
        Half gathered[kTile] = {};
        for (Index row = 0; row < rows; row++) gathered[row] = matrix[row * columns + column];
        UNROLLED for (Index v = 0; v < kVectorsPerTile; v++) {
            use(v, column, widen<IsBFloat16>(gathered + v * kLanes));
        }
    }
}

// For a few tokens, memory sets the pace, so the weights go straight into the sums.
template <bool IsBFloat16, Index Tokens>
[[gnu::noinline]] void stream_rows(const HalfProduct& p, Index tile, Index token) {
    const float* const inputs = p.inputs + token * p.input_stride;
    const Index stride = p.input_stride;
    Floats sums[Tokens][kVectorsPerTile] = {};
    const auto add = [&](Index v, Index column, Floats weights) __attribute__((always_inline)) {
        UNROLLED for (Index t = 0; t < Tokens; t++) {
            sums[t][v] = multiply_add(weights, splat(inputs[t * stride + column]), sums[t][v]);
        }
    };
    read_tile<IsBFloat16>(p, tile, add);
    store_patch<Tokens, kVectorsPerTile>(p.output, token, tile * kTile, p.rows, sums);
}

// Tiles that were just widened. Their first two patches of tokens each fetch half of the rows that follow.
struct WidenedProduct : FloatProduct {
    std::uintptr_t upcoming;

    GPTCLI_INLINE void fetch(Index tiles, Index tile, Index token, Index column) const {
        const Index half = token < kMostTokens ? 0 : columns;
        const Index offset = (2 * tile * columns + tiles * (half + column)) * kTile;
        __builtin_prefetch(reinterpret_cast<void*>(upcoming + offset), 0, kSecondCache);
    }
};

template <bool IsBFloat16>
void multiply_rows(const HalfProduct& p, float* room) {
    const Index tiles = ceil_div(p.rows, kTile), tile_stride = p.columns * kTile;
    if (p.tokens <= 8) {
        for (Index tile = 0; tile < tiles; tile++) {
            Index t = 0;
            for (; t + 4 <= p.tokens; t += 4) stream_rows<IsBFloat16, 4>(p, tile, t);
            if (p.tokens - t == 3) stream_rows<IsBFloat16, 3>(p, tile, t);
            if (p.tokens - t == 2) stream_rows<IsBFloat16, 2>(p, tile, t);
            if (p.tokens - t == 1) stream_rows<IsBFloat16, 1>(p, tile, t);
        }
        return;
    }
    // For many, arithmetic does, so the rows are laid out as tiles once.
    for (Index tile = 0; tile < tiles; tile++) {
        float* const out = room + tile * tile_stride;
        const auto keep = [=](Index v, Index column, Floats weights) __attribute__((always_inline)) {
            store(out + column * kTile + v * kLanes, weights);
        };
        read_tile<IsBFloat16>(p, tile, keep);
    }
    const WidenedProduct widened{
        {room, tile_stride, p.rows, p.columns, p.inputs, p.input_stride, p.tokens, p.output},
        std::uintptr_t(p.matrix + p.rows * p.columns)};
    multiply_in_patches<FloatPatch>(widened, 0, tiles);
}

void multiply_halves(const HalfProduct& p, float* room) {
    if (p.is_bfloat16) multiply_rows<true>(p, room);
    else multiply_rows<false>(p, room);
}

}  // namespace
}  // namespace gptcli

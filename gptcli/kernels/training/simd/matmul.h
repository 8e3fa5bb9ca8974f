// Matrix products (after Goto and van de Geijn, 2008): a tile of the result stays in registers while
// a panel of `b`, as wide as the tile, and a block of `a` stay in the caches. Results are always fp32.
#pragma once

#include "packing.h"

namespace gptcli::training {
namespace {

// A block of `a` has at most this many rows, and this many words in each. The deeper it is, the less often
// the result is read and written, but a deep panel does not fit the first cache and has to be prefetched.
constexpr bool kHasDeepBlocks = kLanes == 16;
constexpr Index kBlockRows = 144, kBlockWords = kHasDeepBlocks ? 768 : kHasInt16 ? 400 : 256;
constexpr Index kBlockColumns = 256;  // of a `b` that is packed on the way
// The distance between rows of a packed `a`, which in int8 end in their scales.
constexpr Index kNarrowStride = kBlockWords + round_up(4 * kBlockWords / kGroup, 16);
static_assert(kNarrowStride * (kBlockColumns + kBlockRows + 8) <= kScratchFloats);

constexpr Index per_word(Format format) {
    return format == Format::fp32 ? 1 : format == Format::int8 ? 4 : 2;
}

// A second, shallow product, which a tile adds to its sums before it stores them.
struct LowRankTail {
    static constexpr Index kStride = LowRank::kMostRank + 16;  // between rows of `a`

    const float* a;  // in words
    Packed b;
};

struct Tile {
    float* c;
    const float *a, *b;
    const float* ahead;  // memory to prefetch meanwhile, a cache line for every three or four words of depth
    Index c_stride, a_stride, b_stride, depth;
    bool add;
    LowRankTail tail;  // without rows in `b`, there is none
};

GPTCLI_INLINE Words repeat_word(const float* word) { return Words{} + read<std::uint32_t>(word); }

// Adds the outer product of a column of words of `a` and a row of words of `b`.
template <Format format, int rows, int vectors>
GPTCLI_INLINE void add_outer_product(Floats (&sums)[rows][vectors], const float* a, Index a_down,
                                     const float* b) {
    Floats b_row[vectors];
    UNROLLED for (int j = 0; j < vectors; ++j) b_row[j] = load(b + j * kLanes);
    UNROLLED for (int i = 0; i < rows; ++i) {
        UNROLLED for (int j = 0; j < vectors; ++j) {
            if constexpr (format == Format::fp32) sums[i][j] += a[i * a_down] * b_row[j];
            else sums[i][j] = dot_bf16(sums[i][j], repeat_word(a + i * a_down), Words(b_row[j]));
        }
    }
}

template <Format format, bool transpose_a, int rows, int vectors>
GPTCLI_INLINE void sum_floats(Floats (&sums)[rows][vectors], const Tile& tile) {
    const Index a_stride = format == Format::bf16 && !transpose_a ? kNarrowStride : tile.a_stride;
    const Index a_down = transpose_a ? 1 : a_stride, a_along = transpose_a ? a_stride : 1;
    const float *a = tile.a, *b = tile.b, *ahead = tile.ahead;
    const auto step = [&]() __attribute__((always_inline)) {
        if constexpr (kHasDeepBlocks)
            UNROLLED for (int j = 0; j < vectors; ++j) prefetch(b + j * kLanes, 4 * 8 * tile.b_stride);
        add_outer_product<format>(sums, a, a_down, b);
        a += a_along, b += tile.b_stride;
    };
    Index left = tile.depth;
    for (; left >= 4; left -= 4, ahead += 16) {
        __builtin_prefetch(ahead, 0, 2);
        step(), step(), step(), step();
    }
#pragma GCC unroll 1
    for (; left > 0; --left) step();
}

// Each group is summed exactly, as integers, and then scaled.
template <int rows, int vectors>
GPTCLI_INLINE void sum_bytes(Floats (&sums)[rows][vectors], const Tile& tile) {
    const float *a = tile.a, *a_scales = tile.a + kBlockWords, *b = tile.b, *ahead = tile.ahead;
    for (Index done = 0; done < tile.depth; done += kGroup / 4, ++a_scales, b += 2 * kTileColumns) {
        Ints exact[rows][vectors];
        UNROLLED for (int i = 0; i < rows; ++i) {
            UNROLLED for (int j = 0; j < vectors; ++j) exact[i][j] =
                read<Ints>(b + kGroup / 4 * kTileColumns + j * kLanes);
        }
        UNROLLED for (int line = 0; line < 5; ++line, ahead += 16) __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 2
        for (Index k = 0; k < kGroup / 4; ++k, ++a, b += kTileColumns) {
            if constexpr (kHasDeepBlocks)
                UNROLLED for (int j = 0; j < vectors; ++j) prefetch(b + j * kLanes, 4 * 8 * kTileColumns);
            UNROLLED for (int i = 0; i < rows; ++i) {
                UNROLLED for (int j = 0; j < vectors; ++j) exact[i][j] =
                    dot_bytes(exact[i][j], repeat_word(a + i * kNarrowStride), read<Words>(b + j * kLanes));
            }
        }
        UNROLLED for (int i = 0; i < rows; ++i) {
            UNROLLED for (int j = 0; j < vectors; ++j) sums[i][j] +=
                __builtin_convertvector(total_of(exact[i][j]), Floats) * load(b + kTileColumns + j * kLanes) *
                a_scales[i * kNarrowStride];
        }
    }
}

// Sums int16 as `sum_bytes` does int8, but a group starts with its scale and its correction, and the last
// may be short.
template <bool transpose_a, int rows, int vectors>
GPTCLI_INLINE void sum_shorts(Floats (&sums)[rows][vectors], const Tile& tile) {
    constexpr Index a_down = transpose_a ? 1 : kNarrowStride, a_along = transpose_a ? kBlockRows : 1;
    const Index b_stride = tile.b_stride;
    const float *a = tile.a, *b = tile.b, *ahead = tile.ahead;
    const auto a_word = [&](int i, int k) { return repeat_word(a + i * a_down + k * a_along); };
    const auto b_word = [&](int k, int j) { return read<Words>(b + k * b_stride + j * kLanes); };
    for (Index rest = tile.depth; rest > 0; rest -= words_for(kLongGroup, Format::int16)) {
        const float *a_scales = a, *b_scales = b;
        Ints exact[rows][vectors] = {};
        UNROLLED for (int i = 0; kCrossesPairs && i < rows; ++i) {
            UNROLLED for (int j = 0; j < vectors; ++j) exact[i][j] = Ints(a_word(i, 1) + b_word(1, j));
        }
        a += 2 * a_along, b += 2 * b_stride;
        const auto step = [&]() __attribute__((always_inline)) {
            UNROLLED for (int i = 0; i < rows; ++i) {
                UNROLLED for (int j = 0; j < vectors; ++j) exact[i][j] =
                    dot_shorts(exact[i][j], a_word(i, 0), b_word(0, j));
            }
            a += a_along, b += b_stride;
        };
        Index left = smaller(rest - 2, kLongGroup / 2);
#pragma GCC unroll 1
        for (; kCrossesPairs && left >= 3; left -= 3, ahead += 16, a += 3 * a_along, b += 3 * b_stride) {
            __builtin_prefetch(ahead, 0, 2);
            UNROLLED for (int i = 0; i < rows; ++i) {
                UNROLLED for (int j = 0; j < vectors; ++j) exact[i][j] =
                    dot_crossed(exact[i][j], a_word(i, 0), a_word(i, 1), b_word(0, j), b_word(1, j));
                UNROLLED for (int j = 0; j < vectors; ++j) exact[i][j] =
                    dot_shorts(exact[i][j], a_word(i, 2), b_word(2, j));
            }
        }
        for (; !kCrossesPairs && left >= 4; left -= 4, ahead += 16) {
            __builtin_prefetch(ahead, 0, 2);
            step(), step(), step(), step();
        }
#pragma GCC unroll 1
        for (; left > 0; --left) step();
        UNROLLED for (int i = 0; i < rows; ++i) {
            UNROLLED for (int j = 0; j < vectors; ++j) sums[i][j] +=
                __builtin_convertvector(exact[i][j], Floats) * load(b_scales + j * kLanes) *
                a_scales[i * a_down];
        }
    }
}

template <Format format, int rows, int vectors>
GPTCLI_INLINE void sum_tail(Floats (&sums)[rows][vectors], const LowRankTail& tail) {
    const Index stride = panel_width(tail.b.columns, format), depth = words_for(tail.b.rows, format);
#pragma GCC unroll 1
    for (Index k = 0; k < depth; ++k)
        add_outer_product<format>(sums, tail.a + k, LowRankTail::kStride, tail.b.data + k * stride);
}

// Computes one tile of the result, and stores its first `columns`.
template <Format format, bool transpose_a, int rows, int vectors>
[[gnu::noinline]] void multiply_tile(const Tile& tile, Index columns) {
    UNROLLED for (int i = 0; i < rows; ++i) {
        UNROLLED for (int j = 0; j < vectors * kLanes; j += 16)
            __builtin_prefetch(tile.c + i * tile.c_stride + j, 1, 2);
    }
    Floats sums[rows][vectors] = {};
    if constexpr (format == Format::int8) sum_bytes(sums, tile);
    else if constexpr (format == Format::int16) sum_shorts<transpose_a>(sums, tile);
    else sum_floats<format, transpose_a>(sums, tile);
    if (!transpose_a && tile.tail.b.rows > 0) {
        if (kHasBf16 && tile.tail.b.format == Format::bf16) sum_tail<Format::bf16>(sums, tile.tail);
        else sum_tail<Format::fp32>(sums, tile.tail);
    }

    const Matrix c = {tile.c, rows, columns, tile.c_stride};  // copies, as the stores could alias `tile`
    const bool add = tile.add;
    const auto finish = [&](Index width) __attribute__((always_inline)) {
        UNROLLED for (int i = 0; i < rows; ++i) {
            UNROLLED for (int j = 0; j < vectors; ++j) {
                float* to = c[i] + j * kLanes;
                const Index left = width - j * kLanes;
                store(to, add ? sums[i][j] + load(to, left) : sums[i][j], left);
            }
        }
    };
    if (columns == vectors * kLanes) finish(vectors * kLanes);
    else finish(columns);
}

// Picks the smallest tile that covers the columns.
template <Format format, bool transpose_a, int vectors = kTileVectors>
GPTCLI_INLINE void multiply_tile(const Tile& tile, Index rows, Index columns) {
    if constexpr (vectors > 1)
        if (columns <= (vectors - 1) * kLanes)
            return multiply_tile<format, transpose_a, vectors - 1>(tile, rows, columns);
    if (rows == kTileRows) multiply_tile<format, transpose_a, kTileRows, vectors>(tile, columns);
    else if (rows == 4) multiply_tile<format, transpose_a, 4, vectors>(tile, columns);
    else multiply_tile<format, transpose_a, 1, vectors>(tile, columns);
}

// The right operand, in words, from `skipped` rows down. Either it is packed, and each column has `height`
// words, or it is a plain matrix with a `stride`.
struct Panels {
    const float* data;
    Index skipped, height, stride;

    GPTCLI_INLINE Matrix at(Index column, Index left, Format format) const {
        const Index step = height ? panel_width(left, format) : stride;
        return {const_cast<float*>(data) + column * (height ? height : 1) + skipped * step, 0, 0, step};
    }
};

GPTCLI_INLINE Panels panels_of(Packed b, Index near) {
    return {b.data, words_for(near, b.format), b.height(), 0};
}

// The rows of the next tile. Eight rows are better cut in fours than into six and two single ones.
GPTCLI_INLINE Index tile_height(Index left) {
    return left >= kTileRows && (left != 8 || kTileRows == 8) ? kTileRows : left >= 4 ? 4 : 1;
}

// The words of the depth that these rows of the result have to sum over.
template <Format format, bool transpose_a>
GPTCLI_INLINE Range nonzero_words(Range rows, Index depth, Product how) {
    if (format == Format::int16) return {0, words_for(depth, format)};
    if (how.triangle != Triangle::lower_a) return {0, ceil_div(depth, per_word(format))};
    const auto within = [&](Index place) { return larger(Index(0), smaller(depth, place)); };
    const Index first = transpose_a ? within(rows.first - how.diagonal) / per_word(format) : 0;
    const Index end = transpose_a ? depth : within(rows.end() + how.diagonal);
    return {first, ceil_div(end, per_word(format)) - first};
}

// Multiplies one block of `a`, which is in words. `depth` counts numbers.
template <Format format, bool transpose_a>
void multiply_block(Matrix c, Matrix a, Panels b, Index depth, Product how, LowRankTail tail = {}) {
    const Index words = words_for(depth, format);
    const Index per_tile = 16 * words / (format == Format::int16 && kCrossesPairs ? 3 : 4);  // is prefetched
    for (Index j = 0; j < c.columns; j += kTileColumns) {
        const Matrix panel = b.at(j, c.columns - j, format);
        // Large weights come from main memory, so the tiles of one panel share the prefetching of the next.
        const Index after = c.columns - j - kTileColumns;
        const Matrix next = after > 0 ? b.at(j + kTileColumns, after, format) : panel;
        const Index to_prefetch = b.height && after > 0 ? words * next.stride : 0;
        Tile tile = {.c_stride = c.stride, .a_stride = a.stride, .b_stride = panel.stride, .add = how.add};
        tile.tail.b = tail.b.band(j, c.columns - j);
        const Index top = how.triangle == Triangle::lower_result ? larger(Index(0), j - how.diagonal) : 0;
        for (Index i = top, prefetched = 0, rows; i < c.rows; i += rows, prefetched += per_tile) {
            rows = tile_height(c.rows - i);
            Index columns = smaller(kTileColumns, c.columns - j);
            if (how.triangle == Triangle::lower_result)
                columns = smaller(columns, round_up(i + rows + how.diagonal - j, kLanes));
            const Range along = nonzero_words<format, transpose_a>({i, rows}, depth, how);
            tile.c = c[i] + j;
            tile.a = transpose_a ? a[along.first] + i : a[i] + along.first;
            tile.b = panel[along.first];
            tile.depth = along.count;
            tile.ahead = prefetched < to_prefetch ? next.data + prefetched : panel.data;
            if (tail.a) tile.tail.a = tail.a + i * LowRankTail::kStride;
            multiply_tile<format, transpose_a>(tile, rows, columns);
        }
    }
}

// A block of `a` in words. Floats are read where they lie, unless that means going down long columns.
template <Format format>
GPTCLI_INLINE Matrix pack_block(Matrix a, Product how, bool is_large) {
    float* const scratch = thread_scratch() + kNarrowStride * kBlockColumns;  // after the room for `b`
    const Matrix to = {scratch, 0, 0, how.transpose_a ? kBlockRows : kNarrowStride};
    if constexpr (format == Format::fp32) {
        if (!how.transpose_a || !is_large) return a;
        for (Index i = 0; i < a.rows; ++i)
            for (Index j = 0; j < a.columns; j += kLanes) {
                prefetch(a[i] + j, 4 * 4 * a.stride);
                store(to[i] + j, load(a[i] + j, a.columns - j));
            }
        return to;
    }
    if constexpr (format == Format::int16) {
        if (how.transpose_a) round_columns_to_shorts(to.data, to.stride, a);
        else round_rows_to_shorts(to, a);
        return to;
    }
    if (how.transpose_a) pair_rows(to.data, to.stride, a);
    for (Index i = 0; !how.transpose_a && i < a.rows; ++i) {
        const Index read = how.triangle == Triangle::lower_a
                               ? round_up(i + how.diagonal + kTileRows + 1, 2 * kLanes)
                               : a.columns;
        if constexpr (format == Format::bf16) pair_columns(to[i], a[i], smaller(read, a.columns));
        else round_row(to[i], to[i] + kBlockWords, a[i], a.columns);
    }
    return to;
}

GPTCLI_INLINE Index block_height(Index rows) { return round_up(even_piece(rows, kBlockRows), 8); }

// The part of the product that sums over `depth` numbers from `near` on.
template <Format format>
void multiply_slice(Matrix c, Matrix a, Panels b, Index near, Index depth, Product how) {
    const Index height = block_height(c.rows);
    how.add |= near > 0;
    if (how.triangle == Triangle::lower_a) how.diagonal += how.transpose_a ? near : -near;
    for (Index top = 0; top < c.rows; top += height) {
        const Matrix result = c.part(top, 0, smaller(height, c.rows - top), c.columns);
        const Matrix block =
            how.transpose_a ? a.part(near, top, depth, result.rows) : a.part(top, near, result.rows, depth);
        const Matrix words = pack_block<format>(block, how, b.height > 0);
        if (!how.transpose_a) multiply_block<format, false>(result, words, b, depth, how);
        else if constexpr (format != Format::int8) multiply_block<format, true>(result, words, b, depth, how);
        how.diagonal += how.triangle == Triangle::lower_a && how.transpose_a ? -height : height;
    }
}

GPTCLI_INLINE void multiply_slice(Matrix c, Matrix a, Panels b, Index near, Index depth, Product how) {
    if (how.format == Format::fp32) multiply_slice<Format::fp32>(c, a, b, near, depth, how);
    else if (how.format == Format::int8) multiply_slice<Format::int8>(c, a, b, near, depth, how);
    else if (kHasBf16 && how.format == Format::bf16) multiply_slice<Format::bf16>(c, a, b, near, depth, how);
    else if constexpr (kHasInt16) multiply_slice<Format::int16>(c, a, b, near, depth, how);
}

GPTCLI_INLINE Index slice_depth(Index depth, Format format) {
    if (kHasInt16 && format == Format::int16)
        return round_up(even_piece(depth, kNarrowStride / words_for(kLongGroup, format) * kLongGroup),
                        kLongGroup);
    const Index piece = even_piece(depth, kBlockWords * per_word(format));
    return format == Format::fp32 ? piece : round_up(piece, format == Format::bf16 ? 2 : kGroup);
}

void multiply_packed(Matrix c, Matrix a, Packed b, Product how) {
    how.format = b.format;
    const Index depth = slice_depth(b.rows, b.format);
    for (Index near = 0; near < b.rows; near += depth)
        multiply_slice(c, a, panels_of(b, near), near, smaller(depth, b.rows - near), how);
}

// Computes at most a block of rows. `down` is like a few more columns of `b`, and `up` a few more rows.
template <Format format>
void multiply_adapted_block(Matrix c, Matrix a, Packed b, LowRank low_rank) {
    const Matrix middle = {thread_scratch(), c.rows, low_rank.down.columns, LowRankTail::kStride};
    const Index most = slice_depth(b.rows, format);
    for (Index near = 0; near < b.rows; near += most) {
        const Index depth = smaller(most, b.rows - near);
        const Product how = {.format = format, .add = near > 0};
        const Matrix words = pack_block<format>(a.band(near, depth), how, true);
        multiply_block<format, false>(middle, words, panels_of(low_rank.down, near), depth, how);
        const bool is_last = near + depth == b.rows;
        for (Index i = 0; is_last && i < c.rows; ++i) {
            if (low_rank.middle.data) std::memcpy(low_rank.middle[i], middle[i], 4 * middle.columns);
            if (low_rank.up.format == Format::bf16) pair_columns(middle[i], middle[i], middle.columns);
        }
        multiply_block<format, false>(c, words, panels_of(b, near), depth, how,
                                      is_last ? LowRankTail{middle.data, low_rank.up} : LowRankTail{});
    }
}

void multiply_adapted(Matrix c, Matrix a, Packed b, LowRank low_rank) {
    const Index height = block_height(c.rows);
    for (Index top = 0; top < c.rows; top += height) {
        const Range rows = {top, smaller(height, c.rows - top)};
        const LowRank own = low_rank.part(rows, {0, c.columns});
        if (b.format == Format::fp32) multiply_adapted_block<Format::fp32>(c[rows], a[rows], b, own);
        else if (b.format == Format::int8) multiply_adapted_block<Format::int8>(c[rows], a[rows], b, own);
        else if (kHasBf16 && b.format == Format::bf16)
            multiply_adapted_block<Format::bf16>(c[rows], a[rows], b, own);
        else if constexpr (kHasInt16) multiply_adapted_block<Format::int16>(c[rows], a[rows], b, own);
    }
}

void multiply(Matrix c, Matrix a, Matrix b, Product how) {
    const Index total = how.transpose_b ? b.columns : b.rows, most = slice_depth(total, how.format);
    const Index width = round_up(even_piece(c.columns, kBlockColumns), kWidestPanel);
    for (Index near = 0; near < total; near += most) {
        const Index depth = smaller(most, total - near);
        if (how.format == Format::fp32 && !how.transpose_b) {
            multiply_slice(c, a, {b.data, near, 0, b.stride}, near, depth, how);
            continue;
        }
        for (Index left = 0; left < c.columns; left += width) {
            const Packed packed = {thread_scratch(), depth, smaller(width, c.columns - left), how.format};
            pack(packed, 0, 0,
                 how.transpose_b ? b.part(left, near, packed.columns, depth)
                                 : b.part(near, left, depth, packed.columns),
                 how.transpose_b);
            Product shifted = how;
            if (how.triangle == Triangle::lower_result) shifted.diagonal -= left;
            multiply_slice(c.band(left, packed.columns), a, panels_of(packed, 0), near, depth, shifted);
        }
    }
}

}  // namespace
}  // namespace gptcli::training

// The operands of a product, in the order and the number format that the multipliers read.
//
// Every format is handled as 32-bit words. A word holds one float, two 16-bit numbers or four bytes,
// which are neighbours along the depth, the dimension that the product sums over.
#pragma once

#include "../operations.h"
#include "formats.h"

namespace gptcli::training {
namespace {

// A tile of a product's result stays in registers. The right operand is stored in panels as wide as it.
#if defined(__AVX512VNNI__)
constexpr int kTileRows = 8, kTileVectors = 2;
#elif defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileRows = 6, kTileVectors = 4;
#else
constexpr int kTileRows = 6, kTileVectors = 2;
#endif
constexpr Index kTileColumns = kTileVectors * kLanes;
static_assert(kWidestPanel % kTileColumns == 0);

// The width of a panel that has `left` columns to take. The last may be narrow, and an adapter's only one is.
GPTCLI_INLINE Index panel_width(Index left, Format format) {
    return format == Format::int8 ? kTileColumns : smaller(kTileColumns, round_up(left, kLanes));
}

#if defined(__AVX512F__)
// Transposes a square of 16 by four perfect shuffles of its rows.
GPTCLI_INLINE void transpose_sixteen(float* to, Index to_stride, const float* from, Index stride) {
    const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    Floats rows[16], mixed[16];
    UNROLLED for (int i = 0; i < 16; ++i) rows[i] = load(from + i * stride);
    UNROLLED for (int round = 0; round < 4; ++round) {
        UNROLLED for (int i = 0; i < 16; ++i) mixed[i] =
            _mm512_permutex2var_ps(rows[i / 2], __m512i(low + i % 2 * 8), rows[i / 2 + 8]);
        UNROLLED for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
    }
    UNROLLED for (int i = 0; i < 16; ++i) store(to + i * to_stride, rows[i]);
}
#endif

GPTCLI_INLINE void transpose_four(float* to, Index to_stride, const float* from, Index stride) {
    const Four a = read<Four>(from), b = read<Four>(from + stride);
    const Four c = read<Four>(from + 2 * stride), d = read<Four>(from + 3 * stride);
    const Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
    const Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    write(to, Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
    write(to + to_stride, Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
    write(to + 2 * to_stride, Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
    write(to + 3 * to_stride, Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
}

void transpose(Matrix to, Matrix from) {
#if defined(__AVX512F__)
    if (from.rows >= 16 && from.columns >= 16) {  // the last squares overlap those before them
        for (Index i = 0; i < from.rows; i += 16)
            for (Index j = 0; j < from.columns; j += 16) {
                const Index row = smaller(i, from.rows - 16), column = smaller(j, from.columns - 16);
                transpose_sixteen(to[column] + row, to.stride, from[row] + column, from.stride);
            }
        return;
    }
#endif
    const Index rows = from.rows / 4 * 4, columns = from.columns / 4 * 4;
    for (Index i = 0; i < rows; i += 4)
        for (Index j = 0; j < columns; j += 4) transpose_four(to[j] + i, to.stride, from[i] + j, from.stride);
    for (Index i = 0; i < from.rows; ++i)
        for (Index j = i < rows ? columns : 0; j < from.columns; ++j) to[j][i] = from[i][j];
}

void mirror(Matrix square) {
    for (Index i = 0; i < square.rows; i += 4) {
        const Index end = smaller(i + 4, square.rows);
        transpose(square.part(0, i, i, end - i), square.part(i, 0, end - i, i));
        for (Index row = i; row < end; ++row)
            for (Index j = i; j < row; ++j) square[j][row] = square[row][j];
    }
}

// Two rows of floats become one row of words. `step` is the distance between two rows of `to`.
GPTCLI_INLINE void pair_rows(float* to, Index step, Matrix from) {
    for (Index i = 0; i < from.rows; i += 2, to += step)
        for (Index j = 0; j < from.columns; j += kLanes) {
            const Index left = from.columns - j;
            const Floats second = i + 1 < from.rows ? load(from[i + 1] + j, left) : Floats{};
            write(to + j, interleave_bf16(load(from[i] + j, left), second));
        }
}

// Two columns of floats become one column of words.
GPTCLI_INLINE void pair_columns(float* to, const float* from, Index count) {
    Index j = 0;
    for (; j + 2 * kLanes <= count; j += 2 * kLanes)
        write(to + j / 2, round_to_bf16(load(from + j), load(from + j + kLanes)));
    if (j < count)
        write(to + j / 2,
              round_to_bf16(load(from + j, count - j), load(from + j + kLanes, count - j - kLanes)));
}

// Byte b of word w of a group stands for this one of its numbers. Four vectors then make one vector of
// words without a shuffle, and a sum does not care about the order.
constexpr Index place_in_group(Index word, Index byte) {
    return word / kLanes * 4 * kLanes + byte * kLanes + word % kLanes;
}

// A 16-bit sum takes half of a group. By Cauchy and Schwarz it fits if neither factor's half is longer than
// 181 as a vector, and rounding may add 3 to that. The sum may overflow on the way, as it wraps around.
constexpr float kLongestHalf = 178;

// The scale of a group is its size over 127. Below this size, the squares of its numbers would underflow.
constexpr float kLeastSize = 1e-15f;

// A row of activations as unsigned bytes around 128, and a scale for each group. A few activations are
// hundreds of times the rest, and with a scale for the whole row they would round the rest to zero.
GPTCLI_INLINE void round_row(float* codes, float* scales, const float* from, Index count) {
    for (Index start = 0; start < count; start += kGroup, codes += kGroup / 4) {
        Floats x[kGroup / kLanes];
        Floats squares[2] = {};
        Ints sizes = Ints(splat(kLeastSize));  // compared as integers, NaN is the largest and so is passed on
        UNROLLED for (Index v = 0; v < kGroup / kLanes; ++v) {
            x[v] = load(from + start + v * kLanes, count - start - v * kLanes);
            sizes = larger(sizes, Ints(magnitude(x[v])));
            squares[v / 2 % 2] += x[v] * x[v];
        }
        float size = __builtin_bit_cast(float, highest(sizes));
        if constexpr (kSumsIn16Bits) {
            const float longer = __builtin_sqrtf(larger(fold(squares[0], plus), fold(squares[1], plus)));
            size = larger(longer * (127 / kLongestHalf), size);
        }
        const float inverse = 127 / size;
        *scales++ = size * (1.0f / 127);
        UNROLLED for (Index v = 0; v < kGroup / kLanes; v += 4) {
            Words word = {};
            UNROLLED for (int b = 0; b < 4; ++b) word |= (Words(x[v + b] * inverse + (kRounder + 128)) & 255)
                                                         << 8 * b;
            write(codes + v / 4 * kLanes, word);
        }
    }
}

// A group of each column of weights: signed bytes, then what undoes the activations' 128, then the scale.
GPTCLI_INLINE void round_columns(float* to, const float (&from)[kGroup][kTileColumns]) {
    for (Index j = 0; j < kTileColumns; j += kLanes) {
        const auto at = [&](Index word, Index byte) { return load(from[place_in_group(word, byte)] + j); };
        Ints sizes = Ints(splat(kLeastSize)), offset = {};
        Floats squares[2] = {};
        for (Index w = 0; w < kGroup / 4; ++w) UNROLLED for (Index b = 0; b < 4; b += 2) {
                // x86 clips the sum of two neighbouring products at 16 bits, so those share the range.
                const Floats first = magnitude(at(w, b)), second = magnitude(at(w, b + 1));
                sizes =
                    larger(sizes, kSumsIn16Bits ? Ints(first + second) : larger(Ints(first), Ints(second)));
                squares[b / 2] += first * first + second * second;
            }
        if constexpr (kSumsIn16Bits) {
            Floats longer = larger(squares[0], squares[1]);
            for (int i = 0; i < kLanes; ++i) longer[i] = __builtin_sqrtf(longer[i]);
            sizes = Ints(larger(longer * (127 / kLongestHalf), Floats(sizes)));
        }
        const Floats inverse = 127 / Floats(sizes);
        for (Index w = 0; w < kGroup / 4; ++w) {
            Words word = {}, negated = {};
            UNROLLED for (int b = 0; b < 4; ++b) {
                const Words code = Words(at(w, b) * inverse + kRounder);
                word |= (code & 255) << 8 * b, negated |= (-code & 255) << 8 * b;
            }
            write(to + w * kTileColumns + j, word);
            offset = dot_bytes(offset, Words{} + 0x80808080, negated);
        }
        write(to + kGroup / 4 * kTileColumns + j, offset);
        store(to + (kGroup / 4 + 1) * kTileColumns + j, Floats(sizes) * (1.0f / 127));
    }
}

// In int16, a group is its scale, its correction and then its numbers. They are scaled to at most this length
// as a vector, so by Cauchy and Schwarz no sum overflows 32 bits, though it may wrap around on the way.
// A typical number keeps 11 bits, where bfloat16 keeps 8.
constexpr float kLengthInShorts = 46'300;
constexpr float kLargestShort = kCrossesPairs ? 16'380 : 32'760;  // `dot_crossed` adds two in 16 bits

// Of every three words, the first two go through `dot_crossed`: that keeps all four ports busy.
// The correction takes the products of such neighbours out of the sum again.
GPTCLI_INLINE Index crossed_words(Index words) { return kCrossesPairs ? words / 3 * 3 : 0; }

GPTCLI_INLINE float scale_for_shorts(float squares, float peak) {
    const float length = __builtin_sqrtf(squares + kLeastSize * kLeastSize);
    return larger(peak * (1 / kLargestShort), length * (1 / kLengthInShorts));  // passes on a length of NaN
}

GPTCLI_INLINE std::uint32_t correction_of(const float* words, Index count) {
    static constexpr std::int32_t kFirsts[] = {-1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0};
    Ints sums = {};
    for (Index w = 0, left = crossed_words(count); left > 0; w += kLanes, left -= kLanes)
        sums = dot_shorts(sums, Words(load(words + w, left)) & read<Words>(kFirsts + w % 3),
                          Words(load(words + w + 1, left - 1)));
    std::uint32_t total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total -= sums[lane];
    return total;
}

// Rounds each row of `from` into a row of `to`. A few rows go through each stage together, so that none
// waits for its own square root or its own stores.
void round_rows_to_shorts(Matrix to, Matrix from) {
    constexpr Index kRows = 4;
    for (Index top = 0; top < from.rows; top += kRows)
        for (Index left = 0; left < from.columns; left += kLongGroup) {
            const Index rows = smaller(kRows, from.rows - top);
            const Index size = smaller(kLongGroup, from.columns - left), words = ceil_div(size, 2);
            const Matrix x = from.part(top, left, rows, size);
            const Matrix group = to.part(top, words_for(left, Format::int16), rows, 0);
            for (Index i = 0; i < rows; ++i) {
                Floats squares[2] = {}, peaks[2] = {};
                for (Index j = 0; j < size; j += 2 * kLanes) UNROLLED for (int v = 0; v < 2; ++v) {
                        const Floats some = load(x[i] + j + v * kLanes, size - j - v * kLanes);
                        squares[v] += some * some, peaks[v] = larger(magnitude(some), peaks[v]);
                    }
                *group[i] = scale_for_shorts(fold(squares[0] + squares[1], plus),
                                             fold(larger(peaks[0], peaks[1]), larger));
            }
            for (Index i = 0; i < rows; ++i) {
                const float inverse = 1 / *group[i];
                for (Index j = 0; j < size; j += 2 * kLanes) {
                    prefetch(x[i] + j, 4 * kRows * x.stride), prefetch(x[i] + j, 64 + 4 * kRows * x.stride);
                    write(group[i] + 2 + j / 2,
                          round_to_shorts(load(x[i] + j, size - j) * inverse,
                                          load(x[i] + j + kLanes, size - j - kLanes) * inverse));
                }
            }
            for (Index i = 0; i < rows; ++i) write(group[i] + 1, correction_of(group[i] + 2, words));
        }
}

// Rounds one group of at most two vectors of columns. `step` is the distance between two rows of `to`.
template <int vectors>
GPTCLI_INLINE void round_band_to_shorts(float* to, Index step, Matrix from) {
    const auto at = [&](Index i, int v) { return load(from[i] + v * kLanes, from.columns - v * kLanes); };
    const auto after = [&](Index i, int v) { return i + 1 < from.rows ? at(i + 1, v) : Floats{}; };
    Floats even[vectors] = {}, odd[vectors] = {}, peaks[vectors] = {}, inverse[vectors];
    for (Index i = 0; i < from.rows; i += 2) UNROLLED for (int v = 0; v < vectors; ++v) {
            even[v] += at(i, v) * at(i, v), odd[v] += after(i, v) * after(i, v);
            peaks[v] = larger(larger(magnitude(at(i, v)), magnitude(after(i, v))), peaks[v]);
        }
    UNROLLED for (int v = 0; v < vectors; ++v) {
        const Floats squares = even[v] + odd[v];
        float* const scales = to + v * kLanes;
        for (int i = 0; i < kLanes; ++i) scales[i] = scale_for_shorts(squares[i], peaks[v][i]);
        inverse[v] = 1 / load(scales);
    }
    const Index words = ceil_div(from.rows, 2), crossed = crossed_words(words);
    Words last[vectors] = {};
    Ints sums[vectors] = {};
    for (Index w = 0, i = 0, second = 1; w < words; ++w, i += 2) {
        UNROLLED for (int line = 0; line < 2 * kLanes; line += 16)  // of the next band
            prefetch(from[i] + line, 8 * kLanes), prefetch(from[i] + line, 8 * kLanes + 4 * from.stride);
        const bool ends_pair = w == second && w < crossed;
        UNROLLED for (int v = 0; v < vectors; ++v) {
            const Words word = (Words(at(i, v) * inverse[v] + kRounder) & 0xFFFF) |
                               Words(after(i, v) * inverse[v] + kRounder) << 16;
            write(to + (2 + w) * step + v * kLanes, word);
            if (ends_pair) sums[v] = dot_shorts(sums[v], last[v], word);
            last[v] = word;
        }
        if (ends_pair) second += 3;
    }
    UNROLLED for (int v = 0; v < vectors; ++v) write(to + step + v * kLanes, -Words(sums[v]));
}

void round_columns_to_shorts(float* to, Index step, Matrix from) {
    for (Index i = 0; i < from.rows; i += kLongGroup, to += words_for(kLongGroup, Format::int16) * step) {
        const Matrix group = from[Range{i, smaller(kLongGroup, from.rows - i)}];
        Index j = 0;
        for (; j + 2 * kLanes <= from.columns; j += 2 * kLanes)
            round_band_to_shorts<2>(to + j, step, group.band(j, 2 * kLanes));
        for (; j < from.columns; j += kLanes)
            round_band_to_shorts<1>(to + j, step, group.band(j, from.columns - j));
    }
}

// Rounding before transposing leaves half as many words to move.
GPTCLI_INLINE void pack_shorts(float* to, Index width, Matrix from, bool transposed) {
    if (!transposed) return round_columns_to_shorts(to, width, from);
    constexpr Index kStride = kLongGroup / 2 + 16;
    alignas(64) float aside[kTileColumns][kStride];
    const Matrix words = {aside[0], from.rows, words_for(from.columns, Format::int16), kStride};
    round_rows_to_shorts(words, from);
    transpose({to, words.columns, words.rows, width}, words);
}

// Packs a piece that is at most a group deep and a panel wide.
GPTCLI_INLINE void pack_piece(float* to, Format format, Matrix from, bool transposed) {
    const Index rows = transposed ? from.columns : from.rows, columns = transposed ? from.rows : from.columns;
    const Index width = panel_width(columns, format);
    if (kHasInt16 && format == Format::int16) return pack_shorts(to, width, from, transposed);
    alignas(64) float aside[kGroup][kTileColumns];
    if (transposed || format != Format::bf16) {
        const Matrix floats = {format == Format::fp32 ? to : aside[0], rows, columns, width};
        if (format == Format::int8) std::memset(aside, 0, sizeof aside);
        if (transposed) transpose(floats, from);
        for (Index i = 0; !transposed && i < rows; ++i)
            for (Index j = 0; j < columns; j += kLanes) store(floats[i] + j, load(from[i] + j, columns - j));
        from = floats;
    }
    if (format == Format::bf16) pair_rows(to, width, from);
    if (format == Format::int8) round_columns(to, aside);
}

void pack(Packed to, Index top, Index left, Matrix from, bool transposed) {
    const Index rows = transposed ? from.columns : from.rows, columns = transposed ? from.rows : from.columns;
    const Index group = group_of(to.format);
    for (Index j = 0; j < columns; j += kTileColumns)
        for (Index i = 0; i < rows; i += group) {
            const Index height = smaller(group, rows - i), width = smaller(kTileColumns, columns - j);
            float* panel =
                to.band(left + j, width).data + words_for(top + i, to.format) * panel_width(width, to.format);
            pack_piece(panel, to.format,
                       transposed ? from.part(j, i, width, height) : from.part(i, j, height, width),
                       transposed);
        }
}

}  // namespace
}  // namespace gptcli::training

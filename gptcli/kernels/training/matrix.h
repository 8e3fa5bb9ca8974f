// Views of matrices. In activations, a row belongs to one token.
#pragma once

#include "../index.h"

namespace gptcli::training {

// Vector loops may use this many floats past the end of a row. `Memory` leaves room for them.
constexpr Index kRowSlack = 32;

// The size of the fewest equal pieces that are no longer than `limit`.
GPTCLI_INLINE Index even_piece(Index n, Index limit) { return ceil_div(n, ceil_div(n, limit)); }

struct Range {
    Index first, count;

    GPTCLI_INLINE Index end() const { return first + count; }
};

struct Matrix {
    float* data;
    Index rows, columns, stride;

    GPTCLI_INLINE float* operator[](Index row) const { return data + row * stride; }
    GPTCLI_INLINE Matrix operator[](Range range) const { return part(range.first, 0, range.count, columns); }
    GPTCLI_INLINE Matrix part(Index row, Index column, Index height, Index width) const {
        return {data + row * stride + column, height, width, stride};
    }
    GPTCLI_INLINE Matrix row(Index i) const { return part(i, 0, 1, columns); }
    GPTCLI_INLINE Matrix top(Index height) const { return part(0, 0, height, columns); }
    GPTCLI_INLINE Matrix band(Index column, Index width) const { return part(0, column, rows, width); }
    GPTCLI_INLINE Matrix band(Range range) const { return band(range.first, range.count); }
    // The first row, over and over.
    GPTCLI_INLINE Matrix repeated(Index times) const { return {data, times, columns, 0}; }
};

// The number format that the factors of a product are rounded to.
enum class Format { fp32, bf16, int16, int8 };

constexpr Index kGroup = 64, kLongGroup = 768;          // numbers that share a scale, in int8 and in int16
constexpr Index kWidestVector = 16, kWidestPanel = 64;  // of any instruction set

// The rows of a matrix that are packed together.
GPTCLI_INLINE constexpr Index group_of(Format format) {
    return format == Format::int16 ? kLongGroup : kGroup;
}

// The format for products too small or too ragged to repay finding scales.
GPTCLI_INLINE constexpr Format unscaled(Format format) {
    return format == Format::bf16 ? Format::bf16 : Format::fp32;
}

// The 32-bit words that a packed column of `count` numbers takes. Besides its numbers, a group has two
// words: a scale and a correction to its sums.
GPTCLI_INLINE constexpr Index words_for(Index count, Format format) {
    if (format == Format::int8) return ceil_div(count, kGroup) * (kGroup / 4 + 2);
    if (format == Format::int16) return ceil_div(count, 2) + 2 * ceil_div(count, kLongGroup);
    return format == Format::bf16 ? ceil_div(count, 2) : count;
}

// The right operand of a product, stored as the product reads it: in panels of a few columns.
struct Packed {
    float* data;
    Index rows, columns;
    Format format;

    GPTCLI_INLINE Index height() const { return words_for(rows, format); }
    GPTCLI_INLINE Index words() const {
        return height() * round_up(columns, format == Format::int8 ? kWidestPanel : kWidestVector);
    }
    // `column` is where a panel starts.
    GPTCLI_INLINE Packed band(Index column, Index width) const {
        return {data + column * height(), rows, width, format};
    }
};

}  // namespace gptcli::training

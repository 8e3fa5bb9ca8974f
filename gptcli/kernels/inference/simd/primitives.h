// The few operations that each instruction set writes in its own way, and the helpers built on them.
//
// An instruction set's file defines the constants below, includes this, writes the functions
// declared here, and includes table.h.
//
//   kLanes, kRegisters  how many floats a vector has, and how many vectors the CPU has
//   kFusedMultiply      whether multiply_add rounds only once
//   kSignedWeights      whether add_products reads the weights' bytes as signed
//   kShortSums          whether it adds into two 16-bit sums in each lane, instead of one of 32 bits
#pragma once

#include <utility>

#include "../../simd/vectors.h"
#include "../kernels.h"

namespace gptcli {
namespace {

constexpr Index kVectorsPerTile = kTile / kLanes;

// Where the CPU wants signed weights, 8-bit codes lose their offset as they are read.
constexpr bool offset_removed(Index bits) { return bits == 8 && kSignedWeights; }

// Whether inputs' scales are powers of two. That costs up to one bit of a code, as 16-bit sums do, and
// saves a multiplication (see integer_product.h).
constexpr bool kPowersOfTwo = !kShortSums;

inline Floats multiply_add(Floats a, Floats b, Floats c);
inline Floats load(const Half* source);
inline Words load_pairs(const std::int8_t* source);  // two bytes for each lane, widened to 16 bits
inline void store(std::int8_t* target, Ints x);      // which must fit
inline void store(std::int16_t* target, Ints x);     // likewise
// In each lane, `sums` plus the two products of signed 16-bit numbers.
inline Ints add_pair_products(Ints sums, Words a, Words b);
// In each lane, `sums` plus the four products of weight bytes and signed input bytes.
inline Ints add_products(Ints sums, Words weights, Words inputs);

// In each lane, `total` plus both 16-bit sums.
inline Ints add_short_sums(Ints total, Ints sums) {
    return add_pair_products(total, Words(sums), Words{} + 0x10001);
}

// Rounds to the nearest integer. Only the low bits count, so that even a NaN gives a number that is safe to
// add up.
template <int Bits = 8>
inline Ints nearest(Floats x) {
    return Ints(Words(x + kRounder) << (32 - Bits)) >> (32 - Bits);
}

// Lane i of the result is lane Place(i) + Shift of a and b laid end to end.
template <auto Place, int Shift = 0, typename Vector>
GPTCLI_INLINE Vector pick(Vector a, Vector b) {
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
#ifdef __clang__
        return __builtin_shufflevector(a, b, Place(Lane) + Shift...);
#else
        return __builtin_shuffle(a, b, Ints{Place(Lane) + Shift...});
#endif
    }(std::make_integer_sequence<int, kLanes>());
}

constexpr int even_lane(int lane) { return 2 * lane; }

// Combines neighbouring lanes: a's pairs fill the first half of the result, and b's the second.
template <typename Vector, typename Combine>
GPTCLI_INLINE Vector fold(Vector a, Vector b, Combine combine) {
    return combine(pick<even_lane>(a, b), pick<even_lane, 1>(a, b));
}

// Lane i of the result combines all the lanes of vector i. That is far cheaper than one vector at a time.
template <typename Vector, typename Combine>
GPTCLI_INLINE Vector fold_each(Vector (&vectors)[kLanes], Combine combine) {
    UNROLLED for (Index count = kLanes / 2; count > 0; count /= 2) {
        UNROLLED for (Index i = 0; i < count; i++) vectors[i] =
            fold(vectors[2 * i], vectors[2 * i + 1], combine);
    }
    return vectors[0];
}

template <typename Vector>
inline auto highest(Vector x) {
    UNROLLED for (Index count = kLanes; count > 1; count /= 2) x = fold(x, x, larger);
    return +x[0];
}

inline float sum(Floats x) {
    UNROLLED for (Index count = kLanes; count > 1; count /= 2) x = fold(x, x, plus);
    return x[0];
}

// Stores the sums for a patch of the output, from `token` and `row` on, in a matrix of `rows` rows.
template <Index Tokens, Index Vectors>
GPTCLI_INLINE void store_patch(const Output output, Index token, Index row, Index rows,
                               const Floats (*sums)[Vectors]) {
    const auto write_all = [&](auto left) __attribute__((always_inline)) {
        UNROLLED for (Index v = 0; v < Vectors; v++) {
            if (left(v) <= 0) return;
            const Floats bias = output.bias ? load(output.bias + row + v * kLanes, left(v)) : Floats{};
            UNROLLED for (Index t = 0; t < Tokens; t++) {
                const Floats result = sums[t][v] + bias + (output.shifts ? output.shifts[token + t] : 0);
                store(output.data + (token + t) * output.stride + row + v * kLanes, result, left(v));
            }
        }
    };
    if (row + Vectors * kLanes <= rows) write_all([](Index) { return kLanes; });
    else write_all([&](Index v) { return rows - row - v * kLanes; });
}

}  // namespace
}  // namespace gptcli

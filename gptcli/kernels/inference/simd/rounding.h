// From floats to narrower numbers: a layer's input to 8 bits, and keys and values to float16.
#pragma once

#include "vectors.h"

namespace gptcli {
namespace {

// Adding this to a small float leaves the nearest integer in the low bits of the result.
constexpr float kRounder = 0x1.8p23f;

inline Floats swap_neighbours(Floats x) {
    typedef std::uint64_t Pairs __attribute__((vector_size(sizeof x)));
    return Floats(Pairs(x) << 32 | Pairs(x) >> 32);
}

// Floats without their signs order as their bits do, and compilers vectorise the largest of integers.
inline Ints magnitude(Floats x) { return Ints(x) & 0x7FFFFFFF; }

float round_input(const InputTransform& transform, const float* x, InputGroup* group, Index stride) {
    Floats shift = {};
    for (Index start = 0; start < transform.columns; start += kGroup, group += stride) {
        float values[kGroup];
        Ints bounds = Ints(splat(1e-30f));
        for (Index i = 0; i < kGroup; i += kLanes) {
            const Index at = smaller(start + i, transform.columns), left = transform.columns - at;
            const Floats centered = load(x + at, left) - load(transform.center + at, left);
            shift = multiply_add(centered, load(transform.mean_row + at, left), shift);
            const Floats scaled = centered * load(transform.column_scales + at, left);
            store(values + i, scaled);
            // The sum of two neighbours is bounded too, so that their products with 8-bit codes
            // add up within 16 bits. AVX2 multiplies bytes in no other way.
            const Ints alone = magnitude(scaled), paired = magnitude(scaled + swap_neighbours(scaled));
            bounds = bounds > alone ? bounds : alone;
            bounds = bounds > paired ? bounds : paired;
        }
        std::int32_t bound = 0, total = 0;
        for (Index i = 0; i < kLanes; i++) bound = bound > bounds[i] ? bound : bounds[i];
        const float scale = read<float>(&bound) * (1.0f / 127), inverse = 127 / read<float>(&bound);
#pragma GCC unroll 1
        for (Index i = 0; i < kGroup; i++) {
            const auto code = std::int8_t(__builtin_bit_cast(std::int32_t, values[i] * inverse + kRounder));
            group->codes[i] = code;
            total += code;
        }
        group->scale = scale;
        group->correction = -total * (1 << (transform.bits - 1));
    }
    return sum(shift);  // NaN if any input is, so rounding hides no broken model
}

void to_halves(const float* x, Index size, Half* out) {
    const Floats most = splat(65504);
    for (Index i = 0; i < size; i += kLanes) {
        Half halves[kLanes];
        store(halves, -larger(-most, -larger(-most, load(x + i, size - i))));
        std::memcpy(out + i, halves, smaller(kLanes, size - i) * sizeof(Half));
    }
}

void to_floats(const Half* x, Index size, float* out) {
    for (Index i = 0; i < size; i += kLanes) {
        Half halves[kLanes] = {};
        std::memcpy(halves, x + i, smaller(kLanes, size - i) * sizeof(Half));
        store(out + i, load(halves), size - i);
    }
}

}  // namespace
}  // namespace gptcli

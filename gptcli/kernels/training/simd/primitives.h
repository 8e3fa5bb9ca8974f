// Sums, maxima and the exponential. The compiler vectorizes plain loops by itself, but not these.
#pragma once

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#include "../../simd/vectors.h"
#include "../matrix.h"

namespace gptcli::training {
namespace {

using Four = float __attribute__((vector_size(16)));

template <class Combine>
GPTCLI_INLINE float fold(Floats v, Combine combine) {
    Four four = {v[0], v[1], v[2], v[3]};
    for (int i = 4; i < kLanes; i += 4) four = combine(four, Four{v[i], v[i + 1], v[i + 2], v[i + 3]});
    four = combine(four, Four{four[2], four[3], four[0], four[1]});
    return combine(four, Four{four[1], four[0], four[3], four[2]})[0];
}

GPTCLI_INLINE std::int32_t highest(Ints v) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_epi32(__m512i(v));
#else
    std::int32_t most = v[0];
    for (int i = 1; i < kLanes; ++i) most = larger(most, v[i]);
    return most;
#endif
}

GPTCLI_INLINE float sum(const float* x, Index n) {
    Floats totals = {};
    Index i = 0;
    for (; i + kLanes <= n; i += kLanes) totals += load(x + i);
    float total = fold(totals, plus);
    for (; i < n; ++i) total += x[i];
    return total;
}

GPTCLI_INLINE float dot(const float* x, const float* y, Index n) {
    Floats totals = {};
    Index i = 0;
    for (; i + kLanes <= n; i += kLanes) totals += load(x + i) * load(y + i);
    float total = fold(totals, plus);
    for (; i < n; ++i) total += x[i] * y[i];
    return total;
}

// The first `count` lanes of x, and `filler` in the others.
GPTCLI_INLINE Floats keep_first_lanes(Floats x, Index count, float filler) {
    static constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Ints>(kNumbers) < std::int32_t(count) ? x : splat(filler);
}

constexpr float log2_e = 1.44269504f;

// 2^x for x < 127, as 2^whole * 2^rest, of a float or a vector. Unlike the C library's, it vectorizes.
// NaN stays NaN.
template <class Number>
GPTCLI_INLINE Number two_to_the(Number x) {
    x = -127.0f > x ? -127.0f : x;             // where the exponent's bits, and so the result, become zero
    constexpr float rounder = kRounder + 127;  // adding it leaves the biased whole part in the low bits
    const Number rounded = x + rounder;
    const Number rest = x - (rounded - rounder);
    Number power = 1.3276472e-3f * rest + 9.6755413e-3f;  // a minimax fit on [-0.5, 0.5]
    power = power * rest + 5.5507133e-2f;
    power = power * rest + 2.4022120e-1f;
    power = power * rest + 6.9314697e-1f;
    power = power * rest + 1.0000001f;
    if constexpr (sizeof x == sizeof(Floats)) return power * Floats(Words(rounded) << 23);
    else return power * __builtin_bit_cast(float, __builtin_bit_cast(std::uint32_t, rounded) << 23);
}

template <class Number>
GPTCLI_INLINE Number sigmoid(Number x) {
    const Number exponent = -log2_e * x;
    return 1 / (1 + two_to_the(126.0f < exponent ? 126.0f : exponent));
}

}  // namespace
}  // namespace gptcli::training

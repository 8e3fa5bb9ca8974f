// Vectors of kLanes numbers, on which the compiler provides +, *, <, ?: and so on.
//
// The file that includes this one defines kLanes first, and is compiled for one instruction set.
// Everything in such a file stays in an unnamed namespace and off the standard library's templates, or
// the linker could hand AVX code to a caller on a CPU without it.
#pragma once

#include <cstring>

#if defined(__AVX512F__)
#include <immintrin.h>
#endif

#include "../index.h"

// Arrays stay in registers only if every loop over them is unrolled.
#define UNROLLED _Pragma("GCC unroll 16")

namespace gptcli {
namespace {

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));  // four bytes a lane
typedef std::int16_t Shorts __attribute__((vector_size(4 * kLanes)));  // two for each lane

// Adding this to a small float leaves the nearest integer in the low bits of the result.
constexpr float kRounder = 0x1.8p23f;

// The maximum and the sum, of numbers or of vectors. The maximum is b if either is NaN.
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto plus = [](auto a, auto b) { return a + b; };

inline Floats splat(float x) { return x - Floats{}; }
inline Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }
inline Ints low_halves(Words x) { return Ints(x << 16) >> 16; }
inline Ints high_halves(Words x) { return Ints(x) >> 16; }

// Makes the compiler compute x here. Otherwise it may fuse the product that made x with a later sum, or put
// off an addition until it runs out of registers.
template <typename Vector>
GPTCLI_INLINE Vector pinned(Vector x) {
#if defined(__x86_64__)
    asm("" : "+v"(x));
#elif defined(__aarch64__)
    asm("" : "+w"(x));
#endif
    return x;
}

template <typename Value>
inline Value read(const void* source) {
    Value value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <typename Value>
inline void write(void* target, Value value) {
    std::memcpy(target, &value, sizeof value);
}

inline Floats load(const float* source) { return read<Floats>(source); }

#if defined(__AVX512F__)
inline __mmask16 first_lanes(Index count) { return count > 0 ? (1 << count) - 1 : 0; }
#endif

// A load and a store for the ends of rows. They touch only the `left` numbers that exist.
inline Floats load(const float* source, Index left, float filler = 0) {
    if (left >= kLanes) [[likely]]
        return load(source);
#if defined(__AVX512F__)
    return _mm512_mask_loadu_ps(splat(filler), first_lanes(left), source);
#else
    float lanes[kLanes];
    for (Index i = 0; i < kLanes; i++) lanes[i] = i < left ? source[i] : filler;
    return load(lanes);
#endif
}

inline void store(float* target, Floats x, Index left = kLanes) {
    if (left >= kLanes) [[likely]] {
        write(target, x);
    } else {
#if defined(__AVX512F__)
        _mm512_mask_storeu_ps(target, first_lanes(left), x);
#else
        for (Index i = 0; i < left; i++) target[i] = x[i];
#endif
    }
}

constexpr int kFirstCache = 3, kSecondCache = 2;  // the second is for memory whose turn is far off

// Loads memory into a cache before it is needed. A prefetch never faults.
template <int Level = kFirstCache>
inline void prefetch(const void* now, Index bytes_ahead) {
    __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(now) + bytes_ahead), 0, Level);
}

}  // namespace
}  // namespace gptcli

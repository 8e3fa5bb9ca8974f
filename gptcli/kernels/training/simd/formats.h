// Arithmetic on bfloat16 and on small integers, which each instruction set writes in its own way.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "primitives.h"

namespace gptcli::training {
namespace {

// In each lane, dot_bf16 adds the two products of a word of bfloat16s to `sum`, and dot_bytes the four
// products of unsigned bytes with signed ones. `total_of` gives the value of such a sum.

#if defined(__AVX512VNNI__)

// A CPU with VNNI may lack bfloat16. Those instructions are written as assembly, so that the compiler
// may not use them anywhere else.
constexpr bool kHasBf16 = true, kSumsIn16Bits = false;

GPTCLI_INLINE Floats dot_bf16(Floats sum, Words a, Words b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

GPTCLI_INLINE Words round_to_bf16(Floats first, Floats second) {
    Words both;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
    return both;
}

GPTCLI_INLINE Words interleave_bf16(Floats first, Floats second) {
    const Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Words(
        _mm512_permutexvar_epi16(__m512i(lane | (lane + 16) << 16), __m512i(round_to_bf16(first, second))));
}

GPTCLI_INLINE Ints dot_bytes(Ints sum, Words unsigned_bytes, Words signed_bytes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
}

GPTCLI_INLINE Ints total_of(Ints sum) { return sum; }

#else

// Without VNNI, widening every product to 32 bits would take a third instruction, and most of the gain
// over floats. So a lane holds two 16-bit sums, and packing.h keeps the numbers small enough for them.
constexpr bool kHasBf16 = false, kSumsIn16Bits = true;

GPTCLI_INLINE Floats dot_bf16(Floats, Words, Words) { __builtin_trap(); }
GPTCLI_INLINE Words round_to_bf16(Floats, Floats) { __builtin_trap(); }
GPTCLI_INLINE Words interleave_bf16(Floats, Floats) { __builtin_trap(); }

GPTCLI_INLINE Ints dot_bytes(Ints sum, Words unsigned_bytes, Words signed_bytes) {
#if defined(__AVX2__)
    Ints pairs;  // in one piece of assembly, or the compiler multiplies far ahead and runs out of registers
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
        : "+v"(sum), "=&v"(pairs)
        : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
#else
    typedef std::uint16_t Halves __attribute__((vector_size(sizeof sum)));  // their sums wrap around
    const auto u = Halves(unsigned_bytes), s = Halves(signed_bytes);
    return Ints(Halves(sum) + (u & 255) * Halves(Shorts(s << 8) >> 8) + (u >> 8) * Halves(Shorts(s) >> 8));
#endif
}

GPTCLI_INLINE Ints total_of(Ints sum) {
#if defined(__AVX512F__)
    return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
#else
    return low_halves(Words(sum)) + high_halves(Words(sum));
#endif
}

#endif

// dot_shorts adds the two products of a word of 16-bit integers. round_to_shorts keeps the order of its
// numbers. AVX-512 without VNNI has too few ports for integers to gain.
#if defined(__AVX512VNNI__)

constexpr bool kHasInt16 = true, kCrossesPairs = true;

GPTCLI_INLINE Ints dot_shorts(Ints sum, Words a, Words b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

// Winograd's inner product (1968): (a0 + b1)(a1 + b0) is a0 b0 + a1 b1 in one multiplication, plus a0 a1 and
// b0 b1, which packing sums beforehand. The additions run on ports that cannot multiply and would be idle.
GPTCLI_INLINE Ints dot_crossed(Ints sum, Words a0, Words a1, Words b0, Words b1) {
    Words first, second;  // in one piece of assembly, or the compiler adds far ahead and lacks registers
    asm("vpaddw %3, %6, %1; vpaddw %4, %5, %2; vpdpwssd %1, %2, %0"
        : "+v"(sum), "=&v"(first), "=&v"(second)
        : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    return sum;
}

GPTCLI_INLINE Words round_to_shorts(Floats first, Floats second) {
    const __m512i mixed = _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
    return Words(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), mixed));
}

#elif defined(__AVX2__) && !defined(__AVX512F__)

constexpr bool kHasInt16 = true, kCrossesPairs = false;

GPTCLI_INLINE Ints dot_crossed(Ints, Words, Words, Words, Words) { __builtin_trap(); }

GPTCLI_INLINE Ints dot_shorts(Ints sum, Words a, Words b) {
    Ints pairs;  // in one piece of assembly, as in dot_bytes
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(a), "x"(b));
    return sum;
}

GPTCLI_INLINE Words round_to_shorts(Floats first, Floats second) {
    const __m256i mixed = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
    return Words(_mm256_permute4x64_epi64(mixed, 0b11'01'10'00));
}

#else

constexpr bool kHasInt16 = false, kCrossesPairs = false;

GPTCLI_INLINE Ints dot_crossed(Ints, Words, Words, Words, Words) { __builtin_trap(); }
GPTCLI_INLINE Ints dot_shorts(Ints, Words, Words) { __builtin_trap(); }
GPTCLI_INLINE Words round_to_shorts(Floats, Floats) { __builtin_trap(); }

#endif

}  // namespace
}  // namespace gptcli::training

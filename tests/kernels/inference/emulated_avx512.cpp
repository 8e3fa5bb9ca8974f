// qemu has no AVX-512. This compiles the real source for AVX2, with SIMDe standing in for its instructions.
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/set1.h>

#include <bit>

namespace {

// Not every release of SIMDe has the conversions, which are the 256-bit ones twice.
__m512 widen(__m256i halves) {
    struct {
        __m256 low, high;
    } both{_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
           _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    return std::bit_cast<__m512>(both);
}

template <int Rounding>
__m256i narrow(__m512 floats) {
    struct Both {
        __m256 low, high;
    };
    const auto both = std::bit_cast<Both>(floats);
    return _mm256_set_m128i(_mm256_cvtps_ph(both.high, Rounding), _mm256_cvtps_ph(both.low, Rounding));
}

}  // namespace

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(floats, rounding) narrow<rounding>(floats)
#define _mm512_cvtph_ps widen
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_set1_epi32 simde_mm512_set1_epi32
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32

#include "simd/avx512.cpp"

// qemu has no AVX-512. This compiles the real source for AVX2, with SIMDe standing in for its instructions.
#include <immintrin.h>
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>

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

__m512i widen_bytes(__m256i bytes) {
    struct {
        __m256i low, high;
    } both{_mm256_cvtepi8_epi16(_mm256_castsi256_si128(bytes)),
           _mm256_cvtepi8_epi16(_mm256_extracti128_si256(bytes, 1))};
    return std::bit_cast<__m512i>(both);
}

}  // namespace

#define _mm512_cvtepi8_epi16 widen_bytes
#define _mm512_cvtph_ps widen
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_dpwssd_epi32(sums, a, b) simde_mm512_add_epi32(sums, simde_mm512_madd_epi16(a, b))
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32

#include "simd/avx512.cpp"

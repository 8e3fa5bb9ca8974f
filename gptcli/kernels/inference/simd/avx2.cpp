// x86-64 with AVX2, FMA and F16C.
#include <immintrin.h>

constexpr int kLanes = 8, kRegisters = 16;
constexpr bool kFusedMultiply = true, kSignedWeights = false, kShortSums = true;

#include "primitives.h"

namespace gptcli {
namespace {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats load(const Half* source) { return _mm256_cvtph_ps(read<__m128i>(source)); }

inline Words load_pairs(const std::int8_t* source) {
    return Words(_mm256_cvtepi8_epi16(read<__m128i>(source)));
}

inline __m128i shorts(Ints x) {
    return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
}

inline void store(std::int8_t* target, Ints x) { write(target, _mm_packs_epi16(shorts(x), shorts(x))[0]); }

inline void store(std::int16_t* target, Ints x) { write(target, shorts(x)); }

inline Ints add_products(Ints sums, Words weights, Words inputs) {
    return pinned(Ints(Shorts(sums) + Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)))));
}

inline Ints add_pair_products(Ints sums, Words a, Words b) {
    sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    asm("" : "+x"(sums));  // as `pinned`, which here costs a few moves between registers
    return sums;
}

}  // namespace
}  // namespace gptcli

#include "table.h"

constinit const gptcli::Kernels gptcli::kAvx2Kernels = table("avx2");

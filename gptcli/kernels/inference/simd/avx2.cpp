// x86-64 with AVX2, FMA and F16C.
#include <immintrin.h>

constexpr int kLanes = 8, kRegisters = 16;

#include "vectors.h"

namespace gptcli {
namespace {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats load(const Half* source) { return _mm256_cvtph_ps(read<__m128i>(source)); }

inline void store(Half* target, Floats x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(target), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Bytes multiply into 16-bit sums of two. The narrower the codes, the more of those sums can be
// added before they must be widened to 32 bits.
template <int Bits>
inline Ints dot(const Words (&codes)[kQuads], const InputGroup& input) {
    constexpr Index kRun = Bits == 4 ? 8 : Bits == 6 ? 4 : 1;
    Ints total = Ints{} + input.correction;
#pragma GCC unroll 8
    for (Index start = 0; start < kQuads; start += kRun) {
        __m256i pairs = _mm256_setzero_si256();
#pragma GCC unroll 8
        for (Index quad = start; quad < start + kRun; quad++) {
            const __m256i four = _mm256_set1_epi32(read<std::int32_t>(input.codes + 4 * quad));
            pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(__m256i(codes[quad]), four));
        }
        total += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    }
    return total;
}

}  // namespace
}  // namespace gptcli

#include "table.h"

constinit const gptcli::Kernels gptcli::kAvx2Kernels = table("avx2");

// x86-64 with AVX-512 and its byte dot product, VNNI.
#include <immintrin.h>

constexpr int kLanes = 16, kRegisters = 32;

#include "vectors.h"

namespace gptcli {
namespace {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats load(const Half* source) { return _mm512_cvtph_ps(read<__m256i>(source)); }

inline void store(Half* target, Floats x) {
    const __m256i halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
    std::memcpy(target, &halves, sizeof halves);
}

template <int Bits>
inline Ints dot(const Words (&codes)[kQuads], const InputGroup& input) {
    __m512i total = _mm512_set1_epi32(input.correction);
#pragma GCC unroll 8
    for (Index quad = 0; quad < kQuads; quad++) {
        const __m512i four = _mm512_set1_epi32(read<std::int32_t>(input.codes + 4 * quad));
        total = _mm512_dpbusd_epi32(total, __m512i(codes[quad]), four);
    }
    return Ints(total);
}

}  // namespace
}  // namespace gptcli

#include "table.h"

constinit const gptcli::Kernels gptcli::kAvx512Kernels = table("avx512");

// x86-64 with AVX-512. It is compiled twice: with VNNI, the byte dot product, and for CPUs without it, such
// as Skylake's Xeons.
#include <immintrin.h>

constexpr int kLanes = 16, kRegisters = 32;
#ifdef WITHOUT_VNNI
constexpr bool kFusedMultiply = true, kSignedWeights = false, kShortSums = true;
#else
constexpr bool kFusedMultiply = true, kSignedWeights = false, kShortSums = false;
#endif

#include "primitives.h"

namespace gptcli {
namespace {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats load(const Half* source) { return _mm512_cvtph_ps(read<__m256i>(source)); }

inline Words load_pairs(const std::int8_t* source) {
    return Words(_mm512_cvtepi8_epi16(read<__m256i>(source)));
}

inline void store(std::int16_t* target, Ints x) {
    typedef std::int16_t Narrow __attribute__((vector_size(2 * kLanes)));
    write(target, __builtin_convertvector(x, Narrow));
}

inline void store(std::int8_t* target, Ints x) {
    typedef std::int8_t Narrow __attribute__((vector_size(kLanes)));
    write(target, __builtin_convertvector(x, Narrow));
}

#ifdef WITHOUT_VNNI
inline Ints add_products(Ints sums, Words weights, Words inputs) {
    return pinned(Ints(Shorts(sums) + Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)))));
}

inline Ints add_pair_products(Ints sums, Words a, Words b) {
    return pinned(sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))));
}
#else
inline Ints add_products(Ints sums, Words weights, Words inputs) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

inline Ints add_pair_products(Ints sums, Words a, Words b) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
#endif

}  // namespace
}  // namespace gptcli

#include "table.h"

#ifdef WITHOUT_VNNI
constinit const gptcli::Kernels gptcli::kAvx512BwKernels = table("avx512bw");
#else
constinit const gptcli::Kernels gptcli::kAvx512Kernels = table("avx512");
#endif

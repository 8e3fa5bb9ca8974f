// The kernels for any CPU, and the reference that the other instruction sets are tested against.
constexpr int kLanes = 4, kRegisters = 16;
constexpr bool kFusedMultiply = false, kSignedWeights = false, kShortSums = true;

#include "primitives.h"

namespace gptcli {
namespace {

// A float16 shifted into a float's place is too small by this factor, subnormals included.
constexpr float kHalfToFloat = 0x1p112f;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats load(const Half* source) {
    const Words bits = {source[0], source[1], source[2], source[3]};
    const Words rest = (bits & 0x7FFF) << 13;
    const Words size = rest >= 0x0F800000 ? rest | 0x7F800000 : Words(Floats(rest) * kHalfToFloat);
    return Floats(size | (bits & 0x8000) << 16);
}

inline Words load_pairs(const std::int8_t* source) {
    return Words(
        Shorts{source[0], source[1], source[2], source[3], source[4], source[5], source[6], source[7]});
}

inline void store(std::int16_t* target, Ints x) {
    for (Index i = 0; i < kLanes; i++) target[i] = std::int16_t(x[i]);
}

inline void store(std::int8_t* target, Ints x) {
    for (Index i = 0; i < kLanes; i++) target[i] = std::int8_t(x[i]);
}

// Multiplies in 16 bits, which any vector unit can do.
inline Ints add_products(Ints sums, Words weights, Words inputs) {
    return Ints(Shorts(sums) + (Shorts(weights & 0x00FF00FF) * (Shorts(inputs << 8 & 0xFF00FF00) >> 8) +
                                Shorts(weights >> 8 & 0x00FF00FF) * (Shorts(inputs) >> 8)));
}

inline Ints add_pair_products(Ints sums, Words a, Words b) {
    return sums + low_halves(a) * low_halves(b) + high_halves(a) * high_halves(b);
}

}  // namespace
}  // namespace gptcli

#include "table.h"

constinit const gptcli::Kernels gptcli::kPortableKernels = table("portable");

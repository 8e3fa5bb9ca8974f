// 64-bit Arm with NEON's byte dot product.
#include <arm_neon.h>

constexpr int kLanes = 4, kRegisters = 32;

#include "vectors.h"

namespace gptcli {
namespace {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Floats load(const Half* source) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))); }

inline void store(Half* target, Floats x) { vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

// Both sides of this dot product are signed, so the codes lose their offset and need no correction.
template <int Bits>
inline Ints dot(const Words (&codes)[kQuads], const InputGroup& input) {
    const auto weights = [&](Index quad) {
        return int8x16_t(vsubq_u8(uint8x16_t(codes[quad]), vdupq_n_u8(1 << (Bits - 1))));
    };
    int32x4_t total = vdupq_n_s32(0);
#pragma GCC unroll 2
    for (Index quad = 0; quad < kQuads; quad += 4) {
        const int8x16_t sixteen = vld1q_s8(input.codes + 4 * quad);
        total = vdotq_laneq_s32(total, weights(quad), sixteen, 0);
        total = vdotq_laneq_s32(total, weights(quad + 1), sixteen, 1);
        total = vdotq_laneq_s32(total, weights(quad + 2), sixteen, 2);
        total = vdotq_laneq_s32(total, weights(quad + 3), sixteen, 3);
    }
    return Ints(total);
}

}  // namespace
}  // namespace gptcli

#include "table.h"

constinit const gptcli::Kernels gptcli::kNeonKernels = table("neon");

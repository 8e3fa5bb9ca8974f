// 64-bit Arm with NEON's byte dot product.
#include <arm_neon.h>

constexpr int kLanes = 4, kRegisters = 32;
constexpr bool kFusedMultiply = true, kSignedWeights = true, kShortSums = false;

#include "primitives.h"

namespace gptcli {
namespace {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Floats load(const Half* source) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))); }

inline Words load_pairs(const std::int8_t* source) { return Words(vmovl_s8(vld1_s8(source))); }

inline void store(std::int16_t* target, Ints x) { vst1_s16(target, vmovn_s32(int32x4_t(x))); }

inline void store(std::int8_t* target, Ints x) {
    const int16x4_t shorts = vmovn_s32(int32x4_t(x));
    write(target, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

inline Ints add_products(Ints sums, Words weights, Words inputs) {
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(inputs)));
}

inline Ints add_pair_products(Ints sums, Words a, Words b) {
    const int32x4_t low = vmlal_s16(int32x4_t(sums), vmovn_s32(int32x4_t(a)), vmovn_s32(int32x4_t(b)));
    return Ints(vmlal_s16(low, vshrn_n_s32(int32x4_t(a), 16), vshrn_n_s32(int32x4_t(b), 16)));
}

}  // namespace
}  // namespace gptcli

#include "table.h"

constinit const gptcli::Kernels gptcli::kNeonKernels = table("neon");

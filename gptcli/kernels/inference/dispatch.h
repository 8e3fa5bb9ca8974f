// Lists the builds of simd/ that this CPU can run.
#pragma once

#include <vector>

#include "../simd/cpu.h"
#include "kernels.h"

namespace gptcli {

// The fastest come first.
inline std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#if defined(__x86_64__)
    if (cpu::has_avx512_vnni()) usable.push_back(&kAvx512Kernels);
    if (cpu::has_avx512()) usable.push_back(&kAvx512BwKernels);
    if (cpu::has_avx2()) usable.push_back(&kAvx2Kernels);
#elif defined(__aarch64__)
    if (cpu::has_neon_dot()) usable.push_back(&kNeonKernels);
#endif
    usable.push_back(&kPortableKernels);
    return usable;
}

}  // namespace gptcli

// What the CPU that runs us can do, which may be less than the one that built us could.
// Include this only from files compiled without instruction-set flags.
#pragma once

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace gptcli::cpu {

// AVX2 with FMA and F16C.
inline bool has_avx2() {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return false;
#endif
}

// AVX-512 F, BW, DQ and VL.
inline bool has_avx512() {
#if defined(__x86_64__)
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#else
    return false;
#endif
}

inline bool has_avx512_vnni() {
#if defined(__x86_64__)
    return has_avx512() && __builtin_cpu_supports("avx512vnni");
#else
    return false;
#endif
}

inline bool has_avx512_bf16() {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    return has_avx512() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVX512BF16);
#else
    return false;
#endif
}

// Of an AMD CPU, and otherwise 0. Zen 1 and 2 are family 23, Zen 3 and 4 are 25, and Zen 5 is 26.
inline unsigned amd_family() {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    if (__builtin_cpu_is("amd") && __get_cpuid(1, &a, &b, &c, &d)) return (a >> 8 & 15) + (a >> 20 & 255);
#endif
    return 0;
}

inline bool has_neon_dot() {
#if defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
    return true;
#else
    return false;
#endif
}

}  // namespace gptcli::cpu

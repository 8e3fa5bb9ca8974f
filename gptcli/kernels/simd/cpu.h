// Detects the instruction sets of the running CPU, which may be fewer than those of the build machine.
// Include this only from files compiled without instruction-set flags.
#pragma once

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace gptcli::cpu {

#if defined(__x86_64__)
// Not __builtin_cpu_supports, which needs a runtime library that Clang does not link on Windows.
struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;  // they stay 0 if the CPU has no such leaf
    explicit Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

inline bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Registers are usable only if the system saves them when it switches threads. These are bits of XCR0.
constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xE6;

inline bool system_saves(unsigned registers) {
    if (!(Leaf(1).c & bit_OSXSAVE)) return false;
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, registers);
}

// AVX2 with FMA and F16C.
inline bool has_avx2() {
    return system_saves(kAvxRegisters) && has_all(Leaf(1).c, bit_FMA | bit_F16C) && (Leaf(7).b & bit_AVX2);
}

inline bool has_avx512() {
    return has_avx2() && system_saves(kAvx512Registers) &&
           has_all(Leaf(7).b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

inline bool has_avx512_vnni() { return has_avx512() && (Leaf(7).c & bit_AVX512VNNI); }
inline bool has_avx512_bf16() { return has_avx512() && (Leaf(7, 1).a & bit_AVX512BF16); }
#endif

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

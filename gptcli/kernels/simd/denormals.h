// Flushes denormal numbers (below 1e-38) to zero. They are slow in many CPUs, and softmax makes plenty.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace gptcli {

// Applies to the current thread, for as long as the object lives.
class FlushDenormals {
public:
    FlushDenormals() : before(read()) { write(before | flush); }
    ~FlushDenormals() { write(before); }

private:
#if defined(__x86_64__)
    static constexpr std::uint64_t flush = 0x8040;
    static std::uint64_t read() { return _mm_getcsr(); }
    static void write(std::uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
    static constexpr std::uint64_t flush = 1 << 24;
    static std::uint64_t read() {
        std::uint64_t mode;
        asm volatile("mrs %0, fpcr" : "=r"(mode));
        return mode;
    }
    static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
    static constexpr std::uint64_t flush = 0;
    static std::uint64_t read() { return 0; }
    static void write(std::uint64_t) {}
#endif
    std::uint64_t before;
};

}  // namespace gptcli

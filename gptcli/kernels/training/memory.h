// An arena for the matrices that are allocated once and reused at every step.
#pragma once

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <sys/mman.h>
#endif

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

#include "matrix.h"

namespace gptcli::training {

constexpr Index kLineFloats = kCacheLine / sizeof(float);

// A stride that leaves row slack, and puts rows an odd number of cache lines apart: at a power of two, all of
// a column would compete for the same few places in the cache.
inline Index padded_stride(Index columns) {
    return (ceil_div(columns + kRowSlack, kLineFloats) | 1) * kLineFloats;
}

// Cuts large mappings into pieces. They can have huge pages, which are faster to get and to look up, and
// they go back to the system as soon as this is destroyed.
class Memory {
public:
    Matrix matrix(Index rows, Index columns) {
        return {floats(rows * padded_stride(columns)), rows, columns, padded_stride(columns)};
    }

    // Zeros, aligned to a cache line.
    float* floats(Index count) {
        // The gap of a line lets AddressSanitizer see an overrun.
        const Index taken = round_up(count, kLineFloats) + kLineFloats;
        if (taken > left) map(std::max(taken, kFloatsPerMapping));
        float* const start = next;
        next += taken, left -= taken;
        ASAN_UNPOISON_MEMORY_REGION(start, sizeof(float) * count);
        return start;
    }

private:
    static constexpr Index kFloatsPerMapping = 1 << 24;

    struct Unmap {
        std::size_t bytes;
        void operator()(void* start) const {
            ASAN_UNPOISON_MEMORY_REGION(start, bytes);
#ifdef _WIN32
            VirtualFree(start, 0, MEM_RELEASE);
#else
            munmap(start, bytes);
#endif
        }
    };

    void map(Index count) {
        const std::size_t bytes = sizeof(float) * count;
#ifdef _WIN32
        void* start = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
        if (!start) throw std::bad_alloc();
#else
        void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED) throw std::bad_alloc();
#endif
        mappings.emplace_back(start, Unmap{bytes});
#if defined(MADV_HUGEPAGE)
        madvise(start, bytes, MADV_HUGEPAGE);
#endif
        ASAN_POISON_MEMORY_REGION(start, bytes);
        next = static_cast<float*>(start), left = count;
    }

    std::vector<std::unique_ptr<void, Unmap>> mappings;
    float* next = nullptr;
    Index left = 0;
};

}  // namespace gptcli::training

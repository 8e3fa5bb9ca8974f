// Huge pages of memory, which Linux gives on request. Decoding streams through so much memory that with
// ordinary pages the CPU waits for their addresses to be looked up, above all in a virtual machine.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace gptcli {

#ifdef __linux__
constexpr std::uintptr_t kHugePage = 2 << 20;

inline char* next_huge_page(void* memory) {
    return static_cast<char*>(memory) + -reinterpret_cast<std::uintptr_t>(memory) % kHugePage;
}

// Requests huge pages for memory that has not been written yet.
inline void ask_for_huge_pages(void* memory, std::size_t bytes) {
    if (bytes >= 2 * kHugePage)
        madvise(next_huge_page(memory), (bytes / kHugePage - 1) * kHugePage, MADV_HUGEPAGE);
}
#else
inline void ask_for_huge_pages(void*, std::size_t) {}
#endif

}  // namespace gptcli

// Huge pages of memory, which Linux gives on request. Decoding streams through so much memory that with
// ordinary pages the CPU waits for their addresses to be looked up, above all in a virtual machine.
#pragma once

#include <cstdint>
#include <cstring>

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

// Moves a private mapping of a file into huge pages. Each page is copied, and the copy takes over its
// address, so pointers stay valid and the process never holds the file twice. What cannot be moved stays
// mapped.
inline void move_to_huge_pages(void* memory, std::size_t bytes) {
    const char* end = static_cast<char*>(memory) + bytes;
    for (char* page = next_huge_page(memory); end - page >= std::ptrdiff_t(kHugePage); page += kHugePage) {
        void* room = mmap(nullptr, 2 * kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (room == MAP_FAILED) return;
        char *copy = next_huge_page(room), *room_end = static_cast<char*>(room) + 2 * kHugePage;
        // Trimmed first: once the copy has moved, its place may be another thread's.
        if (copy > room) munmap(room, copy - static_cast<char*>(room));
        munmap(copy + kHugePage, room_end - copy - kHugePage);
        if (madvise(copy, kHugePage, MADV_HUGEPAGE) ||
            mremap(std::memcpy(copy, page, kHugePage), kHugePage, kHugePage, MREMAP_MAYMOVE | MREMAP_FIXED,
                   page) == MAP_FAILED) {
            munmap(copy, kHugePage);
            return;
        }
    }
}
#else
inline void ask_for_huge_pages(void*, std::size_t) {}
inline void move_to_huge_pages(void*, std::size_t) {}
#endif

}  // namespace gptcli

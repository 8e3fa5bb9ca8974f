// Runs tasks on torch's own OpenMP threads. They spin for a while after each torch operation, so
// threads of our own would have to fight them for the cores.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "matrix.h"

namespace gptcli::training {

// Numbers below 1e-38 take a slow path in many CPUs, and softmax makes plenty. While this lives, they are 0.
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

struct Phase {
    Index tasks;
    // Whichever thread is free takes the next task, so no result may depend on `worker`. Must not throw.
    std::function<void(Index task, int worker)> run;
};

// A phase starts when the tasks before it are done. Only the end waits for every thread, which matters
// when another process holds a core: each such wait then lasts a turn of the scheduler.
inline void run_phases(int threads, const std::vector<Phase>& phases) {
    std::atomic<int> workers = 0, next = 0, done = 0;
    auto work = [&] {
        const FlushDenormals flush;
        const int worker = workers++;
        Index task = next++, first = 0;
        for (const Phase& phase : phases) {
            for (; task < first + phase.tasks; task = next++) {
                for (int seen; (seen = done) < first;) done.wait(seen);
                phase.run(task - first, worker);
                if (++done == first + phase.tasks) done.notify_all();
            }
            first += phase.tasks;
        }
    };

    // Looked up and not linked, so that the process never gets a second OpenMP runtime.
    using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
    static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    if (parallel) return parallel([](void* w) { (*static_cast<decltype(work)*>(w))(); }, &work, threads, 0);

    std::vector<std::future<void>> others;  // each waits for its thread when it is destroyed
    for (int i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, work));
    work();
}

}  // namespace gptcli::training

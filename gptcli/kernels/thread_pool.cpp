#include "thread_pool.h"

#ifndef _WIN32
#include <dlfcn.h>
#endif

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <future>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "require.h"
#include "simd/denormals.h"

namespace gptcli {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A place to wait for something that is likely to happen within microseconds.
class Signal {
public:
    // Spins, then yields the core for `spin_time`, and then sleeps.
    template <typename Ready>
    void wait(Clock::duration spin_time, const Ready& ready) {
        for (int spin = 0; spin < 512; spin++) {
            if (ready()) return;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            asm volatile("isb");
#endif
        }
        for (const auto end = Clock::now() + spin_time; Clock::now() < end; std::this_thread::yield()) {
            if (ready()) return;
        }
        std::unique_lock lock(mutex_);
        sleepers_++;
        woken_.wait(lock, ready);
        sleepers_--;
    }

    void notify() {
        if (sleepers_ == 0) return;
        {
            std::lock_guard until_asleep(mutex_);
        }
        woken_.notify_all();
    }

private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable woken_;
};

Index checked_threads(Index threads) {
    require(1 <= threads && threads <= 4096, "the number of threads must be from 1 to 4096");
    return threads;
}

}  // namespace

struct ThreadPool::Team {
    // Each thread starts on its own run of tasks, so that it reads memory in one long stream.
    struct alignas(128) Share {
        std::atomic<Index> next;
        Index end;
    };

    std::vector<Share> shares;
    alignas(128) std::atomic<std::uint64_t> job = 0;  // counts up; odd while helpers may join
    std::atomic<int> joined = 0;
    std::atomic<bool> stopping = false;
    const void* context = nullptr;
    Call call = nullptr;
    alignas(128) Signal job_opened, helper_left;

    explicit Team(Index threads) : shares(threads) {}

    void work(Index thread) {
        for (std::size_t i = 0; i < shares.size(); i++) {
            Share& share = shares[(thread + i) % shares.size()];
            for (Index task; share.next < share.end && (task = share.next++) < share.end;) {
                call(context, task, thread);
            }
        }
    }

    void help(Index thread) {
        for (std::uint64_t done = 0, current = 0;; done = current) {
            // Long enough to outlast the sampling between two tokens.
            job_opened.wait(5ms, [&] { return ((current = job) % 2 == 1 && current != done) || stopping; });
            if (stopping) return;
            joined++;
            if (job == current) work(thread);  // else it closed while we were joining
            joined--;
            helper_left.notify();
        }
    }
};

// Helpers keep the team alive and are never joined, since a forked process has none to join.
ThreadPool::ThreadPool(Index threads)
    : threads_(checked_threads(threads)), team_(std::make_shared<Team>(threads)) {
    try {
        for (Index thread = 1; thread < threads; thread++) std::thread(&Team::help, team_, thread).detach();
    } catch (const std::system_error&) {
        // The system allows no more threads. Those that exist take the others' shares.
    }
}

ThreadPool::~ThreadPool() {
    team_->stopping = true;
    team_->job_opened.notify();
}

void ThreadPool::with_torch_threads(Index threads, const std::function<void(ThreadPool&)>& program) {
    const auto team = std::make_shared<Team>(checked_threads(threads));
    const auto caller = std::this_thread::get_id();
    std::atomic<Index> helpers = 0;
    std::exception_ptr failure;
    auto take_part = [&] {
        const FlushDenormals flush;
        if (std::this_thread::get_id() != caller) return team->help(++helpers);
        ThreadPool pool(threads, team);
        try {
            program(pool);
        } catch (...) {
            failure = std::current_exception();  // it cannot pass through OpenMP
        }
    };

    // Looked up and not linked, so that the process never gets a second OpenMP runtime.
    using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
#ifdef _WIN32
    const Parallel parallel = nullptr;  // Windows has no lookup across the whole process
#else
    static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
#endif
    if (parallel) {
        parallel([](void* work) { (*static_cast<decltype(take_part)*>(work))(); }, &take_part, threads, 0);
    } else {
        std::vector<std::future<void>> others;  // each waits for its thread when it is destroyed
        try {
            for (Index i = 1; i < threads; i++) others.push_back(std::async(std::launch::async, take_part));
        } catch (const std::system_error&) {
            // As in the constructor.
        }
        take_part();
    }
    if (failure) std::rethrow_exception(failure);
}

void ThreadPool::share(Index tasks, const void* context, Call call) {
    Team& team = *team_;
    for (Index thread = 0; thread < threads_; thread++) {
        team.shares[thread].next.store(tasks * thread / threads_, std::memory_order_relaxed);
        team.shares[thread].end = tasks * (thread + 1) / threads_;
    }
    team.context = context;
    team.call = call;
    team.job++;
    team.job_opened.notify();
    team.work(0);
    team.job++;
    // A helper that takes long has lost its core in mid-task. Sleeping lets it have ours.
    team.helper_left.wait(100us, [&] { return team.joined == 0; });
}

}  // namespace gptcli

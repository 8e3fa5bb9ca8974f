// Threads that share out small tasks, hundreds of times for each token or training step.
//
// The caller works too, and never waits for a helper to start: running threads steal the tasks of the others.
// So a core lost to another process costs no more than that core. Linking OpenMP is no option, as a second
// copy of it beside PyTorch's aborts on macOS.
#pragma once

#include <functional>
#include <memory>

#include "index.h"

namespace gptcli {

class ThreadPool {
public:
    explicit ThreadPool(Index threads);
    ~ThreadPool();
    ThreadPool(const ThreadPool&) = delete;

    // Calls `program` with a pool made of PyTorch's OpenMP threads, if the process has them. They spin
    // for a while after each torch operation, so threads of our own would have to fight them for the cores.
    // All of them flush denormal numbers to 0 meanwhile.
    static void with_torch_threads(Index threads, const std::function<void(ThreadPool&)>& program);

    Index threads() const { return threads_; }

    // Calls work(task, thread) for each task in [0, tasks). `work` must not throw.
    // `cost` is about how many multiply-adds they come to; small jobs stay on this thread.
    template <typename Work>
    void run(Index tasks, Index cost, const Work& work) {
        if (threads_ == 1 || tasks == 1 || cost < kWorthSharing) {
            for (Index task = 0; task < tasks; task++) work(task, 0);
            return;
        }
        share(tasks, &work, [](const void* context, Index task, Index thread) {
            (*static_cast<const Work*>(context))(task, thread);
        });
    }

    // `run` for tasks that are always worth sharing.
    template <typename Work>
    void run(Index tasks, const Work& work) {
        run(tasks, kWorthSharing, work);
    }

private:
    static constexpr Index kWorthSharing = 32'768;

    using Call = void (*)(const void* context, Index task, Index thread);
    struct Team;

    ThreadPool(Index threads, std::shared_ptr<Team> team) : threads_(threads), team_(std::move(team)) {}
    void share(Index tasks, const void* context, Call call);

    Index threads_;
    std::shared_ptr<Team> team_;
};

}  // namespace gptcli

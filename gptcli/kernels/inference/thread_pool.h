// Threads that share out small tasks, hundreds of times for each token.
//
// The caller works too and never waits for a helper to turn up: whoever is running takes the tasks
// of whoever is not. So a core lost to another process costs no more than that core.
// OpenMP is no option, as a second copy of it beside PyTorch's aborts on macOS.
#pragma once

#include <memory>

#include "kernels.h"

namespace gptcli {

class ThreadPool {
public:
    explicit ThreadPool(Index threads);
    ~ThreadPool();
    ThreadPool(const ThreadPool&) = delete;

    Index threads() const { return threads_; }

    // Calls work(task, thread) for each task in [0, tasks). It must not throw.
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

private:
    static constexpr Index kWorthSharing = 32'768;

    using Call = void (*)(const void* context, Index task, Index thread);
    struct Team;

    void share(Index tasks, const void* context, Call call);

    Index threads_;
    std::shared_ptr<Team> team_;
};

}  // namespace gptcli

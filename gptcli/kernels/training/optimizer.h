// One step of AdamW and Muon for all parameters, shared among the threads: see gptcli/training/optimizers.py.
#pragma once

#include <optional>

#include "../thread_pool.h"
#include "muon.h"

namespace gptcli::training {

class Optimizer {
public:
    struct Update {
        Matrix weight, gradient, mean;
        std::optional<Matrix> square;  // AdamW has one, Muon does not
        double rate, weight_decay;
    };

    Optimizer(const Operations& ops, Muon muon, double beta1, double beta2, double eps)
        : ops(ops), muon(std::move(muon)), beta1(beta1), beta2(beta2), eps(eps) {}

    // `count` is 1 at the first step.
    void step(const std::vector<Update>& updates, Index count, int threads) {
        const std::vector<Update> tasks = into_tasks(updates);
        reserve(tasks, threads);
        const double mean_share = 1 - std::pow(beta1, count),
                     root_share = std::sqrt(1 - std::pow(beta2, count));
        const auto run = [&](Index i, Index worker) {
            const auto& [weight, gradient, mean, square, rate, weight_decay] = tasks[i];
            const float keep = 1 - rate * weight_decay;
            if (!square) return muon.step(weight, gradient, mean, rate, keep, scratches[worker]);
            const float corrected_rate = rate * root_share / mean_share, corrected_eps = eps * root_share;
            ops.adamw(weight, gradient, mean, *square,
                      {keep, corrected_rate, float(beta1), float(beta2), corrected_eps});
        };
        ThreadPool::with_torch_threads(threads, [&](ThreadPool& pool) { pool.run(std::ssize(tasks), run); });
    }

private:
    // The long tasks go first, so that the threads finish together. AdamW's can be cut short.
    static std::vector<Update> into_tasks(const std::vector<Update>& updates) {
        std::vector<Update> tasks;
        for (const Update& update : updates)
            if (!update.square) tasks.push_back(update);
        std::ranges::sort(tasks, std::greater(),
                          [](const Update& u) { return u.weight.rows * u.weight.columns; });
        constexpr Index rows_at_once = 128;
        for (const Update& u : updates)
            for (Index row = 0; u.square && row < u.weight.rows; row += rows_at_once) {
                const auto cut = [&](Matrix m) {
                    return m.part(row, 0, smaller(rows_at_once, m.rows - row), m.columns);
                };
                tasks.push_back(
                    {cut(u.weight), cut(u.gradient), cut(u.mean), cut(*u.square), u.rate, u.weight_decay});
            }
        return tasks;
    }

    void reserve(const std::vector<Update>& tasks, int threads) {
        Index needed = 1;
        for (const Update& task : tasks)
            if (!task.square) needed = std::max(needed, Muon::scratch_size(task.weight));
        if (needed > scratch_size) {
            scratches.clear();
            memory = {};
            scratch_size = needed;
        }
        while (std::ssize(scratches) < threads) scratches.push_back(memory.floats(scratch_size));
    }

    const Operations& ops;
    const Muon muon;
    const double beta1, beta2, eps;
    Memory memory;
    Index scratch_size = 0;
    std::vector<float*> scratches;  // one for each thread
};

}  // namespace gptcli::training

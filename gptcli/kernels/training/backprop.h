// Runs a batch forward and backward: cuts it into passes, and shares them among the threads.
//
// There are two ways. With `replicas`, each thread takes its own sequences through its own copy of the
// activations and gradients, which for a small model stay in its cache, and no thread waits between
// layers. Without, there is one copy, and all threads share each operation.
#pragma once

#include "head.h"
#include "transformer.h"

namespace gptcli::training {

struct Schedule {
    Index threads;
    bool replicas;
    Index rows_per_pass;  // at most, unless one sequence is longer
};

class Backprop {
public:
    Backprop(Architecture arch, const Operations& ops, Format format, bool checkpointing)
        : arch(std::move(arch)), weights(ops, format), ops(ops), checkpointing(checkpointing) {}

    // Computes the losses. Unless `gradients` is null, adds to it `scale` times the gradients of their sum.
    void loss(const Batch& batch, Targets targets, float* gradients, float scale, Schedule schedule) {
        prepare(batch, schedule, false);
        run(gradients ? Repack::both : Repack::forward, gradients, scale, [&](Replica& own, float factor) {
            for (const Pass& pass : own.passes) {
                own.trunk.forward(pass);
                own.head.score(own.trunk.states(pass), targets.from(pass.rows().first, arch.vocab_size),
                               gradients != nullptr, factor);
                if (gradients) own.trunk.backward(pass);
            }
        });
    }

    // Computes the final hidden states. With `keep`, the whole batch is in memory at once, and `backward` may
    // follow.
    void forward(const Batch& batch, Matrix states, bool keep, Schedule schedule) {
        prepare(batch, schedule, keep);
        run(keep ? Repack::both : Repack::forward, nullptr, 1, [&](Replica& own, float) {
            for (const Pass& pass : own.passes) {
                own.trunk.forward(pass);
                ops.copy(states[pass.rows()], own.trunk.states(pass));
            }
        });
    }

    void backward(Matrix d_states, float* gradients) {
        run(Repack::none, gradients, 1, [&](Replica& own, float) {
            for (const Pass& pass : own.passes) {
                ops.copy(own.trunk.states(pass), d_states[pass.rows()]);
                own.trunk.backward(pass);
            }
        });
    }

    // Runs the head alone, as in `Head::score`, and leaves the activations of `forward` intact.
    void score(Matrix states, Targets targets, bool backward, float* gradients, Index threads) {
        with_head(backward, threads, [&](Workspace& work, Head& head) {
            work.gradients = gradients;
            head.score(states, targets, backward, 1);
        });
    }

    void logits(Matrix result, Matrix states, Index threads) {
        with_head(false, threads,
                  [&](Workspace& work, Head& head) { work.multiply(result, states, head.weight.forward); });
    }

    // Later passes allocate new buffers, as large as they need, and checkpoint at this spacing.
    void free_buffers(Index checkpointing_from_now) {
        separate.clear(), shared.clear();
        checkpointing = checkpointing_from_now;
    }

    const Architecture arch;
    Weights weights;

private:
    // The packed copies of the trained matrices that a call must bring up to date.
    enum class Repack { none, forward, both };

    struct Replica {
        Replica(const Architecture& arch, Weights& weights, WorkspaceSizes sizes)
            : work(arch, weights, sizes) {}

        Workspace work;
        Transformer trunk{work};
        Head head{work};
        ThreadPool one_thread{1};
        float* gradients = nullptr;  // its own sums, if there are several replicas
        std::vector<Pass> passes;
    };

    struct StandaloneHead {
        StandaloneHead(const Architecture& arch, Weights& weights) : work(arch, weights, {.max_rows = 512}) {}

        Workspace work;
        Head head{work};
    };

    // Calls use(work, head) with the head's packed copies up to date.
    template <class Use>
    void with_head(bool backward, Index threads, const Use& use) {
        if (!standalone_head) standalone_head = std::make_unique<StandaloneHead>(arch, weights);
        Parameter& weight = standalone_head->head.weight;
        require(!backward || weight.backward.data, "the head has no backward pass");
        ThreadPool::with_torch_threads(threads, [&](ThreadPool& pool) {
            standalone_head->work.pool = &pool;
            if (weight.values.data || weight.bf16) weights.pack({&weight}, backward, pool);
            use(standalone_head->work, standalone_head->head);
        });
    }

    using Replicas = std::vector<std::unique_ptr<Replica>>;
    Replicas& replicas() { return schedule.replicas ? separate : shared; }

    // Gives each replica about as many rows, in passes, and makes sure that it has room for them.
    void prepare(const Batch& batch, Schedule wanted, bool one_pass) {
        schedule = wanted;
        active = schedule.replicas ? smaller(schedule.threads, batch.sequences()) : 1;
        const auto boundary = [&](Index share) {
            return std::ranges::upper_bound(batch.starts, batch.starts.back() * share / active) -
                   batch.starts.begin() - 1;
        };
        WorkspaceSizes sizes = replicas().empty() ? WorkspaceSizes{} : replicas()[0]->work.sizes;
        const auto grow = [&](Index& size, Index needed) {
            if (needed > size) size = needed, replicas().clear();
        };
        std::vector<std::vector<Pass>> shares;
        for (Index i = 0; i < active; ++i) {
            const Range sequences = {boundary(i), boundary(i + 1) - boundary(i)};
            shares.push_back(
                into_passes(batch, sequences, one_pass ? batch.starts.back() : schedule.rows_per_pass));
            for (const Pass& pass : shares.back())
                grow(sizes.max_rows,
                     round_up(std::max(pass.rows().count,
                                       one_pass ? 0 : smaller(schedule.rows_per_pass, 2 * pass.rows().count)),
                              batch.skipped.empty() ? 32 : 96));  // each tree has another size
        }
        // Growing frees all buffers, and fresh memory is slow. Shared ones cost little more for longer rows.
        if (!schedule.replicas) grow(sizes.max_time, smaller(sizes.max_rows, 2 * schedule.rows_per_pass));
        for (Index i = 0; i < batch.sequences(); ++i)
            grow(sizes.max_time, round_up(batch.starts[i + 1] - batch.starts[i], 32));
        if (!batch.skipped.empty() && arch.has(Mixer::delta_net))
            grow(sizes.max_branches, round_up(std::ssize(batch.gaps) - std::ranges::count(batch.gaps, 1), 8));
        grow(sizes.threads, schedule.replicas ? 1 : schedule.threads);
        sizes.checkpointing = weights.size == 0 ? 1 : checkpointing;
        sizes.keeps_attention = schedule.replicas && !sizes.checkpointing;
        while (std::ssize(replicas()) < active) {
            auto replica = std::make_unique<Replica>(arch, weights, sizes);
            weights.require_all_used();
            if (schedule.replicas) replica->gradients = replica->work.memory.floats(weights.size);
            replicas().push_back(std::move(replica));
        }
        for (Index i = 0; i < active; ++i) replicas()[i]->passes = std::move(shares[i]);
    }

    // The fewest passes that the limit allows, and about equal ones.
    static std::vector<Pass> into_passes(const Batch& batch, Range sequences, Index limit) {
        const std::vector<Index>& starts = batch.starts;
        std::vector<Index> earliest_ends;  // from filling the last pass first
        for (Index end = sequences.end(), first; end > sequences.first; end = first) {
            earliest_ends.push_back(end);
            for (first = end - 1; first > sequences.first && starts[end] - starts[first - 1] <= limit;)
                --first;
        }
        std::vector<Pass> passes;
        for (Index first = sequences.first, left = std::ssize(earliest_ends); left > 0; --left) {
            const Index even = smaller(limit, (starts[sequences.end()] - starts[first]) / left);
            Index end = std::max(earliest_ends[left - 1], first + 1);
            while (end < sequences.end() && starts[end + 1] - starts[first] <= even) ++end;
            passes.push_back({&batch, {first, end - first}});
            if ((first = end) == sequences.end()) break;
        }
        return passes;
    }

    // Calls work(replica, factor), which must multiply its gradients by `factor`.
    template <class Work>
    void run(Repack repack, float* gradients, float scale, const Work& work) {
        ThreadPool::with_torch_threads(schedule.threads, [&](ThreadPool& pool) {
            if (repack != Repack::none) weights.repack(repack == Repack::both, pool);
            if (!schedule.replicas) {
                shared[0]->work.pool = &pool, shared[0]->work.gradients = gradients;
                return work(*shared[0], scale);
            }
            pool.run(active, [&](Index i, Index) {
                Replica& own = *separate[i];
                own.work.pool = &own.one_thread, own.work.gradients = own.gradients;
                if (gradients) std::fill_n(own.gradients, weights.size, 0.0f);
                work(own, 1);
            });
            if (gradients) add_up(gradients, scale, pool);
        });
    }

    // Sums the replicas' gradients in a fixed order, so that the rounding is the same in every run.
    void add_up(float* gradients, float scale, ThreadPool& pool) const {
        constexpr Index kPiece = 4096;
        pool.run(ceil_div(weights.size, kPiece), [&](Index i, Index) {
            const auto piece = [&](float* all) {
                return Matrix{all + i * kPiece, 1, smaller(kPiece, weights.size - i * kPiece), 0};
            };
            const Matrix sum = piece(separate[0]->gradients);
            for (Index r = 1; r < active; ++r) ops.add(sum, piece(separate[r]->gradients));
            ops.scale(sum, scale);
            ops.add(piece(gradients), sum);
        });
    }

    const Operations& ops;
    Index checkpointing;
    Replicas separate, shared;
    std::unique_ptr<StandaloneHead> standalone_head;
    Schedule schedule = {};
    Index active = 0;  // replicas that have a share of the batch
};

}  // namespace gptcli::training

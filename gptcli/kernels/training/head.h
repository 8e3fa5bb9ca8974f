// The head and its loss, with their gradients. Only scored tokens get logits, a piece at a time.
#pragma once

#include "workspace.h"

namespace gptcli::training {

// The inputs and the result of the loss, each with one number for every row.
struct Targets {
    const Index* tokens;   // negative if the row is not scored
    const float* weights;  // of each loss in the gradient; null for all ones
    float* losses;         // the result
    Teaching teacher = {};  // with a whole row of logits for every row

    Targets from(Index row, Index vocab_size) const {
        Teaching own = teacher;
        if (own.logits) own.logits += row * vocab_size;
        return {tokens + row, weights ? weights + row : nullptr, losses + row, own};
    }
};

class Head {
public:
    explicit Head(Workspace& work)
        : weight(work.weights.find_packed(name(work), work.arch.vocab_size, work.arch.width)),
          work(work),
          logits(work.memory.matrix(
              smaller(work.sizes.max_rows, std::max<Index>(64, kMostLogits / work.arch.vocab_size)),
              work.arch.vocab_size)),
          gathered(work.memory.matrix(logits.rows, work.arch.width)),
          scored(logits.rows) {}

    // With `backward`, replaces the states with their gradient, times `scale`. The head's own is added to
    // `work.gradients`, unless that is null.
    void score(Matrix states, Targets targets, bool backward, float scale) {
        Index left =
            std::count_if(targets.tokens, targets.tokens + states.rows, [](Index t) { return t >= 0; });
        for (Index row = 0, count = 0, wanted = 0; row < states.rows; ++row) {
            if (targets.tokens[row] < 0) {
                targets.losses[row] = 0;
                if (backward) work.ops.clear(states.row(row));
                continue;
            }
            if (count == 0) wanted = even_piece(left, logits.rows);
            scored[count++] = row;
            if (count < wanted) continue;
            score_piece(states, targets, count, backward, scale);
            left -= count, count = 0;
        }
    }

    Parameter& weight;

private:
    static constexpr Index kMostLogits = 13'000'000;

    // A tied embedding that is frozen comes a second time, packed, under the head's name.
    static std::string name(const Workspace& work) {
        return work.arch.tied_head && !work.weights.has("head.weight") ? "embedding.weight" : "head.weight";
    }

    void score_piece(Matrix states, Targets targets, Index count, bool backward, float scale) {
        const Matrix x = gathered.top(count), y = logits.top(count);
        for (Index i = 0; i < count; ++i) work.ops.copy(x.row(i), states.row(scored[i]));
        work.multiply(y, x, weight.forward);
        work.pool->run(count, [&](Index i, Index) {
            const Targets own = targets.from(scored[i], y.columns);
            const float factor = own.weights ? scale * *own.weights : scale;
            *own.losses = own.teacher.logits
                              ? work.ops.distillation(y[i], y.columns, *own.tokens, factor, own.teacher)
                              : work.ops.cross_entropy(y[i], y.columns, *own.tokens, factor);
        });
        if (!backward) return;
        if (work.gradients) work.add_gradient(weight, x, y);
        work.multiply(x, y, weight.backward);
        for (Index i = 0; i < count; ++i) work.ops.copy(states.row(scored[i]), x.row(i));
    }

    Workspace& work;
    const Matrix logits, gathered;
    std::vector<Index> scored;  // the rows of the piece
};

}  // namespace gptcli::training

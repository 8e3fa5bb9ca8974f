// The Gated DeltaNet of model/mixers/delta_net.py, forward and backward.
//
// It keeps no states. The backward pass finds them again from each token's error, for one head at a time.
#pragma once

#include "convolution.h"
#include "linear.h"
#include "norm.h"

namespace gptcli::training {

class DeltaNet {
public:
    DeltaNet(Workspace& work, const std::string& name)
        : work(work),
          projected(work.kept(name + ".projected", work.arch.delta.input_width())),
          errors(work.kept(name + ".errors", value_width)),
          project(work, name + ".input", work.arch.width, projected.columns, false),
          out(work, name + ".out", value_width, work.arch.width, false),
          convolution(work, name + ".taps", channels, Gate::silu),
          norm(work, name + ".norm", value_dim, heads, false),
          a_log(work.weights.find(name + ".a_log", 1, heads)),
          dt_bias(work.weights.find(name + ".dt_bias", 1, heads)) {
        // A branch adds at most two chunks and a fork.
        const WorkspaceSizes& sizes = work.sizes;
        const Index states = ceil_div(sizes.max_time, Chunk::kMostTokens) + 3 * sizes.max_branches + 2;
        const Index rows = Chunk::kScratchRows + states * key_dim;
        const Index columns = std::max({key_dim, value_dim, Chunk::kMostTokens});
        for (Index i = 0; i < sizes.threads; ++i)
            rooms.push_back(work.kept("room " + std::to_string(i), rows, columns, padded_stride(columns)));
    }

    void forward(Matrix y, Matrix x, const Pass& pass) {
        project.forward(projected.top(x.rows), x, pass);
        find_inputs(pass);
        for_each_head(pass, [&](Range rows, Index h, const DeltaRule& rule) {
            work.ops.delta_rule(head(read[rows], h), rule);
        });
        work.by_rows(x.rows, [&](Range rows) {
            norm.forward(read, read, rows);
            work.ops.gate(gated[rows], read[rows], output_gate[rows], Gate::silu);
        });
        out.forward(y, gated.top(x.rows), pass);
    }

    // Replaces x with its gradient.
    void backward(Matrix x, Matrix d_y, const Pass& pass) {
        work.by_rows(x.rows, [&](Range rows) {
            norm.recompute(read, rows);
            work.ops.gate(gated[rows], read[rows], output_gate[rows], Gate::silu);
        });
        out.backward(gated.top(x.rows), d_y, pass);
        work.by_rows(x.rows, [&](Range rows) {
            work.ops.gate_backward(read[rows], output_gate[rows], gated[rows], Gate::silu);
            work.ops.clear(d_inputs[rows].band(0, 2 * key_width));
        });
        norm.backward(read.top(x.rows));
        find_inputs(pass);
        for_each_head(pass, [&](Range rows, Index h, const DeltaRule& rule) {
            work.ops.delta_rule_backward(of_head(d_inputs[rows], h), head(read[rows], h), rule);
        });
        convolution.by_columns([&](Range columns) {
            convolution.backward(projected.top(x.rows), d_inputs.top(x.rows), columns, pass);
        });
        rates_backward(x.rows);
        project.backward(x, projected.top(x.rows), pass);
    }

private:
    static float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
    static float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

    // The log of a decay is this times softplus(step).
    float rate(Index h) const { return -std::exp(a_log.values[0][h]); }
    float step(Index row, Index h) const { return decays(projected)[row][h] + dt_bias.values[0][h]; }

    void find_inputs(const Pass& pass) const {
        const Matrix found = inputs.top(pass.rows().count);
        convolution.by_columns([&](Range some) { convolution.forward(found, projected, some, pass); });
        work.by_rows(found.rows, [&](Range rows) {
            for (Index i = rows.first; i < rows.end(); ++i)
                for (Index h = 0; h < heads; ++h) {
                    strengths(found)[i][h] = sigmoid(strengths(projected)[i][h]);
                    decays(found)[i][h] = std::exp(rate(h) * softplus(step(i, h)));
                }
        });
    }

    // Takes the gradients of the strengths and the decays back to their projections and parameters.
    void rates_backward(Index rows) const {
        work.pool->run(heads, [&](Index h, Index) {
            const float own_rate = rate(h);
            double d_a_log = 0, d_dt_bias = 0;
            for (Index i = 0; i < rows; ++i) {
                const float strength = strengths(inputs)[i][h];
                const float d_softplus = own_rate * decays(d_inputs)[i][h];
                strengths(projected)[i][h] = strengths(d_inputs)[i][h] * strength * (1 - strength);
                d_a_log += d_softplus * softplus(step(i, h));
                d_dt_bias += decays(projected)[i][h] = d_softplus * sigmoid(step(i, h));
            }
            if (a_log.is_trained()) work.gradient(a_log)[0][h] += d_a_log;
            if (dt_bias.is_trained()) work.gradient(dt_bias)[0][h] += d_dt_bias;
        });
    }

    // Cuts a sequence into chunks. In a prefix tree, one also ends wherever a branch ends or leaves.
    static std::vector<Chunk> into_chunks(const Index* gaps, Index rows) {
        std::vector<bool> is_fork(rows);
        for (Index row = 0; row < rows; ++row)
            if (gaps[row] > 1) is_fork[row - gaps[row]] = true;
        std::vector<Chunk> chunks;
        std::vector<Index> chunk_of(rows);
        for (Index row = 0; row < rows; ++row) {
            if (gaps[row] != 1 || is_fork[row - 1] || chunks.back().tokens.count == Chunk::kMostTokens)
                chunks.push_back({{row, 0}, gaps[row] ? chunk_of[row - gaps[row]] : -1, 0});
            ++chunks.back().tokens.count;
            chunk_of[row] = std::ssize(chunks) - 1;
        }
        for (Index row = 0, state = std::ssize(chunks) + 2; row < rows; ++row)
            if (is_fork[row]) chunks[chunk_of[row]].fork = state++;
        return chunks;
    }

    // A task is one sequence's heads that share their keys and queries, since it adds up their gradients.
    template <class Work>
    void for_each_head(const Pass& pass, const Work& visit) const {
        std::vector<std::vector<Chunk>> chunks;
        for (Index i = 0; i < pass.sequences.count; ++i)
            chunks.push_back(into_chunks(pass.gaps() + pass.rows_of(i).first, pass.rows_of(i).count));
        work.pool->run(pass.sequences.count * key_heads, [&](Index task, Index thread) {
            const Range rows = pass.rows_of(task / key_heads);
            const std::vector<Chunk>& own = chunks[task / key_heads];
            for (Index first = task % key_heads * sharing, h = first; h < first + sharing; ++h)
                visit(rows, h,
                      DeltaRule{of_head(inputs[rows], h), head(errors[rows], h), own.data(), std::ssize(own),
                                rooms[thread]});
        });
    }

    // Both `projected` and `inputs` begin with queries, keys and values, and end with strengths and decays.
    Matrix strengths(Matrix all) const { return all.band(all.columns - 2 * heads, heads); }
    Matrix decays(Matrix all) const { return all.band(all.columns - heads, heads); }
    Matrix head(Matrix values, Index h) const { return values.band(h * value_dim, value_dim); }

    DeltaInputs of_head(Matrix all, Index h) const {
        const Index key = h / sharing * key_dim;
        return {all.band(key, key_dim), all.band(key_width + key, key_dim),
                head(all.band(2 * key_width, value_width), h), strengths(all).band(h, 1),
                decays(all).band(h, 1)};
    }

    Workspace& work;
    const Index heads = work.arch.delta.value_heads, key_heads = work.arch.delta.key_heads;
    const Index key_dim = work.arch.delta.key_dim, value_dim = work.arch.delta.value_dim;
    const Index sharing = heads / key_heads, key_width = work.arch.delta.key_width();
    const Index value_width = work.arch.delta.value_width(), channels = work.arch.delta.conv_width();
    const Matrix projected, errors, output_gate = projected.band(channels, value_width);
    const Matrix inputs = work.scratch(0, channels + 2 * heads), d_inputs = work.scratch(1, inputs.columns);
    const Matrix read = work.scratch(2, value_width), gated = work.scratch(3, value_width);
    Linear project, out;
    const Convolution convolution;
    Norm norm;
    const Parameter &a_log, &dt_bias;
    std::vector<Matrix> rooms;  // one for each thread
};

}  // namespace gptcli::training

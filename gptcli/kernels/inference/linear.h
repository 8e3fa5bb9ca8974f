// Linear layers, with the product shared among the threads. Only here does the type of the weights matter.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "../buffer.h"
#include "../thread_pool.h"
#include "weights.h"

namespace gptcli {

// Calls work(token) for each token, whose row of `width` numbers takes a few operations each.
template <typename Work>
void for_each_token(ThreadPool& pool, Index tokens, Index width, const Work& work) {
    constexpr Index kTokensPerTask = 4;
    pool.run(ceil_div(tokens, kTokensPerTask), 8 * tokens * width, [&](Index task, Index) {
        const Index first = task * kTokensPerTask;
        for (Index token = first; token < std::min(first + kTokensPerTask, tokens); token++) work(token);
    });
}

class Linear {
public:
    Linear(const Kernels& kernels, ThreadPool& pool)
        : kernels_(kernels), pool_(pool), panels_(pool.threads()), widened_(pool.threads()) {}

    // (tokens, columns), with rows `stride` apart -> (tokens, rows)
    // If `tiles` are named, only their rows are written.
    void apply(const Matrix& m, const float* inputs, Index stride, Index tokens, float* out,
               std::span<const Index> tiles = {}) {
        if (m.rounds_inputs()) round(m, inputs, stride, tokens, [](Index) {});
        multiply(m, inputs, stride, tokens, out, tiles);
        if (m.rank) add_adapter(m, inputs, stride, tokens, out);
    }

    // `apply`, where prepare(token) writes that token's input, which is then rounded while it is at hand.
    template <typename Prepare>
    void apply_after(const Prepare& prepare, const Matrix& m, const float* inputs, Index stride, Index tokens,
                     float* out) {
        if (m.rounds_inputs()) round(m, inputs, stride, tokens, prepare);
        else for_each_token(pool_, tokens, stride, prepare);
        multiply(m, inputs, stride, tokens, out, {});
        if (m.rank) add_adapter(m, inputs, stride, tokens, out);
    }

private:
    struct Range {
        Index first, last;
        Index size() const { return last - first; }
    };

    template <typename Prepare>
    void round(const Matrix& m, const float* inputs, Index stride, Index tokens, const Prepare& prepare) {
        if (m.shorts) {
            const Index width = round_up(m.columns, kTile);
            std::int16_t* shorts = shorts_.room(tokens * width);
            float* scales = scales_.room(tokens);
            return for_each_token(pool_, tokens, stride, [&](Index token) {
                prepare(token);
                scales[token] =
                    kernels_.round_to_shorts(inputs + token * stride, m.columns, shorts + token * width);
            });
        }
        InputGroup* groups = groups_.room(tokens * m.groups());
        float* shifts = shifts_.room(tokens);
        // The weights that streamed by since the last token have pushed these out of the CPU's cache.
        for (const float* vector : {m.transform.center, m.transform.column_scales, m.transform.mean_row}) {
            for (Index i = 0; i < m.columns; i += kTile) __builtin_prefetch(vector + i, 0, 2);
        }
        for_each_token(pool_, tokens, stride, [&](Index token) {
            prepare(token);
            shifts[token] =
                kernels_.round_input(m.transform, inputs + token * stride, groups + token * m.groups());
        });
    }

    void multiply(const Matrix& m, const float* inputs, Index stride, Index tokens, float* out,
                  std::span<const Index> tiles) {
        if (!m.halves.empty()) {
            for (auto& buffer : widened_) buffer.room(4 * kTile * m.columns);
            return share(m, tiles, tokens, 4, [&](Range some, Range part, Index thread) {
                for (const HalfRows& stored : m.halves) {
                    const Index row = std::max(part.first * kTile, stored.first);
                    const Index rows = std::min(part.last * kTile, stored.last) - row;
                    if (rows <= 0) continue;
                    const Output output{out + some.first * m.rows + row, m.rows,
                                        m.bias ? m.bias + row : nullptr};
                    kernels_.multiply_halves(
                        {stored.data + (row - stored.first) * m.columns, stored.is_bfloat16, rows, m.columns,
                         inputs + some.first * stride, stride, some.size(), output},
                        widened_[thread].data());
                }
            });
        }
        if (m.floats) {
            return share(m, tiles, tokens, 4, [&](Range some, Range part, Index) {
                const Output output{out + some.first * m.rows, m.rows, m.bias};
                kernels_.multiply_floats({m.floats, m.columns * kTile, m.rows, m.columns,
                                          inputs + some.first * stride, stride, some.size(), output},
                                         part.first, part.last);
            });
        }
        if (m.shorts) {
            const Index width = round_up(m.columns, kTile), tile_stride = m.pairs() * 2 * kTile;
            return share(m, tiles, tokens, 4, [&](Range some, Range part, Index) {
                const Index row = part.first * kTile, rows = std::min(part.last * kTile, m.rows) - row;
                const std::int16_t* matrix = m.shorts + part.first * tile_stride;
                const Output output{out + some.first * m.rows + row, m.rows, m.bias ? m.bias + row : nullptr};
                kernels_.multiply_shorts({matrix, m.row_scales + row, tile_stride, rows, m.pairs(),
                                          &shorts_[some.first * width], &scales_[some.first], width,
                                          some.size(), output, matrix + part.size() * tile_stride});
            });
        }
        for (auto& panel : panels_) panel.room(kPanelTiles * m.groups());
        share(m, tiles, tokens, kPanelTiles, [&](Range some, Range part, Index thread) {
            const Output output{out + some.first * m.rows, m.rows, m.bias, &shifts_[some.first]};
            kernels_.multiply_integers({m.codes, m.scales, m.transform.bits, m.rows, m.groups(),
                                        &groups_[some.first * m.groups()], some.size(), output, m.midpoints,
                                        m.scale_roots},
                                       part.first, part.last, panels_[thread].data());
        });
    }

    // The adapter is so small that the threads share only the tokens, and wait for each other once.
    void add_adapter(const Matrix& m, const float* inputs, Index stride, Index tokens, float* out) {
        constexpr Index kTokens = 8;
        const Index size = kTokens * (m.rank + m.rows);
        float* const scratch = adapted_.room(pool_.threads() * size);
        const Index work = tokens * kTile * (m.rows + m.columns);
        pool_.run(ceil_div(tokens, kTokens), work, [&](Index task, Index thread) {
            const Index first = task * kTokens, count = std::min(kTokens, tokens - first);
            const float* const x = inputs + first * stride;
            float *const low = scratch + thread * size, *const change = low + kTokens * m.rank;
            const Output to_low{low, m.rank, nullptr}, to_change{change, m.rows, nullptr};
            kernels_.multiply_floats(
                {m.adapter_a, m.columns * kTile, m.rank, m.columns, x, stride, count, to_low}, 0,
                ceil_div(m.rank, kTile));
            kernels_.multiply_floats(
                {m.adapter_b, m.rank * kTile, m.rows, m.rank, low, m.rank, count, to_change}, 0, m.tiles());
            for (Index i = 0; i < count * m.rows; i++) out[first * m.rows + i] += change[i];
        });
    }

    // Calls work(some tokens, some tiles, thread) until all are covered. Threads split the tokens first,
    // as `for_each_token` does, so that a token's numbers stay in the cache of one core.
    template <typename Work>
    void share(const Matrix& m, std::span<const Index> tiles, Index tokens, Index tiles_per_task,
               const Work& work) {
        constexpr Index kFewestTokens = 64;  // that are worth reading the weights again for
        if (tokens == 0) return;
        if (const Index count = std::ssize(tiles)) {
            return pool_.run(count, tokens * count * kTile * m.columns, [&](Index task, Index thread) {
                work({0, tokens}, {tiles[task], tiles[task] + 1}, thread);
            });
        }
        const Index blocks = std::clamp<Index>(tokens / kFewestTokens, 1, pool_.threads());
        const Index parts = ceil_div(m.tiles(), tiles_per_task);
        pool_.run(blocks * parts, tokens * m.rows * m.columns, [&](Index task, Index thread) {
            const Index block = task / parts, first = task % parts * tiles_per_task;
            work({tokens * block / blocks, tokens * (block + 1) / blocks},
                 {first, std::min(first + tiles_per_task, m.tiles())}, thread);
        });
    }

    const Kernels& kernels_;
    ThreadPool& pool_;
    Buffer<float> adapted_;
    Buffer<InputGroup> groups_;
    Buffer<std::int16_t> shorts_;
    Buffer<float> shifts_, scales_;
    std::vector<Buffer<UnpackedGroup>> panels_;  // one for each thread
    std::vector<Buffer<float>> widened_;         // likewise
};

}  // namespace gptcli

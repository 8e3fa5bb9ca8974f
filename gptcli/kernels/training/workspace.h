// The memory, threads and batch that the layers of one copy of the model share.
//
// The layers are written for a pool of threads. A small model has a copy for each thread, whose pool is
// that thread alone. A large one has one copy, and the whole pool shares each operation.
#pragma once

#include <array>
#include <numeric>

#include "weights.h"

namespace gptcli::training {

// Sequences of any lengths, end to end with no padding. Each attends only to itself.
//
// A sequence may be a prefix tree of several texts, in depth-first order. A row at position p then follows
// the nearest earlier row at p - 1, its parent, and attends only to its ancestors.
struct Batch {
    std::vector<Index> tokens, positions;  // one for each row
    std::vector<Index> gaps;               // from each row up to its parent, or 0 if it has none
    std::vector<Index> starts = {0};       // each sequence's first row, and then the number of rows
    // In a tree, for each row: the rows that lie between the start of its branch and that row's parent.
    std::vector<Range> skipped;
    // A row for each position: sinusoids, or rotary cosines and sines. Layers with a window use the second.
    std::array<Matrix, 2> position_tables;
    float dropout;
    std::uint64_t seed;
    bool adapter_dropout;  // whether the adapters apply theirs

    Index sequences() const { return std::ssize(starts) - 1; }
};

// The whole sequences that go through the model together.
struct Pass {
    const Batch* batch;
    Range sequences;

    // The pass's rows within the batch.
    Range rows() const {
        return {batch->starts[sequences.first],
                batch->starts[sequences.end()] - batch->starts[sequences.first]};
    }
    // A sequence's rows within the pass.
    Range rows_of(Index sequence) const {
        const Index* start = &batch->starts[sequences.first + sequence];
        return {start[0] - rows().first, start[1] - start[0]};
    }
    const Index* tokens() const { return &batch->tokens[rows().first]; }
    const Index* positions() const { return &batch->positions[rows().first]; }
    const Index* gaps() const { return &batch->gaps[rows().first]; }
    Dropout dropout(Index site, float rate) const { return {rate, batch->seed + site, rows().first}; }
    Dropout dropout(Index site) const { return dropout(site, batch->dropout); }
};

struct WorkspaceSizes {
    Index max_rows = 0, max_time = 0, threads = 0;  // of a pass, of a sequence, and in the pool
    Index max_branches = 0;                         // of a prefix tree
    bool keeps_attention = false;                   // or else the backward pass recomputes the probabilities
    Index checkpointing = 0;  // if n > 0, keep only the input of every nth block (Chen et al., 2016)
};

class Workspace {
public:
    static constexpr Index kQueriesAtOnce = 256;

    Workspace(const Architecture& arch, Weights& weights, WorkspaceSizes sizes)
        : ops(weights.ops), arch(arch), weights(weights), sizes(sizes) {
        for (Index i = 0; i < 2 * sizes.threads; ++i)
            score_tiles.push_back(memory.matrix(smaller(kQueriesAtOnce, sizes.max_time), sizes.max_time));
    }

    Matrix per_token(Index columns) { return memory.matrix(sizes.max_rows, columns); }

    // Room for what a layer keeps for its backward pass. With checkpointing, all blocks share it.
    Matrix kept(std::string name, Index rows, Index columns, Index stride) {
        if (sizes.checkpointing && name.starts_with("blocks.")) name.erase(0, name.find('.', 7));
        Matrix& matrix = kept_by_name[{name, columns}];
        if (!matrix.data) matrix = {memory.floats(rows * stride), rows, columns, stride};
        return matrix;
    }
    Matrix kept(const std::string& name, Index columns) {
        return kept(name, sizes.max_rows, columns, padded_stride(columns));
    }

    // Room that all mixers share. Matrices with different numbers do not overlap.
    Matrix scratch(Index number, Index columns) { return kept("scratch " + std::to_string(number), columns); }

    Matrix gradient(const Parameter& p) const {
        return {gradients + p.offset, p.values.rows, p.values.columns, p.values.columns};
    }

    // Calls work(rows) for a few rows at a time, which stay in the cache from one operation to the next.
    template <class Work>
    void by_rows(Index rows, const Work& work) const {
        in_pieces(rows, 16, work);
    }

    // Calls work(columns), for sums over the rows, whose order then does not depend on the threads.
    template <class Work>
    void by_columns(Index columns, const Work& work) const {
        in_pieces(columns, share_of(columns), work);
    }

    Index share_of(Index columns) const { return round_up(ceil_div(columns, pool->threads()), kLineFloats); }

    template <class Work>
    void in_pieces(Index total, Index size, const Work& work) const {
        pool->run(ceil_div(total, size),
                  [&](Index i, Index) { work(Range{i * size, smaller(size, total - i * size)}); });
    }

    // c = a b, or c += a b
    void multiply(Matrix c, Matrix a, Packed b, bool add = false) const {
        in_blocks(c, 144, [&](Range rows, Range columns) {
            ops.multiply_packed(c[rows].band(columns), a[rows], b.band(columns.first, columns.count),
                                {.add = add});
        });
    }

    // c = a b + (a down) up
    void multiply(Matrix c, Matrix a, Packed b, LowRank low_rank) const {
        in_blocks(c, 144, [&](Range rows, Range columns) {
            ops.multiply_adapted(c[rows].band(columns), a[rows], b.band(columns.first, columns.count),
                                 low_rank.part(rows, columns));
        });
    }

    // A copy of a layer's input, for `add_gradient`. It lasts until the next.
    Packed pack_input(Matrix x) const {
        const Packed packed = {packed_input, x.rows, x.columns, weights.format};
        constexpr Index kColumns = 256;
        const Index group = group_of(packed.format), across = ceil_div(x.columns, kColumns);
        pool->run(ceil_div(x.rows, group) * across, [&](Index i, Index) {
            const Index top = i / across * group, left = i % across * kColumns;
            const Index height = smaller(group, x.rows - top), width = smaller(kColumns, x.columns - left);
            ops.pack(packed, top, left, x.part(top, left, height, width), false);
        });
        return packed;
    }

    // For y = x Wᵀ, the gradient of W is d_yᵀ x.
    void add_gradient(const Parameter& weight, Packed x, Matrix d_y) const {
        in_blocks(gradient(weight), 576, [&](Range rows, Range columns) {
            ops.multiply_packed(gradient(weight)[rows].band(columns), d_y.band(rows),
                                x.band(columns.first, columns.count), {.transpose_a = true, .add = true});
        });
    }

    void add_gradient(const Parameter& weight, Matrix x, Matrix d_y) const {
        if (!weight.is_trained()) return;
        const bool is_worth_packing = x.rows * x.columns > kFloatsInCache && d_y.columns >= 64;
        if (is_worth_packing && x.columns <= arch.widest_input())
            return add_gradient(weight, pack_input(x), d_y);
        in_blocks(gradient(weight), 576, [&](Range rows, Range columns) {
            ops.multiply(gradient(weight)[rows].band(columns), d_y.band(rows), x.band(columns),
                         {.format = weights.format, .transpose_a = true, .add = true});
        });
    }

    void add_bias_gradient(const Parameter* bias, Matrix d_y) const {
        if (!bias || !bias->is_trained()) return;
        by_columns(d_y.columns, [&](Range columns) {
            ops.add(gradient(*bias).band(columns).repeated(d_y.rows), d_y.band(columns));
        });
    }

    const Operations& ops;
    const Architecture& arch;
    Weights& weights;
    const WorkspaceSizes sizes;
    Memory memory;

    // Set before each use.
    ThreadPool* pool = nullptr;
    float* gradients = nullptr;

    // Scratch, which no layer expects to find as it left it.
    const Matrix input = per_token(arch.width), branch = per_token(arch.width),
                 hidden = per_token(arch.mlp_width);
    const Matrix d_qkv = per_token(arch.qkv_width()),
                 d_shared_heads = per_token(2 * (arch.heads - arch.kv_heads) * arch.head_dim);
    const Matrix dropped = per_token(arch.widest_input());
    std::vector<Matrix> score_tiles;  // two for each thread

private:
    static constexpr Index kFloatsInCache = 1 << 16;

    float* const packed_input = memory.floats(sizes.max_rows * round_up(arch.widest_input(), kLineFloats));

    // Cuts a product's result into a multiple of the threads' number of blocks. It cuts between rows while
    // enough of them are left to repay reading the weights, since a thread then keeps to its own tokens.
    template <class Work>
    void in_blocks(Matrix c, Index tallest, const Work& work) const {
        const Index threads = pool->threads();
        if (threads == 1) return work(Range{0, c.rows}, Range{0, c.columns});
        Index down = ceil_div(c.rows, tallest);
        if (c.rows >= 64 * threads) down = round_up(down, threads);
        const Index width = round_up(ceil_div(c.columns, threads / std::gcd(down, threads)), kWidestPanel);
        const Index across = ceil_div(c.columns, width);
        const Index height = round_up(ceil_div(c.rows, std::max(down, threads / across)), 8);
        pool->run(ceil_div(c.rows, height) * across, [&](Index i, Index) {
            const Index top = i / across * height, left = i % across * width;
            work(Range{top, smaller(height, c.rows - top)}, Range{left, smaller(width, c.columns - left)});
        });
    }

    std::map<std::pair<std::string, Index>, Matrix> kept_by_name;
};

}  // namespace gptcli::training

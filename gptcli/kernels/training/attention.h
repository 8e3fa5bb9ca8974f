// Causal attention, forward and backward.
//
// A task is one head of one sequence. It takes a tile of queries at a time, against the keys that they
// can see, so memory grows with the length of a sequence and not with its square.
#pragma once

#include <cmath>
#include <optional>

#include "linear.h"
#include "norm.h"

namespace gptcli::training {

class Attention {
public:
    Attention(Workspace& work, const std::string& name, Index layer)
        : work(work),
          ops(work.ops),
          arch(work.arch),
          window(arch.windows[layer]),
          format(unscaled(work.weights.format_of(name + ".qkv.weight"))),
          qkv(work.kept(name + ".qkv", arch.qkv_width())),
          mixed(work.kept(name + ".mixed", arch.heads * arch.head_dim)),
          project(work, name + ".qkv", arch.width, qkv.columns, arch.qkv_bias),
          out(work, name + ".out", mixed.columns, arch.width, arch.bias) {
        const Layout& layout = work.layout;
        if (layout.keeps_attention)
            kept = work.kept(name + ".probabilities", layout.max_rows * arch.heads, layout.max_time,
                             padded_stride(layout.max_time));
        if (!arch.qk_norm) return;
        q_norm.emplace(work, name + ".q_norm", arch.head_dim, arch.heads, false);
        k_norm.emplace(work, name + ".k_norm", arch.head_dim, arch.kv_heads, false);
    }

    void forward(Matrix y, Matrix x, const Pass& pass) {
        const Matrix all = qkv.top(x.rows);
        project.forward(all, x, pass);
        work.by_rows(x.rows, [&](Range rows) {
            if (q_norm) q_norm->forward(queries(all), queries(all), rows);
            if (k_norm) k_norm->forward(keys(all), keys(all), rows);
            rotate(all, rows, pass, 1);
        });
        for_each_tile(pass, [&](const Tile& tile) {
            const Matrix v = head_of(qkv, tile).v, p = find_probabilities(tile);
            ops.multiply(head(mixed[tile.queries], tile.head), p, v, tile.product(Triangle::lower_a));
        });
        out.forward(y, mixed.top(x.rows), pass);
    }

    // Replaces x with its gradient.
    void backward(Matrix x, Matrix d_y, const Pass& pass) {
        const Matrix d_all = work.d_qkv.top(x.rows);
        out.backward(mixed.top(x.rows), d_y, pass);
        for_each_tile(pass, [&](const Tile& tile) { backward(tile); });
        work.by_rows(x.rows, [&](Range rows) {
            for (Index h = 0; h < arch.heads; ++h) {
                if (h % group() == 0) continue;
                const auto total = key_gradients(h - h % group(), rows), own = key_gradients(h, rows);
                for (int i : {0, 1}) ops.add(total[i], own[i]);
            }
            rotate(d_all, rows, pass, -1);
        });
        if (q_norm) q_norm->backward(queries(d_all));
        if (k_norm) k_norm->backward(keys(d_all));
        project.backward(x, d_all, pass);
    }

private:
    struct Tile {
        Range sequence, queries, keys;  // rows of the pass
        Index head, thread;
        Format format;

        Product product(Triangle triangle) const {
            return {.format = format,
                    .transpose_b = triangle == Triangle::lower_result,
                    .triangle = triangle,
                    .diagonal = keys.count - queries.count};
        }
        Matrix within(Matrix room, Index row = 0) const {
            return room.part(row, 0, queries.count, keys.count);
        }
    };

    struct Head {
        Matrix q, k, v;
    };

    template <class Work>
    void for_each_tile(const Pass& pass, const Work& visit) const {
        work.pool->run(pass.sequences.count * arch.heads, [&](Index task, Index thread) {
            const Range sequence = pass.rows_of(task / arch.heads);
            const Index size = even_piece(sequence.count, Workspace::kQueriesAtOnce);
            for (Index first = sequence.first; first < sequence.end(); first += size) {
                const Index end = smaller(first + size, sequence.end());
                const Index oldest = window ? std::max(sequence.first, first + 1 - window) : sequence.first;
                const Range queries = {first, end - first}, keys = {oldest, end - oldest};
                visit(Tile{sequence, queries, keys, task % arch.heads, thread, format});
            }
        });
    }

    Matrix place_of_probabilities(const Tile& tile) const {
        if (!kept) return tile.within(work.score_tiles[2 * tile.thread]);
        const Range sequence = tile.sequence;
        return tile.within(
            *kept, sequence.first * (arch.heads - 1) + tile.head * sequence.count + tile.queries.first);
    }

    Matrix find_probabilities(const Tile& tile) const {
        const auto [q, k, v] = head_of(qkv, tile);
        const Matrix p = place_of_probabilities(tile);
        ops.multiply(p, q, k, tile.product(Triangle::lower_result));
        ops.causal_softmax(p, scale(), window ? window : p.columns);
        return p;
    }

    // By now `mixed` holds its gradient.
    void backward(const Tile& tile) const {
        const auto [q, k, v] = head_of(qkv, tile);
        const auto [d_k, d_v] = key_gradients(tile.head, tile.keys);
        const Matrix p = kept ? place_of_probabilities(tile) : find_probabilities(tile);
        const Matrix d_p = tile.within(work.score_tiles[2 * tile.thread + 1]);
        const Matrix d_mixed = head(mixed[tile.queries], tile.head);

        Product per_key = tile.product(Triangle::lower_a);
        per_key.transpose_a = true;
        per_key.add = tile.queries.first > tile.sequence.first;  // to what the tiles before found
        if (per_key.add)
            for (const Matrix fresh : key_gradients(tile.head, tile.queries)) ops.clear(fresh);

        ops.multiply(d_v, p, d_mixed, per_key);
        ops.multiply(d_p, d_mixed, v, tile.product(Triangle::lower_result));
        ops.causal_softmax_backward(d_p, p, scale());
        ops.multiply(head_of(work.d_qkv, tile).q, d_p, k, tile.product(Triangle::lower_a));
        ops.multiply(d_k, d_p, q, per_key);
    }

    // Where a query head puts the gradients of its keys and values. Heads that share these may run at the
    // same time, so all but the first have a place of their own, and are added to it afterwards.
    std::array<Matrix, 2> key_gradients(Index h, Range rows) const {
        const Index k = arch.heads + h / group(), spare = 2 * (h - h / group() - 1);
        if (h % group() == 0) return {head(work.d_qkv[rows], k), head(work.d_qkv[rows], k + arch.kv_heads)};
        return {head(work.d_shared_heads[rows], spare), head(work.d_shared_heads[rows], spare + 1)};
    }

    float scale() const { return 1 / std::sqrt(float(arch.head_dim)); }
    Index group() const { return arch.heads / arch.kv_heads; }
    Matrix queries(Matrix all) const { return all.band(0, mixed.columns); }
    Matrix keys(Matrix all) const { return all.band(mixed.columns, arch.kv_heads * arch.head_dim); }
    Matrix head(Matrix m, Index h) const { return m.band(h * arch.head_dim, arch.head_dim); }

    Head head_of(Matrix all, const Tile& tile) const {
        const Index k = arch.heads + tile.head / group(), v = k + arch.kv_heads;
        return {head(all[tile.queries], tile.head), head(all[tile.keys], k), head(all[tile.keys], v)};
    }

    void rotate(Matrix all, Range rows, const Pass& pass, float direction) const {
        if (arch.positions != Positions::rope) return;
        const Matrix turned = all[rows].band(0, (arch.heads + arch.kv_heads) * arch.head_dim);
        ops.rotate(turned, pass.batch->position_tables[window > 0], pass.positions() + rows.first, direction);
    }

    Workspace& work;
    const Operations& ops;
    const Architecture& arch;
    const Index window;
    const Format format;
    const Matrix qkv, mixed;
    std::optional<Matrix> kept;  // the probabilities
    Linear project, out;
    std::optional<Norm> q_norm, k_norm;
};

}  // namespace gptcli::training

// Causal attention, forward and backward.
//
// A task is one head of one sequence. It takes a tile of queries at a time, against the keys that they
// can see, so memory grows with the length of a sequence and not with its square.
#pragma once

#include "linear.h"
#include "norm.h"

namespace gptcli::training {

class Attention {
public:
    Attention(Workspace& work, const std::string& name, Index layer)
        : work(work),
          ops(work.ops),
          arch(work.arch),
          window(arch.window(layer)),
          slides(arch.slides(layer)),
          format(unscaled(work.weights.format_of(name + ".qkv.weight"))),
          far_format(work.weights.attends_far_in_bf16 && !work.weights.in_fp32.contains(name + ".qkv.weight")
                         ? Format::bf16
                         : format),
          qkv(work.kept(name + ".qkv", arch.qkv_width())),
          attended(work.kept(name + ".attended", arch.query_width())),
          project(work, name + ".qkv", arch.width, qkv.columns, arch.qkv_bias),
          out(work, name + ".out", attended.columns, arch.width, arch.bias) {
        const WorkspaceSizes& sizes = work.sizes;
        if (sizes.keeps_attention)
            kept_probabilities = work.kept(name + ".probabilities", sizes.max_rows * arch.heads,
                                           sizes.max_time, padded_stride(sizes.max_time));
        if (arch.attention_gate) gated = work.scratch(0, attended.columns);
        if (!arch.qk_norm) return;
        q_norm.emplace(work, name + ".q_norm", arch.head_dim, arch.heads, false, arch.query_stride());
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
        for_each_tile(pass, [&](const QueryTile& tile) {
            const Matrix v = head_of(qkv, tile).v, p = compute_probabilities(tile);
            ops.multiply(head(attended[tile.queries], tile.head), p, v, tile.product(Triangle::lower_a));
        });
        out.forward(y, apply_gates(x.rows), pass);
    }

    // Replaces x with its gradient.
    void backward(Matrix x, Matrix d_y, const Pass& pass) {
        const Matrix d_all = work.d_qkv.top(x.rows);
        out.backward(apply_gates(x.rows), d_y, pass);
        for_each_gate(x.rows, [&](Range rows, Index h) {
            const Matrix d_gates = gates(d_all[rows], h);
            ops.copy(d_gates, gates(qkv[rows], h));
            ops.gate_backward(head(attended[rows], h), d_gates, head(gated[rows], h), Gate::sigmoid);
        });
        for_each_tile(pass, [&](const QueryTile& tile) { backward(tile); });
        work.by_rows(x.rows, [&](Range rows) {
            for (Index h = 0; h < arch.heads; ++h) {
                if (h % sharing == 0) continue;
                const auto total = key_gradients(h - h % sharing, rows), own = key_gradients(h, rows);
                for (int i : {0, 1}) ops.add(total[i], own[i]);
            }
            rotate(d_all, rows, pass, -1);
        });
        if (q_norm) q_norm->backward(queries(d_all));
        if (k_norm) k_norm->backward(keys(d_all));
        project.backward(x, d_all, pass);
    }

private:
    static constexpr Index kNearKeys = 320;  // up to here, rounding costs about what its products gain

    struct QueryTile {
        Range sequence, queries, keys;  // rows of the pass
        Index head, thread;
        Format format;
        const Range* skipped;  // of each row of a prefix tree, or null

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

    struct HeadInputs {
        Matrix q, k, v;
    };

    template <class Work>
    void for_each_tile(const Pass& pass, const Work& visit) const {
        const Range* const skipped = pass.batch->skipped.empty() ? nullptr : pass.batch->skipped.data();
        work.pool->run(pass.sequences.count * arch.heads, [&](Index task, Index thread) {
            const Range sequence = pass.rows_of(task / arch.heads);
            const Index size = even_piece(sequence.count, Workspace::kQueriesAtOnce);
            for (Index first = sequence.first; first < sequence.end(); first += size) {
                const Index end = smaller(first + size, sequence.end());
                const Index oldest = std::max(sequence.first, first + 1 - window);
                const Range queries = {first, end - first}, keys = {oldest, end - oldest};
                const Format own = keys.count > kNearKeys ? far_format : format;
                visit(QueryTile{sequence, queries, keys, task % arch.heads, thread, own, skipped});
            }
        });
    }

    template <class Work>
    void for_each_gate(Index count, const Work& visit) const {
        if (!arch.attention_gate) return;
        work.by_rows(count, [&](Range rows) {
            for (Index h = 0; h < arch.heads; ++h) visit(rows, h);
        });
    }

    // The input of `out`.
    Matrix apply_gates(Index count) const {
        for_each_gate(count, [&](Range rows, Index h) {
            ops.gate(head(gated[rows], h), head(attended[rows], h), gates(qkv[rows], h), Gate::sigmoid);
        });
        return gated.top(count);
    }

    Matrix probabilities_buffer(const QueryTile& tile) const {
        if (!kept_probabilities) return tile.within(work.score_tiles[2 * tile.thread]);
        const Range sequence = tile.sequence;
        return tile.within(*kept_probabilities, sequence.first * (arch.heads - 1) +
                                                    tile.head * sequence.count + tile.queries.first);
    }

    Matrix compute_probabilities(const QueryTile& tile) const {
        const auto [q, k, v] = head_of(qkv, tile);
        const Matrix p = probabilities_buffer(tile);
        ops.multiply(p, q, k, tile.product(Triangle::lower_result));
        if (tile.skipped) hide_other_branches(p, tile);
        ops.causal_softmax(p, arch.attention_scale(), window);
        return p;
    }

    // A tree is its batch's only sequence, and no window cuts it, so a key's column is its row.
    static void hide_other_branches(Matrix scores, const QueryTile& tile) {
        for (Index i = 0; i < scores.rows; ++i) {
            for (Index row = tile.queries.first + i; row >= 0; row = tile.skipped[row].first - 1)
                std::fill_n(scores[i] + tile.skipped[row].first, tile.skipped[row].count, -__builtin_inff());
        }
    }

    // The backward pass of one tile. By now `attended` holds its gradient.
    void backward(const QueryTile& tile) const {
        const auto [q, k, v] = head_of(qkv, tile);
        const auto [d_k, d_v] = key_gradients(tile.head, tile.keys);
        const Matrix p = kept_probabilities ? probabilities_buffer(tile) : compute_probabilities(tile);
        const Matrix d_p = tile.within(work.score_tiles[2 * tile.thread + 1]);
        const Matrix d_attended = head(attended[tile.queries], tile.head);

        Product per_key = tile.product(Triangle::lower_a);
        per_key.transpose_a = true;
        per_key.add = tile.queries.first > tile.sequence.first;  // to what the tiles before found
        if (per_key.add)
            for (const Matrix fresh : key_gradients(tile.head, tile.queries)) ops.clear(fresh);

        ops.multiply(d_v, p, d_attended, per_key);
        ops.multiply(d_p, d_attended, v, tile.product(Triangle::lower_result));
        ops.causal_softmax_backward(d_p, p, arch.attention_scale());
        ops.multiply(head_of(work.d_qkv, tile).q, d_p, k, tile.product(Triangle::lower_a));
        ops.multiply(d_k, d_p, q, per_key);
    }

    // The buffers for a query head's gradients of its keys and values. Heads that share these may run at the
    // same time, so all but the first have a place of their own, and are added to it afterwards.
    std::array<Matrix, 2> key_gradients(Index h, Range rows) const {
        const Index k = first_key + h / sharing, spare = 2 * (h - h / sharing - 1);
        if (h % sharing == 0) return {head(work.d_qkv[rows], k), head(work.d_qkv[rows], k + arch.kv_heads)};
        return {head(work.d_shared_heads[rows], spare), head(work.d_shared_heads[rows], spare + 1)};
    }

    Matrix queries(Matrix all) const { return all.band(0, arch.first_key()); }
    Matrix keys(Matrix all) const { return all.band(arch.first_key(), arch.kv_heads * arch.head_dim); }
    Matrix gates(Matrix all, Index h) const { return head(all, 2 * h + 1); }
    Matrix head(Matrix m, Index h) const { return m.band(h * arch.head_dim, arch.head_dim); }

    HeadInputs head_of(Matrix all, const QueryTile& tile) const {
        const Index k = first_key + tile.head / sharing, v = k + arch.kv_heads;
        const Matrix q = head(all[tile.queries], per_query * tile.head);
        return {q, head(all[tile.keys], k), head(all[tile.keys], v)};
    }

    void rotate(Matrix all, Range rows, const Pass& pass, float direction) const {
        if (arch.positions != Positions::rope) return;
        for (Index h = 0; h < first_key + arch.kv_heads; h += h < first_key ? per_query : 1)
            ops.rotate(head(all[rows], h).band(0, arch.rotary_width()), pass.batch->position_tables[slides],
                       pass.positions() + rows.first, direction);
    }

    Workspace& work;
    const Operations& ops;
    const Architecture& arch;
    const Index window, sharing = arch.queries_per_key();
    // Counted in heads, a row of `qkv` has each query with any gate after it, then the keys and the values.
    const Index per_query = 1 + arch.attention_gate, first_key = per_query * arch.heads;
    const bool slides;
    const Format format, far_format;
    const Matrix qkv, attended;
    Matrix gated = attended;
    std::optional<Matrix> kept_probabilities;
    Linear project, out;
    std::optional<Norm> q_norm, k_norm;
};

}  // namespace gptcli::training

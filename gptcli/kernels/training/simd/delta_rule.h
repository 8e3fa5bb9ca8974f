// The gated delta rule (Yang et al., 2024), forward and backward, for one head of one sequence.
//
// Each token fades the state S, reads it with its key, writes u = strength (v - what it read) under that key,
// and reads it again with its query. Within a chunk of tokens, a read is one of the state before the chunk
// plus a weighted sum of the chunk's earlier u, so nearly all the work is in matrix products.
// Those stay in fp32 in every precision, as they are too small to gain much from rounding.
#pragma once

#include "matmul.h"
#include "rowwise.h"

namespace gptcli::training {
namespace {

// to = factor from
GPTCLI_INLINE void copy_scaled(Matrix to, Matrix from, float factor) {
    for (Index i = 0; i < to.rows; ++i)
        for (Index j = 0; j < to.columns; j += kLanes)
            store(to[i] + j, factor * load(from[i] + j), to.columns - j);
}

GPTCLI_INLINE void scale_rows(Matrix to, Matrix from, const float* factors) {
    for (Index i = 0; i < to.rows; ++i) copy_scaled(to.row(i), from.row(i), factors[i]);
}

// Some tokens in a row. A matrix of `readers` has a row for each of their keys, and then for each query.
class DeltaChunk {
public:
    DeltaChunk(const DeltaRule& rule, Range tokens) : rule(rule), tokens(tokens) {
        load_readers(0, rule.inputs.k);
        find_fading();
    }

    void forward(Matrix outputs, Matrix after, Matrix state) {
        const Matrix found = take(2 * n, written.columns), errors = rule.errors[tokens];
        find_weights();
        multiply(found, readers, state, {});
        scale_rows(found, found, since_start);
        for (Index i = 0; i < n; ++i) {
            if (i > 0) multiply(found.row(i), weights.part(i, 0, 1, i), written.top(i), {.add = true});
            mix(errors.row(i), 1, rule.inputs.v[tokens].row(i), -1, found.row(i));
            find_written({i, 1});
        }
        multiply(found[queries], weights[queries], written, {.add = true});
        copy(outputs[tokens], found[queries]);
        advance(after, state);
    }

    // Finds the state after the chunk from the errors that `forward` kept.
    void replay(Matrix after, Matrix before) {
        find_written({0, n});
        advance(after, before);
    }

    // `state` is the one before the chunk. `d_state` comes as the gradient of the one after, and goes back.
    void backward(const DeltaInputs& d, Matrix d_outputs, Matrix state, Matrix d_state) {
        const Matrix d_found = take(2 * n, written.columns), d_weights = take(2 * n, n);
        const Matrix d_readers = take(2 * n, keys.columns), d_writers = take(n, keys.columns);
        const Product across = {.transpose_b = true}, back = {.transpose_a = true, .add = true};
        find_weights();
        find_written({0, n});
        copy(d_found[queries], d_outputs[tokens]);
        substitute_backward(d, d_found, d_state);

        multiply(d_weights, d_found, written, across);
        scale_rows(d_found, d_found, since_start);
        multiply(d_readers, d_found, state, across);
        scale_rows(written, written, until_end);
        multiply(d_writers, written, d_state, across);
        scale(d_state, since_start[n - 1]);
        decay_backward(d.decay[tokens], d_weights, d_readers, d_writers, state, d_state);

        apply_fading(d_weights);
        multiply(d_readers, d_weights, keys, {.add = true});
        multiply(d_writers, d_weights, readers, back);
        multiply(d_state, readers, d_found, back);
        add(d_readers.top(n), d_writers);
        add_reader_gradients(0, d.k, d_readers);
        add_reader_gradients(n, d.q, d_readers);
    }

private:
    Matrix take(Index rows, Index columns) {
        taken += rows;
        return rule.room.part(taken - rows, 0, rows, columns);
    }

    // Keys and queries are scaled to unit length.
    void load_readers(Index first, Matrix all) {
        constexpr float kEpsilon = 1e-6f;
        const Matrix given = all[tokens];
        for (Index i = 0; i < n; ++i)
            shrink[first + i] = 1 / __builtin_sqrtf(dot(given[i], given[i], given.columns) + kEpsilon);
        scale_rows(readers[Range{first, n}], given, shrink + first);
    }

    void add_reader_gradients(Index first, Matrix sums, Matrix d_readers) const {
        for (Index i = first; i < first + n; ++i) {
            const float along = dot(d_readers[i], readers[i], readers.columns);
            mix(d_readers.row(i), shrink[i], d_readers.row(i), -shrink[i] * along, readers.row(i));
        }
        add(sums[tokens], d_readers[Range{first, n}]);
    }

    // Products of decays, which unlike their quotients cannot overflow. The queries' also hold their scale.
    void find_fading() {
        const float query_scale = 1 / __builtin_sqrtf(keys.columns);
        for (Index j = 0; j < n; ++j) until_end[j] = 0;
        for (Index i = 0; i < n; ++i) {
            const float decay = *rule.inputs.decay[tokens.first + i];
            since_start[i] = i > 0 ? decay * since_start[i - 1] : decay;
            since_start[n + i] = query_scale * since_start[i];
            for (Index j = 0; j < n; ++j) {
                fading[i][j] = decay * until_end[j];
                until_end[j] = int(j) == int(i) ? 1 : fading[i][j];
                fading[n + i][j] = query_scale * until_end[j];
            }
        }
    }

    void apply_fading(Matrix pairs) const {
        for (Index i = 0; i < 2 * n; ++i)
            for (Index j = 0; j < n; ++j) pairs[i][j] *= fading[i][j];
    }

    void find_weights() {
        load_readers(n, rule.inputs.q);
        multiply(weights, readers, keys, {.transpose_b = true});
        apply_fading(weights);
    }

    void find_written(Range some) const {
        for (Index i = some.first, t = tokens.first + i; i < some.end(); ++i, ++t)
            scale_rows(written.row(i), rule.errors.row(t), rule.inputs.strength[t]);
    }

    void advance(Matrix after, Matrix before) const {
        copy_scaled(after, before, since_start[n - 1]);
        scale_rows(written, written, until_end);
        multiply(after, keys, written, {.transpose_a = true, .add = true});
    }

    // Finds the gradients of the values, of the strengths and of what the keys read. Last token first, as
    // each u reaches the later ones through their keys.
    void substitute_backward(const DeltaInputs& d, Matrix d_found, Matrix d_state) const {
        const Matrix d_written = d_found.top(n);
        multiply(d_written, keys, d_state, {});
        scale_rows(d_written, d_written, until_end);
        multiply(d_written, weights[queries], d_found[queries], {.transpose_a = true, .add = true});
        for (Index i = n - 1, t = tokens.end() - 1; i >= 0; --i, --t) {
            const Range later = {i + 1, n - i - 1};
            if (later.count > 0)
                multiply(d_written.row(i), weights[later].band(i, 1), d_found[later],
                         {.transpose_a = true, .add = true});
            *d.strength[t] = dot(d_written[i], rule.errors[t], written.columns);
            scale_rows(d.v.row(t), d_written.row(i), rule.inputs.strength[t]);
            copy_scaled(d_found.row(i), d.v.row(t), -1);
        }
    }

    // A decay scales every path from a write before its token to a read from that token on, and the states
    // at both ends count as a write and a read. Sums over those paths have no large terms that must cancel.
    void decay_backward(Matrix d_logs, Matrix d_weights, Matrix d_readers, Matrix d_writers, Matrix state,
                        Matrix d_state) const {
        float from_start = 0, from_token[Chunk::kMostTokens];
        for (Index i = 0; i < state.rows; ++i) from_start += dot(state[i], d_state[i], state.columns);
        for (Index j = 0; j < n; ++j) from_token[j] = dot(keys[j], d_writers[j], keys.columns);
        for (Index i = n - 1; i >= 0; --i) {
            for (Index reader = i; reader < 2 * n; reader += n) {
                from_start += dot(readers[reader], d_readers[reader], keys.columns);
                add_products(from_token, d_weights.row(reader), weights.row(reader));
            }
            *d_logs[i] = from_start + sum(from_token, i);
        }
    }

    const DeltaRule& rule;
    const Range tokens;
    const Index n = tokens.count;
    const Range queries = {n, n};
    Index taken = 0;  // rows of the room
    const Matrix readers = take(2 * n, rule.inputs.k.columns), keys = readers.top(n);
    const Matrix written = take(n, rule.inputs.v.columns);  // u
    // For each reader and each token: what is left of that token's write, and its weight in the read.
    const Matrix fading = take(2 * n, n), weights = take(2 * n, n);
    float shrink[2 * Chunk::kMostTokens];       // 1 / a reader's length
    float since_start[2 * Chunk::kMostTokens];  // what is left for a reader of the state before the chunk
    float until_end[Chunk::kMostTokens];        // what is left of a token's write after the chunk
};

// The states lie in the room after what a chunk takes.
Matrix delta_state(const DeltaRule& rule, Index number) {
    const Index rows = rule.inputs.k.columns;
    return rule.room.part(Chunk::kScratchRows + number * rows, 0, rows, rule.inputs.v.columns);
}

void delta_rule(Matrix outputs, const DeltaRule& rule) {
    // Only the states at forks are needed again. The others share one place, which stays in the cache.
    const auto after = [&](Index i) {
        return delta_state(rule, i < 0 ? 0 : rule.chunks[i].fork ? rule.chunks[i].fork : 1);
    };
    clear(after(-1));
    for (Index i = 0; i < rule.chunk_count; ++i)
        DeltaChunk(rule, rule.chunks[i].tokens).forward(outputs, after(i), after(rule.chunks[i].parent));
}

void delta_rule_backward(const DeltaInputs& d, Matrix d_outputs, const DeltaRule& rule) {
    const auto after = [&](Index i) { return delta_state(rule, i + 1); };
    const Matrix d_state = after(rule.chunk_count);
    clear(after(-1)), clear(d_state);
    for (Index i = 0; i + 1 < rule.chunk_count; ++i) {
        const Chunk chunk = rule.chunks[i];
        DeltaChunk(rule, chunk.tokens).replay(after(i), after(chunk.parent));
        if (chunk.fork) clear(delta_state(rule, chunk.fork));
    }
    for (Index i = rule.chunk_count - 1; i >= 0; --i) {
        const Chunk chunk = rule.chunks[i];
        if (chunk.fork) add(d_state, delta_state(rule, chunk.fork));
        DeltaChunk(rule, chunk.tokens).backward(d, d_outputs, after(chunk.parent), d_state);
        if (chunk.parent == i - 1) continue;
        if (chunk.parent >= 0) add(delta_state(rule, rule.chunks[chunk.parent].fork), d_state);
        clear(d_state);
    }
}

}  // namespace
}  // namespace gptcli::training

// The forward pass of model/transformer.py, for every family and every type of weights.
#pragma once

#include <span>
#include <vector>

#include "../thread_pool.h"
#include "attention.h"
#include "cache.h"
#include "linear.h"
#include "recurrence.h"
#include "weights.h"

namespace gptcli {

// Enough tokens to be worth reading the weights for, and few enough to stay in the CPU's cache.
constexpr Index kTokensPerPass = 256;

// Tokens to append to one sequence of the cache. See engines/base.py.
// They take recurrent layers from the state `before` to the state `after`. The next feed may go on in the
// same slot, which saves a state in the middle of a text without a second pass.
struct Feed {
    Index slot, start;
    std::vector<Index> tokens;
    Index outputs;
    Index before = kNoState, after = kNoState;
};

// Only one caller at a time may use the models that share a pool.
// Arguments that do not fit throw std::invalid_argument and change nothing.
class Model {
public:
    Model(const Architecture& arch, const Tensors& tensors, const Kernels& kernels, ThreadPool& pool)
        : arch_(arch),
          weights_(arch, tensors),
          kernels_(kernels),
          pool_(pool),
          linear_(kernels, pool_),
          attention_(arch_, kernels, pool_),
          recurrence_(arch_, kernels, pool_),
          state_offsets_(state_offsets(arch)),
          is_recurrent_(arch.layers_with(Mixer::attention) < arch.layers) {}

    Cache new_cache(Index slots, Index capacity, Index states = 0) const {
        // Beside quantised weights, the rounding of an 8-bit cache is lost in the noise.
        return Cache(arch_, slots, capacity, states, weights_.head.codes != nullptr);
    }

    void forward(Cache& cache, std::span<const Feed> feeds, std::span<float> out) {
        const Index size = std::ssize(out) / arch_.vocab_size * arch_.width;
        const std::span<float> rows(hidden_.room(size), size);
        hidden(cache, feeds, rows);
        logits(rows, out);
    }

    void hidden(Cache& cache, std::span<const Feed> feeds, std::span<float> out) {
        std::vector<FedToken> tokens = checked_tokens(cache, feeds);
        const Index wanted = std::ranges::count_if(tokens, &FedToken::wanted);
        require(std::ssize(out) == wanted * arch_.width, "the result has the wrong size");
        for (const Feed& feed : feeds) {
            if (!feed.tokens.empty())
                cache.unshare(feed.slot, feed.start, feed.start + std::ssize(feed.tokens));
        }
        float* next = out.data();
        for (Index first = 0; first < std::ssize(tokens); first += kTokensPerPass) {
            const Index count = std::min(kTokensPerPass, std::ssize(tokens) - first);
            next = pass(cache, std::span(tokens).subspan(first, count), next);
        }
    }

    // If `tiles` of the vocabulary are named, each once and in rising order, only their logits are written.
    void logits(std::span<const float> hidden, std::span<float> out, std::span<const Index> tiles = {}) {
        const Index rows = std::ssize(hidden) / arch_.width;
        require(std::ssize(hidden) == rows * arch_.width && std::ssize(out) == rows * arch_.vocab_size,
                "the hidden states or the logits have the wrong size");
        for (Index i = 0; i < std::ssize(tiles); i++) {
            require((i ? tiles[i - 1] : -1) < tiles[i] && tiles[i] < weights_.head.tiles(),
                    "the tiles must rise, within the vocabulary");
        }
        for (Index first = 0; first < rows; first += kTokensPerPass) {
            linear_.apply(weights_.head, &hidden[first * arch_.width], arch_.width,
                          std::min(kTokensPerPass, rows - first), &out[first * arch_.vocab_size], tiles);
        }
    }

    // Runs one future-token head: from the states that predicted `tokens` to states that predict the next.
    void future(const FutureWeights& weights, Index head, std::span<const float> states,
                std::span<const Index> tokens, std::span<float> out) {
        const Index width = arch_.width, count = std::ssize(tokens);
        require(weights.width == width && 0 <= head && head < std::ssize(weights.heads),
                "there is no such head");
        require(std::ssize(states) == count * width && out.size() == states.size(),
                "the states have the wrong size");
        for (Index token : tokens)
            require(0 <= token && token < arch_.vocab_size, "a token is not in the vocabulary");
        const auto& [mix, up, down] = weights.heads[head];
        const std::vector<float> ones(width, 1);
        const auto normalize = [&](const float* x, float* result) {
            kernels_.normalize(x, width, false, 1e-6f, ones.data(), nullptr, result);
        };
        float* x = stream_.room(count * width);
        float* branch = branch_.room(count * width);
        float* wide = up_.room(count * 4 * width);

        for (Index t = 0; t < count; t++) {
            float *state = wide + t * 2 * width, *embedded = state + width;
            for (Index i = 0; i < width; i++)
                state[i] = (states[t * width + i] - weights.center[i]) / weights.scale[i];
            weights_.embedding.read_row(kernels_, tokens[t], embedded);
            normalize(state, state);
            normalize(embedded, embedded);
        }
        linear_.apply(mix, wide, 2 * width, count, x);
        for (Index t = 0; t < count; t++) normalize(x + t * width, branch + t * width);
        linear_.apply(up, branch, width, count, wide);
        for (Index t = 0; t < count; t++)
            kernels_.activate(Activation::swiglu, wide + t * 4 * width, 2 * width);
        linear_.apply(down, wide, 4 * width, count, branch);
        for (Index i = 0; i < count * width; i++)
            out[i] = weights.center[i % width] + weights.scale[i % width] * (x[i] + branch[i]);
    }

private:
    std::vector<FedToken> checked_tokens(const Cache& cache, std::span<const Feed> feeds) const {
        require(cache.states.offsets == state_offsets_ && cache.kv_heads == arch_.kv_heads &&
                    cache.head_dim == arch_.head_dim && cache.layers == arch_.layers_with(Mixer::attention),
                "the cache belongs to another model");
        std::vector<FedToken> tokens;
        std::vector<bool> taken(cache.slots);
        for (const Feed& feed : feeds) {
            const Index count = std::ssize(feed.tokens);
            const bool goes_on = is_recurrent_ && !tokens.empty() && tokens.back().slot == feed.slot &&
                                 tokens.back().position + 1 == feed.start;
            require(0 <= feed.slot && feed.slot < cache.slots && (!taken[feed.slot] || goes_on),
                    "each feed needs its own slot");
            require(
                !is_recurrent_ || ((feed.start ? 0 <= feed.before : feed.before == kNoState) &&
                                   0 <= feed.after && std::max(feed.before, feed.after) < cache.states.count),
                "a feed's states are not in the cache");
            require(0 <= feed.start && feed.start <= cache.capacity - count,
                    "the tokens do not fit the cache");
            require(feed.start + count <= arch_.context, "the tokens do not fit the model's context");
            require(0 <= feed.outputs && feed.outputs <= count,
                    "a feed asks for more outputs than it has tokens");
            taken[feed.slot] = true;
            for (Index i = 0; i < count; i++) {
                require(0 <= feed.tokens[i] && feed.tokens[i] < arch_.vocab_size,
                        "a token is not in the vocabulary");
                tokens.push_back({feed.tokens[i], feed.slot, feed.start + i, i >= count - feed.outputs,
                                  i ? feed.after : feed.before, feed.after});
            }
        }
        return tokens;
    }

    // Takes tokens through all the blocks, writes the wanted ones' hidden states, and returns their end.
    float* pass(Cache& cache, std::span<FedToken> tokens, float* out) {
        const Index width = arch_.width, up_width = arch_.up_width();
        Index count = std::ssize(tokens);
        float* stream = stream_.room(count * width);  // the residual stream
        float* branch = branch_.room(count * width);
        float* rotary = rotary_.room(count * rotary_size());
        float* up = up_.room(count * up_width);

        for_each_token(pool_, count, width,
                       [&](Index t) { embed(tokens[t], stream + t * width, rotary + t * rotary_size()); });
        if (is_recurrent_) recurrence_.start_pass(tokens);
        for (Index layer = 0; layer < arch_.layers; layer++) {
            const Block& block = weights_.blocks[layer];
            start_branch(block.attention_norm, block.input, count, inputs_.room(count * block.input.rows));
            count = arch_.mixer(layer) == Mixer::attention ? attend(cache, layer, tokens)
                                                           : recur(cache.states, layer, tokens);
            add_branch(block.attention_norm, block.attention_output_norm, count);

            start_branch(block.mlp_norm, block.up, count, up);
            const auto activate = [&](Index t) {
                kernels_.activate(arch_.mlp, up + t * up_width, arch_.mlp_width);
            };
            linear_.apply_after(activate, block.down, up, up_width, count, branch);
            add_branch(block.mlp_norm, block.mlp_output_norm, count);
        }
        for_each_token(pool_, count, width, [&](Index t) {
            if (arch_.norm_first) normalize(weights_.norm, stream + t * width, out + t * width);
            else std::copy_n(stream + t * width, width, out + t * width);
        });
        return out + count * width;
    }

    // Both mixers go from `inputs_` to `branch_`, and return how many tokens `keep_wanted` has left.
    Index attend(Cache& cache, Index layer, std::span<FedToken> tokens) {
        const Block& block = weights_.blocks[layer];
        const Index qkv_width = arch_.qkv_width(), query_width = arch_.query_width(), dim = arch_.head_dim;
        const Index table = arch_.slides(layer) ? arch_.rope_tables - 1 : 0;
        float *qkv = inputs_.data(), *attended = attended_.room(std::ssize(tokens) * query_width);
        for_each_token(pool_, std::ssize(tokens), qkv_width, [&](Index t) {
            normalize_and_rotate(block, &rotary_[t * rotary_size() + table * arch_.rotary_width()],
                                 qkv + t * qkv_width);
        });
        attention_.store(cache, layer, tokens, qkv);
        const Index count = keep_wanted(layer, tokens);
        attention_.attend(cache, layer, tokens.first(count), qkv, attended);
        const auto gate = [&](Index t) {
            for (Index first = 0; first < query_width; first += dim)
                kernels_.gate(attended + t * query_width + first, qkv + t * qkv_width + 2 * first + dim, dim,
                              false);
        };
        if (arch_.attention_gate)
            linear_.apply_after(gate, block.out, attended, query_width, count, branch_.data());
        else linear_.apply(block.out, attended, query_width, count, branch_.data());
        return count;
    }

    Index recur(const States& states, Index layer, std::span<FedToken> tokens) {
        const Block& block = weights_.blocks[layer];
        const Index stride = block.input.rows;
        if (arch_.mixer(layer) == Mixer::short_conv) {
            recurrence_.short_conv(states, layer, block, inputs_.data());
            const Index count = keep_wanted(layer, tokens);
            linear_.apply(block.out, inputs_.data(), stride, count, branch_.data());
            return count;
        }
        recurrence_.delta_net(states, layer, block, inputs_.data());
        const Index count = keep_wanted(layer, tokens);
        float* results = &inputs_[2 * arch_.delta.key_width()];
        linear_.apply_after([&](Index t) { recurrence_.finish_delta_net(block, results + t * stride); },
                            block.out, results, stride, count, branch_.data());
        return count;
    }

    Index rotary_size() const { return arch_.rope_tables * arch_.rotary_width(); }

    // Writes a token's embedding, and its rotary embedding: for each table, its cosines and then its sines.
    void embed(const FedToken& token, float* x, float* rotary) const {
        weights_.embedding.read_row(kernels_, token.id, x);
        if (const float scale = arch_.embedding_scale(); scale != 1) {
            for (Index i = 0; i < arch_.width; i++) x[i] *= scale;
        }
        const auto angle = [&](Index pair) { return float(token.position) * weights_.frequencies[pair]; };
        if (arch_.positions == Positions::learned) {
            const float* position = weights_.position_embedding + token.position * arch_.width;
            for (Index i = 0; i < arch_.width; i++) x[i] += position[i];
        } else if (arch_.positions == Positions::sinusoidal) {
            for (Index i = 0; i < arch_.width; i++)
                x[i] += i % 2 ? std::cos(angle(i / 2)) : std::sin(angle(i / 2));
        } else {
            const Index pairs = arch_.rotary_width() / 2;
            for (Index table = 0; table < arch_.rope_tables; table++, rotary += 2 * pairs) {
                for (Index i = 0; i < pairs; i++) {
                    rotary[i] = std::cos(angle(table * pairs + i)) * arch_.rope_amplitude;
                    rotary[pairs + i] = std::sin(angle(table * pairs + i)) * arch_.rope_amplitude;
                }
            }
        }
    }

    // Normalises and rotates one token's queries and keys, if the model does either.
    void normalize_and_rotate(const Block& block, const float* rotary, float* qkv) const {
        const Index dim = arch_.head_dim, pairs = arch_.rotary_width() / 2;
        for (Index head = 0; head < arch_.heads + arch_.kv_heads; head++) {
            float* x = qkv + (head < arch_.heads ? head * arch_.query_stride()
                                                 : arch_.first_key() + (head - arch_.heads) * dim);
            if (arch_.qk_norm) {
                const Norm& norm = head < arch_.heads ? block.q_norm : block.k_norm;
                kernels_.normalize(x, dim, false, arch_.norm_eps, norm.weight, nullptr, x);
            }
            if (arch_.positions != Positions::rope) continue;
            for (Index i = 0; i < pairs; i++) {
                const float first = x[i], second = x[pairs + i], cos = rotary[i], sin = rotary[pairs + i];
                x[i] = first * cos - second * sin;
                x[pairs + i] = second * cos + first * sin;
            }
        }
    }

    void normalize(const Norm& norm, const float* x, float* out) const {
        kernels_.normalize(x, arch_.width, arch_.layer_norm, arch_.norm_eps, norm.weight, norm.bias, out);
    }

    // Applies the first matrix of a residual branch. A model normalises either the input of a branch, here,
    // or the stream once the branch is added.
    void start_branch(const Norm& norm, const Matrix& matrix, Index count, float* out) {
        const Index width = arch_.width;
        if (!arch_.norm_first) return linear_.apply(matrix, stream_.data(), width, count, out);
        linear_.apply_after([&](Index t) { normalize(norm, &stream_[t * width], &branch_[t * width]); },
                            matrix, branch_.data(), width, count, out);
    }

    void add_branch(const Norm& norm, const Norm& output_norm, Index count) {
        for_each_token(pool_, count, arch_.width, [&](Index t) {
            float* x = &stream_[t * arch_.width];
            float* branch = &branch_[t * arch_.width];
            if (arch_.sandwich_norm) normalize(output_norm, branch, branch);
            for (Index i = 0; i < arch_.width; i++) x[i] += branch[i];
            if (!arch_.norm_first) normalize(norm, x, x);
        });
    }

    // Once the last mixer has seen all tokens, only the wanted ones go on. This moves them to the front, with
    // their rows of the stream and of the mixer's inputs, and returns their number.
    Index keep_wanted(Index layer, std::span<FedToken> tokens) {
        if (layer < arch_.layers - 1) return std::ssize(tokens);
        const Index stride = weights_.blocks[layer].input.rows;
        Index kept = 0;
        for (Index t = 0; t < std::ssize(tokens); t++) {
            if (!tokens[t].wanted) continue;
            if (kept < t) {
                tokens[kept] = tokens[t];
                std::copy_n(&stream_[t * arch_.width], arch_.width, &stream_[kept * arch_.width]);
                std::copy_n(&inputs_[t * stride], stride, &inputs_[kept * stride]);
            }
            kept++;
        }
        return kept;
    }

    const Architecture arch_;
    const Weights weights_;
    const Kernels& kernels_;
    ThreadPool& pool_;
    Linear linear_;
    Attention attention_;
    Recurrence recurrence_;
    const std::vector<Index> state_offsets_;
    const bool is_recurrent_;

    // Activations, with a row for every token of a pass.
    Buffer<float> stream_, branch_, rotary_, inputs_, attended_, up_, hidden_;
};

}  // namespace gptcli

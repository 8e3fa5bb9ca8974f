// The sizes and switches of a model, for decoding and for training. See model/architecture.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "index.h"

namespace gptcli {

enum class Positions { rope, learned, sinusoidal };
enum class Activation { swiglu, geglu, gelu, relu };
enum class Mixer { attention, short_conv, delta_net };

// The heads of a Gated DeltaNet. Its first matrix gives [queries | keys | values | gates | betas | steps].
struct DeltaSizes {
    Index key_heads = 1, value_heads = 1, key_dim = 1, value_dim = 1;

    Index key_width() const { return key_heads * key_dim; }
    Index value_width() const { return value_heads * value_dim; }
    Index conv_width() const { return 2 * key_width() + value_width(); }
    Index input_width() const { return conv_width() + value_width() + 2 * value_heads; }
};

struct Architecture {
    Index vocab_size, context, layers, width, heads, kv_heads, head_dim, mlp_width;
    Positions positions;
    Activation mlp;
    bool layer_norm, norm_first, qk_norm, tied_head, bias, qkv_bias, sandwich_norm, scaled_embedding;
    float norm_eps;
    Index sliding_window;
    std::vector<Index> sliding_layers;
    Index rope_tables = 1;  // a second table is for the sliding layers
    float rope_amplitude = 1;
    float embedding_multiplier = 1;
    float attention_multiplier = 0;  // 0 stands for 1 / √head_dim
    bool attention_gate = false;     // each head's query is followed by a gate for its result
    Index rotary_dim = 0;            // 0 stands for the whole head
    Index conv_size = 3;
    DeltaSizes delta = {};
    std::vector<Mixer> mixers = {Mixer::attention};  // a pattern that repeats over the layers

    Mixer mixer(Index layer) const { return mixers[layer % std::ssize(mixers)]; }
    bool has(Mixer kind) const { return std::ranges::count(mixers, kind) > 0; }
    Index layers_with(Mixer kind) const {
        const Index period = std::ssize(mixers);
        return layers / period * std::ranges::count(mixers, kind) +
               std::count(mixers.begin(), mixers.begin() + layers % period, kind);
    }
    bool slides(Index layer) const { return std::ranges::count(sliding_layers, layer) > 0; }
    Index window(Index layer) const { return slides(layer) ? sliding_window : context; }
    Index rotary_width() const { return rotary_dim ? rotary_dim : head_dim; }
    Index queries_per_key() const { return heads / kv_heads; }
    Index query_width() const { return heads * head_dim; }
    // A row of the attention's first matrix has the queries, this far apart, then the keys and the values.
    Index query_stride() const { return head_dim * (attention_gate ? 2 : 1); }
    Index first_key() const { return heads * query_stride(); }
    Index qkv_width() const { return first_key() + 2 * kv_heads * head_dim; }
    Index up_width() const {
        return mlp_width * (mlp == Activation::swiglu || mlp == Activation::geglu ? 2 : 1);
    }
    Index widest_input() const {
        return std::max({width, mlp_width, query_width(), has(Mixer::delta_net) ? delta.value_width() : 0});
    }
    float embedding_scale() const {
        return embedding_multiplier * (scaled_embedding ? std::sqrt(float(width)) : 1);
    }
    float attention_scale() const {
        return attention_multiplier ? attention_multiplier : 1 / std::sqrt(float(head_dim));
    }
};

}  // namespace gptcli

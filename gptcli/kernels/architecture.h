// The sizes and switches of a model, for decoding and for training. See model/architecture.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "index.h"

namespace gptcli {

enum class Positions { rope, learned, sinusoidal };
enum class Activation { swiglu, geglu, gelu, relu };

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

    bool slides(Index layer) const { return std::ranges::count(sliding_layers, layer) > 0; }
    Index window(Index layer) const { return slides(layer) ? sliding_window : context; }
    Index queries_per_key() const { return heads / kv_heads; }
    Index query_width() const { return heads * head_dim; }
    Index qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }
    Index up_width() const {
        return mlp_width * (mlp == Activation::swiglu || mlp == Activation::geglu ? 2 : 1);
    }
    Index widest_input() const { return std::max({width, mlp_width, query_width()}); }
    float embedding_scale() const { return std::sqrt(float(width)); }
    float attention_scale() const { return 1 / std::sqrt(float(head_dim)); }
};

}  // namespace gptcli

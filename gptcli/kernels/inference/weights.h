// A model's weights, found by name and checked. They stay in the caller's memory, which may be a mapped file.
#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <string>
#include <vector>

#include "../require.h"
#include "kernels.h"

namespace gptcli {

struct Tensor {
    const void* data;
    std::size_t item_size;  // tells the types apart: float, Half or short, and bytes
    std::vector<Index> shape;
};
using Tensors = std::map<std::string, Tensor>;

// Some rows of a matrix in 16-bit floats. A file may keep them apart from the others, as with Q, K and V.
struct HalfRows {
    const Half* data;  // (last - first, columns)
    bool is_bfloat16;
    Index first, last;
};

// A weight matrix: as 16-bit floats, or in tiles of rows as floats, 16-bit integers or quantised codes.
struct Matrix {
    Index rows = 0, columns = 0;
    const float* bias = nullptr;
    std::vector<HalfRows> halves = {};
    const float* floats = nullptr;  // (tiles, columns, kTile)
    const std::int16_t* shorts = nullptr;  // (tiles, pairs, kTile, 2), as `round_to_shorts` rounds a row
    const float* row_scales = nullptr;
    const std::uint8_t *codes = nullptr, *scale_roots = nullptr;
    const Half *scales = nullptr, *midpoints = nullptr;
    InputTransform transform = {};
    // A LoRA adapter, which adds B A x and may change between passes. Both are tiled as `floats` is.
    Index rank = 0;
    const float *adapter_a = nullptr, *adapter_b = nullptr;

    Index tiles() const { return ceil_div(rows, kTile); }
    Index pairs() const { return ceil_div(columns, 2); }
    Index groups() const { return ceil_div(columns, kGroup); }
    bool rounds_inputs() const { return shorts || codes; }
    void read_row(const Kernels& kernels, Index row, float* out) const {
        const Index tile = row / kTile, lane = row % kTile, bits = transform.bits;
        for (const auto& [data, is_bfloat16, first, last] : halves) {
            if (row >= last) continue;
            for (Index column = 0; column < columns; column++) {
                const Half x = data[(row - first) * columns + column];
                out[column] =
                    is_bfloat16 ? std::bit_cast<float>(std::uint32_t(x) << 16) : kernels.to_float(x);
            }
            return;
        }
        if (floats) {
            for (Index column = 0; column < columns; column++) {
                out[column] = floats[(tile * columns + column) * kTile + lane];
            }
            return;
        }
        float scale = 0, midpoint = 0;
        for (Index column = 0; column < columns; column++) {
            const Index group = tile * groups() + column / kGroup, quad = column % kGroup / 4;
            if (column % kGroup == 0) {
                const Index at = group * kTile + lane;
                scale = scales ? kernels.to_float(scales[at]) : cubed_root<float>(scale_roots[at]);
                if (midpoints) midpoint = kernels.to_float(midpoints[at]);
            }
            const std::uint8_t* first = codes + group * kTileBytes + lane * 4 + column % 4;
            const auto byte = [&](Index plane) { return first[plane * tiles() * groups() * kTileBytes]; };
            int code = bits == 8 ? byte(quad) : byte(quad % 4) >> (quad / 4 * 4) & 15;
            if (bits & 2) code |= (byte(4 + quad % 4 / 2) >> (quad % 2 * 4 + quad / 4 * 2) & 3) << 4;
            if (bits & 1) code |= (byte(bits - 1) >> quad & 1) << (bits - 1);
            const float weight = float(code - (1 << (bits - 1))) * scale + midpoint;
            out[column] = weight * transform.column_scales[column] + transform.mean_row[column];
        }
    }
};

struct Norm {
    const float *weight = nullptr, *bias = nullptr;
};

struct Block {
    Norm attention_norm, q_norm, k_norm, mlp_norm, attention_output_norm, mlp_output_norm;
    Matrix input, out, up, down;  // the mixer's two matrices, and the MLP's
    const float *taps = nullptr, *a_log = nullptr, *dt_bias = nullptr;
    Norm delta_norm;
};

struct TensorReader {
    const Tensors& tensors;

    template <typename Number = float>
    const Number* required(const std::string& name, const std::vector<Index>& shape) const {
        const auto found = tensors.find(name);
        require(found != tensors.end(), "the tensor " + name + " is missing");
        const Tensor& tensor = found->second;
        require(tensor.item_size == sizeof(Number) && tensor.shape == shape &&
                    std::uintptr_t(tensor.data) % alignof(Number) == 0,
                "the tensor " + name + " has the wrong type, shape or alignment");
        return static_cast<const Number*>(tensor.data);
    }

    const float* bias(const std::string& layer, Index size) const {
        return tensors.contains(layer + ".bias") ? required(layer + ".bias", {size}) : nullptr;
    }

    Norm norm(const std::string& name, Index size) const {
        return {required(name + ".weight", {size}), bias(name, size)};
    }

    Matrix matrix(const std::string& name, Index rows, Index columns) const {
        Matrix m{.rows = rows, .columns = columns, .bias = bias(name, rows)};
        if (const auto b = tensors.find(name + ".adapter_b"); b != tensors.end()) {
            m.rank = b->second.shape.size() == 3 ? b->second.shape[1] : 0;
            m.adapter_a = required(name + ".adapter_a", {ceil_div(m.rank, kTile), columns, kTile});
            m.adapter_b = required(name + ".adapter_b", {m.tiles(), m.rank, kTile});
        }
        if (name.starts_with("blocks.") && tensors.contains(name + ".shorts")) {  // not for `read_row`
            m.shorts = required<std::int16_t>(name + ".shorts", {m.tiles(), m.pairs(), kTile, 2});
            m.row_scales = required(name + ".row_scales", {m.tiles() * kTile});
            return m;
        }
        for (bool is_bfloat16 : {false, true}) {
            const std::string prefix = name + (is_bfloat16 ? ".bfloat16." : ".float16.");
            if (!tensors.contains(prefix + "0")) continue;
            for (Index first = 0; first < rows; first = m.halves.back().last) {
                const std::string part = prefix + std::to_string(first);
                const auto found = tensors.find(part);
                const bool has_rows = found != tensors.end() && !found->second.shape.empty();
                const Index count = std::clamp<Index>(has_rows ? found->second.shape[0] : 0, 1, rows - first);
                m.halves.push_back(
                    {required<Half>(part, {count, columns}), is_bfloat16, first, first + count});
            }
            return m;
        }
        const auto codes = tensors.find(name + ".codes");
        if (codes == tensors.end()) {
            m.floats = required(name + ".weight", {m.tiles(), columns, kTile});
            return m;
        }
        const Index bits = codes->second.shape.empty() ? 0 : codes->second.shape[0];
        require(4 <= bits && bits <= 8, "the tensor " + name + ".codes does not have 4 to 8 bits");
        m.codes = required<std::uint8_t>(name + ".codes", {bits, m.tiles(), m.groups(), kTileBytes});
        const std::vector<Index> by_group{m.tiles(), m.groups(), kTile};
        if (tensors.contains(name + ".scale_roots"))
            m.scale_roots = required<std::uint8_t>(name + ".scale_roots", by_group);
        else m.scales = required<Half>(name + ".scales", by_group);
        if (tensors.contains(name + ".midpoints")) m.midpoints = required<Half>(name + ".midpoints", by_group);
        m.transform = {required(name + ".center", {columns}), required(name + ".column_scales", {columns}),
                       required(name + ".mean_row", {columns}), columns, bits};
        return m;
    }
};

struct Weights {
    // Throws std::invalid_argument unless every tensor has the type and shape that will be read.
    Weights(const Architecture& arch, const Tensors& tensors) {
        const TensorReader read{tensors};
        embedding = read.matrix("embedding", arch.vocab_size, arch.width);
        head = arch.tied_head ? embedding : read.matrix("head", arch.vocab_size, arch.width);
        if (arch.positions == Positions::learned) {
            position_embedding = read.required("position_embedding.weight", {arch.context, arch.width});
        } else {
            const Index size = arch.positions == Positions::rope ? arch.rotary_width() : arch.width;
            frequencies = read.required("frequencies", {arch.rope_tables * ceil_div(size, 2)});
        }
        for (Index layer = 0; layer < arch.layers; layer++) {
            const std::string name = "blocks." + std::to_string(layer) + ".";
            const auto output_norm = [&](const char* branch) {
                return arch.sandwich_norm ? read.norm(name + branch + "_output_norm", arch.width) : Norm{};
            };
            blocks.push_back({
                .attention_norm = read.norm(name + "attention_norm", arch.width),
                .mlp_norm = read.norm(name + "mlp_norm", arch.width),
                .attention_output_norm = output_norm("attention"),
                .mlp_output_norm = output_norm("mlp"),
                .up = read.matrix(name + "mlp.up", arch.up_width(), arch.width),
                .down = read.matrix(name + "mlp.down", arch.width, arch.mlp_width),
            });
            read_mixer(arch, arch.mixer(layer), read, name, blocks.back());
        }
        if (arch.norm_first) norm = read.norm("norm", arch.width);
    }

    Matrix embedding, head;
    const float* position_embedding = nullptr;  // (context, width)
    const float* frequencies = nullptr;         // of rotary or sinusoidal positions: (tables, pairs)
    std::vector<Block> blocks;
    Norm norm;

private:
    static void read_mixer(const Architecture& arch, Mixer mixer, const TensorReader& read, std::string name,
                           Block& block) {
        if (mixer == Mixer::attention) {
            name += "attention.";
            block.input = read.matrix(name + "qkv", arch.qkv_width(), arch.width);
            block.out = read.matrix(name + "out", arch.width, arch.query_width());
            if (arch.qk_norm) block.q_norm = read.norm(name + "q_norm", arch.head_dim);
            if (arch.qk_norm) block.k_norm = read.norm(name + "k_norm", arch.head_dim);
        } else if (mixer == Mixer::short_conv) {
            name += "short_conv.";
            block.input = read.matrix(name + "input", 3 * arch.width, arch.width);
            block.out = read.matrix(name + "out", arch.width, arch.width);
            block.taps = read.required(name + "taps", {arch.conv_size, arch.width});
        } else {
            const DeltaSizes& delta = arch.delta;
            name += "delta_net.";
            block.input = read.matrix(name + "input", delta.input_width(), arch.width);
            block.out = read.matrix(name + "out", arch.width, delta.value_width());
            block.taps = read.required(name + "taps", {arch.conv_size, delta.conv_width()});
            block.a_log = read.required(name + "a_log", {delta.value_heads});
            block.dt_bias = read.required(name + "dt_bias", {delta.value_heads});
            block.delta_norm = read.norm(name + "norm", delta.value_dim);
        }
    }
};

// The heads of model/future.py, checked as `Weights` are.
struct FutureWeights {
    FutureWeights(Index width, Index count, const Tensors& tensors) : width(width) {
        const TensorReader read{tensors};
        center = read.required("center", {width});
        scale = read.required("scale", {width});
        for (Index index = 0; index < count; index++) {
            const std::string name = "heads." + std::to_string(index) + ".";
            heads.push_back({read.matrix(name + "mix", width, 2 * width),
                             read.matrix(name + "mlp.up", 4 * width, width),
                             read.matrix(name + "mlp.down", width, 2 * width)});
        }
    }

    struct Head {
        Matrix mix, up, down;
    };
    Index width;
    const float *center, *scale;
    std::vector<Head> heads;
};

}  // namespace gptcli

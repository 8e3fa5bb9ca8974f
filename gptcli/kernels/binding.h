// The parts that both Python modules share: arrays, the architecture's reader, and releasing the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "architecture.h"
#include "require.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace gptcli {

template <typename... Traits>
using Array = nb::ndarray<Traits..., nb::c_contig, nb::device::cpu>;
using Name = const std::string&;
using Names = std::vector<std::string>;

inline int index_of(Name name, const Names& choices) {
    const auto found = std::ranges::find(choices, name);
    require(found != choices.end(), "the kernels cannot run " + name + " on this CPU");
    return int(found - choices.begin());
}

// Other Python threads run meanwhile. Those that call with the same mutex wait for their turn.
auto without_gil(std::mutex& mutex, const auto& work) {
    const nb::gil_scoped_release release;
    const std::lock_guard lock(mutex);
    return work();
}

inline Architecture read_architecture(nb::handle source, float rope_amplitude = 1) {
    constexpr Index kSizeLimit = 1 << 28;  // so that no product of sizes overflows
    const auto size_in = [&](nb::handle owner, const char* name) {
        Index value;
        require(nb::try_cast(owner.attr(name), value) && 0 < value && value < kSizeLimit,
                std::string("the model's ") + name + " is out of range");
        return value;
    };
    const auto size = [&](const char* name) { return size_in(source, name); };
    const auto flag = [&](const char* name) { return nb::cast<bool>(source.attr(name)); };
    const auto word = [&](const char* name) { return nb::cast<std::string>(source.attr(name)); };
    const auto sliding_layers = nb::cast<std::vector<Index>>(source.attr("sliding_layers"));
    const nb::object delta = source.attr("delta"), multiplier = source.attr("attention_multiplier");
    std::vector<Mixer> mixers;
    for (Name name : nb::cast<Names>(source.attr("mixers")))
        mixers.push_back(Mixer(index_of(name, {"attention", "short_conv", "delta_net"})));
    const Architecture arch = {
        .vocab_size = size("vocab_size"),
        .context = size("context"),
        .layers = size("layers"),
        .width = size("width"),
        .heads = size("heads"),
        .kv_heads = size("kv_heads"),
        .head_dim = size("head_dim"),
        .mlp_width = size("mlp_width"),
        .positions = Positions(index_of(word("positions"), {"rope", "learned", "sinusoidal"})),
        .mlp = Activation(index_of(word("mlp"), {"swiglu", "geglu", "gelu", "relu"})),
        .layer_norm = index_of(word("norm"), {"rms", "layer"}) == 1,
        .norm_first = flag("norm_first"),
        .qk_norm = flag("qk_norm"),
        .tied_head = flag("tied_head"),
        .bias = flag("bias"),
        .qkv_bias = flag("bias") || flag("qkv_bias"),
        .sandwich_norm = flag("sandwich_norm"),
        .scaled_embedding = flag("scaled_embedding"),
        .norm_eps = nb::cast<float>(source.attr("norm_eps")),
        .sliding_window = sliding_layers.empty() ? 0 : size("sliding_window"),
        .sliding_layers = sliding_layers,
        .rope_tables = source.attr("sliding_rope_theta").is_none() ? 1 : 2,
        .rope_amplitude = rope_amplitude,
        .embedding_multiplier = nb::cast<float>(source.attr("embedding_multiplier")),
        .attention_multiplier = multiplier.is_none() ? 0 : nb::cast<float>(multiplier),
        .attention_gate = flag("attention_gate"),
        .rotary_dim = size("rotary_width"),
        .conv_size = size("conv_size"),
        .delta = {size_in(delta, "key_heads"), size_in(delta, "value_heads"), size_in(delta, "key_dim"),
                  size_in(delta, "value_dim")},
        .mixers = mixers,
    };
    require(!mixers.empty(), "the model has no mixers");
    require(arch.qkv_width() < kSizeLimit && arch.heads % arch.kv_heads == 0 &&
                arch.rotary_dim <= arch.head_dim &&
                (arch.positions != Positions::rope || arch.rotary_dim % 2 == 0) &&
                arch.delta.input_width() < kSizeLimit && arch.delta.value_heads % arch.delta.key_heads == 0,
            "the sizes of the model's heads do not fit together");
    return arch;
}

}  // namespace gptcli

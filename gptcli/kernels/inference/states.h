// Recurrent states, each of which sums up some tokens for all the layers that have no attention.
// model/saved_states.py decides which tokens each one stands for.
#pragma once

#include <cstdlib>
#include <memory>

#include "huge_pages.h"
#include "weights.h"

namespace gptcli {

constexpr Index kNoState = -1;  // at the start of a text, where the state is zeros

// A layer's state is the last inputs of its convolution, and then the delta rule's matrices in strips.
inline Index history_size(const Architecture& arch, Mixer mixer) {
    const Index channels = mixer == Mixer::delta_net ? arch.delta.conv_width() : arch.width;
    return round_up((arch.conv_size - 1) * channels, kTile);
}

inline Index state_size(const Architecture& arch, Mixer mixer) {
    if (mixer == Mixer::attention) return 0;
    const DeltaSizes& delta = arch.delta;
    const Index matrices = delta.value_heads * round_up(delta.value_dim, kStrip) * delta.key_dim;
    return history_size(arch, mixer) + (mixer == Mixer::delta_net ? matrices : 0);
}

// Where each layer's part of a state begins, and last, the state's size.
inline std::vector<Index> state_offsets(const Architecture& arch) {
    std::vector<Index> offsets{0};
    for (Index layer = 0; layer < arch.layers; layer++)
        offsets.push_back(offsets.back() + state_size(arch, arch.mixer(layer)));
    return offsets;
}

class States {
public:
    States(const Architecture& arch, Index count) : count(count), offsets(state_offsets(arch)) {
        require(count >= 0, "a cache cannot have fewer than no states");
        if (double(count) * offsets.back() > 0x1p56) throw std::bad_alloc();
        const Index bytes = count * offsets.back() * sizeof(float);
        memory_.reset(std::calloc(bytes + kCacheLine, 1));  // it costs nothing until it is written
        if (!memory_) throw std::bad_alloc();
        first_ =
            reinterpret_cast<float*>(round_up(reinterpret_cast<std::uintptr_t>(memory_.get()), kCacheLine));
        if (bytes) ask_for_huge_pages(reinterpret_cast<std::byte*>(first_), bytes);
    }

    const Index count;
    const std::vector<Index> offsets;

    float* of(Index state, Index layer) const { return first_ + state * offsets.back() + offsets[layer]; }

private:
    std::unique_ptr<void, void (*)(void*)> memory_{nullptr, std::free};
    float* first_;
};

}  // namespace gptcli

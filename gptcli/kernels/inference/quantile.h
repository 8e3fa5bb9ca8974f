// The softmax's cumulative distribution, inverted. NumPy takes half as long for it as a tiny model's pass.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <tuple>

#include "../buffer.h"
#include "kernels.h"

namespace gptcli {

// The token that covers all cumulative probabilities from `low` to `high`, and its log-probability.
// There is none if a border between tokens lies among those, or if the logits are broken.
inline std::optional<std::tuple<Index, double>> softmax_quantile(const Kernels& kernels,
                                                                 std::span<const float> logits, double low,
                                                                 double high) {
    constexpr Index kSums = 8;  // side by side, since each addition has to wait for the one before it
    thread_local Buffer<float> buffer;
    const Index size = std::ssize(logits), padded = round_up(size, kSums);
    float* const weights = buffer.room(padded);
    std::fill(std::ranges::copy(logits, weights).out, weights + padded, 0.0f);
    const double largest = kernels.exponentiate(weights, size, nullptr).largest;

    double sums[kSums] = {}, total = 0, below = 0;
    for (Index first = 0; first < padded; first += kSums) {
        for (Index i = 0; i < kSums; i++) sums[i] += weights[first + i];
    }
    for (double sum : sums) total += sum;
    for (Index token = 0; token < size; below += weights[token++]) {
        if (below + weights[token] > high * total) {
            if (below >= low * total) break;
            return {{token, logits[token] - largest - std::log(total)}};
        }
    }
    return {};
}

}  // namespace gptcli

// The mixers that carry a state: model/mixers/short_conv.py and delta_net.py, between their two matrices.
//
// A task takes a band of channels through all the tokens in order. So its part of the state stays in the
// CPU's cache, and a feed can go on from a state that an earlier feed of the same pass has written.
#pragma once

#include <span>
#include <vector>

#include "../simd/denormals.h"
#include "../thread_pool.h"
#include "attention.h"
#include "linear.h"

namespace gptcli {

class Recurrence {
public:
    Recurrence(const Architecture& arch, const Kernels& kernels, ThreadPool& pool)
        : arch_(arch),
          kernels_(kernels),
          pool_(pool),
          query_weights_(arch.delta.key_dim, 1.0f / arch.delta.key_dim),
          key_weights_(arch.delta.key_dim, 1 / std::sqrt(float(arch.delta.key_dim))) {}

    // Cuts the tokens of a pass into runs that each take one state to another.
    void start_pass(std::span<const FedToken> tokens) {
        runs_.clear();
        tokens_ = std::ssize(tokens);
        for (Index t = 0; t < tokens_; t++) {
            const FedToken& token = tokens[t];
            if (t && token.before == token.after && token.after == runs_.back().after) runs_.back().count++;
            else runs_.push_back({t, 1, token.before, token.after});
        }
    }

    // `rows` is (tokens, 3 * width). The result replaces the first third of each.
    void short_conv(const States& states, Index layer, const Block& block, float* rows) {
        constexpr Index kBand = 64;
        const Index width = arch_.width;
        pool_.run(ceil_div(width, kBand), 32 * tokens_ * width, [&](Index band, Index) {
            const Index first = band * kBand;
            convolve(states, layer, first,
                     {block.taps, arch_.conv_size, width, rows, 3 * width, 0, std::min(kBand, width - first),
                      true});
        });
    }

    // `rows` is (tokens, input_width). The results replace the values, and `finish_delta_net` comes next.
    void delta_net(const States& states, Index layer, const Block& block, float* rows) {
        const DeltaSizes& d = arch_.delta;
        const Index stride = d.input_width(), strips = ceil_div(d.value_dim, kStrip);
        float *values = rows + 2 * d.key_width(), *betas = values + 2 * d.value_width();
        float* decays = betas + d.value_heads;

        pool_.run(2 * d.key_heads + d.value_heads, 32 * tokens_ * d.conv_width(), [&](Index head, Index) {
            const Index value_head = head - 2 * d.key_heads;
            const bool is_value = value_head >= 0;
            const Index first = is_value ? 2 * d.key_width() + value_head * d.value_dim : head * d.key_dim;
            convolve(states, layer, first,
                     {block.taps, arch_.conv_size, d.conv_width(), rows, stride, 0,
                      is_value ? d.value_dim : d.key_dim, false});
            // With these weights, RMSNorm gives keys a length of 1, and queries one of 1 / √key_dim.
            const float* weights = head < d.key_heads ? query_weights_.data() : key_weights_.data();
            for (Index t = 0; !is_value && t < tokens_; t++) {
                float* x = rows + t * stride + first;
                kernels_.normalize(x, d.key_dim, false, 1e-6f / d.key_dim, weights, nullptr, x);
            }
        });
        for_each_token(pool_, tokens_, 32 * d.value_heads, [&](Index t) {
            for (Index head = 0; head < d.value_heads; head++) {
                float &beta = betas[t * stride + head], &decay = decays[t * stride + head];
                const float step = decay + block.dt_bias[head];
                const float softplus = step > 20 ? step : std::log1p(std::exp(step));
                beta = 1 / (1 + std::exp(-beta));
                decay = std::exp(-std::exp(block.a_log[head]) * softplus);
            }
        });
        pool_.run(d.value_heads * strips, 4 * tokens_ * d.key_dim * d.value_width(), [&](Index task, Index) {
            const FlushDenormals flush;  // what a state forgets fades through them
            const Index head = task / strips, column = task % strips * kStrip, size = d.key_dim * kStrip;
            const Index offset = history_size(arch_, Mixer::delta_net) + task * size;
            const float* queries = rows + head / (d.value_heads / d.key_heads) * d.key_dim;
            for (const Run& run : runs_) {
                float* after = states.of(run.after, layer) + offset;
                if (run.before == kNoState) std::fill_n(after, size, 0.0f);
                const Index row = run.first * stride;
                kernels_.delta_rule({queries + row, queries + d.key_width() + row, betas + head + row,
                                     decays + head + row, values + head * d.value_dim + column + row, stride,
                                     run.count, d.key_dim, std::min(kStrip, d.value_dim - column)},
                                    run.before == kNoState ? after : states.of(run.before, layer) + offset,
                                    after);
            }
        });
    }

    // Normalises each head of a token's results, and multiplies them by the SiLU of the gates that follow.
    void finish_delta_net(const Block& block, float* results) const {
        const DeltaSizes& d = arch_.delta;
        for (float* x = results; x < results + d.value_width(); x += d.value_dim)
            kernels_.normalize(x, d.value_dim, false, arch_.norm_eps, block.delta_norm.weight, nullptr, x);
        kernels_.gate(results, results + d.value_width(), d.value_width(), true);
    }

private:
    struct Run {
        Index first, count, before, after;
    };

    // Convolves the band of channels that begins at `first`, for each run.
    void convolve(const States& states, Index layer, Index first, Convolution band) const {
        const Index offset = (band.size - 1) * first, size = (band.size - 1) * band.channels;
        float* const rows = band.rows + first;
        band.taps += first;
        for (const Run& run : runs_) {
            float* history = states.of(run.after, layer) + offset;
            if (run.before == kNoState) std::fill_n(history, size, 0.0f);
            else if (run.before != run.after)
                std::copy_n(states.of(run.before, layer) + offset, size, history);
            band.rows = rows + run.first * band.row_stride;
            band.tokens = run.count;
            kernels_.convolve(band, history);
        }
    }

    const Architecture& arch_;
    const Kernels& kernels_;
    ThreadPool& pool_;
    const std::vector<float> query_weights_, key_weights_;
    std::vector<Run> runs_;
    Index tokens_ = 0;
};

}  // namespace gptcli

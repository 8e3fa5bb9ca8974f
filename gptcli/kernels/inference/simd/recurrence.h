// The causal convolution and the delta rule, each over one sequence's tokens for a narrow band of channels.
#pragma once

#include "rowwise.h"

namespace gptcli {
namespace {

void convolve(const Convolution& c, float* history) {
    for (Index t = 0; t < c.tokens; t++) {
        float* row = c.rows + t * c.row_stride;
        for (Index i = 0; i < c.channels; i += kLanes) {
            const Index left = c.channels - i;
            const auto part = [&](Index index) {
                prefetch(row + index * c.tap_stride + i, 4 * c.row_stride * sizeof(float));
                return load(row + index * c.tap_stride + i, left);
            };
            Floats input = c.is_gated ? part(0) * part(2) : part(0);
            Floats total = input * load(c.taps + (c.size - 1) * c.tap_stride + i, left);
            for (Index tap = c.size - 2; tap >= 0; tap--) {  // each input moves one place into the past
                float* place = history + tap * c.channels + i;
                const Floats older = load(place, left);
                store(place, input, left);
                total = multiply_add(older, load(c.taps + tap * c.tap_stride + i, left), total);
                input = older;
            }
            store(row + i, c.is_gated ? total * part(1) : gated(total, total), left);
        }
    }
}

constexpr Index kStateVectors = smaller(kStrip / kLanes, 4);  // of a row, whose sums fit the registers

// For each token: S *= decay, S += key · (beta · (value - Sᵀ key))ᵀ, and the result is Sᵀ query.
// One sweep over S updates it, reads the result, and looks up the next token's key.
void delta_rule_from(Index column, const DeltaRule& d, const float* before, float* after) {
    Floats recalled[kStateVectors] = {};
    for (Index i = 0; i < d.key_dim; i++) {
        UNROLLED for (Index v = 0; v < kStateVectors; v++) {
            const float* entry = before + i * kStrip + column + v * kLanes;
            prefetch(entry, 2048);
            recalled[v] = multiply_add(load(entry), splat(d.keys[i]), recalled[v]);
        }
    }
    const Index key_dim = d.key_dim;
    for (Index t = 0; t < d.tokens; t++, before = after) {
        const Index row = t * d.row_stride, ahead = 2 * d.row_stride * sizeof(float);
        const float *query = d.queries + row, *key = d.keys + row;
        const float* next_key = t + 1 < d.tokens ? key + d.row_stride : key;
        float* values = d.values + row + column;
        for (Index i = 0; i < key_dim; i += kTile) prefetch(query + i, ahead), prefetch(key + i, ahead);
        prefetch(d.decays + row, ahead), prefetch(d.betas + row, ahead);

        const Floats decay = splat(d.decays[row]);
        Floats change[kStateVectors], result[kStateVectors] = {};
        UNROLLED for (Index v = 0; v < kStateVectors; v++) {
            prefetch(values + v * kLanes, ahead);
            const Floats value = load(values + v * kLanes, d.columns - column - v * kLanes);
            change[v] = (value - decay * recalled[v]) * d.betas[row];
            recalled[v] = Floats{};
        }
        for (Index i = 0; i < key_dim; i++) {
            const Floats k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
            UNROLLED for (Index v = 0; v < kStateVectors; v++) {
                const Index at = i * kStrip + column + v * kLanes;
                const Floats entry = multiply_add(k, change[v], decay * load(before + at));
                store(after + at, entry);
                result[v] = multiply_add(entry, q, result[v]);
                recalled[v] = multiply_add(entry, next, recalled[v]);
            }
        }
        UNROLLED for (Index v = 0; v < kStateVectors; v++)
            store(values + v * kLanes, result[v], d.columns - column - v * kLanes);
    }
}

void delta_rule(const DeltaRule& d, const float* before, float* after) {
    for (Index column = 0; column < d.columns; column += kStateVectors * kLanes)
        delta_rule_from(column, d, before, after);
}

}  // namespace
}  // namespace gptcli

// Floats times floats: the layers of an unquantised model, and both products of its attention.
#pragma once

#include "patches.h"

namespace gptcli {
namespace {

struct FloatPatch {
    template <Index Tiles, Index Tokens, typename Product>
    static void multiply(const Product& p, Index tile, Index token) {
        constexpr Index kVectors = Tiles * kVectorsPerTile;
        const float* matrix = p.matrix + tile * p.tile_stride;
        const float* inputs = p.inputs + token * p.input_stride;
        Floats sums[Tokens][kVectors] = {};
        for (Index column = 0; column < p.columns; column++, matrix += kTile) {
            if constexpr (requires { p.fetch(0, 0, 0, 0); }) p.fetch(Tiles, tile, token, column);
            Floats weights[kVectors];
            UNROLLED for (Index v = 0; v < kVectors; v++) {
                const float* source =
                    matrix + v / kVectorsPerTile * p.tile_stride + v % kVectorsPerTile * kLanes;
                if (v % kVectorsPerTile == 0) prefetch(source, 512);
                weights[v] = load(source);
            }
            UNROLLED for (Index t = 0; t < Tokens; t++) {
                const Floats input = splat(inputs[t * p.input_stride + column]);
                UNROLLED for (Index v = 0; v < kVectors; v++) sums[t][v] =
                    multiply_add(weights[v], input, sums[t][v]);
            }
        }
        store_patch<Tokens, kVectors>(p.output, token, tile * kTile, p.rows, sums);
    }
};

void multiply_floats(const FloatProduct& p, Index first, Index last) {
    multiply_in_patches<FloatPatch>(p, first, last);
}

}  // namespace
}  // namespace gptcli

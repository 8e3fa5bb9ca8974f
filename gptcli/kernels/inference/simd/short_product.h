// 16-bit inputs times integers: a classifier's layers, and both products of a quantised model's attention.
// A lane holds two neighbouring columns, so one instruction does twice what it would with floats.
#pragma once

#include "patches.h"

namespace gptcli {
namespace {

inline Words load_pairs(const std::int16_t* source) { return read<Words>(source); }

struct ShortPatch {
    template <Index Tiles, Index Tokens, typename Code>
    static void multiply(const ShortProduct<Code>& p, Index tile, Index token) {
        constexpr Index kVectors = Tiles * kVectorsPerTile, kStep = 2 * kTile * sizeof(Code);
        const Code* matrix = p.matrix + tile * p.tile_stride;
        const std::int16_t* inputs = p.inputs + token * p.input_stride;
        Ints exact[Tokens][kVectors] = {};
        for (Index pair = 0; pair < p.pairs; pair++, matrix += 2 * kTile, inputs += 2) {
            UNROLLED for (Index i = 0; i < Tiles * kStep; i += 64) {
                prefetch<kSecondCache>(p.upcoming, (tile * p.pairs + pair * Tiles) * kStep + i);
            }
            Words weights[kVectors];
            UNROLLED for (Index v = 0; v < kVectors; v++) {
                weights[v] = load_pairs(matrix + v / kVectorsPerTile * p.tile_stride +
                                        v % kVectorsPerTile * 2 * kLanes);
            }
            UNROLLED for (Index t = 0; t < Tokens; t++) {
                const Words input = Words{} + read<std::uint32_t>(inputs + t * p.input_stride);
                UNROLLED for (Index v = 0; v < kVectors; v++) {
                    exact[t][v] = add_pair_products(exact[t][v], weights[v], input);
                }
            }
        }
        Floats sums[Tokens][kVectors];
        UNROLLED for (Index v = 0; v < kVectors; v++) {
            const Floats row_scales =
                p.row_scales ? load(p.row_scales + tile * kTile + v * kLanes) : splat(1);
            UNROLLED for (Index t = 0; t < Tokens; t++) {
                sums[t][v] =
                    __builtin_convertvector(exact[t][v], Floats) * row_scales * p.input_scales[token + t];
            }
        }
        store_patch<Tokens, kVectors>(p.output, token, tile * kTile, p.rows, sums);
    }
};

template <typename Code>
void multiply_shorts(const ShortProduct<Code>& p) {
    multiply_in_patches<ShortPatch>(p, 0, ceil_div(p.rows, kTile));
}

}  // namespace
}  // namespace gptcli

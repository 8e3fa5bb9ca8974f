// Rounded inputs times a quantised matrix. Within a group the sum is an exact integer; the two
// scales then make it a float.
#pragma once

#include "vectors.h"

namespace gptcli {
namespace {

constexpr Index kPlane = 4 * kTile;  // bytes; a tile's group of n-bit codes takes n planes

// Spreads the codes of kLanes rows to a byte each.
template <int Bits>
inline void unpack(const std::uint8_t* planes, Words (&codes)[kQuads]) {
#pragma GCC unroll 8
    for (Index quad = 0; quad < kQuads; quad++) {
        if constexpr (Bits == 8) {
            codes[quad] = read<Words>(planes + quad * kPlane);
        } else {
            codes[quad] = read<Words>(planes + quad % 4 * kPlane) >> (quad / 4 * 4) & 0x0F0F0F0F;
        }
        if constexpr (Bits == 6) {
            const Words high = read<Words>(planes + (4 + quad % 2) * kPlane);
            const int from = quad / 2 * 2;
            codes[quad] |= (from < 4 ? high << (4 - from) : high >> (from - 4)) & 0x30303030;
        }
    }
}

// One tile times up to MostTokens tokens. The codes are unpacked once for all of them.
template <int Bits, Index MostTokens>
void multiply_tile(const IntegerProduct& p, Index tile, Index token) {
    const Index tokens = MostTokens == 1 ? 1 : smaller(MostTokens, p.tokens - token);
    Floats sums[MostTokens][kVectorsPerTile];
    std::memset(sums, 0, tokens * sizeof sums[0]);
    for (Index group = 0; group < p.groups; group++) {
        const std::uint8_t* planes = p.codes + (tile * p.groups + group) * Bits * kPlane;
        const Half* scales = p.scales + (tile * p.groups + group) * kTile;
        const InputGroup* inputs = p.inputs + group * p.tokens + token;
        for (Index plane = 0; plane < Bits; plane++) prefetch(planes + plane * kPlane, 2048);
        prefetch(scales, 512);
#pragma GCC unroll 4
        for (Index v = 0; v < kVectorsPerTile; v++) {
            Words codes[kQuads];
            unpack<Bits>(planes + v * sizeof(Words), codes);
            const Floats scale = load(scales + v * kLanes);
            for (Index t = 0; t < tokens; t++) {
                const Floats exact = __builtin_convertvector(dot<Bits>(codes, inputs[t]), Floats);
                sums[t][v] = multiply_add(exact, scale * inputs[t].scale, sums[t][v]);
            }
        }
    }
    for (Index t = 0; t < tokens; t++) {
        for (Index v = 0; v < kVectorsPerTile; v++) {
            finish(p.output, token + t, tile * kTile + v * kLanes, p.rows, sums[t][v]);
        }
    }
}

template <int Bits>
void multiply_tiles(const IntegerProduct& p, Index first, Index last) {
    constexpr Index kTokens = 64;  // few enough that their sums and inputs stay in the CPU's cache
    for (Index token = 0; token < p.tokens; token += kTokens) {
        for (Index tile = first; tile < last; tile++) {
            if (p.tokens == 1) multiply_tile<Bits, 1>(p, tile, token);
            else multiply_tile<Bits, kTokens>(p, tile, token);
        }
    }
}

void multiply_integers(const IntegerProduct& p, Index first, Index last) {
    if (p.bits == 4) multiply_tiles<4>(p, first, last);
    else if (p.bits == 6) multiply_tiles<6>(p, first, last);
    else multiply_tiles<8>(p, first, last);
}

}  // namespace
}  // namespace gptcli

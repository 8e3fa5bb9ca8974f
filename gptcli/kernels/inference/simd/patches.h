// Cuts a product into patches whose sums stay in registers, so that each number loaded serves several.
#pragma once

#include "primitives.h"

namespace gptcli {
namespace {

constexpr Index kMostTokens = 6;

// Covers the tokens from `token` on with patches of `Tokens`, and what is left with narrower ones.
// The fewer the tokens, the more tiles fit in the registers.
template <typename Patch, Index Tokens = kMostTokens, typename Product>
void multiply_in_patches(const Product& p, Index first, Index last, Index token = 0) {
    constexpr Index kFit = kRegisters * 3 / 4 / (Tokens * kVectorsPerTile);
    constexpr Index kTiles = kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
    const Index end = p.tokens - (p.tokens - token) % Tokens;
    if (token < end) {
        Index tile = first;
        for (; tile + kTiles <= last; tile += kTiles) {
            for (Index t = token; t < end; t += Tokens) Patch::template multiply<kTiles, Tokens>(p, tile, t);
        }
        if constexpr (Tokens == 1 && kTiles > 2) {  // a lone sum would wait for its own last addition
            for (; tile + 2 <= last; tile += 2) Patch::template multiply<2, 1>(p, tile, token);
        }
        for (; tile < last; tile++) {
            for (Index t = token; t < end; t += Tokens) Patch::template multiply<1, Tokens>(p, tile, t);
        }
    }
    if constexpr (Tokens > 1) multiply_in_patches<Patch, Tokens - 1>(p, first, last, end);
}

}  // namespace
}  // namespace gptcli

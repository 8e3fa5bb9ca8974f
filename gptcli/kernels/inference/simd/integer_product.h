// Rounded inputs times a quantised matrix. Within a group the sum is an exact integer; the two
// scales then make it a float.
//
// The integer sum begins at the group's `start`: the bits of kRounder, less what the offset of the
// weights' unsigned codes will add. So it ends as the bits of the float kRounder + sum, and one
// multiply-add with the group's `scale` and `offset` (-kRounder * scale) both converts and scales it.
// A scale that is a power of two goes into the exponent of `start`. Adding `offset` is then enough, and
// leaves the CPU's multipliers to the products.
#pragma once

#include "primitives.h"

namespace gptcli {
namespace {

// A quad is four neighbouring numbers of a group. Quads q and q + kPairs are multiplied together.
constexpr Index kPairs = kGroup / 8;

struct QuadPair {
    Words first, second;
};

template <int... Lane>
GPTCLI_INLINE Floats widened(const std::uint8_t* bytes, std::integer_sequence<int, Lane...>) {
    return __builtin_convertvector(Ints{bytes[Lane]...}, Floats);
}

// One group of a tile as it is stored. Vector v is kLanes of its rows.
template <int Bits>
struct StoredGroup {
    const std::uint8_t* codes;
    Index plane_size;
    Index scale_size;  // in bytes
    const std::uint8_t* scales;

    StoredGroup(const IntegerProduct& p, Index tile)
        : codes(p.codes + tile * p.groups * kTileBytes),
          plane_size(ceil_div(p.rows, kTile) * p.groups * kTileBytes),
          scale_size(p.scales ? sizeof(Half) : 1),
          scales((p.scales ? reinterpret_cast<const std::uint8_t*>(p.scales) : p.scale_roots) +
                 tile * p.groups * kTile * scale_size) {}

    void advance() { codes += kTileBytes, scales += kTile * scale_size; }

    GPTCLI_INLINE Floats scale(Index v) const {
        if (scale_size > 1) return load(reinterpret_cast<const Half*>(scales) + v * kLanes);
        return cubed_root(widened(scales + v * kLanes, std::make_integer_sequence<int, kLanes>()));
    }

    // Unpacks a pair of quads to one byte for each code.
    GPTCLI_INLINE QuadPair quads(Index v, Index pair) const {
        const auto plane = [&](Index index) {
            return read<Words>(codes + index * plane_size + v * sizeof(Words));
        };
        if constexpr (Bits == 8) {
            constexpr std::uint32_t kFlip = offset_removed(Bits) ? 0x80808080 : 0;
            return {plane(pair) ^ kFlip, plane(pair + kPairs) ^ kFlip};
        }
        QuadPair quads{plane(pair) & 0x0F0F0F0F, plane(pair) >> 4 & 0x0F0F0F0F};
        if constexpr (Bits & 2) {
            const Words high = pair % 2 ? plane(4 + pair / 2) : plane(4 + pair / 2) << 4;
            quads.first |= high & 0x30303030;
            quads.second |= high >> 2 & 0x30303030;
        }
        if constexpr (Bits & 1) {
            constexpr Index kTop = Bits - 1;
            const auto top_bit = [&](Index quad) {
                const Words bits = quad < kTop ? plane(kTop) << (kTop - quad) : plane(kTop) >> (quad - kTop);
                return bits & 0x01010101 << kTop;
            };
            quads.first |= top_bit(pair);
            quads.second |= top_bit(pair + kPairs);
        }
        return quads;
    }
};

// One group of a few tiles, unpacked already.
struct PanelGroup {
    const UnpackedGroup* tiles;

    Floats scale(Index v) const {
        return load(tiles[v / kVectorsPerTile].scales + v % kVectorsPerTile * kLanes);
    }

    GPTCLI_INLINE QuadPair quads(Index v, Index pair) const {
        const auto& quads = tiles[v / kVectorsPerTile].quads;
        const Index at = v % kVectorsPerTile * sizeof(Words);
        return {read<Words>(quads[pair] + at), read<Words>(quads[pair + kPairs] + at)};
    }
};

// Adds one group to the sums of a few tokens, whose inputs are `stride` apart.
// Whatever is loaded serves several products.
template <int Bits, Index Tokens, Index Vectors, typename Weights>
GPTCLI_INLINE void add_group(const Weights& group, const InputGroup* inputs, Index stride,
                             Floats (*sums)[Vectors]) {
    // round_input lets 16-bit sums hold a whole group of products of up to 5 bits, and a pair of wider ones.
    constexpr bool kWidenOnce = kShortSums && Bits <= 5, kWidenEachPair = kShortSums && Bits > 5;
    const auto start = [&](Index t) { return Ints{} + inputs[t * stride].start; };
    Ints exact[Tokens][Vectors];
    UNROLLED for (Index t = 0; t < Tokens; t++) {
        UNROLLED for (Ints& sum : exact[t]) sum = kWidenOnce ? Ints{} : start(t);
    }
    UNROLLED for (Index pair = 0; pair < kPairs; pair++) {
        QuadPair weights[Vectors];
        UNROLLED for (Index v = 0; v < Vectors; v++) weights[v] = group.quads(v, pair);
        UNROLLED for (Index t = 0; t < Tokens; t++) {
            const auto quad = [&](Index q) {
                return Words{} + read<std::uint32_t>(inputs[t * stride].codes + 4 * q);
            };
            const QuadPair input{quad(pair), quad(pair + kPairs)};
            UNROLLED for (Index v = 0; v < Vectors; v++) {
                Ints sum = add_products(kWidenEachPair ? Ints{} : exact[t][v], weights[v].first, input.first);
                sum = add_products(sum, weights[v].second, input.second);
                if constexpr (kWidenEachPair) sum = add_short_sums(exact[t][v], sum);
                exact[t][v] = sum;
            }
        }
    }
    Floats scales[Vectors];
    UNROLLED for (Index v = 0; v < Vectors; v++) scales[v] = group.scale(v);
    UNROLLED for (Index t = 0; t < Tokens; t++) {
        const Floats scale = splat(inputs[t * stride].scale), offset = splat(inputs[t * stride].offset);
        UNROLLED for (Index v = 0; v < Vectors; v++) {
            if constexpr (kWidenOnce) exact[t][v] = add_short_sums(start(t), exact[t][v]);
            const Floats raised = Floats(exact[t][v]);
            const Floats sum = kPowersOfTwo     ? raised + offset
                               : kFusedMultiply ? multiply_add(raised, scale, offset)
                                                : (raised - kRounder) * scale;
            sums[t][v] = multiply_add(sum, scales[v], sums[t][v]);
        }
    }
}

// Adds what the groups' midpoints give to the sums of a few tokens, for the rows from `row` on.
template <Index Tokens, Index Vectors>
GPTCLI_INLINE void add_midpoints(const IntegerProduct& p, Index row, Index token, Floats (*sums)[Vectors]) {
    const Index last_tile = ceil_div(p.rows, kTile) - 1;
    for (Index group = 0; group < p.groups; group++) {
        UNROLLED for (Index v = 0; v < Vectors; v++) {
            const Index tile = smaller(row / kTile + v / kVectorsPerTile, last_tile);
            const Half* stored = p.midpoints + (tile * p.groups + group) * kTile;
            const Floats midpoints = load(stored + v % kVectorsPerTile * kLanes);
            UNROLLED for (Index t = 0; t < Tokens; t++) {
                const Floats total = splat(p.inputs[(token + t) * p.groups + group].total);
                sums[t][v] = multiply_add(midpoints, total, sums[t][v]);
            }
        }
    }
}

// For a few tokens, memory sets the pace. So all of them use a group while the next ones are on their way.
constexpr Index kFewTokens = 32;

template <int Bits, Index MostTokens>
void stream_tile(const IntegerProduct& p, Index tile) {
    const Index tokens = MostTokens == 1 ? 1 : p.tokens, groups = p.groups;
    StoredGroup<Bits> stored(p, tile);
    // Enough is on its way to hide the memory's latency. One token leaves room for that in the first cache.
    constexpr int kCache = MostTokens == 1 ? kFirstCache : kSecondCache;
    constexpr Index kAhead = round_up((MostTokens == 1 ? 4096 : 8192) / Bits, kTileBytes);
    Floats sums[MostTokens][kVectorsPerTile];
    std::memset(sums, 0, tokens * sizeof sums[0]);
    for (Index group = 0; group < groups; group++, stored.advance()) {
        UNROLLED for (Index plane = 0; plane < Bits; plane++) {
            prefetch<kCache>(stored.codes + plane * stored.plane_size, kAhead);
        }
        prefetch<kCache>(stored.scales, kAhead / 2);
        if (p.midpoints) prefetch<kCache>(p.midpoints + (tile * groups + group) * kTile, kAhead / 2);
        for (Index t = 0; t < tokens; t += 4) {
            // Hides from the compiler that the last tokens read the same codes, which it would copy to the
            // stack.
            asm volatile("" : "+r"(stored.codes));
            const InputGroup* inputs = p.inputs + t * groups + group;
            if (tokens - t >= 4) add_group<Bits, 4>(stored, inputs, groups, sums + t);
            else if (tokens - t == 3) add_group<Bits, 3>(stored, inputs, groups, sums + t);
            else if (tokens - t == 2) add_group<Bits, 2>(stored, inputs, groups, sums + t);
            else add_group<Bits, 1>(stored, inputs, groups, sums + t);
        }
    }
    for (Index t = 0; t < tokens; t++) {
        if (p.midpoints) add_midpoints<1>(p, tile * kTile, t, sums + t);
        store_patch<1, kVectorsPerTile>(p.output, t, tile * kTile, p.rows, sums + t);
    }
}

// For many tokens, arithmetic sets the pace. So a few tiles are unpacked once, into a panel that stays in the
// CPU's cache, and the sums for a patch of the output stay in registers.
constexpr Index kPatchTiles = kVectorsPerTile == 1 ? kPanelTiles : 1,
                kPatchVectors = kPatchTiles * kVectorsPerTile;
constexpr Index kPatchTokens = 4;

template <int Bits>
void unpack_tile(const IntegerProduct& p, Index tile, UnpackedGroup* out) {
    StoredGroup<Bits> stored(p, tile);
    for (Index group = 0, groups = p.groups; group < groups; group++, stored.advance(), out += kPatchTiles) {
        UNROLLED for (Index v = 0; v < kVectorsPerTile; v++) {
            store(out->scales + v * kLanes, stored.scale(v));
            UNROLLED for (Index pair = 0; pair < kPairs; pair++) {
                const QuadPair quads = stored.quads(v, pair);
                write(out->quads[pair] + v * sizeof(Words), quads.first);
                write(out->quads[pair + kPairs] + v * sizeof(Words), quads.second);
            }
        }
    }
}

// Computes one patch, and meanwhile prefetches `upcoming`, which is as long as a plane of the panel.
template <int Bits>
void multiply_patch(const IntegerProduct& p, const UnpackedGroup* panel, Index row, Index end_row,
                    Index token, const void* upcoming) {
    const Index groups = p.groups;
    const InputGroup* inputs = p.inputs + token * groups;
    Floats sums[kPatchTokens][kPatchVectors] = {};
    for (Index group = 0; group < groups; group++) {
        UNROLLED for (Index i = 0; i < kPatchTiles; i++)
            prefetch<kSecondCache>(upcoming, (group * kPatchTiles + i) * kTileBytes);
        add_group<Bits, kPatchTokens>(PanelGroup{panel + group * kPatchTiles}, inputs + group, groups, sums);
    }
    if (p.midpoints) add_midpoints<kPatchTokens>(p, row, token, sums);
    store_patch<kPatchTokens, kPatchVectors>(p.output, token, row, end_row, sums);
}

template <int Bits>
void multiply_panel(const IntegerProduct& p, Index tile, Index last, UnpackedGroup* panel) {
    for (Index i = 0; i < kPatchTiles; i++) unpack_tile<Bits>(p, smaller(tile + i, last - 1), panel + i);
    const StoredGroup<Bits> next(p, smaller(tile + kPatchTiles, ceil_div(p.rows, kTile) - 1));
    for (Index patch = 0; patch * kPatchTokens < p.tokens; patch++) {
        const void* upcoming = next.scales;
        if (patch < Bits) upcoming = next.codes + patch * next.plane_size;
        // The last patch may overlap the one before, and then writes the same numbers again.
        const Index token = smaller(patch * kPatchTokens, p.tokens - kPatchTokens);
        // Once codes are unpacked, only the width of their sums tells them apart.
        constexpr int kAlike = kShortSums && Bits <= 5 ? 5 : 8;
        multiply_patch<kAlike>(p, panel, tile * kTile, smaller(p.rows, last * kTile), token, upcoming);
    }
}

template <int Bits>
void multiply_tiles(const IntegerProduct& p, Index first, Index last, UnpackedGroup* panel) {
    if (p.tokens > kFewTokens) {
        for (Index tile = first; tile < last; tile += kPatchTiles) multiply_panel<Bits>(p, tile, last, panel);
        return;
    }
    for (Index tile = first; tile < last; tile++) {
        if (p.tokens == 1) stream_tile<Bits, 1>(p, tile);
        else stream_tile<Bits, kFewTokens>(p, tile);
    }
}

void multiply_integers(const IntegerProduct& p, Index first, Index last, UnpackedGroup* panel) {
    constexpr decltype(&multiply_integers) kByBits[] = {
        multiply_tiles<4>, multiply_tiles<5>, multiply_tiles<6>, multiply_tiles<7>, multiply_tiles<8>};
    kByBits[p.bits - 4](p, first, last, panel);
}

}  // namespace
}  // namespace gptcli

// Rounds floats to integers: a layer's input, and the keys and values in the cache.
#pragma once

#include "primitives.h"

namespace gptcli {
namespace {

inline Floats swap_neighbours(Floats x) {
    typedef std::uint64_t Pairs __attribute__((vector_size(sizeof x)));
    return Floats(Pairs(x) << 32 | Pairs(x) >> 32);
}

// A vector whose highest lane is the range that a group's codes must cover. Where products go into 16-bit
// sums, four inputs (two neighbours and the two half a group on) share one, so those of one sign count
// together. That binds at 7 or 8 bits, and half as much at 5, where four such sets share a sum.
inline Floats group_range(const float (&values)[kGroup], Index bits) {
    const float share = bits > 6 ? 1 : bits == 5 ? 0.5f : 0;
    Floats largest = splat(1e-30f);
    UNROLLED for (Index i = 0; i < kGroup / 2; i += kLanes) {
        const Floats a = load(values + i), b = load(values + i + kGroup / 2);
        const Floats size_a = magnitude(a), size_b = magnitude(b);
        const Floats sizes = size_a + size_b, sums = a + b;
        const Floats one_sign =
            0.5f * (sizes + swap_neighbours(sizes) + magnitude(sums + swap_neighbours(sums)));
        largest = larger(largest, larger(size_a, size_b));
        if constexpr (kShortSums) largest = larger(largest, share * one_sign);
    }
    return largest;
}

// The scales for groups of these sizes, such that a scale times kRounder is exact.
inline Floats group_scales(Floats sizes) {
    if constexpr (kPowersOfTwo) return Floats((Words(sizes * (1.0f / 127)) + 0x7FFFFF) & 0x7F800000);
    // Four roundings add at most 2 to this 126, and 128 times a code of 255 still fits in 16 bits.
    return Floats((Words(sizes * (1.0f / 126)) + 3) & ~3u);
}

// Rounds kLanes groups at a time, so that even the work done once for each group is in vectors.
float round_input(const InputTransform& transform, const float* x, InputGroup* groups) {
    const float *center = transform.center, *column_scales = transform.column_scales;
    const float* mean_row = transform.mean_row;
    const Index columns = transform.columns, bits = transform.bits;
    Floats shift = {};
    for (Index first = 0; first < columns; first += kLanes * kGroup, groups += kLanes) {
        const Index count = smaller(kLanes, ceil_div(columns - first, kGroup));
        float values[kLanes][kGroup];
        Floats ranges[kLanes];
        Ints totals[kLanes];
        UNROLLED for (Index g = 0; g < kLanes; g++) ranges[g] = splat(1), totals[g] = Ints{};

        for (Index g = 0; g < count; g++) {
            const Index start = first + g * kGroup;
            const auto transform_at = [&](Index i, Index at, Index left) __attribute__((always_inline)) {
                const Floats centered = load(x + at, left) - load(center + at, left);
                shift = multiply_add(centered, load(mean_row + at, left), shift);
                store(values[g] + i, centered * load(column_scales + at, left));
            };
            if (start + kGroup <= columns) {  // a whole group needs no bounds
                UNROLLED for (Index i = 0; i < kGroup; i += kLanes) transform_at(i, start + i, kLanes);
            } else {
                UNROLLED for (Index i = 0; i < kGroup; i += kLanes)
                    transform_at(i, smaller(start + i, columns), columns - smaller(start + i, columns));
            }
            ranges[g] = group_range(values[g], bits);
        }
        const Floats scales = group_scales(fold_each(ranges, larger)), inverses = 1 / scales;
        for (Index g = 0; g < count; g++) {
            UNROLLED for (Index i = 0; i < kGroup; i += kLanes) {
                const Ints codes = nearest(load(values[g] + i) * inverses[g]);
                store(groups[g].codes + i, codes);
                totals[g] += codes;
            }
        }
        const Floats offsets = scales * -kRounder;
        const Ints sums = fold_each(totals, plus);
        const Floats rounded_sums = __builtin_convertvector(sums, Floats) * scales;
        const Words surplus = Words(sums) * (offset_removed(bits) ? 0 : 1 << (bits - 1));
        const Ints starts = Ints(Words(kPowersOfTwo ? -offsets : splat(kRounder)) - surplus);
        for (Index g = 0; g < count; g++) {
            groups[g].start = starts[g];
            groups[g].scale = scales[g];
            groups[g].offset = offsets[g];
            groups[g].total = rounded_sums[g];
        }
    }
    return sum(shift);  // NaN if any input is, so rounding hides no broken model
}

// The codes get a length of at most 2^15, so by Cauchy-Schwarz no sum of products with another such row
// leaves 32 bits.
float round_to_shorts(const float* x, Index size, std::int16_t* codes) {
    Floats squares = {};
    for (Index i = 0; i < size; i += kLanes)
        squares = multiply_add(load(x + i, size - i), load(x + i, size - i), squares);
    const float scale = __builtin_sqrtf(sum(squares) + 1e-30f) * (1.0f / 32760), inverse = 1 / scale;
    for (Index i = 0; i < round_up(size, kTile); i += kLanes) {
        store(codes + i, nearest<16>(load(x + smaller(i, size), size - i) * inverse));
    }
    return scale;
}

float round_to_bytes(const float* x, Index size, std::int8_t* codes) {
    Ints most = Ints(splat(1e-30f));  // compared as integers, among which a NaN is the largest
    for (Index i = 0; i < size; i += kLanes) most = larger(most, Ints(magnitude(load(x + i, size - i))));
    const float largest = __builtin_bit_cast(float, highest(most)), inverse = 127 / largest;
    for (Index i = 0; i < round_up(size, kTile); i += kLanes) {
        store(codes + i, nearest(load(x + smaller(i, size), size - i) * inverse));
    }
    return largest * (1.0f / 127);
}

// Each channel gets its own range, because a few channels of the keys are far larger than the rest
// (Liu et al., "KIVI", 2024).
void round_keys(const std::int16_t* keys, const float* scales, Index pairs, const RoundedKeys& out) {
    for (Index d = 0; d < 2 * pairs; d++) {
        const auto at = [&](Index position) {
            return position / kTile * pairs * 2 * kTile + paired(position % kTile, d - d % 2);
        };
        float channel[kPage];
        Floats above = splat(-__builtin_inff()), below = above;
        for (Index position = 0; position < kPage; position += kLanes) {
            const Words both = read<Words>(keys + at(position));
            const Floats key = __builtin_convertvector(d % 2 ? high_halves(both) : low_halves(both), Floats) *
                               load(scales + position);
            store(channel + position, key);
            above = larger(above, key), below = larger(below, -key);
        }
        out.centers[d] = 0.5f * (highest(above) - highest(below));
        for (Index i = 0; i < kPage; i += kLanes) store(channel + i, load(channel + i) - out.centers[d]);
        std::int8_t codes[kPage];
        out.scales[d] = round_to_bytes(channel, kPage, codes);
        for (Index position = 0; position < kPage; position += kTile) {
            std::int8_t* tile = out.codes + at(position) + d % 2;
            UNROLLED for (Index lane = 0; lane < kTile; lane++) tile[2 * lane] = codes[position + lane];
        }
    }
}

float scale_query(const RoundedKeys& keys, const float* query, Index head_dim, float* out) {
    Floats shift = {};
    for (Index d = 0; d < head_dim; d += kLanes) {
        const Floats x = load(query + d, head_dim - d);
        shift = multiply_add(x, load(keys.centers + d, head_dim - d), shift);
        store(out + d, x * load(keys.scales + d, head_dim - d), head_dim - d);
    }
    return sum(shift);
}

float to_float(Half x) {
    const Half halves[kLanes] = {x};
    return load(halves)[0];
}

}  // namespace
}  // namespace gptcli

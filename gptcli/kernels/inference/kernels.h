// The arithmetic of a forward pass, as a table of functions that each instruction set fills in.
//
// Every kernel gives a token the same bits whatever other tokens share the call: a sum always runs
// in the same order, and the lanes of a product hold different outputs, never parts of one.
#pragma once

#include "../architecture.h"

namespace gptcli {

using Half = std::uint16_t;  // the bits of a float16, or of a bfloat16 where a flag says so

constexpr Index kTile = 16;              // rows of a matrix that are stored interleaved, to be read together
constexpr Index kGroup = 32;             // numbers in a row that share a scale
constexpr Index kTileBytes = 4 * kTile;  // the bytes of a group of a tile, for each bit of its codes
constexpr Index kPage = 256;             // positions of the cache that are read, shared and rounded together
constexpr Index kStrip = 32;             // columns of a delta rule's state that are updated together

// The destination of a product: data[token * stride + row] = sum + bias[row] + shifts[token].
struct Output {
    float* data;
    Index stride;
    const float* bias = nullptr;
    const float* shifts = nullptr;
};

// Floats times a matrix whose number at (row, column) is
// matrix[row / kTile * tile_stride + column * kTile + row % kTile].
struct FloatProduct {
    const float* matrix;
    Index tile_stride, rows, columns;
    const float* inputs;
    Index input_stride, tokens;
    Output output;
};

// Floats times a matrix of 16-bit floats, whose number at (row, column) is matrix[row * columns + column].
struct HalfProduct {
    const Half* matrix;
    bool is_bfloat16;
    Index rows, columns;
    const float* inputs;
    Index input_stride, tokens;
    Output output;
};

// Inputs from `round_to_shorts` times a matrix whose code at (row, column) is
// matrix[row / kTile * tile_stride + paired(row % kTile, column)].
template <typename Code>
struct ShortProduct {
    const Code* matrix;
    const float* row_scales;  // for whole tiles, or null
    Index tile_stride, rows, pairs;
    const std::int16_t* inputs;
    const float* input_scales;
    Index input_stride, tokens;
    Output output;
    const void* upcoming;  // memory as long as the matrix, to be fetched meanwhile
};

GPTCLI_INLINE constexpr Index paired(Index lane, Index column) {
    return (column / 2 * kTile + lane) * 2 + column % 2;
}

// A group of a token's inputs, rounded: input i is about codes[i] * scale.
// simd/integer_product.h explains `start` and `offset`.
struct InputGroup {
    std::int8_t codes[kGroup];
    std::int32_t start;
    float scale, offset;
    float total;  // of the rounded inputs
};

// A group of a tile with a byte for each code, as a product for many tokens copies it.
struct alignas(64) UnpackedGroup {
    std::uint8_t quads[kGroup / 4][kTileBytes];
    float scales[kTile];
};
constexpr Index kPanelTiles = 3;  // the most tiles that are unpacked at a time

// The scale that a stored cube root stands for. `root` is the byte as a float, or a vector of those.
template <typename Number>
GPTCLI_INLINE Number cubed_root(Number root) {
    root = (root - 128) * (1.0f / 128);
    return root * root * root;
}

// Rounded inputs times a quantised matrix. model/quantized.py describes its layout.
struct IntegerProduct {
    const std::uint8_t* codes;  // (bits, tiles, groups, kTileBytes)
    const Half* scales;         // (tiles, groups, kTile)
    Index bits, rows, groups;
    const InputGroup* inputs;  // (tokens, groups)
    Index tokens;
    Output output;
    const Half* midpoints = nullptr;            // like `scales`, or null
    const std::uint8_t* scale_roots = nullptr;  // in place of `scales`
};

// The centering and scaling that a quantised matrix applies to its input.
struct InputTransform {
    const float *center, *column_scales, *mean_row;
    Index columns, bits;
};

// A page of keys in 8 bits: a key's number d is about centers[d] + code * scales[d].
struct RoundedKeys {
    std::int8_t* codes;  // (kPage / kTile, head_dim / 2, kTile, 2)
    float *scales, *centers;
};

// The statistics of a partial softmax: the largest score, and the sum of exp(score - largest).
struct Exponentials {
    float largest, total;
};

// A causal convolution of each channel by itself, in place, and then SiLU. In LFM2's gated one, a row has
// three parts, `tap_stride` apart. The first becomes the second times the convolution of first * third.
struct Convolution {
    const float* taps;  // (size, tap_stride), the oldest token's first
    Index size, tap_stride;
    float* rows;
    Index row_stride, tokens, channels;
    bool is_gated;
};

// The gated delta rule (Yang et al., 2025) for a strip of one head. The pointers are into the first row.
struct DeltaRule {
    const float *queries, *keys, *betas, *decays;
    float* values;  // which the results replace
    Index row_stride, tokens, key_dim, columns;
};

struct Kernels {
    const char* name;

    // Only the rows of the tiles in [first, last) are computed. `panel` has room for kPanelTiles tiles.
    void (*multiply_floats)(const FloatProduct&, Index first, Index last);
    void (*multiply_integers)(const IntegerProduct&, Index first, Index last, UnpackedGroup* panel);
    void (*multiply_shorts)(const ShortProduct<std::int16_t>&);
    void (*multiply_bytes)(const ShortProduct<std::int8_t>&);
    void (*multiply_halves)(const HalfProduct&, float* room);  // for the matrix as tiles of floats

    // Rounds one token's input, and returns its shift (see Output).
    float (*round_input)(const InputTransform&, const float* x, InputGroup* groups);
    // Both write `size` codes, pad them with zeros to a multiple of kTile, and return their scale.
    float (*round_to_shorts)(const float* x, Index size, std::int16_t* codes);
    float (*round_to_bytes)(const float* x, Index size, std::int8_t* codes);
    // Rounds a page of 16-bit keys, which have a scale for each position, to 8 bits.
    void (*round_keys)(const std::int16_t* keys, const float* scales, Index pairs, const RoundedKeys& out);
    // Scales a query to meet the codes of these keys, and returns the shift of its scores.
    float (*scale_query)(const RoundedKeys&, const float* query, Index head_dim, float* out);

    // LayerNorm if `centered`, else RMSNorm. `bias` may be null, and `out` may be `x`.
    void (*normalize)(const float* x, Index size, bool centered, float eps, const float* weight,
                      const float* bias, float* out);
    // Activates in place. SwiGLU and GeGLU read `size` gates and then `size` values.
    void (*activate)(Activation, float* x, Index size);
    // Replaces each score by exp(score - largest), times its factor unless `factors` is null.
    Exponentials (*exponentiate)(float* scores, Index size, const float* factors);
    // Multiplies in place by the sigmoid of each gate, or by its SiLU.
    void (*gate)(float* x, const float* gates, Index size, bool silu);

    // `history` is the inputs before the first token, (size - 1, channels), and becomes those after the last.
    void (*convolve)(const Convolution&, float* history);
    // The states are (key_dim, kStrip), and may be the same memory.
    void (*delta_rule)(const DeltaRule&, const float* before, float* after);

    float (*to_float)(Half);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512BwKernels, kAvx512Kernels, kNeonKernels;

}  // namespace gptcli

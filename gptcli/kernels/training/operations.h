// The arithmetic of training. simd/ implements it, and is compiled once for each instruction set.
#pragma once

#include "../architecture.h"
#include "matrix.h"

namespace gptcli::training {

// Causal attention and symmetric results both need only half of a product.
enum class Triangle {
    none,
    lower_result,  // only the diagonal and below are wanted; above it, anything may be left
    // `a`, before any transposing, counts as zero above its diagonal (and must be, near it). Floats only.
    lower_a,
};

struct Product {
    Format format = Format::fp32;  // int8 is for packed weights only
    bool transpose_a = false, transpose_b = false;
    bool add = false;  // to what the result holds
    Triangle triangle = Triangle::none;
    Index diagonal = 0;  // the column where the triangle's diagonal starts
};

// The second term of c = a b + (a down) up.
struct LowRank {
    static constexpr Index kMostRank = 64;

    Packed down, up;  // `down` has the format of `b`, and `up` is in floats
    Matrix middle;    // receives a down, unless its data is null

    // The term for a block of c. Blocks side by side find the same `middle`, and the first of them writes it.
    GPTCLI_INLINE LowRank part(Range rows, Range columns) const {
        return {down, up.band(columns.first, columns.count),
                middle.data && columns.first == 0 ? middle[rows] : Matrix{}};
    }
};

// Room for the operands that a product rounds or reorders on the way. Each thread has its own.
constexpr Index kScratchFloats = 6 << 16;
float* thread_scratch();

struct NormWeights {
    const float* gain;
    const float* bias;  // may be null
    bool centered;      // LayerNorm, not RMSNorm
    float eps;
};

// The mask is a hash of the seed and the place, so the backward pass needs no copy of it.
struct Dropout {
    float rate;
    std::uint64_t seed;
    Index first_row;  // within the whole batch

    Dropout from(Range rows) const { return {rate, seed, first_row + rows.first}; }
};

// The constants of one AdamW step, with the bias corrections folded into `rate` and `eps`.
struct AdamW {
    float keep, rate, beta1, beta2, eps;
};

// A teacher's prediction for one token, and how the student is held to it.
struct Teaching {
    float* logits;  // null without a teacher
    float share;    // the teacher's part of the target; the rest is the true token
    bool reverse;   // the loss is KL(student || teacher), and the true token plays no part
};

// The function that a gate goes through before it multiplies.
enum class Gate { linear, sigmoid, silu };

// A causal convolution of each column by itself.
struct Filter {
    Matrix taps;        // the last row weighs the token itself
    const Index* gaps;  // for each row, how far up the token before it is, or 0 if it is the first
    Gate activation;
};

// What the delta rule takes from each token, or the gradients of that. A decay's gradient is that of its log.
struct DeltaInputs {
    Matrix q, k, v, strength, decay;  // the last two have one column
};

// Tokens that follow one another, and that the delta rule takes together.
struct Chunk {
    static constexpr Index kMostTokens = 32, kScratchRows = 14 * kMostTokens;

    Range tokens;
    Index parent;  // the chunk that it continues, or -1
    Index fork;    // if chunks other than the next continue it, a state for their gradients, or else 0
};

// One head of one sequence.
struct DeltaRule {
    DeltaInputs inputs;
    Matrix errors;  // each value less what its key read, which the forward pass keeps for the backward
    const Chunk* chunks;
    Index chunk_count;
    // Scratch, as wide as a key, a value and a chunk. After a chunk's rows come the states: one of zeros,
    // one after each chunk, one for the running gradient, and one for each fork.
    Matrix room;
};

struct Operations {
    // c = a b. Unless it is transposed, `b` must have row slack.
    void (*multiply)(Matrix c, Matrix a, Matrix b, Product how);
    // The format is that of `b`. In int8, `a` cannot be transposed.
    void (*multiply_packed)(Matrix c, Matrix a, Packed b, Product how);
    // c = a b + (a down) up, which rounds `a` once and writes `c` once.
    void (*multiply_adapted)(Matrix c, Matrix a, Packed b, LowRank low_rank);
    // Puts `from`, or its transpose, at a place in `to` that is a whole number of groups down, and
    // a multiple of kWidestPanel across.
    void (*pack)(Packed to, Index top, Index left, Matrix from, bool transposed);
    void (*transpose)(Matrix to, Matrix from);
    // Copies the lower triangle onto the upper.
    void (*mirror)(Matrix square);

    void (*copy)(Matrix to, Matrix from);
    void (*clear)(Matrix x);
    // Converts bfloat16 to floats.
    void (*widen)(Matrix to, const std::uint16_t* from, Index stride);
    // to += from. A stride of 0 in `from` repeats its row, and one in `to` sums the rows.
    void (*add)(Matrix to, Matrix from);
    // Adds x * y, summed over the rows.
    void (*add_products)(float* sums, Matrix x, Matrix y);
    void (*scale)(Matrix x, float factor);
    // to = a x + b y
    void (*mix)(Matrix to, float a, Matrix x, float b, Matrix y);
    double (*sum_of_squares)(Matrix x);
    void (*adamw)(Matrix weight, Matrix gradient, Matrix mean, Matrix square, AdamW how);
    void (*dropout)(Matrix x, Dropout how);

    // Saves for the backward pass the rows before their gain, in `unit`, and one column of `scales`.
    void (*norm)(Matrix y, Matrix x, Matrix unit, Matrix scales, NormWeights weights);
    // Recomputes `y` from `unit`.
    void (*norm_again)(Matrix y, Matrix unit, NormWeights weights);
    void (*norm_backward)(Matrix d, Matrix unit, Matrix scales, NormWeights weights);
    // RoPE. A row of `table` holds a position's cosines and then its sines. Direction -1 turns back.
    void (*rotate)(Matrix heads, Matrix table, const Index* positions, float direction);
    void (*activate)(Matrix y, Matrix x, Activation kind);
    // Replaces x with its gradient.
    void (*activate_backward)(Matrix x, Matrix d_y, Activation kind);
    // y = x kind(gates)
    void (*gate)(Matrix y, Matrix x, Matrix gates, Gate kind);
    // Replaces x and the gates with their gradients.
    void (*gate_backward)(Matrix x, Matrix gates, Matrix d_y, Gate kind);
    void (*convolve)(Matrix y, Matrix x, Filter filter);
    // Replaces x with its gradient and spoils d_y. Adds to `d_taps`, unless its data is null. A row of x
    // must fit in the thread's scratch.
    void (*convolve_backward)(Matrix x, Matrix d_y, Matrix d_taps, Filter filter);
    void (*delta_rule)(Matrix outputs, const DeltaRule& rule);
    // Adds to the gradients of q and k, and sets the others.
    void (*delta_rule_backward)(const DeltaInputs& d, Matrix d_outputs, const DeltaRule& rule);
    // The last row sees every column, and each row above it one fewer, but none more than its last `window`.
    void (*causal_softmax)(Matrix scores, float scale, Index window);
    void (*causal_softmax_backward)(Matrix d, Matrix probabilities, float scale);
    // The loss of one token. Replaces its logits with their gradient, times `weight`.
    float (*cross_entropy)(float* logits, Index count, Index target, float weight);
    // The same against a teacher, whose logits are used up as scratch.
    float (*distillation)(float* logits, Index count, Index target, float weight, Teaching teacher);
};

extern const Operations baseline_operations, avx2_operations, avx512_operations, avx512_vnni_operations;

}  // namespace gptcli::training

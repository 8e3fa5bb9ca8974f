// Norms, activations, softmax and the other operations on rows, forward and backward.
#pragma once

#include "../operations.h"
#include "primitives.h"

namespace gptcli::training {
namespace {

// Saved activations have left the near caches by the time they are used, and their rows are too short for the
// CPU to see a stream in them.
GPTCLI_INLINE void prefetch_later_row(Matrix m, Index i) {
    constexpr Index kRowsAhead = 6;
    for (Index j = 0; j < smaller(m.columns, 512); j += 16) prefetch(m[i] + j, 4 * kRowsAhead * m.stride);
}

void copy(Matrix to, Matrix from) {
    for (Index i = 0; i < to.rows; ++i) __builtin_memcpy(to[i], from[i], 4 * to.columns);
}

void clear(Matrix x) {
    for (Index i = 0; i < x.rows; ++i) __builtin_memset(x[i], 0, 4 * x.columns);
}

void widen(Matrix to, const std::uint16_t* from, Index stride) {
    for (Index i = 0; i < to.rows; ++i)
        for (Index j = 0; j < to.columns; ++j)
            to[i][j] = __builtin_bit_cast(float, std::uint32_t(from[i * stride + j]) << 16);
}

void add(Matrix to, Matrix from) {
    for (Index i = 0; i < to.rows; ++i)
        for (Index j = 0; j < to.columns; ++j) to[i][j] += from[i][j];
}

void add_products(float* __restrict sums, Matrix x, Matrix y) {
    for (Index i = 0; i < x.rows; ++i) {
        prefetch_later_row(y, i);
        for (Index j = 0; j < x.columns; ++j) sums[j] += x[i][j] * y[i][j];
    }
}

void scale(Matrix x, float factor) {
    for (Index i = 0; i < x.rows; ++i)
        for (Index j = 0; j < x.columns; ++j) x[i][j] *= factor;
}

void mix(Matrix to, float a, Matrix x, float b, Matrix y) {
    for (Index i = 0; i < to.rows; ++i)
        for (Index j = 0; j < to.columns; ++j) to[i][j] = a * x[i][j] + b * y[i][j];
}

double sum_of_squares(Matrix x) {
    double total = 0;
    for (Index i = 0; i < x.rows; ++i) total += dot(x[i], x[i], x.columns);
    return total;
}

void adamw(Matrix weight, Matrix gradient, Matrix mean, Matrix square, AdamW how) {
    for (Index i = 0; i < weight.rows; ++i)
        for (Index j = 0; j < weight.columns; ++j) {
            const float g = gradient[i][j];
            const float m = how.beta1 * mean[i][j] + (1 - how.beta1) * g;
            const float s = how.beta2 * square[i][j] + (1 - how.beta2) * g * g;
            mean[i][j] = m;
            square[i][j] = s;
            weight[i][j] = how.keep * weight[i][j] - how.rate * m / (__builtin_sqrtf(s) + how.eps);
        }
}

// The finalizers of SplitMix64 and MurmurHash3: any bit of the input flips half the bits of the output.
GPTCLI_INLINE std::uint64_t scramble(std::uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

GPTCLI_INLINE std::uint32_t scramble(std::uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

void dropout(Matrix x, Dropout how) {
    if (how.rate == 0) return;
    const auto threshold = std::uint32_t(how.rate * 0x1p32);
    const float boost = 1 / (1 - how.rate);
    for (Index i = 0; i < x.rows; ++i) {
        auto counter = std::uint32_t(scramble(scramble(how.seed) + std::uint64_t(how.first_row + i)));
        for (Index j = 0; j < x.columns; ++j) x[i][j] *= scramble(counter++) < threshold ? 0 : boost;
    }
}

void norm(Matrix y, Matrix x, Matrix unit, Matrix scales, NormWeights weights) {
    const Index n = x.columns;
    // In two passes, so that no row has to wait for its own square root.
    for (Index i = 0; i < x.rows; ++i) {
        prefetch_later_row(unit, i);
        const float mean = weights.centered ? sum(x[i], n) / n : 0;
        for (Index j = 0; j < n; ++j) unit[i][j] = x[i][j] - mean;
        *scales[i] = 1 / __builtin_sqrtf(dot(unit[i], unit[i], n) / n + weights.eps);
    }
    for (Index i = 0; i < x.rows; ++i) {
        const float scale = *scales[i];
        for (Index j = 0; j < n; ++j) y[i][j] = (unit[i][j] *= scale) * weights.gain[j];
    }
    if (weights.bias) add(y, {const_cast<float*>(weights.bias), y.rows, n, 0});
}

void norm_again(Matrix y, Matrix unit, NormWeights weights) {
    for (Index i = 0; i < y.rows; ++i) {
        prefetch_later_row(unit, i);
        for (Index j = 0; j < y.columns; ++j) y[i][j] = unit[i][j] * weights.gain[j];
    }
    if (weights.bias) add(y, {const_cast<float*>(weights.bias), y.rows, y.columns, 0});
}

// The norm undoes any change along the row itself (and, if centered, along all ones), so those parts go.
void norm_backward(Matrix d, Matrix unit, Matrix scales, NormWeights weights) {
    const Index n = d.columns;
    for (Index i = 0; i < d.rows; ++i)
        for (Index j = 0; j < n; ++j) d[i][j] *= weights.gain[j];
    for (Index i = 0; i < d.rows; ++i) {
        const float along = dot(d[i], unit[i], n) / n, mean = weights.centered ? sum(d[i], n) / n : 0;
        const float scale = *scales[i];
        for (Index j = 0; j < n; ++j) d[i][j] = (d[i][j] - mean - along * unit[i][j]) * scale;
    }
}

void rotate(Matrix heads, Matrix table, const Index* positions, float direction) {
    const Index half = table.columns / 2;
    for (Index i = 0; i < heads.rows; ++i) {
        const float* angles = table[positions[i]];
        for (Index head = 0; head < heads.columns; head += 2 * half) {
            float* __restrict first = heads[i] + head, * __restrict second = first + half;
            for (Index j = 0; j < half; ++j) {
                const float cos = angles[j], sin = direction * angles[half + j];
                const float x = first[j], y = second[j];
                first[j] = x * cos - y * sin;
                second[j] = y * cos + x * sin;
            }
        }
    }
}

// GPT-2's GELU, x (1 + tanh(u)) / 2, is also x sigmoid(2u), with 2u = x (linear + cubic x²).
constexpr float gelu_linear = 1.59576912f, gelu_cubic = gelu_linear * 0.044715f;

void activate(Matrix outputs, Matrix inputs, Activation kind) {
    const Index n = outputs.columns;
    for (Index i = 0; i < outputs.rows; ++i) {
        prefetch_later_row(inputs, i);
        float* y = outputs[i];
        const float* x = inputs[i];
        if (kind == Activation::swiglu)
            for (Index j = 0; j < n; ++j) y[j] = x[j] * sigmoid(x[j]) * x[n + j];
        else if (kind == Activation::geglu)
            for (Index j = 0; j < n; ++j)
                y[j] = x[j] * sigmoid(x[j] * (gelu_linear + gelu_cubic * x[j] * x[j])) * x[n + j];
        else if (kind == Activation::gelu)
            for (Index j = 0; j < n; ++j)
                y[j] = x[j] * sigmoid(x[j] * (gelu_linear + gelu_cubic * x[j] * x[j]));
        else
            for (Index j = 0; j < n; ++j) y[j] = x[j] < 0 ? 0 : x[j];
    }
}

// The derivative of sigmoid is s (1 - s).
void activate_backward(Matrix inputs, Matrix d_outputs, Activation kind) {
    const Index n = d_outputs.columns;
    for (Index i = 0; i < inputs.rows; ++i) {
        float* x = inputs[i];
        const float* d = d_outputs[i];
        if (kind == Activation::swiglu)
            for (Index j = 0; j < n; ++j) {
                const float gate = x[j], value = x[n + j], s = sigmoid(gate), d_s = d[j] * s;
                x[j] = d_s * value * (1 + gate * (1 - s));
                x[n + j] = d_s * gate;
            }
        else if (kind == Activation::geglu)
            for (Index j = 0; j < n; ++j) {
                const float gate = x[j], value = x[n + j], square = gate * gate;
                const float s = sigmoid(gate * (gelu_linear + gelu_cubic * square)), d_s = d[j] * s;
                x[j] = d_s * value * (1 + gate * (1 - s) * (gelu_linear + 3 * gelu_cubic * square));
                x[n + j] = d_s * gate;
            }
        else if (kind == Activation::gelu)
            for (Index j = 0; j < n; ++j) {
                const float square = x[j] * x[j], s = sigmoid(x[j] * (gelu_linear + gelu_cubic * square));
                x[j] = d[j] * s * (1 + x[j] * (1 - s) * (gelu_linear + 3 * gelu_cubic * square));
            }
        else
            for (Index j = 0; j < n; ++j) x[j] = x[j] > 0 ? d[j] : 0;
    }
}

// Softmax goes over a row three times, and each time needs one number from the time before. Taking
// several rows through each stage together hides the wait for those numbers.
constexpr Index kRowsTogether = 8;

// Fills x up to the next whole vector with -infinity, and returns its largest number.
GPTCLI_INLINE float pad_and_find_peak(float* x, Index n) {
    const Index last = (n - 1) / kLanes * kLanes;
    Floats best = keep_first_lanes(load(x + last), n - last, -__builtin_inff());
    store(x + last, best);
    for (Index j = 0; j < last; j += kLanes) best = larger(best, load(x + j));
    return fold(best, larger);
}

// Replaces x with exp(scale (x - peak)), in whole vectors, and returns the sum.
GPTCLI_INLINE float exponentiate(float* x, Index n, float peak, float scale) {
    Floats totals = {};
    for (Index j = 0; j < n; j += kLanes) {
        store(x + j, two_to_the((load(x + j) - peak) * (scale * log2_e)));
        totals += pinned(load(x + j));
    }
    return fold(totals, plus);
}

GPTCLI_INLINE void scale_vectors(float* x, Index n, float factor) {
    for (Index j = 0; j < n; j += kLanes) store(x + j, load(x + j) * factor);
}

// Writes zeros as far past a row's last whole vector as a tile of `multiply` reaches.
GPTCLI_INLINE void clear_after(float* x, Index n) {
    for (Index j = 0; j < 8; j += kLanes) store(x + round_up(n, kLanes) + j, Floats{});
}

void causal_softmax(Matrix scores, float scale, Index window) {
    const Index earlier = scores.columns - scores.rows;
    for (Index top = 0; top < scores.rows; top += kRowsTogether) {
        const Index count = smaller(kRowsTogether, scores.rows - top), seen = earlier + top + 1;
        float peaks[kRowsTogether], shares[kRowsTogether];
        for (Index i = 0; i < count; ++i) {
            for (Index j = 0; j < seen + i - window; ++j) scores[top + i][j] = -__builtin_inff();
            peaks[i] = pad_and_find_peak(scores[top + i], seen + i);
        }
        for (Index i = 0; i < count; ++i)
            shares[i] = 1 / exponentiate(scores[top + i], seen + i, peaks[i], scale);
        for (Index i = 0; i < count; ++i) {
            scale_vectors(scores[top + i], seen + i, shares[i]);
            clear_after(scores[top + i], seen + i);
        }
    }
}

void causal_softmax_backward(Matrix d, Matrix probabilities, float scale) {
    const Index earlier = d.columns - d.rows;
    for (Index top = 0; top < d.rows; top += kRowsTogether) {
        const Index count = smaller(kRowsTogether, d.rows - top), seen = earlier + top + 1;
        float means[kRowsTogether];
        for (Index i = 0; i < count; ++i) {
            const Index last = (seen + i - 1) / kLanes * kLanes;
            float* row = d[top + i];
            store(row + last, keep_first_lanes(load(row + last), seen + i - last, 0));
            means[i] = dot(row, probabilities[top + i], last + kLanes);
        }
        for (Index i = 0; i < count; ++i) {
            float *row = d[top + i], *p = probabilities[top + i];
            for (Index j = 0; j < seen + i; j += kLanes)
                store(row + j, (load(row + j) - means[i]) * load(p + j) * scale);
            clear_after(row, seen + i);
        }
    }
}

float cross_entropy(float* logits, Index count, Index target, float weight) {
    const float right = logits[target], peak = pad_and_find_peak(logits, count);
    const float total = exponentiate(logits, count, peak, 1);
    scale_vectors(logits, count, weight / total);
    logits[target] -= weight;
    return peak - right + __builtin_logf(total);
}

// With the student's probabilities p and the teacher's q, the gradient of the cross-entropy is p - q, and
// that of KL(p || q) is p (log p/q - KL).
float distillation(float* logits, Index count, Index target, float weight, Teaching teacher) {
    constexpr float kAbsent = -1e30f;  // past the row's end. It is finite, so that zero times it is zero.
    Floats peaks = splat(kAbsent), teacher_peaks = peaks;
    for (Index j = 0; j < count; j += kLanes) {
        peaks = larger(peaks, load(logits + j, count - j, kAbsent));
        teacher_peaks = larger(teacher_peaks, load(teacher.logits + j, count - j, kAbsent));
    }
    const float peak = fold(peaks, larger), teacher_peak = fold(teacher_peaks, larger);
    const float right = logits[target] - peak;

    Floats totals = {}, teacher_totals = {}, weighted = {};  // p and q are not yet divided by their totals
    for (Index j = 0; j < count; j += kLanes) {
        const Floats log_p = load(logits + j, count - j, kAbsent) - peak;
        const Floats log_q = load(teacher.logits + j, count - j, kAbsent) - teacher_peak;
        const Floats p = two_to_the(log_p * log2_e), q = two_to_the(log_q * log2_e);
        totals += p, teacher_totals += q;
        weighted += teacher.reverse ? p * (log_p - log_q) : q * log_p;
        store(logits + j, p, count - j);
        store(teacher.logits + j, teacher.reverse ? log_p - log_q : q, count - j);
    }
    const float total = fold(totals, plus), teacher_total = fold(teacher_totals, plus), own = weight / total;

    if (teacher.reverse) {
        const float mean = fold(weighted, plus) / total;
        for (Index j = 0; j < count; ++j) logits[j] *= own * (teacher.logits[j] - mean);
        return mean + __builtin_logf(teacher_total / total);
    }
    const float taught = teacher.share / teacher_total;
    for (Index j = 0; j < count; ++j) logits[j] = own * logits[j] - weight * taught * teacher.logits[j];
    logits[target] -= weight * (1 - teacher.share);
    return __builtin_logf(total) - taught * fold(weighted, plus) - (1 - teacher.share) * right;
}

}  // namespace
}  // namespace gptcli::training

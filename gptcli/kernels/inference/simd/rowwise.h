// Norms, activations and the softmax, on one token's row.
#pragma once

#include "primitives.h"

namespace gptcli {
namespace {

// e^x = 2^n e^r for a whole n and a small r, where a short Taylor series is as exact as a float.
// x must be at most 80.
inline Floats exponential(Floats x) {
    const Floats rounded = multiply_add(x, splat(1.44269504f), splat(kRounder));
    const Floats n = rounded - kRounder;
    // ln 2 comes in two parts, the first so short that its product with n is exact.
    const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    Floats series = splat(1.0f / 5040);
    for (float term : kTerms) series = multiply_add(series, r, splat(term));
    const Floats power = Floats((Words(rounded) + 127) << 23);
    return x < -80 ? Floats{} : series * power;
}

// x times the sigmoid of `gate`.
inline Floats gated(Floats x, Floats gate) { return x / (1 + exponential(-larger(splat(-80), gate))); }

void normalize(const float* x, Index size, bool centered, float eps, const float* weight, const float* bias,
               float* out) {
    Floats total = {}, squares = {};
    for (Index i = 0; centered && i < size; i += kLanes) total += load(x + i, size - i);
    const float mean = sum(total) / size;
    for (Index i = 0; i < size; i += kLanes) {
        const Floats deviation = load(x + i, size - i, mean) - mean;
        squares = multiply_add(deviation, deviation, squares);
    }
    const float scale = 1 / __builtin_sqrtf(sum(squares) / size + eps);
    for (Index i = 0; i < size; i += kLanes) {
        const Floats y = (load(x + i, size - i) - mean) * scale * load(weight + i, size - i);
        store(out + i, bias ? y + load(bias + i, size - i) : y, size - i);
    }
}

void activate(Activation kind, float* x, Index size) {
    for (Index i = 0; i < size; i += kLanes) {
        Floats y = load(x + i, size - i);
        if (kind == Activation::swiglu) {
            y = gated(y, y) * load(x + size + i, size - i);
        } else if (kind != Activation::relu) {  // GELU, where (1 + tanh u) / 2 is the sigmoid of 2u
            y = gated(y, 1.59576912f * y * (1 + 0.044715f * y * y));
            if (kind == Activation::geglu) y = y * load(x + size + i, size - i);
        } else {
            y = larger(Floats{}, y);
        }
        store(x + i, y, size - i);
    }
}

void gate(float* x, const float* gates, Index size, bool silu) {
    for (Index i = 0; i < size; i += kLanes) {
        const Floats y = load(x + i, size - i), by = load(gates + i, size - i);
        store(x + i, gated(silu ? y * by : y, by), size - i);
    }
}

Exponentials exponentiate(float* scores, Index size, const float* factors) {
    const float never = -__builtin_inff();
    Floats most = splat(never), total = {};
    for (Index i = 0; i < size; i += kLanes) most = larger(most, load(scores + i, size - i, never));
    const float largest = highest(most);
    for (Index i = 0; i < size; i += kLanes) {
        const Floats weights = exponential(load(scores + i, size - i, never) - largest);
        store(scores + i, factors ? weights * load(factors + i, size - i) : weights, size - i);
        total += weights;
    }
    return {largest, sum(total)};
}

}  // namespace
}  // namespace gptcli

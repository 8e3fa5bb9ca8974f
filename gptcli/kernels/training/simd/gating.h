// Gates and short causal convolutions, forward and backward. A result may take the place of an input.
#pragma once

#include "../operations.h"
#include "primitives.h"

namespace gptcli::training {
namespace {

// Calls work(row, column, numbers left in the row) for each vector of m.
template <class Work>
GPTCLI_INLINE void for_each_vector(Matrix m, const Work& work) {
    for (Index i = 0; i < m.rows; ++i)
        for (Index j = 0; j < m.columns; j += kLanes) work(i, j, m.columns - j);
}

struct Opening {
    Floats value, slope;
};

GPTCLI_INLINE Opening opening(Floats x, Gate kind) {
    if (kind == Gate::linear) return {x, splat(1)};
    const Floats s = sigmoid(x);
    return kind == Gate::sigmoid ? Opening{s, s * (1 - s)} : Opening{x * s, s * (1 + x * (1 - s))};
}

void gate(Matrix y, Matrix x, Matrix gates, Gate kind) {
    for_each_vector(y, [&](Index i, Index j, Index left) {
        store(y[i] + j, load(x[i] + j, left) * opening(load(gates[i] + j, left), kind).value, left);
    });
}

void gate_backward(Matrix x, Matrix gates, Matrix d_y, Gate kind) {
    for_each_vector(x, [&](Index i, Index j, Index left) {
        const Floats d = load(d_y[i] + j, left);
        const auto [value, slope] = opening(load(gates[i] + j, left), kind);
        store(gates[i] + j, d * load(x[i] + j, left) * slope, left);
        store(x[i] + j, d * value, left);
    });
}

// The taps that fall within a row's sequence. They count back from the last, which weighs the row itself.
GPTCLI_INLINE Index reach(const Filter& filter, Index row) {
    return smaller(filter.taps.rows, filter.positions[row] + 1);
}

GPTCLI_INLINE Floats filtered(Matrix x, const Filter& filter, Index i, Index j, Index left) {
    Floats total = {};
    for (Index back = 0; back < reach(filter, i); ++back)
        total += load(filter.taps[filter.taps.rows - 1 - back] + j, left) * load(x[i - back] + j, left);
    return total;
}

void convolve(Matrix y, Matrix x, Filter filter) {
    for_each_vector(y, [&](Index i, Index j, Index left) {
        store(y[i] + j, opening(filtered(x, filter, i, j, left), filter.activation).value, left);
    });
}

// From the last row up, so that no row of x is needed once it holds a gradient.
void convolve_backward(Matrix x, Matrix d_y, Matrix d_taps, Filter filter) {
    const Index last = filter.taps.rows - 1;
    for (Index i = x.rows - 1; i >= 0; --i) {
        Index ahead = 1;  // the rows from this one on that see it
        while (i + ahead < x.rows && ahead < reach(filter, i + ahead)) ++ahead;
        for_each_vector(x.row(i), [&](Index, Index j, Index left) {
            Floats d = load(d_y[i] + j, left);
            if (filter.activation != Gate::linear) {
                d *= opening(filtered(x, filter, i, j, left), filter.activation).slope;
                store(d_y[i] + j, d, left);
            }
            for (Index back = 0; d_taps.data && back < reach(filter, i); ++back) {
                float* const sums = d_taps[last - back] + j;
                store(sums, load(sums, left) + d * load(x[i - back] + j, left), left);
            }
            Floats total = d * load(filter.taps[last] + j, left);
            for (Index k = 1; k < ahead; ++k)
                total += load(filter.taps[last - k] + j, left) * load(d_y[i + k] + j, left);
            store(x[i] + j, total, left);
        });
    }
}

}  // namespace
}  // namespace gptcli::training

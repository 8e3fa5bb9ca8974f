// Gates and short causal convolutions, forward and backward.
#pragma once

#include "rowwise.h"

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

// Calls visit(tap, row) for each row that a row sees, from itself back.
template <class Visit>
GPTCLI_INLINE void for_each_tap(const Filter& filter, Index row, const Visit& visit) {
    for (Index tap = filter.taps.rows - 1; tap >= 0; --tap, row -= filter.gaps[row]) {
        visit(tap, row);
        if (filter.gaps[row] == 0) break;
    }
}

// to += x y, for rows of n numbers.
GPTCLI_INLINE void add_product(float* to, const float* x, const float* y, Index n) {
    for (Index j = 0, left = n; left > 0; j += kLanes, left -= kLanes)
        store(to + j, load(to + j, left) + load(x + j, left) * load(y + j, left), left);
}

GPTCLI_INLINE void filter_row(Matrix y, Matrix x, const Filter& filter, Index i) {
    clear(y);
    const Index n = x.columns;
    for_each_tap(filter, i, [&](Index tap, Index t) { add_product(y[0], filter.taps[tap], x[t], n); });
}

void convolve(Matrix y, Matrix x, Filter filter) {
    for (Index i = 0; i < y.rows; ++i) {
        filter_row(y.row(i), x, filter, i);
        if (filter.activation == Gate::linear) continue;
        for_each_vector(y.row(i), [&](Index, Index j, Index left) {
            store(y[i] + j, opening(load(y[i] + j, left), filter.activation).value, left);
        });
    }
}

void convolve_backward(Matrix x, Matrix d_y, Matrix d_taps, Filter filter) {
    const Index n = x.columns;
    for (Index i = 0; i < x.rows; ++i) {
        if (filter.activation != Gate::linear) {
            const Matrix y = {thread_scratch(), 1, n, 0};
            filter_row(y, x, filter, i);
            for_each_vector(y, [&](Index, Index j, Index left) {
                const Floats slope = opening(load(y[0] + j, left), filter.activation).slope;
                store(d_y[i] + j, load(d_y[i] + j, left) * slope, left);
            });
        }
        if (d_taps.data)
            for_each_tap(filter, i, [&](Index tap, Index t) { add_product(d_taps[tap], d_y[i], x[t], n); });
    }
    for (Index i = 0; i < x.rows; ++i) {
        clear(x.row(i));
        for_each_tap(filter, i, [&](Index tap, Index t) { add_product(x[t], d_y[i], filter.taps[tap], n); });
    }
}

}  // namespace
}  // namespace gptcli::training

// The step of Muon in gptcli/training/optimizers.py, with less arithmetic.
//
// Newton-Schulz replaces X with P X, where P is a polynomial in the Gram matrix G = X Xᵀ. That replaces G
// with P G P, so the iteration can run on the small square G alone and multiply X once, by the product of
// all the P. These are all polynomials in one symmetric matrix, so half of each product is enough.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "memory.h"
#include "operations.h"
#include "threads.h"

namespace gptcli::training {

class Muon {
public:
    struct Task {
        Matrix weight, gradient, velocity;
    };
    struct Settings {
        float rate, weight_decay, momentum;
    };
    using Coefficients = std::vector<std::array<float, 3>>;

    Muon(const Operations& ops, Coefficients coefficients) : ops(ops), coefficients(std::move(coefficients)) {}

    void step(std::vector<Task> tasks, Settings settings, int threads) {
        // The largest go first, so that the threads finish together.
        std::ranges::sort(tasks, std::greater(), [](const Task& t) { return t.weight.rows * t.weight.columns; });
        Index needed = 0;
        for (const Task& task : tasks) needed = std::max(needed, scratch_size(task.weight));
        if (needed > scratch_floats || threads > std::ssize(scratches)) {
            scratches.clear();
            memory = {};
            scratch_floats = needed;
            for (int i = 0; i < threads; ++i) scratches.push_back(memory.floats(needed));
        }
        run_tasks(tasks.size(), threads, [&](Index i, int worker) { update(tasks[i], settings, scratches[worker]); });
    }

private:
    static Index scratch_size(Matrix m) {
        const Index side = smaller(m.rows, m.columns);
        const Index either_way = std::max(m.rows * padded_stride(m.columns), m.columns * padded_stride(m.rows));
        return 2 * either_way + 4 * side * padded_stride(side);
    }

    void update(const Task& task, Settings settings, float* scratch) const {
        const auto take = [&](Index rows, Index columns) {
            const Matrix m = {scratch, rows, columns, padded_stride(columns)};
            scratch += rows * m.stride;
            return m;
        };
        const auto [weight, gradient, velocity] = task;
        const Index rows = weight.rows, columns = weight.columns, side = smaller(rows, columns);
        const Matrix x = take(rows, columns), gram = take(side, side);
        ops.mix(velocity, settings.momentum, velocity, 1 - settings.momentum, gradient);
        ops.mix(x, settings.momentum, velocity, 1 - settings.momentum, gradient);

        const bool tall = rows >= columns;
        const Matrix upright = tall ? x : take(columns, rows);
        if (!tall) ops.transpose(upright, x);
        multiply_symmetric(gram, upright, upright);
        float squared_norm = 0;
        for (Index i = 0; i < side; ++i) squared_norm += gram[i][i];
        squared_norm = std::max(squared_norm, 1e-24f);
        scale(gram, 1 / squared_norm);

        const Matrix factor = iterate(gram, take(side, side), take(side, side), take(side, side));
        const float stretch = std::sqrt(std::max(1.0f, float(rows) / columns));
        scale(factor, -settings.rate * stretch / std::sqrt(squared_norm));
        const Matrix change = tall ? take(rows, columns) : Matrix{upright.data, rows, columns, x.stride};
        if (tall) ops.multiply(change, x, factor, {});
        else ops.multiply(change, factor, x, {});
        ops.mix(weight, 1 - settings.rate * settings.weight_decay, weight, 1, change);
    }

    // The product of all the polynomials. It uses up `gram` and lies in one of the other three.
    Matrix iterate(Matrix gram, Matrix product, Matrix polynomial, Matrix spare) const {
        for (std::size_t step = 0; step < coefficients.size(); ++step) {
            const auto [a, b, c] = coefficients[step];
            multiply_symmetric(polynomial, gram, gram);
            ops.mix(polynomial, b, gram, c, polynomial);
            for (Index i = 0; i < gram.rows; ++i) polynomial[i][i] += a;
            if (step + 1 < coefficients.size()) {
                multiply_symmetric(spare, polynomial, gram);
                multiply_symmetric(gram, spare, polynomial);
            }
            if (step > 0) multiply_symmetric(spare, polynomial, product);
            std::swap(product, step > 0 ? spare : polynomial);
        }
        return product;
    }

    // c = aᵀ b, where that is known to be symmetric.
    void multiply_symmetric(Matrix c, Matrix a, Matrix b) const {
        ops.multiply(c, a, b, {.transpose_a = true, .triangle = Triangle::lower_result});
        ops.mirror(c);
    }

    void scale(Matrix m, float factor) const { ops.mix(m, factor, m, 0, m); }

    const Operations& ops;
    const Coefficients coefficients;
    Memory memory;
    Index scratch_floats = 0;
    std::vector<float*> scratches;
};

}  // namespace gptcli::training

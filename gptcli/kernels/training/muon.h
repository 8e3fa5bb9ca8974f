// The step of Muon in gptcli/training/optimizers.py, with less arithmetic.
//
// Newton-Schulz replaces X with P X, where P is a polynomial in the Gram matrix G = X Xᵀ. That replaces G
// with P G P, so the iteration can run on the small square G alone and multiply X once, by the product of
// all the P. These are all polynomials in one symmetric matrix, so half of each product is enough.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "memory.h"
#include "operations.h"

namespace gptcli::training {

class Muon {
public:
    using Coefficients = std::vector<std::array<float, 3>>;

    Muon(const Operations& ops, Coefficients coefficients, float momentum, Format format)
        : ops(ops), coefficients(std::move(coefficients)), momentum(momentum), format(format) {}

    static Index scratch_size(Matrix m) {
        const Index side = smaller(m.rows, m.columns);
        return 2 * m.rows * padded_stride(m.columns) + m.columns * padded_stride(m.rows) +
               4 * side * padded_stride(side);
    }

    void step(Matrix weight, Matrix gradient, Matrix velocity, float rate, float keep, float* scratch) const {
        const auto take = [&](Index rows, Index columns) {
            const Matrix m = {scratch, rows, columns, padded_stride(columns)};
            scratch += rows * m.stride;
            return m;
        };
        const Index rows = weight.rows, columns = weight.columns, side = smaller(rows, columns);
        const Matrix x = take(rows, columns), gram = take(side, side);
        ops.mix(velocity, momentum, velocity, 1 - momentum, gradient);
        ops.mix(x, momentum, velocity, 1 - momentum, gradient);

        const bool tall = rows >= columns;
        const Matrix upright = tall ? x : take(columns, rows);
        if (!tall) ops.transpose(upright, x);
        multiply_symmetric(gram, upright, upright, format);
        float squared_norm = 0;
        for (Index i = 0; i < side; ++i) squared_norm += gram[i][i];
        squared_norm = std::max(squared_norm, 1e-24f);
        ops.scale(gram, 1 / squared_norm);

        const Matrix factor = iterate(gram, take(side, side), take(side, side), take(side, side));
        const float stretch = std::sqrt(std::max(1.0f, float(rows) / columns));
        ops.scale(factor, -rate * stretch / std::sqrt(squared_norm));
        const Matrix change = take(rows, columns);
        if (tall) ops.multiply(change, x, factor, {});
        else ops.multiply(change, factor, x, {});
        ops.mix(weight, keep, weight, 1, change);
    }

private:
    // The product of all the polynomials. It overwrites `gram`, and is returned in one of the other three.
    Matrix iterate(Matrix gram, Matrix product, Matrix polynomial, Matrix spare) const {
        for (std::size_t step = 0; step < coefficients.size(); ++step) {
            const auto [a, b, c] = coefficients[step];
            // The first steps multiply small eigenvalues by thousands, and any rounding with them.
            const Format narrow = step < 2 ? Format::fp32 : format;
            multiply_symmetric(polynomial, gram, gram, narrow);
            ops.mix(polynomial, b, gram, c, polynomial);
            for (Index i = 0; i < gram.rows; ++i) polynomial[i][i] += a;
            if (step + 1 < coefficients.size()) {
                multiply_symmetric(spare, polynomial, gram, narrow);
                multiply_symmetric(gram, spare, polynomial, narrow);
            }
            if (step > 0) multiply_symmetric(spare, polynomial, product, Format::fp32);
            std::swap(product, step > 0 ? spare : polynomial);
        }
        return product;
    }

    // c = aᵀ b, where that is known to be symmetric.
    void multiply_symmetric(Matrix c, Matrix a, Matrix b, Format factors) const {
        ops.multiply(c, a, b, {.format = factors, .transpose_a = true, .triangle = Triangle::lower_result});
        ops.mirror(c);
    }

    const Operations& ops;
    const Coefficients coefficients;
    const float momentum;
    const Format format;
};

}  // namespace gptcli::training

// Each kernel against plain loops or the portable one, at sizes that leave every kind of remainder.
#include <algorithm>

#include "checks.h"
#include "weights.h"

namespace {

const Kernels& reference = kPortableKernels;

// Gives `multiply` an output, and holds it to sum(token, row).
template <typename Multiply, typename Sum>
void check_product(Index tokens, Index rows, float tolerance, const Multiply& multiply, const Sum& sum) {
    const auto bias = random_floats(rows), shifts = random_floats(tokens);
    std::vector<float> found(tokens * rows), expected = found;
    multiply(Output{found.data(), rows, bias.data(), shifts.data()});
    for (Index i = 0; i < tokens * rows; i++)
        expected[i] = sum(i / rows, i % rows) + bias[i % rows] + shifts[i / rows];
    CHECK(close(found, expected, tolerance));
}

void check_float_product(const Kernels& kernels) {
    const Index rows = between(1, 150), columns = between(1, 40), tokens = between(1, 14);
    const Index stride = columns * kTile, tiles = ceil_div(rows, kTile), split = between(0, tiles);
    const auto inputs = random_floats(tokens * columns), matrix = random_floats(tiles * stride);
    const auto multiply = [&](const Output& output) {
        const FloatProduct product{matrix.data(), stride,  rows,   columns,
                                   inputs.data(), columns, tokens, output};
        kernels.multiply_floats(product, split, tiles);
        kernels.multiply_floats(product, 0, split);
    };
    check_product(tokens, rows, 1e-5f, multiply, [&](Index t, Index row) {
        double sum = 0;
        for (Index i = 0; i < columns; i++)
            sum += inputs[t * columns + i] * matrix[row / kTile * stride + i * kTile + row % kTile];
        return sum;
    });
}

void check_half_product(const Kernels& kernels, bool is_bfloat16) {
    const Index rows = between(1, 150), columns = between(1, 70), tokens = between(1, 14);
    const auto inputs = random_floats(tokens * columns);
    const auto halves = random_halves(rows * columns, 2);  // of moderate size in either type
    const Matrix matrix{.rows = rows, .columns = columns, .halves = {{halves.data(), is_bfloat16, 0, rows}}};
    const auto multiply = [&](const Output& output) {
        std::vector<float> room(round_up(rows, kTile) * columns);
        kernels.multiply_halves(
            {halves.data(), is_bfloat16, rows, columns, inputs.data(), columns, tokens, output}, room.data());
    };
    std::vector<float> weights(columns);
    check_product(tokens, rows, 1e-5f, multiply, [&](Index t, Index row) {
        matrix.read_row(reference, row, weights.data());
        double sum = 0;
        for (Index i = 0; i < columns; i++) sum += inputs[t * columns + i] * weights[i];
        return sum;
    });
}

// From floats, as attention does it. `extreme` makes the sums as large as they can be.
template <typename Code>
void check_short_product(const Kernels& kernels, bool extreme) {
    const Index rows = between(1, 90), columns = between(1, extreme ? 300 : 40), tokens = between(1, 14);
    const Index padded = round_up(columns, kTile), stride = round_up(columns, 2) * kTile;
    auto inputs = random_floats(tokens * columns), floats = random_floats(rows * columns);
    if (extreme) std::ranges::fill(inputs, -3.0f), std::ranges::fill(floats, 2.0f);
    std::vector<std::int16_t> shorts(tokens * padded);
    std::vector<Code> matrix(ceil_div(rows, kTile) * stride), codes(padded);
    std::vector<float> input_scales(tokens), row_scales(round_up(rows, kTile));
    for (Index t = 0; t < tokens; t++)
        input_scales[t] = kernels.round_to_shorts(&inputs[t * columns], columns, &shorts[t * padded]);
    for (Index row = 0; row < rows; row++) {
        const float* x = &floats[row * columns];
        if constexpr (sizeof(Code) == 1) row_scales[row] = kernels.round_to_bytes(x, columns, codes.data());
        else row_scales[row] = kernels.round_to_shorts(x, columns, codes.data());
        for (Index i = 0; i < columns; i++) matrix[row / kTile * stride + paired(row % kTile, i)] = codes[i];
    }
    const auto multiply = [&](const Output& output) {
        const ShortProduct<Code> product{
            matrix.data(), row_scales.data(),   stride, rows,   ceil_div(columns, 2),
            shorts.data(), input_scales.data(), padded, tokens, output,
            nullptr};
        if constexpr (sizeof(Code) == 1) kernels.multiply_bytes(product);
        else kernels.multiply_shorts(product);
    };
    check_product(tokens, rows, sizeof(Code) == 1 ? 2e-2f : 6e-4f, multiply, [&](Index t, Index row) {
        double sum = 0;
        for (Index i = 0; i < columns; i++) sum += inputs[t * columns + i] * floats[row * columns + i];
        return sum;
    });
}

// Each channel must be as exact as its own range allows, however large the others are.
void check_rounded_keys(const Kernels& kernels, Index pairs) {
    const Index dim = 2 * pairs;
    const auto at = [&](Index position, Index d) {
        return position / kTile * dim * kTile + paired(position % kTile, d);
    };
    std::vector<std::int16_t> keys(kPage * dim);
    std::vector<std::int8_t> codes(kPage * dim);
    std::vector<float> key_scales(kPage, 0.5f), scales(dim), centers(dim);
    const auto range = [](Index d) { return d % 3 ? 100 : 10'000; };
    for (Index i = 0; i < kPage * dim; i++) keys[at(i / dim, i % dim)] = 9000 + between(0, range(i % dim));
    kernels.round_keys(keys.data(), key_scales.data(), pairs, {codes.data(), scales.data(), centers.data()});
    for (Index i = 0; i < kPage * dim; i++) {
        const Index d = i % dim, place = at(i / dim, d);
        CHECK(std::fabs(centers[d] + codes[place] * scales[d] - 0.5f * keys[place]) <= 0.5f * range(d) / 500);
    }
}

// `extreme` makes every product as large as it can be, where 16-bit sums would overflow.
void check_integer_product(const Kernels& kernels, Index bits, Index tokens, bool extreme) {
    const Index rows = between(1, 150), columns = between(1, 100), groups = ceil_div(columns, kGroup);
    const Index tiles = ceil_div(rows, kTile), split = between(0, tiles);
    auto codes = random_bytes(tiles * groups * bits * kTileBytes);
    const auto halves = random_halves(2 * tiles * groups * kTile);
    const auto bytes = random_bytes(tiles * groups * kTile);
    const Half* scales = between(0, 1) ? halves.data() : nullptr;
    const Half* midpoints = between(0, 1) ? halves.data() + bytes.size() : nullptr;
    const std::uint8_t* roots = scales ? nullptr : bytes.data();
    auto center = random_floats(columns), column_scales = random_floats(columns);
    const auto mean_row = random_floats(columns);
    const std::vector<float> zeros(columns, 0), ones(columns, 1);
    if (extreme) center = zeros, column_scales = ones, std::ranges::fill(codes, 255);

    std::vector<InputGroup> inputs(tokens * groups);
    std::vector<float> rounded(tokens * columns);
    for (Index t = 0; t < tokens; t++) {
        const auto x = extreme ? std::vector<float>(columns, t % 2 ? -0.99f : 0.99f) : random_floats(columns);
        double shift =
            kernels.round_input({center.data(), column_scales.data(), mean_row.data(), columns, bits},
                                x.data(), &inputs[t * groups]);
        for (Index i = 0; i < columns; i++) {
            const InputGroup& group = inputs[t * groups + i / kGroup];
            rounded[t * columns + i] = group.codes[i % kGroup] * group.scale;
            CHECK(std::fabs(rounded[t * columns + i] - (x[i] - center[i]) * column_scales[i]) <
                  0.501f * group.scale);
            CHECK(std::ranges::any_of(group.codes, [](int code) { return std::abs(code) >= 31; }));
            shift -= (x[i] - center[i]) * mean_row[i];
        }
        CHECK(std::fabs(shift) < 1e-4);
    }

    const Matrix plain{.rows = rows,
                       .columns = columns,
                       .codes = codes.data(),
                       .scale_roots = roots,
                       .scales = scales,
                       .midpoints = midpoints,
                       .transform = {zeros.data(), ones.data(), zeros.data(), columns, bits}};
    std::vector<float> weights(rows * columns);
    for (Index row = 0; row < rows; row++) plain.read_row(reference, row, &weights[row * columns]);
    std::vector<UnpackedGroup> panel(kPanelTiles * groups);
    const auto multiply = [&](const Output& output) {
        const IntegerProduct product{codes.data(), scales, bits,      rows, groups, inputs.data(),
                                     tokens,       output, midpoints, roots};
        kernels.multiply_integers(product, split, tiles, panel.data());
        kernels.multiply_integers(product, 0, split, panel.data());
    };
    check_product(tokens, rows, 1e-5f, multiply, [&](Index t, Index row) {
        double sum = 0;
        for (Index i = 0; i < columns; i++) sum += rounded[t * columns + i] * weights[row * columns + i];
        return sum;
    });
}

void check_rowwise(const Kernels& kernels, Index size) {
    const auto x = random_floats(2 * size, size % 2 ? 3 : 200), weight = random_floats(size),
               bias = random_floats(size);
    const auto compare = [&](Index length, const auto& apply) {
        std::vector<float> found(x.begin(), x.begin() + length), expected = found;
        apply(kernels, found.data());
        apply(reference, expected.data());
        CHECK(close(found, expected, 1e-5f));
    };
    for (bool centered : {false, true}) {
        compare(size, [&](const Kernels& k, float* y) {
            k.normalize(y, size, centered, 1e-5f, weight.data(), centered ? bias.data() : nullptr, y);
        });
    }
    compare(2 * size, [&](const Kernels& k, float* y) { k.activate(Activation::swiglu, y, size); });
    compare(2 * size, [&](const Kernels& k, float* y) { k.activate(Activation::geglu, y, size); });
    compare(size, [&](const Kernels& k, float* y) { k.activate(Activation::gelu, y, size); });
    compare(size, [&](const Kernels& k, float* y) { k.activate(Activation::relu, y, size); });
    compare(size, [&](const Kernels& k, float* y) {
        const Exponentials found = k.exponentiate(y, size, size % 3 ? weight.data() : nullptr);
        y[0] += found.total + found.largest / 200;
    });
}

void check_exponential(const Kernels& kernels) {
    for (float x = 0; x > -79; x -= 0.0173f) {
        float scores[] = {0, x};
        kernels.exponentiate(scores, 2, nullptr);
        CHECK(std::fabs(scores[1] / std::exp(double(x)) - 1) < 3e-7);
    }
}

void check_halves(const Kernels& kernels) {
    for (Index bits = 0; bits < 0x7C00; bits++) {  // every finite one
        const int exponent = bits / 0x400, fraction = bits % 0x400;
        const float size = exponent ? std::ldexp(0x400 + fraction, exponent - 25) : std::ldexp(fraction, -24);
        CHECK(kernels.to_float(Half(bits)) == size && kernels.to_float(Half(bits | 0x8000)) == -size);
    }
}

}  // namespace

void check_kernels(const Kernels& kernels) {
    for (Index round = 1; round <= 70; round++) {
        check_float_product(kernels);
        check_half_product(kernels, round % 2);
        check_short_product<std::int8_t>(kernels, round % 5 == 0);
        check_short_product<std::int16_t>(kernels, round % 5 == 0);
        for (Index bits : {4, 5, 6, 7, 8})
            check_integer_product(kernels, bits, round % 3 ? round : 1, round % 5 == 0);
        check_rowwise(kernels, round);
    }
    for (Index pairs : {1, 9}) check_rounded_keys(kernels, pairs);
    check_exponential(kernels);
    check_halves(kernels);
}

// The training kernels without Python, so that they can run under qemu.
// Products are held to plain loops, and the model's gradients to differences of its loss.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <utility>

#include "backprop.h"
#include "instruction_sets.h"

using namespace gptcli;
using namespace gptcli::training;

#define CHECK(condition)  \
    ((condition) ? void() \
                 : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::exit(1)))

namespace {

std::mt19937 generator;
Memory memory;

Index between(Index least, Index most) { return std::uniform_int_distribution(least, most)(generator); }

Matrix randomized(Matrix m, float mean, float size) {
    for (Index i = 0; i < m.rows; ++i)
        for (Index j = 0; j < m.columns; ++j) m[i][j] = std::normal_distribution(mean, size)(generator);
    return m;
}

Matrix random_matrix(Index rows, Index columns) { return randomized(memory.matrix(rows, columns), 0, 1); }

double tolerance(Format format) {
    constexpr double kTolerances[] = {1e-4, 0.03, 0.002, 0.15};  // in the order of Format
    return kTolerances[int(format)];
}

Packed packed(const Operations& ops, Matrix m, Format format, bool transposed = false) {
    Packed to = {nullptr, transposed ? m.columns : m.rows, transposed ? m.rows : m.columns, format};
    to.data = memory.floats(to.words());
    ops.pack(to, 0, 0, m, transposed);
    return to;
}

// expected += a b
void add_plain_product(Matrix expected, Matrix a, Matrix b, Product how = {}) {
    for (Index i = 0; i < expected.rows; ++i)
        for (Index k = 0; k < (how.transpose_a ? a.rows : a.columns); ++k)
            for (Index j = 0; j < expected.columns; ++j)
                expected[i][j] +=
                    (how.transpose_a ? a[k][i] : a[i][k]) * (how.transpose_b ? b[j][k] : b[k][j]);
}

void check_close(Matrix found, Matrix expected, double most) {
    for (Index i = 0; i < found.rows; ++i)
        for (Index j = 0; j < found.columns; ++j) CHECK(std::abs(found[i][j] - expected[i][j]) < most);
}

void check_product(const Operations& ops, Format format, Index rows, Index columns, Index depth) {
    const bool is_packed = format == Format::int8 || between(0, 1);
    const Product how = {.format = format,
                         .transpose_a = format != Format::int8 && between(0, 1),
                         .transpose_b = between(0, 1) == 1,
                         .add = between(0, 1) == 1};
    const Matrix a = how.transpose_a ? random_matrix(depth, rows) : random_matrix(rows, depth);
    const Matrix b = how.transpose_b ? random_matrix(columns, depth) : random_matrix(depth, columns);
    const Matrix c = random_matrix(rows, columns), expected = memory.matrix(rows, columns);
    if (how.add) ops.copy(expected, c);
    add_plain_product(expected, a, b, how);
    if (is_packed) ops.multiply_packed(c, a, packed(ops, b, format, how.transpose_b), how);
    else ops.multiply(c, a, b, how);
    check_close(c, expected, tolerance(format) * std::sqrt(depth + 4));
}

void check_adapted_product(const Operations& ops, Format format, Index rows, Index columns, Index depth) {
    const Index rank = between(1, LowRank::kMostRank);
    const Matrix a = random_matrix(rows, depth), b = random_matrix(depth, columns),
                 down = random_matrix(depth, rank);
    const Matrix up = randomized(memory.matrix(rank, columns), 0, 1 / std::sqrt(rank));
    const Matrix c = random_matrix(rows, columns), middle = random_matrix(rows, rank);
    const Matrix expected = memory.matrix(rows, columns), expected_middle = memory.matrix(rows, rank);
    add_plain_product(expected_middle, a, down);
    add_plain_product(expected, a, b);
    add_plain_product(expected, expected_middle, up);
    ops.multiply_adapted(c, a, packed(ops, b, format),
                         {packed(ops, down, format), packed(ops, up, unscaled(format)), middle});
    check_close(middle, expected_middle, tolerance(format) * std::sqrt(depth + 4));
    check_close(c, expected, 2 * tolerance(format) * std::sqrt(depth + 4));
}

// Integer sums are largest where both factors point the same way, whether in all their numbers or in one.
void check_extremes(const Operations& ops, Format format) {
    constexpr Index kDepth = 1700;
    for (const float size : {0.0f, 1e-12f, 1.0f, -1e12f})
        for (const Index used : {Index(1), Index(4), Index(8), kDepth}) {
            const Matrix a = memory.matrix(1, kDepth), c = memory.matrix(1, 1);
            std::fill_n(a.data, used, size);
            ops.multiply_packed(c, a, packed(ops, a, format, true), {});
            CHECK(std::abs(c[0][0] - used * size * size) <= tolerance(format) * used * size * size);
        }
    for (const float bad : {NAN, INFINITY}) {  // or a run that has diverged would go on unnoticed
        const Matrix fine = random_matrix(1, kDepth), spoiled = random_matrix(1, kDepth);
        const Matrix c = memory.matrix(1, 2);
        spoiled[0][300] = bad;
        ops.multiply_packed(c.band(0, 1), spoiled, packed(ops, fine, format, true), {});
        ops.multiply_packed(c.band(1, 1), fine, packed(ops, spoiled, format, true), {});
        CHECK(!std::isfinite(c[0][0]) && !std::isfinite(c[0][1]));
    }
}

// Small shapes, and then ones that are more than a block tall, wide and deep.
void check_products(const Operations& ops, Format format) {
    for (const auto check : {check_product, check_adapted_product}) {
        for (int turn = 0; turn < 20; ++turn)
            check(ops, format, between(1, 20), between(1, 70), between(1, 70));
        check(ops, format, between(150, 300), between(1, 40), between(1, 70));
        check(ops, format, between(1, 20), between(260, 300), between(1, 70));
        check(ops, format, between(1, 12), between(1, 20), between(3100, 3200));
    }
}

void check_that_a_wrong_product_is_noticed() {
    Operations faulty = baseline_operations;
    faulty.multiply_packed = [](Matrix c, Matrix a, Packed b, Product how) {
        baseline_operations.multiply_packed(c, a, b, how);
        baseline_operations.clear(c.band(c.columns - 1, 1));
    };
    for (const Format format : {Format::fp32, Format::int8}) CHECK(!multiplies_correctly(faulty, format));
}

// A model with most switches and mixers, an adapter, dropout, and sequences longer than a tile of queries.
void check_gradients(const Operations& ops, bool replicas) {
    using enum Mixer;
    generator.seed(1);  // the same model on any CPU, however many products were checked before
    const Architecture arch = {.vocab_size = 37,
                               .context = 300,
                               .layers = replicas ? 2 : 4,
                               .width = 20,
                               .heads = 2,
                               .kv_heads = 1,
                               .head_dim = 6,
                               .mlp_width = 25,
                               .positions = Positions::rope,
                               .mlp = replicas ? Activation::swiglu : Activation::geglu,
                               .layer_norm = false,
                               .norm_first = true,
                               .qk_norm = true,
                               .tied_head = true,
                               .qkv_bias = true,
                               .sandwich_norm = true,
                               .scaled_embedding = true,
                               .norm_eps = 1e-5f,
                               .sliding_window = 9,
                               .sliding_layers = {0},
                               .attention_gate = !replicas,
                               .rotary_dim = replicas ? 6 : 4,
                               .delta = {.key_heads = 1, .value_heads = 2, .key_dim = 7, .value_dim = 9},
                               .mixers = {attention, attention, short_conv, delta_net}};
    Backprop backprop(arch, ops, Format::fp32, !replicas);
    std::vector<Matrix> parameters;
    const auto add = [&](const std::string& name, Index rows, Index columns) {
        const Matrix values = {memory.floats(rows * columns), rows, columns, columns};
        parameters.push_back(randomized(values, name.ends_with("norm.weight"), 0.3f));
        backprop.weights.add(name, {values}, true);
    };
    add("embedding.weight", arch.vocab_size, arch.width);
    add("norm.weight", 1, arch.width);
    for (Index layer = 0; layer < arch.layers; ++layer) {
        const std::string block = "blocks." + std::to_string(layer) + ".";
        for (const char* norm : {"attention", "attention_output", "mlp", "mlp_output"})
            add(block + norm + "_norm.weight", 1, arch.width);
        if (arch.mixer(layer) == attention) {
            for (const char* norm : {"attention.q", "attention.k"})
                add(block + norm + "_norm.weight", 1, arch.head_dim);
            add(block + "attention.qkv.weight", arch.qkv_width(), arch.width);
            add(block + "attention.qkv.bias", 1, arch.qkv_width());
            add(block + "attention.out.weight", arch.width, arch.query_width());
        } else if (arch.mixer(layer) == short_conv) {
            add(block + "short_conv.input.weight", 3 * arch.width, arch.width);
            add(block + "short_conv.taps", arch.conv_size, arch.width);
            add(block + "short_conv.out.weight", arch.width, arch.width);
        } else {
            add(block + "delta_net.input.weight", arch.delta.input_width(), arch.width);
            add(block + "delta_net.taps", arch.conv_size, arch.delta.conv_width());
            for (const char* rate : {"delta_net.a_log", "delta_net.dt_bias"})
                add(block + rate, 1, arch.delta.value_heads);
            add(block + "delta_net.norm.weight", 1, arch.delta.value_dim);
            add(block + "delta_net.out.weight", arch.width, arch.delta.value_width());
        }
        add(block + "mlp.up.weight", arch.up_width(), arch.width);
        add(block + "mlp.down.weight", arch.width, arch.mlp_width);
    }
    add("a", 3, arch.width);
    add("b", 11, 3);
    backprop.weights.adapters["blocks.1.mlp.up"].push_back(
        {"a", "b", 3, {7, 11}, 0.5f, replicas ? 0.2f : 0, 9});

    const Matrix table = randomized(memory.matrix(arch.context, arch.rotary_width()), 0, 0.7f);
    Batch batch = {.position_tables = {table, table}, .dropout = 0.1f, .seed = 7, .adapter_dropout = true};
    std::vector<Index> targets;
    for (const Index length : {5, 261, 1, 30}) {
        for (Index position = 0; position < length; ++position) {
            batch.tokens.push_back(between(0, arch.vocab_size - 1));
            batch.positions.push_back(position);
            batch.gaps.push_back(position > 0);
            targets.push_back(between(-5, arch.vocab_size - 1));
        }
        batch.starts.push_back(batch.starts.back() + length);
    }
    std::vector<float> losses(targets.size()), gradients(backprop.weights.size);
    const auto loss = [&](float* sums) {
        backprop.loss(batch, {targets.data(), nullptr, losses.data()}, sums, 1, {2, replicas, 64});
        return std::accumulate(losses.begin(), losses.end(), 0.0);
    };
    loss(gradients.data());

    // Along a parameter's gradient, the loss must rise by that gradient's length.
    float* next = gradients.data();
    for (const Matrix values : parameters) {
        const Matrix gradient = {std::exchange(next, next + values.rows * values.columns), values.rows,
                                 values.columns, values.columns};
        const double length = std::sqrt(ops.sum_of_squares(gradient)), step = std::min(0.004, 0.2 / length);
        const auto moved = [&](double distance) {
            ops.mix(values, 1, values, distance / length, gradient);
            const double result = loss(nullptr);
            ops.mix(values, 1, values, -distance / length, gradient);
            return result;
        };
        CHECK(std::abs((moved(step) - moved(-step)) / (2 * step) - length) < 0.01 * length);
    }
}

}  // namespace

int main() {
    check_that_a_wrong_product_is_noticed();
    CHECK(instruction_sets().size() == claimed_instruction_sets().size());
    for (const InstructionSet& set : instruction_sets()) {
        for (const Format format : set.formats) {
            check_products(*set.operations, format);
            check_extremes(*set.operations, format);
        }
        std::printf("training, %s: passed\n", set.name.c_str());
    }
    for (const bool replicas : {true, false}) check_gradients(*instruction_sets()[0].operations, replicas);
}

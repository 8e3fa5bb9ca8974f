// Whole models of random shape: the same bits however tokens are fed, and close to the portable result.
#include <algorithm>
#include <array>

#include "checks.h"
#include "model.h"

namespace {

struct RandomModel {
    Architecture arch;
    Tensors tensors;

    RandomModel(Index variant, Index bits) : bits_(bits) {
        const Index kv_heads = between(1, 3);
        arch = {.vocab_size = between(2, 70),
                .context = variant < 2 && bits == 8 ? 2 * kPage + 50
                           : variant == 0           ? 100
                                                    : between(2, 40),
                .layers = 2,
                .width = between(8, 50),
                .heads = kv_heads * between(1, 3),
                .kv_heads = kv_heads,
                .head_dim = 2 * between(2, 12),
                .mlp_width = between(1, 70),
                .positions = Positions(variant % 3),
                .mlp = std::array{Activation::swiglu, Activation::gelu, Activation::relu}[variant / 2 % 3],
                .layer_norm = bool(between(0, 1)),
                .norm_first = variant % 4 != 3,
                .qk_norm = bool(between(0, 1)),
                .tied_head = variant % 2 == 1,
                .norm_eps = 1e-5f};
        if (variant % 4 < 2) {  // Gemma's switches
            arch.sandwich_norm = arch.scaled_embedding = true;
            arch.sliding_window = between(1, variant == 1 ? arch.context : 30);
            arch.sliding_layers = {variant % 2};
            arch.rope_tables = arch.positions == Positions::rope ? 2 : 1;
        }
        if (variant >= 6) {  // LFM2's and Qwen3.5's
            const Index key_heads = between(1, 2);
            arch.context = variant == 6 ? kTokensPerPass + 9 : arch.context;
            arch.positions = Positions::rope;
            arch.attention_gate = true;
            arch.rotary_dim = 2 * between(1, arch.head_dim / 2);
            arch.conv_size = between(1, 4);
            arch.delta = {key_heads, key_heads * between(1, 2), between(3, 20), between(8, 70)};
            arch.mixers = {variant == 6 ? Mixer::short_conv : Mixer::attention, Mixer::delta_net};
        }
        add_matrix("embedding", arch.vocab_size, arch.width);
        add_matrix("head", arch.vocab_size, arch.width);
        add("position_embedding.weight", {arch.context, arch.width});
        const Index pairs = ceil_div(arch.positions == Positions::rope ? arch.rotary_width() : arch.width, 2);
        add("frequencies", {arch.rope_tables * pairs});
        for (auto name : {"norm.weight", "center", "scale"}) add(name, {arch.width});
        add_matrix("heads.0.mix", arch.width, 2 * arch.width);
        add_matrix("heads.0.mlp.up", 4 * arch.width, arch.width);
        add_matrix("heads.0.mlp.down", arch.width, 2 * arch.width);
        for (std::string block : {"blocks.0.", "blocks.1."}) {
            for (auto name : {"attention_norm.weight", "mlp_norm.weight", "mlp_norm.bias",
                              "attention_output_norm.weight", "mlp_output_norm.weight"})
                add(block + name, {arch.width});
            for (auto name : {"attention.q_norm.weight", "attention.k_norm.weight"})
                add(block + name, {arch.head_dim});
            add_matrix(block + "attention.qkv", arch.qkv_width(), arch.width);
            add_matrix(block + "attention.out", arch.width, arch.query_width());
            add_matrix(block + "mlp.up", arch.up_width(), arch.width);
            add_matrix(block + "mlp.down", arch.width, arch.mlp_width);
            if (variant >= 6) add_recurrent_mixers(block);
        }
    }

private:
    void add_recurrent_mixers(const std::string& block) {
        add_matrix(block + "short_conv.input", 3 * arch.width, arch.width);
        add_matrix(block + "short_conv.out", arch.width, arch.width);
        add(block + "short_conv.taps", {arch.conv_size, arch.width});
        add_matrix(block + "delta_net.input", arch.delta.input_width(), arch.width);
        add_matrix(block + "delta_net.out", arch.width, arch.delta.value_width());
        add(block + "delta_net.taps", {arch.conv_size, arch.delta.conv_width()});
        for (auto name : {"delta_net.a_log", "delta_net.dt_bias"})
            add(block + name, {arch.delta.value_heads});
        add(block + "delta_net.norm.weight", {arch.delta.value_dim});
    }

    template <typename Number>
    void keep(const std::string& name, const std::vector<Index>& shape, std::vector<Number> numbers) {
        const auto kept = std::make_shared<std::vector<Number>>(std::move(numbers));
        tensors[name] = {kept->data(), sizeof(Number), shape};
        memory_.push_back(kept);
    }

    void add(const std::string& name, const std::vector<Index>& shape, float size = 1) {
        Index count = 1;
        for (Index length : shape) count *= length;
        keep(name, shape, random_floats(count, size));
    }

    void add_matrix(const std::string& name, Index rows, Index columns) {
        const Index tiles = ceil_div(rows, kTile), groups = ceil_div(columns, kGroup);
        if (between(0, 1)) add(name + ".bias", {rows});
        if (bits_ == 16 && name.starts_with("blocks.")) {
            std::vector<std::int16_t> shorts(tiles * kTile * round_up(columns, 2));
            for (auto& code : shorts) code = std::int16_t(between(-1000, 1000));
            keep(name + ".shorts", {tiles, ceil_div(columns, 2), kTile, 2}, std::move(shorts));
            return add(name + ".row_scales", {tiles * kTile}, 5e-4f);
        }
        if (bits_ >= 16 && between(0, 1)) {
            for (Index first = 0, count; first < rows; first += count) {
                count = between(1, rows - first);
                keep(name + ".float16." + std::to_string(first), {count, columns},
                     random_halves(count * columns, 0.25f));
            }
            return;
        }
        if (bits_ >= 16) return add(name + ".weight", {tiles, columns, kTile}, 0.3f);
        keep(name + ".codes", {bits_, tiles, groups, 64}, random_bytes(tiles * groups * bits_ * 64));
        keep(name + ".scales", {tiles, groups, kTile},
             random_halves(tiles * groups * kTile, 1.0f / (1 << bits_)));
        if (bits_ % 2)
            keep(name + ".midpoints", {tiles, groups, kTile}, random_halves(tiles * groups * kTile, 0.1f));
        add(name + ".column_scales", {columns});
        for (auto part : {".center", ".mean_row"}) add(name + part, {columns}, 0.1f);
    }

    Index bits_;
    std::vector<std::shared_ptr<void>> memory_;
};

std::vector<float> prefill(Model& model, const Architecture& arch, const std::vector<Index>& tokens) {
    Cache cache = model.new_cache(1, arch.context, 1);
    std::vector<float> logits(arch.context * arch.vocab_size);
    model.forward(cache, std::vector<Feed>{{0, 0, tokens, arch.context, kNoState, 0}}, logits);
    return logits;
}

}  // namespace

void check_model(const Kernels& kernels) {
    for (Index variant = 0; variant < 8; variant++) {
        for (Index bits : {4, 5, 6, 8, 16, 32}) {
            const RandomModel random(variant, bits);
            const Architecture& arch = random.arch;
            std::vector<Index> tokens(arch.context);
            for (Index& token : tokens) token = between(0, arch.vocab_size - 1);
            ThreadPool three(3), one(1);
            Model model(arch, random.tensors, kernels, three),
                portable(arch, random.tensors, kPortableKernels, one);
            const auto expected = prefill(model, arch, tokens);
            // Instruction sets round a quantised layer's input in different ways.
            CHECK(close(expected, prefill(portable, arch, tokens), bits == 32 ? 1e-4f : 1e-1f));

            const Index half = arch.context / 2, vocab = arch.vocab_size;
            Cache cache = model.new_cache(2, arch.context, 3);
            const std::vector<Index> opening(tokens.begin(), tokens.begin() + half - 1);
            model.forward(cache, std::vector<Feed>{{1, 0, opening, 0, kNoState, 1}}, {});
            model.forward(cache,
                          std::vector<Feed>{{1, half - 1, {tokens[half - 1]}, 0, half > 1 ? 1 : kNoState, 0}},
                          {});
            cache.copy(1, 0, half / 2);
            cache.copy(1, 0, half, half / 2);
            for (Index at = half; at < arch.context; at++) {
                // Slot 1 goes back a token, and saves its state on the way if the model has one.
                std::vector<Feed> both{{0, at, {tokens[at]}, 1, 0, 0},
                                       {1, at - 1, {tokens[at - 1], tokens[at]}, 1}};
                if (variant >= 6) {
                    both[1] = {1, at - 1, {tokens[at - 1]}, 0, at > 1 ? 1 : kNoState, 1};
                    both.push_back({1, at, {tokens[at]}, 1, 1, 2});
                }
                std::vector<float> logits(2 * vocab);
                model.forward(cache, both, logits);
                for (Index i = 0; i < 2 * vocab; i++) CHECK(logits[i] == expected[at * vocab + i % vocab]);
            }

            std::vector<float> state(arch.width), some(vocab, -1);
            model.hidden(cache, std::vector<Feed>{{0, 0, {tokens[0]}, 1, kNoState, 0}}, state);
            const Index last_tile = (vocab - 1) / kTile;
            model.logits(state, some, {&last_tile, 1});
            for (Index i = 0; i < vocab; i++) CHECK(some[i] == (i / kTile == last_tile ? expected[i] : -1));

            const FutureWeights heads(arch.width, 1, random.tensors);
            const auto states = random_floats(2 * arch.width, 1);
            std::vector<float> together(2 * arch.width), alone(arch.width);
            model.future(heads, 0, states, std::span(tokens).first(2), together);
            model.future(heads, 0, std::span(states).last(arch.width), {&tokens[1], 1}, alone);
            CHECK(std::ranges::equal(alone, std::span(together).last(arch.width)));
        }
    }
}

void check_thread_pool() {
    for (Index threads : {1, 2, 7}) {
        ThreadPool pool(threads);
        for (int job = 0; job < 2000; job++) {
            std::vector<int> calls(between(0, 40));
            pool.run(std::ssize(calls), Index(1) << 40, [&](Index task, Index thread) {
                CHECK(thread < threads);
                calls[task]++;
            });
            CHECK(std::ranges::count(calls, 1) == std::ssize(calls));
        }
    }
}

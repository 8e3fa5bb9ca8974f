// The model of gptcli/model/ up to its head, with the backward pass written out.
//
// A layer keeps what its forward pass saw, unless that is cheap to work out again. On the way back, most
// of those matrices are overwritten with their own gradients, since they are not needed again.
#pragma once

#include <variant>

#include "attention.h"
#include "delta_net.h"
#include "short_conv.h"

namespace gptcli::training {

class MLP {
public:
    MLP(Workspace& work, const std::string& name)
        : work(work),
          up_output(work.kept(name + ".up_output", work.arch.up_width())),
          up(work, name + ".up", work.arch.width, up_output.columns, work.arch.bias),
          down(work, name + ".down", work.arch.mlp_width, work.arch.width, work.arch.bias) {}

    void forward(Matrix y, Matrix x, const Pass& pass) {
        up.forward(up_output.top(x.rows), x, pass);
        down.forward(y, activate(x.rows), pass);
    }

    // Replaces x with its gradient.
    void backward(Matrix x, Matrix d_y, const Pass& pass) {
        const Matrix hidden = activate(x.rows);
        down.backward(hidden, d_y, pass);
        work.by_rows(x.rows, [&](Range rows) {
            work.ops.activate_backward(up_output[rows], hidden[rows], work.arch.mlp);
        });
        up.backward(x, up_output.top(x.rows), pass);
    }

private:
    Matrix activate(Index count) const {
        work.by_rows(
            count, [&](Range rows) { work.ops.activate(work.hidden[rows], up_output[rows], work.arch.mlp); });
        return work.hidden.top(count);
    }

    Workspace& work;
    const Matrix up_output;
    Linear up, down;
};

// A block's mixer, of whichever kind. Its tensors are named after that kind.
class AnyMixer {
public:
    AnyMixer(Workspace& work, const std::string& block, Index layer) : mixer(make(work, block, layer)) {}

    void forward(Matrix y, Matrix x, const Pass& pass) {
        std::visit([&](auto& own) { own.forward(y, x, pass); }, mixer);
    }

    void backward(Matrix x, Matrix d_y, const Pass& pass) {
        std::visit([&](auto& own) { own.backward(x, d_y, pass); }, mixer);
    }

private:
    using Kinds = std::variant<Attention, ShortConv, DeltaNet>;

    static Kinds make(Workspace& work, const std::string& block, Index layer) {
        switch (work.arch.mixer(layer)) {
            case Mixer::short_conv: return ShortConv(work, block + ".short_conv");
            case Mixer::delta_net: return DeltaNet(work, block + ".delta_net");
            default: return Attention(work, block + ".attention", layer);
        }
    }

    Kinds mixer;
};

// Half a block: stream += dropout(layer(stream)), with a norm before the layer or after the sum, and
// perhaps one more on the layer's output.
template <class Layer>
class Residual {
public:
    Residual(Workspace& work, const std::string& name, Layer layer, Index dropout_site)
        : work(work),
          site(dropout_site),
          input(work.arch.norm_first ? work.input : work.kept(name + ".input", work.arch.width)),
          norm(work, name + "_norm"),
          layer(std::move(layer)) {
        if (work.arch.sandwich_norm) output_norm.emplace(work, name + "_output_norm");
    }

    void forward(Matrix stream, const Pass& pass) {
        const Matrix x = input.top(stream.rows), branch = work.branch.top(stream.rows);
        work.by_rows(x.rows, [&](Range rows) {
            if (work.arch.norm_first) norm.forward(x, stream, rows);
            else work.ops.copy(x[rows], stream[rows]);
        });
        layer.forward(branch, x, pass);
        work.by_rows(x.rows, [&](Range rows) {
            if (output_norm) output_norm->forward(branch, branch, rows);
            work.ops.dropout(branch[rows], pass.dropout(site).from(rows));
            work.ops.add(stream[rows], branch[rows]);
            if (!work.arch.norm_first) norm.forward(stream, stream, rows);
        });
    }

    void backward(Matrix d_stream, const Pass& pass) {
        const bool needs_copy = output_norm || pass.dropout(site).rate > 0;  // which change the gradient
        const Matrix x = input.top(d_stream.rows), d_branch = needs_copy ? work.branch.top(x.rows) : d_stream;
        if (!work.arch.norm_first) norm.backward(d_stream);
        work.by_rows(x.rows, [&](Range rows) {
            if (needs_copy) work.ops.copy(d_branch[rows], d_stream[rows]);
            work.ops.dropout(d_branch[rows], pass.dropout(site).from(rows));
            if (work.arch.norm_first) norm.recompute(x, rows);
        });
        if (output_norm) output_norm->backward(d_branch);
        layer.backward(x, d_branch, pass);
        if (work.arch.norm_first) norm.add_gradients(x);
        work.by_rows(x.rows, [&](Range rows) {
            if (work.arch.norm_first) norm.backward(x, rows);
            work.ops.add(d_stream[rows], x[rows]);
        });
    }

private:
    Workspace& work;
    const Index site;
    const Matrix input;
    Norm norm;
    std::optional<Norm> output_norm;
    Layer layer;
};

class Block {
public:
    Block(Workspace& work, const std::string& name, Index index)
        : mixer(work, name + ".attention", {work, name, index}, 2 * index + 1),
          mlp(work, name + ".mlp", {work, name + ".mlp"}, 2 * index + 2) {}

    void forward(Matrix stream, const Pass& pass) {
        mixer.forward(stream, pass);
        mlp.forward(stream, pass);
    }

    void backward(Matrix d_stream, const Pass& pass) {
        mlp.backward(d_stream, pass);
        mixer.backward(d_stream, pass);
    }

private:
    Residual<AnyMixer> mixer;
    Residual<MLP> mlp;
};

class Transformer {
public:
    explicit Transformer(Workspace& work)
        : work(work),
          arch(work.arch),
          embedding(work.weights.find_table("embedding.weight", arch.vocab_size, arch.width)),
          stream(work.per_token(arch.width)) {
        if (arch.positions == Positions::learned)
            position_embedding = &work.weights.find("position_embedding.weight", arch.context, arch.width);
        for (Index i = 0; i < arch.layers; ++i) blocks.emplace_back(work, "blocks." + std::to_string(i), i);
        if (arch.norm_first) norm.emplace(work, "norm");
        for (Index i = 0; spacing && i < arch.layers + spacing; i += spacing)
            checkpoints.push_back(work.per_token(arch.width));
    }

    // The buffer where `forward` leaves the hidden states, and where `backward` expects their gradient.
    Matrix states(const Pass& pass) const { return stream.top(pass.rows().count); }

    void forward(const Pass& pass) {
        const Matrix x = states(pass);
        const Matrix positions =
            position_embedding ? position_embedding->values : pass.batch->position_tables[0];
        work.by_rows(x.rows, [&](Range rows) {
            for (Index i = rows.first; i < rows.end(); ++i) {
                embedding.read(work.ops, x.row(i), pass.tokens()[i]);
                if (arch.embedding_scale() != 1) work.ops.scale(x.row(i), arch.embedding_scale());
                if (arch.positions != Positions::rope)
                    work.ops.add(x.row(i), positions.row(pass.positions()[i]));
            }
            work.ops.dropout(x[rows], pass.dropout(0).from(rows));
        });
        for (Index i = 0; i < arch.layers; ++i) {
            if (spacing && i % spacing == 0) copy(checkpoints[i / spacing], x);
            blocks[i].forward(x, pass);
        }
        if (norm) work.by_rows(x.rows, [&](Range rows) { norm->forward(x, x, rows); });
    }

    // Adds the gradients of the last `forward` to `work.gradients`.
    void backward(const Pass& pass) {
        const Matrix d = states(pass);
        if (norm) norm->backward(d);
        for (Index i = arch.layers - 1; i >= 0; --i) {
            if (spacing) recompute(i, pass);
            blocks[i].backward(d, pass);
        }
        work.ops.dropout(d, pass.dropout(0));
        if (position_embedding) add_rows(*position_embedding, pass.positions(), d);
        if (arch.embedding_scale() != 1) work.ops.scale(d, arch.embedding_scale());
        add_rows(embedding, pass.tokens(), d);
    }

private:
    void copy(Matrix to, Matrix from) const {
        work.by_rows(from.rows, [&](Range rows) { work.ops.copy(to[rows], from[rows]); });
    }

    // Recomputes a block's activations from the nearest checkpoint. The next checkpoint serves as scratch.
    void recompute(Index block, const Pass& pass) {
        const Matrix x = checkpoints[block / spacing + 1].top(pass.rows().count);
        copy(x, checkpoints[block / spacing].top(x.rows));
        for (Index i = block - block % spacing; i <= block; ++i) blocks[i].forward(x, pass);
    }

    void add_rows(const Parameter& table, const Index* places, Matrix d) const {
        for (Index i = 0; table.is_trained() && i < d.rows; ++i)
            work.ops.add(work.gradient(table).row(places[i]), d.row(i));
    }

    Workspace& work;
    const Architecture& arch;
    const Parameter& embedding;
    const Parameter* position_embedding = nullptr;
    std::vector<Block> blocks;
    std::optional<Norm> norm;
    const Matrix stream;
    const Index spacing = work.weights.size > 0 ? work.sizes.checkpointing : 0;  // of checkpoints
    // One more than are needed, as scratch for `recompute`.
    std::vector<Matrix> checkpoints;
};

}  // namespace gptcli::training

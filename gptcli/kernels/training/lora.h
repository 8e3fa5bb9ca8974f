// LoRA adapters (Hu et al., 2021), forward and backward.
#pragma once

#include "workspace.h"

namespace gptcli::training {

// The gradient of B, computed transposed, since B has too few columns to fill a vector.
class NarrowGradient {
public:
    NarrowGradient(Workspace& work, Index rank, Index outputs)
        : work(work),
          transposed(
              work.kept("gradient of rank " + std::to_string(rank), rank, outputs, padded_stride(outputs))) {}

    // Adds the gradient for y = scale u Bᵀ.
    void add(const Parameter& b, Matrix u, Matrix d_y, float scale) const {
        work.by_columns(d_y.columns, [&](Range outputs) {
            const Matrix found = transposed.top(u.columns).band(outputs), sums = work.gradient(b)[outputs];
            work.ops.multiply(found, u, d_y.band(outputs), {.transpose_a = true});
            for (Index i = 0; i < sums.rows; ++i)
                for (Index j = 0; j < sums.columns; ++j) sums[i][j] += scale * found[j][i];
        });
    }

private:
    Workspace& work;
    const Matrix transposed;
};

// y += scale dropout(x) Aᵀ Bᵀ, for some of the outputs.
class Adapter {
public:
    Adapter(Workspace& work, const AdapterSpec& spec, Index inputs)
        : work(work),
          spec(spec),
          a(work.weights.find_packed(spec.a, spec.rank, inputs)),
          b(work.weights.find_packed(spec.b, spec.outputs.count, spec.rank)),
          low_rank(work.kept(spec.a, spec.rank)),
          gradient_of_b(work, spec.rank, spec.outputs.count) {}

    void forward(Matrix y, Matrix x, const Pass& pass) {
        const Matrix u = low_rank.top(x.rows);
        work.multiply(u, with_dropout(x, pass), a.forward);
        work.ops.scale(u, spec.scale);
        work.multiply(y.band(spec.outputs), u, b.forward, true);
    }

    void add_gradients(Matrix x, Matrix d_y, const Pass& pass) {
        const Matrix u = low_rank.top(x.rows);
        if (b.is_trained()) gradient_of_b.add(b, u, d_y.band(spec.outputs), 1);
        work.multiply(u, d_y.band(spec.outputs), b.backward);
        work.ops.scale(u, spec.scale);
        work.add_gradient(a, with_dropout(x, pass), u);
    }

    // Adds the adapter's part of the gradient of x. Call it after `add_gradients`.
    void add_input_gradient(Matrix d_x, const Pass& pass) {
        const Matrix d_u = low_rank.top(d_x.rows), d_dropped = work.dropped.part(0, 0, d_x.rows, d_x.columns);
        if (dropout(pass).rate == 0) return work.multiply(d_x, d_u, a.backward, true);
        work.multiply(d_dropped, d_u, a.backward);
        work.by_rows(d_x.rows, [&](Range rows) {
            work.ops.dropout(d_dropped[rows], dropout(pass).from(rows));
            work.ops.add(d_x[rows], d_dropped[rows]);
        });
    }

private:
    Dropout dropout(const Pass& pass) const {
        return pass.dropout(spec.dropout_site, pass.batch->adapter_dropout ? spec.dropout : 0);
    }

    Matrix with_dropout(Matrix x, const Pass& pass) const {
        if (dropout(pass).rate == 0) return x;
        const Matrix dropped = work.dropped.part(0, 0, x.rows, x.columns);
        work.by_rows(x.rows, [&](Range rows) {
            work.ops.copy(dropped[rows], x[rows]);
            work.ops.dropout(dropped[rows], dropout(pass).from(rows));
        });
        return dropped;
    }

    Workspace& work;
    const AdapterSpec spec;
    const Parameter &a, &b;
    const Matrix low_rank;
    const NarrowGradient gradient_of_b;
};

// A layer's product with all its adapters inside it. Their arithmetic is slight, and apart from that
// product they would spend their time on reading and writing the layer's inputs and outputs once more.
class FusedAdapters {
public:
    FusedAdapters(Workspace& work, const std::string& layer, const JointAdapter& joint)
        : work(work),
          joint(joint),
          u(work.kept(layer + ".low_rank", joint.a.values.rows)),
          d_u(work.kept("gradient of low_rank", u.columns)),
          gradient_of_b(work, u.columns, joint.b.values.rows) {}

    void forward(Matrix y, Matrix x, const Parameter& weight) const {
        work.multiply(y, x, weight.forward, {joint.a.forward, joint.b.forward, u.top(x.rows)});
    }

    // Replaces x with its gradient.
    void backward(Matrix x, Matrix d_y, const Parameter& weight) const {
        const Packed input = work.pack_input(x);
        work.multiply(x, d_y, weight.backward, {joint.b.backward, joint.a.backward, d_u.top(x.rows)});
        for (const JointAdapter::Member& member : joint.members) {
            work.add_gradient(*member.a, input, d_u.top(x.rows).band(member.ranks));
            gradient_of_b.add(*member.b, u.top(x.rows).band(member.ranks), d_y.band(member.outputs),
                              member.scale);
        }
    }

private:
    Workspace& work;
    const JointAdapter& joint;
    const Matrix u, d_u;  // x Aᵀ, and its gradient
    const NarrowGradient gradient_of_b;
};

}  // namespace gptcli::training

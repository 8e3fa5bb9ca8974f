// RMSNorm and LayerNorm, forward and backward.
#pragma once

#include "workspace.h"

namespace gptcli::training {

// Normalises each of `groups` equal parts of a row, with the same weights. The parts may lie `spacing`
// apart. The calls that take `rows` run on one thread, so that a caller can fuse them with its other work.
class Norm {
public:
    Norm(Workspace& work, const std::string& name, Index size, Index groups, bool centered, Index spacing = 0)
        : work(work),
          size(size),
          groups(groups),
          spacing(std::max(spacing, size)),
          centered(centered),
          gain(work.weights.find(name + ".weight", 1, size)),
          bias(centered && work.arch.bias ? &work.weights.find(name + ".bias", 1, size) : nullptr),
          unit(work.kept(name + ".unit", groups * size)),
          scales(work.kept(name + ".scales", work.sizes.max_rows, groups, groups)) {}

    Norm(Workspace& work, const std::string& name)
        : Norm(work, name, work.arch.width, 1, work.arch.layer_norm) {}

    void forward(Matrix y, Matrix x, Range rows) {
        for (Index g = 0; g < groups; ++g)
            work.ops.norm(group(y[rows], g), group(x[rows], g), units(g)[rows], scales[rows].band(g, 1),
                          weights());
    }

    // Recomputes the last output, which costs less than keeping it.
    void recompute(Matrix y, Range rows) {
        for (Index g = 0; g < groups; ++g)
            work.ops.norm_again(group(y[rows], g), units(g)[rows], weights());
    }

    // Adds the gradients of the gain and the bias. Call it before `backward`.
    void add_gradients(Matrix d) {
        work.add_bias_gradient(bias, d);
        if (!gain.is_trained()) return;
        work.by_columns(size, [&](Range columns) {
            for (Index g = 0; g < groups; ++g)
                work.ops.add_products(work.gradient(gain).band(columns).data, group(d, g).band(columns),
                                      units(g).band(columns));
        });
    }

    // Turns the gradient of the output into that of the input.
    void backward(Matrix d, Range rows) {
        for (Index g = 0; g < groups; ++g)
            work.ops.norm_backward(group(d[rows], g), units(g)[rows], scales[rows].band(g, 1),
                                   weights());
    }

    // `add_gradients` and `backward`, for all rows.
    void backward(Matrix d) {
        add_gradients(d);
        work.by_rows(d.rows, [&](Range rows) { backward(d, rows); });
    }

private:
    NormWeights weights() const {
        return {gain.values.data, bias ? bias->values.data : nullptr, centered, work.arch.norm_eps};
    }
    Matrix group(Matrix m, Index g) const { return m.band(g * spacing, size); }
    Matrix units(Index g) const { return unit.band(g * size, size); }

    Workspace& work;
    const Index size, groups, spacing;
    const bool centered;
    const Parameter& gain;
    const Parameter* bias;
    const Matrix unit, scales;
};

}  // namespace gptcli::training

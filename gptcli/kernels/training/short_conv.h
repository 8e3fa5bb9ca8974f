// The gated convolution of model/mixers/short_conv.py, forward and backward. It keeps only its projections.
#pragma once

#include "convolution.h"
#include "linear.h"

namespace gptcli::training {

class ShortConv {
public:
    ShortConv(Workspace& work, const std::string& name)
        : work(work),
          projected(work.kept(name + ".projected", 3 * width)),
          project(work, name + ".input", width, projected.columns, false),
          out(work, name + ".out", width, width, false),
          convolution(work, name + ".taps", width, Gate::linear) {}

    void forward(Matrix y, Matrix x, const Pass& pass) {
        project.forward(projected.top(x.rows), x, pass);
        out.forward(y, mix(pass), pass);
    }

    // Replaces x with its gradient.
    void backward(Matrix x, Matrix d_y, const Pass& pass) {
        out.backward(mix(pass), d_y, pass);
        convolution.by_columns([&](Range columns) {
            const auto own = [&](Matrix m) { return m.top(x.rows).band(columns); };
            work.ops.gate_backward(own(convolved), own(output_gate), own(mixed), Gate::linear);
            convolution.backward(gated.top(x.rows), convolved.top(x.rows), columns, pass);
            work.ops.gate_backward(own(values), own(input_gate), own(gated), Gate::linear);
        });
        project.backward(x, projected.top(x.rows), pass);
    }

private:
    Matrix mix(const Pass& pass) const {
        const Index rows = pass.rows().count;
        convolution.by_columns([&](Range columns) {
            const auto own = [&](Matrix m) { return m.top(rows).band(columns); };
            work.ops.gate(own(gated), own(values), own(input_gate), Gate::linear);
            convolution.forward(convolved.top(rows), gated.top(rows), columns, pass);
            work.ops.gate(own(mixed), own(convolved), own(output_gate), Gate::linear);
        });
        return mixed.top(rows);
    }

    Workspace& work;
    const Index width = work.arch.width;
    const Matrix projected;
    const Matrix input_gate = projected.band(0, width), output_gate = projected.band(width, width),
                 values = projected.band(2 * width, width);
    const Matrix gated = work.scratch(0, width), convolved = work.scratch(1, width),
                 mixed = work.scratch(2, width);
    Linear project, out;
    const Convolution convolution;
};

}  // namespace gptcli::training

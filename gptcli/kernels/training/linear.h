// Linear layers, forward and backward.
#pragma once

#include <optional>

#include "lora.h"

namespace gptcli::training {

// y = x Wᵀ + b
class Linear {
public:
    Linear(Workspace& work, const std::string& name, Index inputs, Index outputs, bool has_bias)
        : work(work),
          weight(work.weights.find_packed(name + ".weight", outputs, inputs)),
          bias(has_bias ? &work.weights.find(name + ".bias", 1, outputs) : nullptr) {
        for (const AdapterSpec& spec : work.weights.adapters[name])
            require(spec.outputs.end() <= outputs, spec.b + " reaches past its layer");
        if (const JointAdapter* joint = work.weights.find_joint_adapter(name, weight))
            fused.emplace(work, name, *joint);
        else
            for (const AdapterSpec& spec : work.weights.adapters[name])
                adapters.emplace_back(work, spec, inputs);
    }

    void forward(Matrix y, Matrix x, const Pass& pass) {
        if (fused) fused->forward(y, x, weight);
        else work.multiply(y, x, weight.forward);
        if (bias)
            work.by_rows(y.rows,
                         [&](Range rows) { work.ops.add(y[rows], bias->values.repeated(rows.count)); });
        for (Adapter& adapter : adapters) adapter.forward(y, x, pass);
    }

    // Replaces x with its gradient.
    void backward(Matrix x, Matrix d_y, const Pass& pass) {
        work.add_bias_gradient(bias, d_y);
        work.add_gradient(weight, x, d_y);
        if (fused) return fused->backward(x, d_y, weight);
        for (Adapter& adapter : adapters) adapter.add_gradients(x, d_y, pass);
        work.multiply(x, d_y, weight.backward);
        for (Adapter& adapter : adapters) adapter.add_input_gradient(x, pass);
    }

private:
    Workspace& work;
    const Parameter& weight;
    const Parameter* bias;
    std::optional<FusedAdapters> fused;
    std::vector<Adapter> adapters;  // if they cannot be fused
};

}  // namespace gptcli::training

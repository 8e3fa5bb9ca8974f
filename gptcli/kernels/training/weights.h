// The model as Python describes it: its architecture, and its parameters by the names torch gives them.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "memory.h"
#include "operations.h"

namespace gptcli::training {

enum class Positions { rope, learned, sinusoidal };

// See gptcli/model/architecture.py.
struct Architecture {
    Index vocab_size, context, layers, width, heads, kv_heads, head_dim, mlp_width;
    Positions positions;
    Activation mlp;
    bool layer_norm, norm_first, qk_norm, bias, tied_head;
    float norm_eps;
};

struct Parameter {
    Matrix values;  // torch's memory; a vector is one row
    Index offset;   // of its gradient, where all gradients lie end to end
    // For the matrix of a linear layer: its transpose and itself, packed anew at each step.
    Matrix packed_forward = {}, packed_backward = {};
    bool used = false;
};

class Weights {
public:
    void add(const std::string& name, Matrix values) {
        if (!by_name.emplace(name, Parameter{values, size}).second)
            throw std::invalid_argument(name + " repeats");
        size += values.rows * values.columns;
    }

    Parameter& find(const std::string& name, Index rows, Index columns) {
        const auto found = by_name.find(name);
        if (found == by_name.end() || found->second.values.rows != rows ||
            found->second.values.columns != columns)
            throw std::invalid_argument(name + " is missing or has the wrong shape");
        found->second.used = true;
        return found->second;
    }

    // A parameter that no layer asked for would silently drop out of the model.
    void require_all_used() const {
        for (const auto& [name, parameter] : by_name)
            if (!parameter.used) throw std::invalid_argument(name + " is not part of this architecture");
    }

    Parameter& find_packed(const std::string& name, Index outputs, Index inputs) {
        Parameter& weight = find(name, outputs, inputs);
        if (!weight.packed_forward.data) {
            weight.packed_forward = {memory.floats(inputs * round_up(outputs, row_slack)), inputs, outputs,
                                     0};
            weight.packed_backward = {memory.floats(outputs * round_up(inputs, row_slack)), outputs, inputs,
                                      0};
            packed.push_back(&weight);
        }
        return weight;
    }

    Index size = 0;
    std::vector<Parameter*> packed;

private:
    std::map<std::string, Parameter> by_name;
    Memory memory;
};

}  // namespace gptcli::training

// The table of operations. The build compiles it for each instruction set, and names OPERATIONS after it.
#include "delta_rule.h"
#include "gating.h"
#include "matmul.h"
#include "rowwise.h"

namespace gptcli::training {

const Operations OPERATIONS = {
    .multiply = multiply,
    .multiply_packed = multiply_packed,
    .multiply_adapted = multiply_adapted,
    .pack = pack,
    .transpose = transpose,
    .mirror = mirror,
    .copy = copy,
    .clear = clear,
    .widen = widen,
    .add = add,
    .add_products = add_products,
    .scale = scale,
    .mix = mix,
    .sum_of_squares = sum_of_squares,
    .adamw = adamw,
    .dropout = dropout,
    .norm = norm,
    .norm_again = norm_again,
    .norm_backward = norm_backward,
    .rotate = rotate,
    .activate = activate,
    .activate_backward = activate_backward,
    .gate = gate,
    .gate_backward = gate_backward,
    .convolve = convolve,
    .convolve_backward = convolve_backward,
    .delta_rule = delta_rule,
    .delta_rule_backward = delta_rule_backward,
    .causal_softmax = causal_softmax,
    .causal_softmax_backward = causal_softmax_backward,
    .cross_entropy = cross_entropy,
    .distillation = distillation,
};

}  // namespace gptcli::training

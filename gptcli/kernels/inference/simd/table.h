// All the kernels, compiled for the instruction set of the file that includes this one.
#pragma once

#include "float_product.h"
#include "integer_product.h"
#include "rounding.h"
#include "rowwise.h"

namespace gptcli {
namespace {

constexpr Kernels table(const char* name) {
    return {name,
            multiply_floats<float>,
            multiply_floats<Half>,
            multiply_integers,
            round_input,
            normalize,
            activate,
            exponentiate,
            to_halves,
            to_floats};
}

}  // namespace
}  // namespace gptcli

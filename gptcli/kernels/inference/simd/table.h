// All the kernels, compiled for the instruction set of the file that includes this one.
#pragma once

#include "float_product.h"
#include "half_product.h"
#include "integer_product.h"
#include "recurrence.h"
#include "rounding.h"
#include "rowwise.h"
#include "short_product.h"

namespace gptcli {
namespace {

constexpr Kernels table(const char* name) {
    return {name,
            multiply_floats,
            multiply_integers,
            multiply_shorts<std::int16_t>,
            multiply_shorts<std::int8_t>,
            multiply_halves,
            round_input,
            round_to_shorts,
            round_to_bytes,
            round_keys,
            scale_query,
            normalize,
            activate,
            exponentiate,
            gate,
            convolve,
            delta_rule,
            to_float};
}

}  // namespace
}  // namespace gptcli

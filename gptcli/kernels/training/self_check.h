// Checks an instruction set's products against plain loops, on the running CPU and before any training.
//
// The tests cannot try every CPU, hypervisor and compiler, and a wrong product would not crash a run. It
// would only train a worse model.
#pragma once

#include <cmath>

#include "memory.h"
#include "operations.h"

namespace gptcli::training {

inline bool multiplies_correctly(const Operations& ops, Format format) {
    constexpr Index kRows = 13, kDepth = 101, kColumns = 83;  // every size of tile, and ragged ends
    std::vector<float> room((kRows + kDepth + kRows) * padded_stride(kDepth));
    const Matrix all = {room.data(), kRows + kDepth + kRows, kDepth, padded_stride(kDepth)};
    for (std::size_t i = 0; i < room.size(); ++i) room[i] = float(i * i * 7919 % 1009) / 504 - 1;
    const Matrix a = all.top(kRows), b = all.part(kRows, 0, kDepth, kColumns),
                 c = all.part(kRows + kDepth, 0, kRows, kColumns);

    Packed packed = {nullptr, kDepth, kColumns, format};
    std::vector<float> words(packed.words());
    packed.data = words.data();
    ops.pack(packed, 0, 0, b, false);
    ops.multiply_packed(c, a, packed, {});

    double error = 0, size = 0;
    for (Index i = 0; i < kRows; ++i)
        for (Index j = 0; j < kColumns; ++j) {
            double sum = 0;
            for (Index k = 0; k < kDepth; ++k) sum += a[i][k] * b[k][j];
            error += (c[i][j] - sum) * (c[i][j] - sum), size += sum * sum;
        }
    constexpr double kRounding[] = {1e-5, 0.01, 0.001, 0.05};  // in the order of Format
    return std::sqrt(error / size) < kRounding[int(format)];
}

}  // namespace gptcli::training

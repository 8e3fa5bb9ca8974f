// The builds of simd/ that this CPU can run, and the number formats that each multiplies in.
#pragma once

#include <string>
#include <vector>

#include "../simd/cpu.h"
#include "self_check.h"

namespace gptcli::training {

struct InstructionSet {
    std::string name;
    const Operations* operations;
    std::vector<Format> formats;
};

// The instruction sets that the CPU reports, best first. On Arm, the compiler makes NEON of the baseline.
inline std::vector<InstructionSet> claimed_instruction_sets() {
    using enum Format;
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    if (cpu::has_avx512_vnni()) {
        sets.push_back({"avx512_vnni", &avx512_vnni_operations, {fp32, int16, int8}});
        if (cpu::has_avx512_bf16()) sets.back().formats.push_back(bf16);
    }
    if (cpu::has_avx512()) sets.push_back({"avx512", &avx512_operations, {fp32, int8}});
    if (cpu::has_avx2()) sets.push_back({"avx2", &avx2_operations, {fp32, int16, int8}});
#endif
    sets.push_back({"baseline", &baseline_operations, {fp32, int8}});
    return sets;
}

// The instruction sets that also pass the self-check. A set that is wrong in one format is trusted in none.
inline const std::vector<InstructionSet>& instruction_sets() {
    static const auto checked = [] {
        std::vector<InstructionSet> sets = claimed_instruction_sets();
        std::erase_if(sets, [](const InstructionSet& set) {
            return !std::ranges::all_of(set.formats,
                                        [&](Format f) { return multiplies_correctly(*set.operations, f); });
        });
        return sets;
    }();
    return checked;
}

}  // namespace gptcli::training

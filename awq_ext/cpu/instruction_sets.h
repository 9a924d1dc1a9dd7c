// What this CPU can run.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace awq::cpu {

// The narrowest first.
const std::vector<const InstructionSet*>& usable_sets();

bool multiplies_bfloat16();

}  // namespace awq::cpu

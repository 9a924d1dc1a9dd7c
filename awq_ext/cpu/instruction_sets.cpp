#include "cpu/instruction_sets.h"

namespace awq::cpu {

const std::vector<const InstructionSet*>& usable_sets() {
  static const auto sets = [] {
    std::vector<const InstructionSet*> found{&kernels_baseline};
#ifdef __x86_64__
    // Every CPU with AVX2 has F16C, which not every compiler can ask about.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back(&kernels_avx2);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
      found.push_back(&kernels_avx512);
#endif
    return found;
  }();
  return sets;
}

bool multiplies_bfloat16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");  // every CPU with AMX has it too
#else
  return false;
#endif
}

}  // namespace awq::cpu

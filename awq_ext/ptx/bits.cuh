#pragma once

#include "core/common.h"

namespace awq::ptx {

#if !AWQ_HIP
// (value & mask) | set. Left to itself the compiler spends two instructions on two constants.
AWQ_DEVICE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t set) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(set));
  return result;
}

// One instruction, to about 23 bits. Subnormals count as zero.
AWQ_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
#endif

// kMask's bits of `chosen`, and the others of `rest`. The compiler would fold a later mask in, and spend
// more.
template <uint32_t kMask>
AWQ_DEVICE uint32_t merge(uint32_t chosen, uint32_t rest) {
#if AWQ_HIP
  return (chosen & kMask) | (rest & ~kMask);
#else
  asm("lop3.b32 %0, %1, %2, %0, 0xe2;" : "+r"(rest) : "r"(chosen), "n"(kMask));
  return rest;
#endif
}

// One instruction. exp2f spends three more on subnormal results.
AWQ_DEVICE float exp2(float value) {
#if AWQ_HIP
  return exp2f(value);
#else
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#endif
}

}  // namespace awq::ptx

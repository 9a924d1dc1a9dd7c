// A decoding step's attention, as kernels_py/_ops/ring_attention.py defines it.
#pragma once

#include "cpu/kernels.h"
#include "cpu/operands.h"

namespace awq::cpu {

// The rings hold 16-bit numbers, with a last stride of 1, and share no memory with the rest. 16 divides
// `size`.
struct RingAttention {
  View out, q, k, v, keys, values, sinks, cos, sin, q_gain, k_gain;
  const int64_t *starts, *lengths;
  int64_t batch, tokens, heads, kv_heads, size, capacity, window, rotated_pairs;
  float scale, softcap, eps;
  int is_interleaved, adds_one;
};

void attend(const InstructionSet&, const RingAttention&);

}  // namespace awq::cpu

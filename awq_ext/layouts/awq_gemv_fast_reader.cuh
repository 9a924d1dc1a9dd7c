// The AWQ GEMV-fast layout without tensor cores.
#pragma once

#include "layouts/awq_gemv_fast.h"
#include "layouts/column_reader.cuh"

namespace awq {

template <>
struct NibbleColumns<AwqGemvFast> {
  static constexpr bool kHasOffsets = true;

  static AWQ_DEVICE EightWords fetch(const AwqGemvFast& w, int top, int octet) {
    EightWords block;
    const int shift = top % kChunkDepth / 8 * 4;
    const auto two_rows = [&](uint32_t word) { return word >> shift & 0x000f000f; };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 v =
          static_cast<const uint4*>(w.codes)[w.vector_at(top / kChunkDepth, min(8 * octet + i, w.n - 1))];
      block.word[i] = two_rows(v.x) | two_rows(v.y) << 4 | two_rows(v.z) << 8 | two_rows(v.w) << 12;
    }
    return block;
  }

  static AWQ_DEVICE uint32_t code(const EightWords& block, int row, int column) {
    return nibble(block.word[column], row / 2 + row % 2 * 4);
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup load_group(const AwqGemvFast& w, int group, int octet) {
    OctetGroup result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int64_t at = int64_t{group} * w.n + min(8 * octet + i, w.n - 1);
      result.scales.value[i] = to_float(static_cast<const Scale*>(w.scales)[at]);
      result.offsets.value[i] = to_float(static_cast<const Scale*>(w.offsets)[at]);
      result.zeros.value[i] = biased(0);
    }
    return result;
  }
};

}  // namespace awq

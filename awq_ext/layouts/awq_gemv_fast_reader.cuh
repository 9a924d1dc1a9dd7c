// The AWQ GEMV-fast layout without tensor cores.
#pragma once

#include "layouts/awq_gemv_fast.h"
#include "layouts/column_reader.cuh"

namespace awq {

template <>
struct NibbleColumns<AwqGemvFast> {
  static constexpr bool kHasOffsets = true;

  // The last octet may have only its first half.
  static AWQ_DEVICE unsigned quad(const AwqGemvFast& w, int octet, int half) {
    return min(2 * octet + half, w.n / 4 - 1);
  }

  static AWQ_DEVICE EightWords fetch(const AwqGemvFast& w, int top, int octet) {
    EightWords block;
    const int shift = top % kChunkDepth / 8 * 4;
    const auto two_rows = [&](uint32_t word) { return word >> shift & 0x000f000f; };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 v = static_cast<const uint4*>(
          w.codes)[w.vector_at(top / kChunkDepth, 4 * quad(w, octet, i / 4)) + i % 4 * 2];
      block.word[i] = two_rows(v.x) | two_rows(v.y) << 4 | two_rows(v.z) << 8 | two_rows(v.w) << 12;
    }
    return block;
  }

  static AWQ_DEVICE uint32_t code(const EightWords& block, int row, int column) {
    return nibble(block.word[column], row / 2 + row % 2 * 4);
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup load_group(const AwqGemvFast& w, int group, int octet) {
    const auto load = [&](const void* rows) {
      const uint2* row = static_cast<const uint2*>(rows) + int64_t{group} * (w.n / 4);
      const uint2 low = row[quad(w, octet, 0)], high = row[quad(w, octet, 1)];
      return Octet::widen<Scale>({low.x, low.y, high.x, high.y});
    };
    return {load(w.scales), {}, load(w.offsets)};
  }
};

}  // namespace awq

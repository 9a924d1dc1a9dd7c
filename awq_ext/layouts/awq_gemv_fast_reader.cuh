// The AWQ GEMV-fast layout without tensor cores.
#pragma once

#include "layouts/awq_gemv_fast.h"
#include "layouts/column_reader.cuh"

namespace awq {

template <>
struct NibbleColumns<AwqGemvFast> {
  static constexpr bool kHasOffsets = true;

  // The last octet may have only its first four columns.
  static AWQ_DEVICE bool is_whole(const AwqGemvFast& w, int octet) { return 8 * octet + 4 < w.n; }

  static AWQ_DEVICE EightWords fetch(const AwqGemvFast& w, int top, int octet) {
    EightWords block{};
    const int shift = top % kChunkDepth / 8 * 4;
    const auto two_rows = [&](uint32_t word) { return word >> shift & 0x000f000f; };
    const uint4* quad = static_cast<const uint4*>(w.codes) + w.vector_at(top / kChunkDepth, 8 * octet);
#pragma unroll 1  // eight vectors in flight would spill
    for (int half = 0; half < 2; ++half, quad += is_whole(w, octet) ? w.k / 8 : 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 v = quad[2 * i];
        block.word[i] = block.word[4 + i];
        block.word[4 + i] = two_rows(v.x) | two_rows(v.y) << 4 | two_rows(v.z) << 8 | two_rows(v.w) << 12;
      }
    }
    return block;
  }

  static AWQ_DEVICE uint32_t code(const EightWords& block, int row, int column) {
    return nibble(block.word[column], row / 2 + row % 2 * 4);
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup load_group(const AwqGemvFast& w, int group, int octet) {
    const auto load = [&](const void* rows) {
      const uint2* quads = static_cast<const uint2*>(rows) + int64_t{group} * (w.n / 4) + 2 * octet;
      const uint2 low = quads[0], high = is_whole(w, octet) ? quads[1] : low;
      return Octet::widen<Scale>({low.x, low.y, high.x, high.y});
    };
    return {load(w.scales), {}, load(w.offsets)};
  }
};

}  // namespace awq

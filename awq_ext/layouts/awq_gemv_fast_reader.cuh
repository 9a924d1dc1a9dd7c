// The AWQ GEMV-fast layout without tensor cores.
#pragma once

#include "layouts/awq_gemv_fast.h"
#include "layouts/column_reader.cuh"

namespace awq {

template <>
struct NibbleColumns<AwqGemvFast> {
  static constexpr bool kHasOffsets = true;
  static constexpr bool kRunsAlongK = true;

  // The last octet may have only its first four columns.
  static AWQ_DEVICE bool is_whole(const AwqGemvFast& w, int octet) { return 8 * octet + 4 < w.n; }

  static AWQ_DEVICE ChunkWords fetch(const AwqGemvFast& w, int chunk, int octet) {
    const uint4* low = static_cast<const uint4*>(w.codes) + w.vector_at(chunk, 8 * octet);
    const uint4* high = low + (is_whole(w, octet) ? w.k / 8 : 0);
    ChunkWords words;
#pragma unroll
    for (int i = 0; i < 4; ++i) words.set_vector(i, low[2 * i]), words.set_vector(4 + i, high[2 * i]);
    return words;
  }

  static AWQ_DEVICE float code(const ChunkWords& words, int row, int column) {
    return biased(words.word[4 * column + row % 8 / 2], row / 8 + row % 2 * 4);
  }

  struct PackedGroup {
    uint4 scales, offsets;
  };

  static AWQ_DEVICE PackedGroup fetch_group(const AwqGemvFast& w, int group, int octet) {
    const auto load = [&](const void* rows) {
      const uint2* quads = static_cast<const uint2*>(rows) + int64_t{group} * (w.n / 4) + 2 * octet;
      const uint2 low = quads[0], high = quads[is_whole(w, octet)];
      return uint4{low.x, low.y, high.x, high.y};
    };
    return {load(w.scales), load(w.offsets)};
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup unpack(const PackedGroup& packed, int) {
    return {Octet::widen<Scale>(packed.scales), {}, Octet::widen<Scale>(packed.offsets)};
  }
};

}  // namespace awq

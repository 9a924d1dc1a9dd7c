// The AWQ GEMM layout without tensor cores.
#pragma once

#include "layouts/awq_gemm.h"
#include "layouts/column_reader.cuh"

namespace awq {

template <>
struct NibbleColumns<AwqGemm> {
  static constexpr bool kHasOffsets = false;
  static constexpr bool kRunsAlongK = false;

  static AWQ_DEVICE ChunkWords fetch(const AwqGemm& w, int chunk, int octet) {
    const int top = chunk * kChunkDepth;
    const uint32_t* from = w.codes + int64_t{top} * w.words() + octet;
    const int rows = w.k - top, pitch = w.words();
    ChunkWords words{};
#pragma unroll
    for (int i = 0; i < kChunkDepth; ++i, from += pitch) {
      if (i < rows) words.word[i] = *from;
    }
    return words;
  }

  static AWQ_DEVICE float code(const ChunkWords& words, int row, int column) {
    return biased(words.word[row], AwqGemm::nibble_of(column));
  }

  using PackedGroup = GroupRow;

  static AWQ_DEVICE GroupRow fetch_group(const AwqGemm& w, int group, int octet) {
    return GroupRow::fetch(w, group, octet);
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup unpack(const GroupRow& packed, int) {
    OctetGroup result{Octet::widen<Scale>(packed.scales)};
#pragma unroll
    for (int i = 0; i < 8; ++i) result.zeros.value[i] = biased(packed.zeros, AwqGemm::nibble_of(i));
    return result;
  }
};

}  // namespace awq

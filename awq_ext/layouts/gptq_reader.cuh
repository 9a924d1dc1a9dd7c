// The GPTQ layout without tensor cores.
#pragma once

#include "layouts/column_reader.cuh"
#include "layouts/gptq.h"

namespace awq {

template <>
struct NibbleColumns<Gptq> {
  static constexpr bool kHasOffsets = false;
  static constexpr bool kRunsAlongK = false;

  static AWQ_DEVICE ChunkWords fetch(const Gptq& w, int chunk, int octet) {
    ChunkWords words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* row = w.codes + int64_t{min(4 * chunk + i, w.k / 8 - 1)} * w.n;
      const uint4* from = reinterpret_cast<const uint4*>(row) + 2 * octet;
      words.set_vector(2 * i, from[0]), words.set_vector(2 * i + 1, from[1]);
    }
    return words;
  }

  static AWQ_DEVICE float code(const ChunkWords& words, int row, int column) {
    return biased(words.word[row / 8 * 8 + column], row % 8);
  }

  using PackedGroup = GroupRow;

  static AWQ_DEVICE GroupRow fetch_group(const Gptq& w, int group, int octet) {
    return GroupRow::fetch(w, group, octet);
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup unpack(const GroupRow& packed, int) {
    OctetGroup result{Octet::widen<Scale>(packed.scales)};
#pragma unroll
    for (int i = 0; i < 8; ++i) result.zeros.value[i] = biased(Gptq::zero_points(packed.zeros), i);
    return result;
  }
};

}  // namespace awq

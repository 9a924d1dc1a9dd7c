// The AWQ GEMV layout without tensor cores.
#pragma once

#include "layouts/awq_gemv.h"
#include "layouts/column_reader.cuh"

namespace awq {

template <>
struct NibbleColumns<AwqGemv> {
  static constexpr bool kHasOffsets = false;

  static AWQ_DEVICE EightWords fetch(const AwqGemv& w, int top, int octet) {
    EightWords block;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      block.word[i] = w.codes[int64_t{min(8 * octet + i, w.n - 1)} * (w.k / 8) + top / 8];
    return block;
  }

  static AWQ_DEVICE uint32_t code(const EightWords& block, int row, int column) {
    return nibble(block.word[column], row);
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup load_group(const AwqGemv& w, int group, int octet) {
    OctetGroup result{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int64_t at = int64_t{min(8 * octet + i, w.n - 1)} * w.padded_groups + group;
      result.scales.value[i] = to_float(static_cast<const Scale*>(w.scales)[at]);
      result.zeros.value[i] = biased(nibble(w.zeros[at >> 3], group % 8));
    }
    return result;
  }
};

}  // namespace awq

// The GPTQ layout without tensor cores.
#pragma once

#include "layouts/column_reader.cuh"
#include "layouts/gptq.h"

namespace awq {

template <>
struct NibbleColumns<Gptq> {
  static constexpr bool kHasOffsets = false;

  static AWQ_DEVICE EightWords fetch(const Gptq& w, int top, int octet) {
    const auto* from = reinterpret_cast<const uint4*>(w.codes + int64_t{top / 8} * w.n) + 2 * octet;
    const uint4 words[] = {from[0], from[1]};
    return bit_cast<EightWords>(words);
  }

  static AWQ_DEVICE uint32_t code(const EightWords& block, int row, int column) {
    return nibble(block.word[column], row);
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup load_group(const Gptq& w, int group, int octet) {
    const int64_t at = int64_t{group} * (w.n / 8) + octet;
    const uint32_t zeros = Gptq::zero_points(w.zeros[at]);
    OctetGroup result{Octet::widen<Scale>(static_cast<const uint4*>(w.scales)[at])};
#pragma unroll
    for (int i = 0; i < 8; ++i) result.zeros.value[i] = biased(nibble(zeros, i));
    return result;
  }
};

}  // namespace awq

// The AWQ GEMM layout without tensor cores.
#pragma once

#include "layouts/awq_gemm.h"
#include "layouts/column_reader.cuh"

namespace awq {

template <>
struct NibbleColumns<AwqGemm> {
  static constexpr bool kHasOffsets = false;

  static AWQ_DEVICE EightWords fetch(const AwqGemm& w, int top, int octet) {
    EightWords block;
#pragma unroll
    for (int i = 0; i < 8; ++i) block.word[i] = w.codes[int64_t{min(top + i, w.k - 1)} * w.words() + octet];
    return block;
  }

  static AWQ_DEVICE uint32_t code(const EightWords& block, int row, int column) {
    return AwqGemm::unpack(block.word[row], column);
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup load_group(const AwqGemm& w, int group, int octet) {
    const int64_t at = int64_t{group} * w.words() + octet;
    const uint32_t zeros = w.zeros[at];
    OctetGroup result{Octet::widen<Scale>(static_cast<const uint4*>(w.scales)[at])};
#pragma unroll
    for (int i = 0; i < 8; ++i) result.zeros.value[i] = biased(AwqGemm::unpack(zeros, i));
    return result;
  }
};

}  // namespace awq

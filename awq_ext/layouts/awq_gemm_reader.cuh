// The AWQ GEMM layout without tensor cores: one thread walks down eight columns.
#pragma once

#include "core/numeric.cuh"
#include "layouts/awq_gemm.h"
#include "layouts/column_reader.cuh"

namespace awq {

template <class Scale>
class ColumnReader<AwqGemm, Scale> {
 public:
  using Packed = uint32_t;

  AWQ_DEVICE ColumnReader(const AwqGemm& w, int octet) : w_(w), octet_(octet) {}

  AWQ_DEVICE Packed fetch(int row) const { return w_.codes[int64_t{row} * w_.words() + octet_]; }

  // Exact: a 5-bit integer times a 16-bit float fits fp32. Rows must come in increasing order.
  AWQ_DEVICE Octet decode(Packed word, int row) {
    if (row >= group_end_) enter_group(row / w_.group_size);
    Octet weights;
#pragma unroll
    for (int i = 0; i < 8; ++i) weights.value[i] = (biased(word, i) - zeros_.value[i]) * scales_.value[i];
    return weights;
  }

 private:
  // 2^23 + code, which avoids the slow integer-to-float unit.
  static AWQ_DEVICE float biased(uint32_t word, int column) {
    return __uint_as_float(0x4b000000 | AwqGemm::unpack(word, column));
  }

  AWQ_DEVICE void enter_group(int group) {
    const int64_t at = int64_t{group} * w_.words() + octet_;
    const uint32_t zeros = w_.zeros[at];
    scales_ = Octet::widen<Scale>(static_cast<const uint4*>(w_.scales)[at]);
#pragma unroll
    for (int i = 0; i < 8; ++i) zeros_.value[i] = biased(zeros, i);
    group_end_ = (group + 1) * w_.group_size;
  }

  const AwqGemm& w_;
  int octet_, group_end_ = 0;
  Octet zeros_, scales_;
};

}  // namespace awq

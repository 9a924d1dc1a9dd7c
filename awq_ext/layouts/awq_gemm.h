// The AWQ GEMM checkpoint layout. Eight neighbouring columns share a word:
//
//   nibble   7 6 5 4 3 2 1 0
//   column   7 5 3 1 6 4 2 0
//
//   W[k, n] = (code[k, n] - zero[k / group_size, n]) * scale[k / group_size, n]
#pragma once

#include "layouts/format.h"

namespace awq {

// Contiguous arrays, each aligned to 16 bytes.
struct AwqGemm {
  static constexpr Format kFormat = Format::kAwqGemm;

  const uint32_t* codes;  // [k, n / 8]
  const uint32_t* zeros;  // [k / group_size, n / 8]
  const void* scales;     // [k / group_size, n], fp16 or bf16
  int k, n, group_size;

  AWQ_HOST_DEVICE int words() const { return n / 8; }
  AWQ_HOST_DEVICE int groups() const { return k / group_size; }

  // Where experts follow this one in memory: one of them, and the first so many as one tall matrix.
  AWQ_HOST_DEVICE AwqGemm expert(int64_t index) const {
    const int64_t rows = index * groups();
    return {codes + index * k * words(),
            zeros + rows * words(),
            static_cast<const uint16_t*>(scales) + rows * n,
            k,
            n,
            group_size};
  }
  AwqGemm stacked(int experts) const { return {codes, zeros, scales, experts * k, n, group_size}; }

  static AWQ_HOST_DEVICE int nibble_of(int column) { return column / 2 + column % 2 * 4; }
};

}  // namespace awq

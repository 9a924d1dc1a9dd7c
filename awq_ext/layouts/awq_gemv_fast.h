// The AWQ GEMV-fast checkpoint layout. Four columns by 64 rows take eight 16-byte vectors: two for each
// column, of 32 rows each. Word j of a vector holds these rows:
//
//   nibble   7       6       5       4       3       2       1       0
//   row      2j+25   2j+17   2j+9    2j+1    2j+24   2j+16   2j+8    2j
//
//   W[k, n] = code[k, n] * scale[k / group_size, n] + offset[k / group_size, n]
#pragma once

#include "layouts/format.h"

namespace awq {

// Contiguous arrays, each aligned to 16 bytes.
struct AwqGemvFast {
  static constexpr Format kFormat = Format::kAwqGemvFast;

  const void* codes;    // 16-bit [n / 4, k]
  const void* offsets;  // [k / group_size or more, n], of the scales' type
  const void* scales;   // likewise, fp16 or bf16
  int k, n, group_size;

  AWQ_HOST_DEVICE int groups() const { return k / group_size; }

  // The vector that holds rows 32 * chunk onward of a column.
  AWQ_HOST_DEVICE int64_t vector_at(int chunk, int column) const {
    return int64_t{column / 4} * (k / 8) + chunk / 2 * 8 + column % 4 * 2 + chunk % 2;
  }
};

}  // namespace awq

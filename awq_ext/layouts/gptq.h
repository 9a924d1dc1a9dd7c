// The GPTQ 4-bit checkpoint layout. Eight neighbouring rows share a word of codes, and eight neighbouring
// columns a word of zero points, lowest nibble first. The last group may be short.
//
//   W[k, n] = (code[k, n] - (zero[k / group_size, n] + 1) % 16) * scale[k / group_size, n]
#pragma once

#include "layouts/format.h"

namespace awq {

// Contiguous arrays, each aligned to 16 bytes.
struct Gptq {
  static constexpr Format kFormat = Format::kGptq;

  const uint32_t* codes;  // [k / 8, n]
  const uint32_t* zeros;  // [groups, n / 8]
  const void* scales;     // [groups, n], fp16 or bf16
  int k, n, group_size;

  AWQ_HOST_DEVICE int groups() const { return ceil_div(k, group_size); }

  // Adds one to every nibble, with no carry between them.
  static AWQ_HOST_DEVICE uint32_t zero_points(uint32_t stored) {
    return ((stored & 0x77777777) + 0x11111111) ^ (stored & 0x88888888);
  }
};

}  // namespace awq

// The AWQ GEMV checkpoint layout. Each column is stored whole, and eight neighbouring rows share a word,
// lowest nibble first. So do eight neighbouring groups' zero points.
//
//   W[k, n] = (code[k, n] - zero[k / group_size, n]) * scale[k / group_size, n]
#pragma once

#include "layouts/format.h"

namespace awq {

// Both GEMV layouts pad their group axis with zeros, to this length.
AWQ_HOST_DEVICE constexpr int padded_groups(int k, int group_size) {
  return round_up(k / group_size, group_size == 32 ? 32 : group_size == 64 ? 16 : 8);
}

// Contiguous arrays, each aligned to 16 bytes.
struct AwqGemv {
  static constexpr Format kFormat = Format::kAwqGemv;

  const uint32_t* codes;  // [n, k / 8]
  const uint32_t* zeros;  // [n, padded_groups / 8]
  const void* scales;     // [n, padded_groups], fp16 or bf16
  int k, n, group_size, groups, padded_groups;
};

}  // namespace awq

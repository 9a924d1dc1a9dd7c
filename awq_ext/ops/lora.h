// Adds low-rank adapters' products to the result of a matmul that may join several layers. Plain C++.
#pragma once

#include "core/common.h"
#include "core/device.h"
#include "matmul/matmul.h"

namespace awq {

inline constexpr int kLoraParts = 3;

// One layer's columns of y, and its adapter. Without one, the rank is zero.
struct LoraPart {
  const void *a, *b;  // [rank, k] and [width, rank]
  float scale;
  int rank, start, width;
};

// All are contiguous, x and the adapters are aligned, and k is a multiple of 8.
struct Lora {
  void* out;                     // [m, n], or half as wide with a gate
  const void *y, *x, *residual;  // [m, n], [m, k], and [m, n] or null
  int m, k, n;
  int step;      // between a part's columns
  Gate gate;     // of the first part, which multiplies the second
  bool is_wide;  // whether the adapters are in float32
  LoraPart parts[kLoraParts];
};

int64_t workspace_floats(const Lora& lora);

void launch_lora(const Lora& lora, float* workspace, DType dtype, const Device& device, Stream stream);

}  // namespace awq

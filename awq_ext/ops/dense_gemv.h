// A dense matrix times one token: a model's head, or an MoE's router. Plain C++.
#pragma once

#include "core/common.h"
#include "core/device.h"

namespace awq {

// All are contiguous, and x and the weights are aligned.
struct DenseGemv {
  void* y;                 // [n], in float32 if `is_wide`
  const void *x, *weight;  // [k] and [n, k]
  int k, n;
  bool is_wide;
};

void launch_dense_gemv(const DenseGemv& gemv, DType dtype, const Device& device, Stream stream);

}  // namespace awq

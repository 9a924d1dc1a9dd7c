// The GEMM through the vendor's BLAS, which torch calls for us.
#pragma once

#include <functional>

#include "bindings/torch_api.h"
#include "matmul/plan.h"

namespace awq {

// cuBLAS reads out of bounds where a few rows span 2^31 elements. It gets none further apart than those of
// the widest contiguous x.
inline constexpr int kMaxBlasStride = kMaxTensorCoreDepth;

// Has W dequantized a run of columns at a time, and never holds more than one run. `column_scales` may be
// null.
void multiply_by_blas(const Problem& problem, const Plan& plan, const Buffers& buffers,
                      const DeviceScope& scope, const float* column_scales,
                      const std::function<void(const DenseColumns&)>& dequantize);

}  // namespace awq

// The product through the vendor's BLAS, which torch calls for us.
#pragma once

#include <functional>

#include "bindings/torch_api.h"
#include "matmul/matmul.h"

namespace awq {

// Has W dequantized a run of columns at a time, and never holds more than one run.
void multiply_by_blas(const Problem& problem, const Plan& plan, const Buffers& buffers,
                      const DeviceScope& scope, const std::function<void(const DenseColumns&)>& dequantize);

}  // namespace awq

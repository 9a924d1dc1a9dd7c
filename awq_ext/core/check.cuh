#pragma once

#include "core/runtime.cuh"

namespace awq {

// In device.cu.
[[noreturn]] void throw_cuda_error(cudaError_t status, const char* action);

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw_cuda_error(status, action);
}

}  // namespace awq

#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace awq {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(status));
}

}  // namespace awq

// Describes a GPU through a stand-in for the CUDA runtime, whose queries for large clusters fail.
#include <cuda_runtime.h>

#include <cstdio>

#include "core/device.h"

namespace {
cudaError_t last_error = cudaSuccess;
}

extern "C" {
cudaError_t __wrap_cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
cudaError_t __wrap_cudaSetDevice(int) { return cudaSuccess; }
cudaError_t __wrap_cudaGetDevice(int* index) { return *index = 0, cudaSuccess; }
cudaError_t __wrap_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* code, const void*) {
  code->ptxVersion = 90;
  return cudaSuccess;
}
cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  *value = name == cudaDevAttrComputeCapabilityMinor   ? 0
           : name == cudaDevAttrComputeCapabilityMajor ? 9
                                                       : 65536;
  return cudaSuccess;
}
cudaError_t __wrap_cudaOccupancyMaxActiveClusters(int* count, const void*, const cudaLaunchConfig_t* config) {
  *count = 7;
  return config->gridDim.x <= 2 ? cudaSuccess : last_error = cudaErrorInvalidClusterSize;
}
}

int main() {
  const awq::Device& device = awq::activate_device(0);
  for (int size = 1; size <= awq::kMaxClusterSize; ++size) std::printf("%d ", device.clusters[1][size]);
  std::printf("error %d\n", int(last_error));
}

// Launches a kernel that may use large shared memory, clusters or dependent launch.
#pragma once

#include <set>

#include "core/check.cuh"
#include "core/common.h"
#include "core/device.h"

namespace awq {

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 0;        // blocks along y
  bool uses_pdl = false;  // programmatic dependent launch
  int carveout = 100;     // the percentage of L1 that goes to shared memory
};

template <auto kKernel, class... Arguments>
void launch(const LaunchShape& shape, const Device& device, Stream stream, const Arguments&... arguments) {
#if AWQ_HIP
  kKernel<<<shape.grid, shape.threads, shape.shared_bytes, stream>>>(arguments...);
  check_cuda(cudaGetLastError(), "launch a kernel");
#else
  thread_local std::set<int> prepared_devices;
  // Kernels can share an SM only if they agree on its carve-out.
  if ((shape.shared_bytes > 0 || shape.uses_pdl) && !prepared_devices.count(device.index)) {
    cudaFuncAttributes code{};
    check_cuda(cudaFuncGetAttributes(&code, kKernel), "load a kernel");
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    device.shared_bytes_per_block - int(code.sharedSizeBytes)),
               "raise the shared memory limit");
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, shape.carveout),
               "set the shared memory carve-out");
    prepared_devices.insert(device.index);
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), size_t(shape.shared_bytes),
                            stream,     attributes,          0};
  if (shape.cluster) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {1, unsigned(shape.cluster), 1};
  }
  if (shape.uses_pdl) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  check_cuda(cudaLaunchKernelEx(&config, kKernel, arguments...), "launch a kernel");
#endif
}

}  // namespace awq

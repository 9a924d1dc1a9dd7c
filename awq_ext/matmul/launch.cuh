// From a plan to a launch.
#pragma once

#include <set>

#include "core/check.cuh"
#include "core/numeric.cuh"
#include "matmul/schedule.cuh"

namespace awq {

template <auto kKernel, class... Arguments>
void launch_planned(const Plan& plan, int threads, const Device& device, Stream stream,
                    const Arguments&... arguments) {
  thread_local std::set<int> prepared_devices;
  if (plan.shared_bytes > 0 && !prepared_devices.count(device.index)) {
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    device.shared_bytes_per_block),
               "raise the shared memory limit");
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "set the shared memory carve-out");
    prepared_devices.insert(device.index);
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{
      dim3(plan.blocks, plan.splits), dim3(threads), size_t(plan.shared_bytes), stream, attributes, 0};
  if (plan.cluster) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {1, unsigned(plan.splits), 1};
  }
  if (plan.starts_early) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  check_cuda(cudaLaunchKernelEx(&config, kKernel, arguments...), "launch the matmul");
}

// Each main loop specializes this with a `template <class C> static void launch(matmul, device, stream)`.
template <MainLoop kLoop>
struct Launcher;

template <MainLoop kLoop, class Layout, int kTileIndex = 0>
void launch_tile(const Matmul<Layout>& matmul, const Device& device, Stream stream) {
  if constexpr (kTileIndex == kTileCount) {
    throw std::logic_error("the plan's tile belongs to another main loop");
  } else if (matmul.plan.tile_index != kTileIndex) {
    launch_tile<kLoop, Layout, kTileIndex + 1>(matmul, device, stream);
  } else if constexpr (kTiles[kTileIndex].loop == kLoop) {
    if (matmul.problem.dtype == DType::kFloat16) {
      Launcher<kLoop>::template launch<Config<Layout, Half, Half, kTileIndex>>(matmul, device, stream);
    } else if (matmul.problem.scale_dtype == DType::kFloat16) {
      Launcher<kLoop>::template launch<Config<Layout, BFloat16, Half, kTileIndex>>(matmul, device, stream);
    } else {
      Launcher<kLoop>::template launch<Config<Layout, BFloat16, BFloat16, kTileIndex>>(matmul, device,
                                                                                       stream);
    }
  }
}

template <MainLoop kLoop, class Layout>
void launch_main_loop(const Matmul<Layout>& matmul, const Device& device, Stream stream) {
  launch_tile<kLoop>(matmul, device, stream);
}

}  // namespace awq

#include "core/device.h"

#include <map>

#include "core/check.cuh"

namespace awq {
namespace {

// The runtime reports sm_90 and sm_90a code alike, so the probe tells them apart by its launch bound.
// Reading that needs no launch and no copy, which keeps a first call legal inside a graph capture.
constexpr int kBoundWithWgmma = 128;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(kBoundWithWgmma) void probe() {}
#else
__global__ __launch_bounds__(2 * kBoundWithWgmma) void probe() {}
#endif

int attribute(cudaDeviceAttr name, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, name, index), "read a device attribute");
  return value;
}

int count_clusters(int size, int shared_bytes) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(size), 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(32), size_t(shared_bytes), nullptr, &cluster, 1};
  int count = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&count, probe, &config), "count the clusters that fit");
  return count;
}

Device describe(int index) {
  cudaFuncAttributes code{};
  if (const cudaError_t status = cudaFuncGetAttributes(&code, probe)) {
    const std::string action = "load autoawq-kernels' code for compute capability " +
                               capability_name(compute_capability(index)) +
                               " (`awq-kernels info` lists what this build holds)";
    check_cuda(status, action.c_str());
  }
  Device device;
  device.index = index;
  device.arch = code.ptxVersion;
  device.has_wgmma = code.maxThreadsPerBlock == kBoundWithWgmma;
  device.has_clusters = device.has_dependent_launch = device.arch >= 90;
  device.sms = attribute(cudaDevAttrMultiProcessorCount, index);
  device.shared_bytes_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index);
  device.shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  const int64_t bytes_per_clock = attribute(cudaDevAttrGlobalMemoryBusWidth, index) / 8 * 2;  // both edges
  device.memory_gb_per_s = int(bytes_per_clock * attribute(cudaDevAttrMemoryClockRate, index) / 1'000'000);
  if (device.has_clusters) {
    check_cuda(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    device.shared_bytes_per_block),
               "raise the shared memory limit");
    for (int blocks = 1; blocks <= kMaxBlocksPerSm; ++blocks) {
      for (int size = 1; size <= kMaxClusterSize; ++size) {
        device.clusters[blocks][size] = count_clusters(size, device.shared_bytes_each(blocks));
      }
    }
  }
  return device;
}

}  // namespace

int compute_capability(int index) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
         attribute(cudaDevAttrComputeCapabilityMinor, index);
}

const Device& activate_device(int index) {
  // A new thread has no context until this call, and encoding a tensor map needs one.
  check_cuda(cudaSetDevice(index), "select the device");
  thread_local std::map<int, Device> known;
  auto found = known.find(index);
  if (found == known.end()) found = known.emplace(index, describe(index)).first;
  return found->second;
}

}  // namespace awq

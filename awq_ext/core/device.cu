#include "core/device.h"

#include <algorithm>
#include <map>

#include "core/advice.h"
#include "core/check.cuh"

#ifndef AWQ_ALL_TILES
#define AWQ_ALL_TILES 0
#endif

namespace awq {
namespace {

constexpr int kSlowestMemory = 100;  // GB/s; a GPU that shares the host's memory may report no clock

int attribute(cudaDeviceAttr name, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, name, index), "read a device attribute");
  return value;
}

#if AWQ_HIP
__global__ void probe() {}

void describe_code(Device& device) {
  hipFuncAttributes code{};
  if (hipFuncGetAttributes(&code, reinterpret_cast<const void*>(probe)) != hipSuccess) {
    static_cast<void>(hipGetLastError());
    throw std::runtime_error(advice_on_missing_code("GPU " + std::to_string(device.index)));
  }
  device.shared_bytes_per_sm = device.shared_bytes_per_block =
      attribute(hipDeviceAttributeMaxSharedMemoryPerBlock, device.index);
}
#else
// The runtime reports sm_90 and sm_90a code alike, so the probe tells them apart by its launch bound.
// Reading that needs no launch and no copy, which keeps a first call legal inside a graph capture.
constexpr int kBoundWithWgmma = 128;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(kBoundWithWgmma) void probe() {}
#else
__global__ __launch_bounds__(2 * kBoundWithWgmma) void probe() {}
#endif

int count_clusters(int size, int shared_bytes) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(size), 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(32), size_t(shared_bytes), nullptr, &cluster, 1};
  int count = 0;
  if (cudaOccupancyMaxActiveClusters(&count, probe, &config) == cudaSuccess) return count;
  // A small GPU or a MIG slice answers so for a cluster that it cannot hold.
  static_cast<void>(cudaGetLastError());
  return 0;
}

void describe_code(Device& device) {
  const int index = device.index, capability = compute_capability(index);
  require_supported_gpu(capability);
  cudaFuncAttributes code{};
  const cudaError_t status = cudaFuncGetAttributes(&code, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    throw std::runtime_error(advice_on_missing_code("compute capability " + capability_name(capability)));
  }
  check_cuda(status, "load autoawq-kernels' code");
  device.arch = code.ptxVersion;
  device.has_wgmma = code.maxThreadsPerBlock == kBoundWithWgmma;
  device.has_older_tiles = !device.has_wgmma || AWQ_ALL_TILES;
  device.has_dependent_launch = device.arch >= 90;
  device.has_clusters = device.arch >= 90 && attribute(cudaDevAttrClusterLaunch, index);
  device.shared_bytes_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index);
  device.shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  if (!device.has_clusters) return;
  check_cuda(
      cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes_per_block),
      "raise the shared memory limit");
  for (int blocks = 1; blocks <= kMaxBlocksPerSm; ++blocks) {
    for (int size = 1; size <= kMaxClusterSize; ++size)
      device.clusters[blocks][size] = count_clusters(size, device.shared_bytes_each(blocks));
  }
}
#endif

Device describe(int index) {
  Device device;
  device.index = index;
  describe_code(device);
  device.sms = attribute(cudaDevAttrMultiProcessorCount, index);
  const int64_t bytes_per_clock = attribute(cudaDevAttrGlobalMemoryBusWidth, index) / 8 * 2;  // both edges
  device.memory_gb_per_s = std::max(
      kSlowestMemory, int(bytes_per_clock * attribute(cudaDevAttrMemoryClockRate, index) / 1'000'000));
  return device;
}

}  // namespace

void throw_cuda_error(cudaError_t status, const char* action) {
  static_cast<void>(cudaGetLastError());  // or the next call would report it again
#if !AWQ_HIP
  if (status == cudaErrorInsufficientDriver || status == cudaErrorCallRequiresNewerDriver ||
      status == cudaErrorUnsupportedPtxVersion) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    throw std::runtime_error(advice_on_driver(CUDART_VERSION, driver));
  }
#endif
  throw std::runtime_error(std::string(kIsHip ? "HIP" : "CUDA") + " failed to " + action + ": " +
                           cudaGetErrorString(status));
}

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

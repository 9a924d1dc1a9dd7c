#include "ops/read_floor.h"

#include "core/launch.cuh"

namespace awq {
namespace {

constexpr int kThreads = 512, kBlocksPerSm = 2, kInFlight = 8;

__global__ __launch_bounds__(kThreads, kBlocksPerSm) void read_floor_kernel(const uint4* __restrict__ data,
                                                                            int64_t vectors, uint32_t* sink) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  uint32_t digest = 0;
  for (int64_t at = blockIdx.x * kThreads + threadIdx.x; at < vectors; at += kInFlight * step) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = at + i * step < vectors ? data[at + i * step] : uint4{};
#pragma unroll
    for (const uint4& v : loaded) digest ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (digest == 0x9e3779b9) *sink = digest;  // rare, but it keeps the loads alive
}

}  // namespace

void launch_read_floor(const void* data, int64_t vectors, uint32_t* sink, const Device& device,
                       Stream stream) {
  launch<read_floor_kernel>({dim3(device.sms * kBlocksPerSm), kThreads}, device, stream,
                            static_cast<const uint4*>(data), vectors, sink);
}

}  // namespace awq

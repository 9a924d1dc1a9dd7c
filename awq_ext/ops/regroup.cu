#include "ops/regroup.h"

#include "core/launch.cuh"

namespace awq {
namespace {

constexpr int kThreads = 1024;

// A block for each new row. Each decides for itself, mostly from the first row that it looks at.
__global__ __launch_bounds__(kThreads) void regroup_kernel(const __grid_constant__ Regroup r) {
  const int64_t vectors = r.n / 4;
  const auto* scales = static_cast<const uint2*>(r.scales);
  int choice = r.possible.size - 1;
  for (int row = r.possible.rising[choice] - 1; choice > 0; --row) {
    uint32_t bits = 0;
    for (int i = threadIdx.x; i < vectors; i += kThreads) {
      const uint2 four = scales[row * vectors + i];
      bits |= four.x | four.y;
    }
    if (__syncthreads_or(bits & 0x7fff7fff)) break;
    if (row == r.possible.rising[choice - 1]) --choice;
  }
  const int64_t from = blockIdx.x / (r.new_groups / r.possible.rising[choice]) * vectors,
                to = blockIdx.x * vectors;
  for (int i = threadIdx.x; i < vectors; i += kThreads) {
    static_cast<uint2*>(r.new_scales)[to + i] = scales[from + i];
    static_cast<uint2*>(r.new_offsets)[to + i] = static_cast<const uint2*>(r.offsets)[from + i];
  }
}

}  // namespace

void launch_regroup(const Regroup& regroup, const Device& device, Stream stream) {
  launch<regroup_kernel>({dim3(regroup.new_groups), kThreads}, device, stream, regroup);
}

}  // namespace awq

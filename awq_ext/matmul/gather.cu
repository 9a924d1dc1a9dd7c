// Puts x's columns in the order of a matrix whose rows are stored permuted.
#include <algorithm>

#include "core/launch.cuh"
#include "matmul/matmul.h"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kThreads = 512;
// For few tokens. More or larger blocks would crowd the matmul's, which start beside them, two to an SM.
constexpr int kFewBlocks = 32, kFewThreads = 256;
constexpr int kMostTokens = 4;  // in a block; they share its reads of the sources

// Of eight neighbouring columns of the result.
struct Sources {
  uint4 low, high;

  static AWQ_DEVICE Sources load(const Gather& g, int vector) {
    return reinterpret_cast<const Sources*>(g.sources)[min(vector, g.width / 8 - 1)];
  }

  AWQ_DEVICE uint4 pick(const uint16_t* row, unsigned k) const {
    const auto two = [&](unsigned a, unsigned b) {
      return (a < k ? row[a] : 0u) | (b < k ? row[b] : 0u) << 16;
    };
    return {two(low.x, low.y), two(low.z, low.w), two(high.x, high.y), two(high.z, high.w)};
  }
};

// The grid is (runs of `tokens` tokens, parts of a row). Scattered reads of global memory cost a sector each,
// so if kStaged every block first brings the whole of its rows into shared memory.
template <bool kStaged>
__global__ __launch_bounds__(kThreads) void gather_kernel(const Gather g, int tokens) {
  extern __shared__ uint4 staged[];
  const int64_t top = int64_t{blockIdx.x} * tokens, stride = g.x_stride / 8;
  const int count = min(int64_t{tokens}, g.m - top), pitch = ceil_div(g.k, 8), vectors = g.width / 8;
  const int first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;
  const uint4* rows = static_cast<const uint4*>(g.x) + top * stride;

  ptx::let_next_kernel_start();
  Sources next = Sources::load(g, first);
  for (int vector = first + step; vector < vectors; vector += step)
    ptx::prefetch_to_l2(g.sources + 8 * vector);
  ptx::wait_for_previous_kernel();
  if constexpr (kStaged) {
    for (int token = 0; token < count; ++token) {
      for (int i = threadIdx.x; i < pitch; i += blockDim.x)
        ptx::copy_async(staged + token * pitch + i, rows + token * stride + i, true);
    }
    ptx::wait_for_all_copies();
    __syncthreads();
  }
  for (int vector = first; vector < vectors; vector += step) {
    const Sources sources = next;
    next = Sources::load(g, vector + step);
    for (int token = 0; token < count; ++token) {
      const uint4* row = kStaged ? staged + token * pitch : rows + token * stride;
      static_cast<uint4*>(g.out)[(top + token) * vectors + vector] =
          sources.pick(reinterpret_cast<const uint16_t*>(row), g.k);
    }
  }
}

}  // namespace

void launch_gather(const Gather& g, const Device& device, Stream stream) {
  const int64_t row_bytes = round_up<int64_t>(std::max(g.k, 1), 8) * 2;
  // Several tokens to a block only while the GPU stays full, with three blocks on each SM.
  const int fitting = int(device.shared_bytes_each(3) / row_bytes);
  const int tokens = std::max(1, std::min({kMostTokens, fitting, g.m / (3 * device.sms)}));
  const int threads = g.m <= kFewBlocks ? kFewThreads : kThreads;
  const int parts = std::clamp(kFewBlocks / g.m, 1, ceil_div(g.width / 8, threads));
  LaunchShape shape{dim3(ceil_div(g.m, tokens), parts), threads};
  shape.uses_pdl = device.has_dependent_launch;
  if (row_bytes > device.shared_bytes_per_block)
    return launch<gather_kernel<false>>(shape, device, stream, g, tokens);
  shape.shared_bytes = int(tokens * row_bytes);
  launch<gather_kernel<true>>(shape, device, stream, g, tokens);
}

}  // namespace awq

// Adds up the K splits of a plan that has no cluster to do it in.
#include "core/check.cuh"
#include "core/numeric.cuh"
#include "matmul/matmul.h"

namespace awq {
namespace {

constexpr int kThreads = 64;  // outputs are few, so small blocks reach more SMs

template <class T>
__global__ __launch_bounds__(kThreads) void sum_splits_kernel(const Octet* planes, int splits, int64_t octets,
                                                              uint4* y) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (at >= octets) return;
  Octet total{};
#pragma unroll 8
  for (int split = 0; split < splits; ++split) total += planes[split * octets + at];
  y[at] = total.round<T>();
}

}  // namespace

void launch_sum_splits(const Problem& problem, int splits, const Buffers& buffers, Stream stream) {
  const int64_t octets = int64_t{problem.m} * problem.n / 8;
  const auto kernel =
      problem.dtype == DType::kFloat16 ? sum_splits_kernel<Half> : sum_splits_kernel<BFloat16>;
  kernel<<<ceil_div<int64_t>(octets, kThreads), kThreads, 0, stream>>>(
      reinterpret_cast<const Octet*>(buffers.workspace), splits, octets, static_cast<uint4*>(buffers.y));
  check_cuda(cudaGetLastError(), "launch the sum over splits");
}

}  // namespace awq

// Any layout to a dense matrix: the exact product, rounded once.
#pragma once

#include "core/check.cuh"
#include "core/numeric.cuh"
#include "layouts/column_reader.cuh"
#include "matmul/matmul.h"

namespace awq {

inline constexpr int kDequantizeThreads = 128;

template <class Layout, class T>
__global__ __launch_bounds__(kDequantizeThreads) void dequantize_kernel(const Layout weights, uint4* dense) {
  using Reader = ColumnReader<Layout, T>;
  const unsigned octets = weights.n / 8, across = ceil_div<unsigned>(octets, kDequantizeThreads);
  const unsigned octet = blockIdx.x % across * kDequantizeThreads + threadIdx.x;
  const int top = blockIdx.x / across * kReaderRows;
  if (octet >= octets) return;

  Reader reader(weights, octet);
  const auto packed = reader.fetch(top);
#pragma unroll
  for (int i = 0; i < kReaderRows; ++i) {
    if (top + i >= weights.k) break;
    dense[int64_t{top + i} * octets + octet] = reader.decode(packed, top, i).template round<T>();
  }
}

template <class Layout>
void launch_dequantize(const Layout& weights, DType dtype, void* dense, Stream stream) {
  const auto kernel =
      dtype == DType::kFloat16 ? dequantize_kernel<Layout, Half> : dequantize_kernel<Layout, BFloat16>;
  const int blocks = ceil_div(weights.n / 8, kDequantizeThreads) * ceil_div(weights.k, kReaderRows);
  kernel<<<blocks, kDequantizeThreads, 0, stream>>>(weights, static_cast<uint4*>(dense));
  check_cuda(cudaGetLastError(), "launch dequantize");
}

}  // namespace awq

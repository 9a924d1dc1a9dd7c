// Any layout to a dense matrix: the exact product, rounded once.
#pragma once

#include "core/launch.cuh"
#include "decode/column_reader.cuh"
#include "matmul/matmul.h"

namespace awq {

inline constexpr int kDequantizeThreads = 128;

template <class Layout, class T, class Scale>
__global__ __launch_bounds__(kDequantizeThreads) void dequantize_kernel(
    const __grid_constant__ Layout weights, const DenseColumns dense) {
  const unsigned octets = dense.count / 8, across = ceil_div<unsigned>(octets, kDequantizeThreads);
  const unsigned octet = blockIdx.x % across * kDequantizeThreads + threadIdx.x;
  if (octet >= octets) return;
  uint4* column = static_cast<uint4*>(dense.data) + octet;
  const auto store = [&](int chunk, int row, const Octet& values, bool counts) {
    if (counts) column[uint64_t{unsigned(chunk * kChunkDepth + row)} * octets] = values.round<T>();
  };
  using Reader = ColumnReader<Layout, Scale>;
  const int chunk = blockIdx.x / across, source = dense.first / 8 + octet;
  Reader::template decode<true>(weights, Reader::fetch(weights, chunk, source), chunk, source, store);
}

template <class Layout>
void launch_dequantize(const Layout& weights, DType scale_dtype, const DenseColumns& dense,
                       const Device& device, Stream stream) {
  const int blocks = ceil_div(dense.count / 8, kDequantizeThreads) * ceil_div(weights.k, kChunkDepth);
  with_matmul_types<Layout::kTraits.scales.may_be_bfloat16>(
      dense.dtype, scale_dtype, [&](auto value, auto scale) {
        launch<dequantize_kernel<Layout, decltype(value), decltype(scale)>>(
            {dim3(blocks), kDequantizeThreads}, device, stream, weights, dense);
      });
}

template <class Layout>
bool instantiate_dequantize() {
  Kernels<Layout>::dequantize = launch_dequantize<Layout>;
  return true;
}

}  // namespace awq

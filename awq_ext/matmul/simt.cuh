// The portable main loop: any shape and group size, fp32 arithmetic, no assumption about the warp's width.
#pragma once

#include "layouts/column_reader.cuh"
#include "matmul/launch.cuh"
#include "matmul/output.cuh"

namespace awq {

// A thread owns eight columns and one of kSimtSlices runs of the block's rows.
inline constexpr int kSimtSlices = 8;

template <class C>
inline constexpr int kSimtThreads = C::kColumns / 8 * kSimtSlices;

template <class C>
__global__ __launch_bounds__(kSimtThreads<C>,
                             C::kBlocksPerSm) void simt_kernel(const Matmul<typename C::Layout> matmul) {
  using T = typename C::Value;
  using Reader = ColumnReader<typename C::Layout, typename C::Scale>;
  constexpr int kOctets = C::kColumns / 8;
  const Problem& p = matmul.problem;
  const Placement tile = place_tile<C>(p, matmul.plan, blockIdx.x);
  const StageRange range = StageRange::of_block(p);
  const int octet = threadIdx.x % kOctets, slice = threadIdx.x / kOctets, column = tile.column + 8 * octet;
  const int length = (range.end - range.begin) * (kStageDepth / kSimtSlices);
  const int begin = range.begin * kStageDepth + slice * length,
            end = column < p.n ? min(p.k, begin + length) : 0;
  const T* x = static_cast<const T*>(matmul.buffers.x) + tile.token * matmul.buffers.x_stride;

  Reader reader(matmul.weights, column / 8);
  Octet sums[C::kTokens] = {};
  for (int row = begin; row < end; row += kReaderRows) {
    const auto packed = reader.fetch(row);
#pragma unroll
    for (int i = 0; i < kReaderRows; ++i) {
      if (row + i >= end) break;
      const Octet weights = reader.decode(packed, row, i);
#pragma unroll
      for (int token = 0; token < C::kTokens; ++token) {
        const float value =
            token < tile.tokens ? to_float(x[token * matmul.buffers.x_stride + row + i]) : 0.f;
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[token].value[j] += value * weights.value[j];
      }
    }
  }

  __shared__ Octet slices[kSimtSlices][kOctets];
#pragma unroll
  for (int token = 0; token < C::kTokens; ++token) {
    slices[slice][octet] = sums[token];
    __syncthreads();
    if (slice == 0) {
      for (int other = 1; other < kSimtSlices; ++other) sums[token] += slices[other][octet];
      store_octet<T>(p, matmul.buffers, tile, token, 8 * octet, sums[token]);
    }
    __syncthreads();
  }
}

template <>
struct Launcher<MainLoop::kSimt> {
  template <class C>
  static void launch(const Matmul<typename C::Layout>& matmul, const Device& device, Stream stream) {
    launch_planned<simt_kernel<C>>(matmul.plan, kSimtThreads<C>, device, stream, matmul);
  }
};

}  // namespace awq

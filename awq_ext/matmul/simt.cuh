// The portable main loop: any shape and group size, fp32 arithmetic. Only its Router assumes 32 lanes.
#pragma once

#include "layouts/column_reader.cuh"
#include "matmul/launch.cuh"
#include "matmul/route.cuh"

namespace awq {

// A thread owns eight columns and one of kSimtSlices runs of the block's rows.
inline constexpr int kSimtSlices = 8;

template <class C>
inline constexpr int kSimtThreads = C::kColumns / 8 * kSimtSlices;

template <class C>
__global__ __launch_bounds__(kSimtThreads<C>, C::kBlocksPerSm) void simt_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul) {
  using T = typename C::Value;
  using Reader = ColumnReader<typename C::Matrix, typename C::Scale>;
  constexpr int kOctets = C::kColumns / 8;
  const Problem& p = matmul.problem;
  __shared__ Octet slices[kSimtSlices][kOctets];
  __shared__ Route route;
  if constexpr (C::kRouted) {
    static_assert(8 * sizeof(slices) >= kMostSlotsPerSweeper);
    if (!Router<C>(matmul).enter(route, threadIdx.x < 32, slices)) return;
    ptx::wait_for_all_copies();
  }
  const Placement tile = place_tile<C>(p, matmul.plan, route, blockIdx.x);
  const StageRange range = StageRange::of_block(p);
  const int octet = threadIdx.x % kOctets, slice = threadIdx.x / kOctets, column = tile.column + 8 * octet;
  const int length = (range.end - range.begin) * (kStageDepth / kSimtSlices);
  const int begin = range.begin * kStageDepth + slice * length,
            end = column < p.n ? min(p.k, begin + length) : 0;
  const T* x[C::kTokens];  // padding repeats the last token
#pragma unroll
  for (int token = 0; token < C::kTokens; ++token) {
    const int used =
        token < tile.tokens && (!C::kRouted || route.y_row[token] >= 0) ? token : tile.tokens - 1;
    x[token] = static_cast<const T*>(matmul.buffers.x) +
               (C::kRouted ? route.x_row[used] : tile.token + used) * matmul.buffers.x_stride;
  }

  const auto& matrix = matrix_of<C>(matmul, route);
  Reader reader(matrix, column / 8);
  Octet sums[C::kTokens] = {};
  for (int row = begin; row < end; row += kReaderRows) {
    const auto packed = reader.fetch(row);
#pragma unroll
    for (int i = 0; i < kReaderRows; ++i) {
      if (row + i >= end) break;
      const Octet weights = reader.decode(packed, row, i);
#pragma unroll
      for (int token = 0; token < C::kTokens; ++token) {
        const float value = to_float(x[token][row + i]);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[token].value[j] += value * weights.value[j];
      }
    }
  }

#pragma unroll
  for (int token = 0; token < C::kTokens; ++token) {
    slices[slice][octet] = sums[token];
    __syncthreads();
    if (const int row = y_row<C>(route, tile, token); slice == 0 && row >= 0 && column < p.n) {
      for (int other = 1; other < kSimtSlices; ++other) sums[token] += slices[other][octet];
#pragma unroll
      for (float& value : sums[token].value) value *= token_weight<C>(matmul, route, token);
      store_octet<T>(p, matmul.buffers, row, column, sums[token]);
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

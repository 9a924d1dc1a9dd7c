// The portable main loop: any shape and group size, in fp32 arithmetic.
//
// A thread owns an octet of columns, and every kSimtSlices-th chunk of the block's rows. It asks for a whole
// chunk at once, which keeps enough bytes in flight: instructions bind it, and fetching ahead gains nothing.
#pragma once

#include "decode/column_reader.cuh"
#include "matmul/launch.cuh"
#include "matmul/route.cuh"

namespace awq {

template <class C>
inline constexpr int kSimtThreads = C::kColumns / 8 * kSimtSlices;

// A run of x's columns in shared memory, as floats.
template <class C>
struct SimtPanel {
  static constexpr int kChunks = C::kTokens == 1 ? 64 : 16;
  struct alignas(4 * C::kTokens) Tokens {
    float value[C::kTokens];
  };
  Tokens at[kChunks][kChunkDepth + 1];  // the padding puts the slices in different banks

  // By the whole block, a warp to a chunk. Padding tokens repeat the last.
  AWQ_DEVICE void fill(const Buffers& buffers, const Route& route, Placement tile, int begin, int end) {
    constexpr int kThreads = kSimtThreads<C>, kPasses = kChunks * kChunkDepth / kThreads;
    const int mine = begin + threadIdx.x, left = end - mine;
    Tokens loaded[kPasses] = {};
#pragma unroll
    for (int token = 0; token < C::kTokens; ++token) {
      const int used = y_row<C>(route, tile, token) >= 0 ? token : tile.tokens - 1;
      const auto* x = static_cast<const typename C::Value*>(buffers.x) + mine +
                      (C::kRouted ? route.x_row[used] : tile.token + used) * buffers.x_stride;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const typename C::Value value = pass * kThreads < left ? x[pass * kThreads] : typename C::Value{};
        loaded[pass].value[token] = to_float(value);
      }
    }
    auto* chunks = at + threadIdx.x / kChunkDepth;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      chunks[pass * kThreads / kChunkDepth][threadIdx.x % kChunkDepth] = loaded[pass];
  }
};

// AMD's compiler would spill to meet the second bound.
template <class C>
__global__ __launch_bounds__(kSimtThreads<C>, kIsHip ? 1 : C::kBlocksPerSm) void simt_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul) {
  using Reader = ColumnReader<typename C::Matrix, typename C::Scale>;
  using Panel = SimtPanel<C>;
  constexpr int kOctets = C::kColumns / 8;
  const Problem& p = matmul.problem;
  __shared__ Panel panel;
  __shared__ Octet slices[kSimtSlices][kOctets];
  __shared__ Route route;
  if constexpr (C::kRouted) {
    static_assert(8 * sizeof(slices) >= kMostSlotsPerSweep);
    if (!Router<C>(matmul).enter(route, threadIdx.x < 32, slices)) return;
    ptx::wait_for_all_copies();
  }
  const Placement tile = place_tile<C>(p, matmul.plan, route, blockIdx.x);
  const StageRange range = StageRange::of_block(matmul.plan);
  const auto& matrix = matrix_of<C>(matmul, route);
  // Neighbouring lanes read neighbouring bytes.
  const int octet = Reader::kRunsAlongK ? threadIdx.x / kSimtSlices : threadIdx.x % kOctets;
  const int slice = Reader::kRunsAlongK ? threadIdx.x % kSimtSlices : threadIdx.x / kOctets;
  const int last = min(range.end * kChunksPerStage, ceil_div(p.k, kChunkDepth));

  // A thread past the last column or chunk fetches the last, so that it need not branch.
  const int source = min(tile.column / 8 + octet, p.n / 8 - 1);
  const auto fetch = [&](int chunk) { return Reader::fetch(matrix, min(chunk, last - 1), source); };

  Octet accumulators[C::kTokens] = {};
  int first = range.begin * kChunksPerStage;  // of the panel
  const auto add = [&](int chunk, int row, const Octet& weights, bool counts) {
    const typename Panel::Tokens x = panel.at[chunk - first][row];
#pragma unroll
    for (int token = 0; token < C::kTokens; ++token) {
      const float value = counts ? x.value[token] : 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) accumulators[token].value[j] += value * weights.value[j];
    }
  };
  auto packed = fetch(first + slice);
#pragma unroll 1
  for (; first < last; first += Panel::kChunks) {
    const int end = min(last, first + Panel::kChunks);
    panel.fill(matmul.buffers, route, tile, first * kChunkDepth, min(p.k, end * kChunkDepth));
    __syncthreads();
#pragma unroll 1
    for (int chunk = first + slice; chunk < end; chunk += kSimtSlices) {
      Reader::template decode<false>(matrix, packed, chunk, source, add);
      if (chunk + kSimtSlices < last) packed = fetch(chunk + kSimtSlices);
    }
    __syncthreads();
  }

  const int column = tile.column + 8 * threadIdx.x;
#pragma unroll
  for (int token = 0; token < C::kTokens; ++token) {
    if (token > 0) __syncthreads();
    slices[slice][octet] = accumulators[token];
    __syncthreads();
    if (const int row = y_row<C>(route, tile, token); threadIdx.x < kOctets && row >= 0 && column < p.n) {
      Octet total = slices[0][threadIdx.x];
      for (int other = 1; other < kSimtSlices; ++other) total += slices[other][threadIdx.x];
#pragma unroll
      for (float& value : total.value) value *= token_weight<C>(matmul, route, token);
      store_octet<typename C::Value>(p, matmul.buffers, row, column, total);
    }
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

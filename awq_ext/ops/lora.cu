// Two kernels: one shrinks x to t = x A^T, and one expands t by B^T. At few tokens latency binds both. So
// each asks L2 for its weights while the matmul still runs, and then has all its loads in flight at once.
#include <algorithm>

#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/warp.cuh"
#include "matmul/output.cuh"
#include "ops/lora.h"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kRun = 8;  // elements that a lane takes together
constexpr int kRunsPerSplit = 4, kSplitDepth = 32 * kRun * kRunsPerSplit;
constexpr int kMostLanes = 16;  // that share a row of B
constexpr int kQuadsAtOnce = 4;
constexpr int kTallTile = 4;  // rows of x

// Left to itself, ptxas saves registers by waiting for some loads before it starts others.
template <int kRows>
constexpr int kBlocksPerSm = kRows == 1 ? 5 : 3;

// The partials of t lie in the workspace as [m, ranks, 4 * quads]: the parts' ranks follow each other, and
// zeros follow the splits.
struct Grid {
  int splits, quads, ranks;
  int first_rank[kLoraParts];
  int log_lanes;                    // that share a row of B
  int first_block[kLoraParts + 1];  // of each part, among the blocks that expand one tile of rows
};

Grid grid_of(const Lora& l) {
  Grid grid{ceil_div(l.k, kSplitDepth), ceil_div(l.k, 4 * kSplitDepth)};
  for (int i = 0; i < kLoraParts; ++i) {
    grid.first_rank[i] = grid.ranks;
    grid.ranks += l.parts[i].rank;
    while ((1 << grid.log_lanes) < std::min(ceil_div(l.parts[i].rank, kRun), kMostLanes)) ++grid.log_lanes;
  }
  const bool is_gated = l.gate != Gate::kNone;
  const int columns = (kThreads >> grid.log_lanes) * (is_gated ? 1 : 2);
  for (int i = 0; i < kLoraParts; ++i)
    grid.first_block[i + 1] = grid.first_block[i] + (is_gated && i ? 0 : ceil_div(l.parts[i].width, columns));
  return grid;
}

AWQ_DEVICE int part_at(const int* firsts, int index) { return (index >= firsts[1]) + (index >= firsts[2]); }

// In plain words, since the compiler would take 16-bit elements apart to zero them.
template <class T>
struct Run {
  static constexpr int kVectors = kRun / kVectorWidth<T>;
  uint4 vectors[kVectors];

  AWQ_DEVICE uint32_t word(int i) const {
    const uint4& vector = vectors[i / 4];
    return i % 4 == 0 ? vector.x : i % 4 == 1 ? vector.y : i % 4 == 2 ? vector.z : vector.w;
  }

  AWQ_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(word(i));
    } else {
      return i % 2 ? Pair<T>::high(word(i / 2)) : Pair<T>::low(word(i / 2));
    }
  }

  AWQ_DEVICE void load(const T* from) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = reinterpret_cast<const uint4*>(from)[i];
  }

  // From any address.
  AWQ_DEVICE void load_first(const T* from, int count) {
    Vector<T, kRun> elements = {};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) elements.element[i] = from[i];
    }
    *this = bit_cast<Run>(elements);
  }
};

// A warp takes one split of a row of A.
template <class T, class Weight, int kRows>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerSm<kRows>) void lora_shrink_kernel(const __grid_constant__ Lora l,
                                                                          const __grid_constant__ Grid grid,
                                                                          float* partials) {
  ptx::let_next_kernel_start();
  const unsigned groups = ceil_div(grid.ranks, kWarps);
  const int rank = blockIdx.x % groups * kWarps + warp_index(), split = blockIdx.x / groups % grid.splits;
  const int first_row = blockIdx.x / groups / grid.splits * kRows, part = part_at(grid.first_rank, rank);
  const int first = split * kSplitDepth + lane_index() * kRun, end = rank < grid.ranks ? l.k : 0;
  const Weight* a = static_cast<const Weight*>(l.parts[part].a) + int64_t{rank - grid.first_rank[part]} * l.k;
  const T* x = static_cast<const T*>(l.x) + int64_t{first_row} * l.k;
  const int place = split + lane_index(), last_place = split == grid.splits - 1 ? 4 * grid.quads - 1 : split;
  const bool writes = rank < grid.ranks && place <= last_place;
  partials += (int64_t{first_row} * grid.ranks + rank) * 4 * grid.quads + place;
#pragma unroll
  for (int j = 0; j < kRunsPerSplit; ++j) {
    if (const int at = first + j * 32 * kRun; first_row == 0 && at < end) ptx::prefetch_to_l2(a + at);
  }
  ptx::wait_for_previous_kernel();

  Run<Weight> weights[kRunsPerSplit] = {};
  Run<T> inputs[kRows][kRunsPerSplit] = {};
#pragma unroll
  for (int j = 0; j < kRunsPerSplit; ++j) {
    const int at = first + j * 32 * kRun;
    if (at < end) weights[j].load(a + at);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (at < end && first_row + row < l.m) inputs[row][j].load(x + row * l.k + at);
    }
  }
  float sums[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int j = 0; j < kRunsPerSplit; ++j) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum += weights[j][i] * inputs[row][j][i];
      sums[row] += sum;
    }
    sums[row] = sum_over_lanes(sums[row]);
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (writes && first_row + row < l.m)
      partials[int64_t{row} * grid.ranks * 4 * grid.quads] = place == split ? sums[row] : 0;
  }
}

AWQ_DEVICE float sum_of(const float4* quads, int count) {
  float sum = 0;
#pragma unroll 1
  for (; count > 0; count -= kQuadsAtOnce, quads += kQuadsAtOnce) {
    float4 values[kQuadsAtOnce] = {};
#pragma unroll
    for (int j = 0; j < kQuadsAtOnce; ++j) {
      if (j < count) values[j] = quads[j];
    }
#pragma unroll
    for (const float4& value : values) sum += (value.x + value.y) + (value.z + value.w);
  }
  return sum;
}

// A few lanes share two columns: a gate and its factor, or else two of one part.
template <class T, class Weight, int kRows>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerSm<kRows>) void lora_expand_kernel(const __grid_constant__ Lora l,
                                                                          const __grid_constant__ Grid grid,
                                                                          const float4* partials) {
  __shared__ __align__(16) float shrunk[2][kRows][kMostLanes * kRun];
  ptx::let_next_kernel_start();
  const bool is_gated = l.gate != Gate::kNone;
  const unsigned blocks = grid.first_block[kLoraParts];
  const int block = blockIdx.x % blocks, first_row = blockIdx.x / blocks * kRows;
  const int rows = min(kRows, l.m - first_row), first_part = part_at(grid.first_block, block);
  const int lanes = 1 << grid.log_lanes, own = threadIdx.x % lanes * kRun,
            columns = kThreads >> grid.log_lanes;
  const int first_column =
      (block - grid.first_block[first_part]) * columns * (is_gated ? 1 : 2) + (threadIdx.x >> grid.log_lanes);
  const Weight* b[2];
  int ranks[2], places[2];  // in a row of y, or negative
  float scales[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const LoraPart& part = l.parts[first_part + side * is_gated];
    const int column = first_column + (is_gated ? 0 : side * columns);
    b[side] = static_cast<const Weight*>(part.b) + int64_t{column} * part.rank;
    ranks[side] = part.rank, scales[side] = part.scale;
    places[side] = column < part.width ? part.start + column * l.step : -1;
    for (int at = own; first_row == 0 && places[side] >= 0 && at < part.rank; at += lanes * kRun)
      ptx::prefetch_to_l2(b[side] + at);
  }
  const int first_rank = grid.first_rank[first_part];
  partials += int64_t{first_row} * grid.ranks * grid.quads;
  ptx::wait_for_previous_kernel();

  Vector<T, 1> ys[2][kRows] = {}, residuals[2][kRows] = {};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (own != 0 || row >= rows || places[side] < 0) continue;
      const int64_t at = int64_t{first_row + row} * l.n + places[side];
      ys[side][row].element[0] = static_cast<const T*>(l.y)[at];
      if (l.residual) residuals[side][row].element[0] = static_cast<const T*>(l.residual)[at];
    }
  }

  float sums[2][kRows] = {};
#pragma unroll 1
  for (int first = 0; first < max(ranks[0], ranks[1]); first += lanes * kRun) {
    Run<Weight> weights[2] = {};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (places[side] < 0 || first + own >= ranks[side]) continue;
      if (ranks[side] % kRun == 0) {
        weights[side].load(b[side] + first + own);
      } else {
        weights[side].load_first(b[side] + first + own, ranks[side] - first - own);
      }
    }
    if (first > 0) __syncthreads();
#pragma unroll 1
    for (int item = threadIdx.x; item < (1 + is_gated) * kRows * lanes * kRun; item += kThreads) {
      const int at = item & (lanes * kRun - 1), line = item / kRun >> grid.log_lanes;
      const int side = line / kRows, row = line % kRows;
      const int rank = (side ? grid.first_rank[1] : first_rank) + first + at;
      const bool is_there = row < rows && first + at < (side ? ranks[1] : ranks[0]);
      shrunk[side][row][at] =
          sum_of(partials + (int64_t{row} * grid.ranks + rank) * grid.quads, is_there ? grid.quads : 0);
    }
    __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        Run<float> t;
        t.load(&shrunk[side * is_gated][row][own]);
#pragma unroll
        for (int i = 0; i < kRun; ++i) sums[side][row] += t[i] * weights[side][i];
      }
    }
  }
#pragma unroll 1
  for (int bit = 1; bit < lanes; bit *= 2) {
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) sums[i % 2][i / 2] += from_partner(sums[i % 2][i / 2], bit);
  }

  T* out = static_cast<T*>(l.out);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (own != 0 || row >= rows) continue;
    float values[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      values[side] = ys[side][row][0] + scales[side] * sums[side][row] + residuals[side][row][0];
      if (!is_gated && places[side] >= 0)
        out[int64_t{first_row + row} * l.n + places[side]] = from_float<T>(values[side]);
    }
    if (is_gated && places[0] >= 0)
      out[int64_t{first_row + row} * (l.n / 2) + first_column] =
          from_float<T>(activate(l.gate, values[0]) * values[1]);
  }
}

template <class T, class Weight, int kRows>
void launch_tiles(const Lora& l, float* workspace, const Device& device, Stream stream) {
  const Grid grid = grid_of(l);
  const int tiles = ceil_div(l.m, kRows);
  LaunchShape shape{dim3(tiles * grid.splits * ceil_div(grid.ranks, kWarps)), kThreads};
  shape.uses_pdl = device.has_dependent_launch;
  if (shape.grid.x > 0)
    launch<lora_shrink_kernel<T, Weight, kRows>>(shape, device, stream, l, grid, workspace);
  shape.grid = dim3(tiles * grid.first_block[kLoraParts]);
  launch<lora_expand_kernel<T, Weight, kRows>>(shape, device, stream, l, grid,
                                               reinterpret_cast<const float4*>(workspace));
}

template <class T, class Weight>
void launch_with(const Lora& l, float* workspace, const Device& device, Stream stream) {
  (l.m == 1 ? launch_tiles<T, Weight, 1> : launch_tiles<T, Weight, kTallTile>)(l, workspace, device, stream);
}

template <class T>
void launch_for(const Lora& l, float* workspace, const Device& device, Stream stream) {
  (l.is_wide ? launch_with<T, float> : launch_with<T, T>)(l, workspace, device, stream);
}

}  // namespace

int64_t workspace_floats(const Lora& l) {
  const Grid grid = grid_of(l);
  return int64_t{l.m} * grid.ranks * 4 * grid.quads;
}

void launch_lora(const Lora& l, float* workspace, DType dtype, const Device& device, Stream stream) {
  (dtype == DType::kFloat16 ? launch_for<Half> : launch_for<BFloat16>)(l, workspace, device, stream);
}

}  // namespace awq

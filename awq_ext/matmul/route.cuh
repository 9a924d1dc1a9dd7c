// How a block of the grouped GEMM finds its expert and its rows.
//
// Only the device knows the routing, so the grid has a tile for every block that the sorted list could have,
// and tiles without work exit. A tile of several blocks' height joins those of one expert, and the first of
// them does the work. The blocks after the tiles are the sweepers.
#pragma once

#include "matmul/sweep.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace awq {

template <class C>
class Router {
 public:
  AWQ_DEVICE explicit Router(const Matmul<typename C::Layout>& matmul)
      : matmul_(matmul), routing_(matmul.weights.routing) {
    const unsigned across = ceil_div(matmul.problem.n, C::kColumns);
    const auto [row, column] =
        in_bands(min(blockIdx.x, matmul.plan.tiles - 1), matmul.plan.tiles / across, across);
    first_ = blockIdx.x < matmul.plan.tiles ? row * kStride : routing_.length;
    column_ = column * C::kColumns;
  }

  AWQ_DEVICE int column() const { return column_; }

  // For prefetches alone, since the previous kernel may still be writing the routing. Negative if none.
  AWQ_DEVICE int guess_expert() const {
    if (first_ >= routing_.length) return -1;
    ptx::prefetch_to_l2(routing_.slots + first_);
    const int expert = ptx::load_past_l1(routing_.experts + first_ / kExpertBlock),
              count = ptx::load_past_l1(routing_.count);
    return first_ < count && is_expert(expert) ? expert : -1;
  }

  // By the whole block, of which one warp `reads`. That warp must wait for its copies before the route's
  // weights are used. Returns whether there is work.
  AWQ_DEVICE bool enter(Route& route, bool reads, void* scratch) const {
    ptx::wait_for_previous_kernel();
    if (blockIdx.x >= matmul_.plan.tiles) {
      const int tiles = matmul_.plan.tiles;
      if (blockIdx.y == 0 || !matmul_.plan.cluster)
        zero_unrouted_rows<C, 4>(matmul_, {blockIdx.x - tiles, gridDim.x - tiles, blockDim.x},
                                 static_cast<unsigned*>(scratch), [] { __syncthreads(); });
      return false;
    }
    if (reads) read(route);
    __syncthreads();
    return route.tokens > 0;
  }

 private:
  static_assert(C::kTokens <= kMostRoutedTokens);
  static constexpr int kStride = C::kTokens < kExpertBlock ? C::kTokens : kExpertBlock;  // between tiles
  static constexpr int kMostJoined = C::kTokens / kStride;

  AWQ_DEVICE bool is_expert(int id) const { return unsigned(id) < matmul_.problem.experts; }
  AWQ_DEVICE bool is_slot(int id) const { return unsigned(id) < matmul_.problem.m; }

  AWQ_DEVICE int expert_of(int block) const {
    return block * kExpertBlock < routing_.length ? routing_.experts[block] : -1;
  }

  // Zero if an earlier tile takes this block. Lanes look at an aligned run of 32 blocks, and no tile leaves
  // it.
  AWQ_DEVICE int blocks_to_join(int block, int expert) const {
    if constexpr (kMostJoined == 1) return 1;
    const int place = block % 32;
    const uint64_t others = lanes_where(expert_of(block - place + lane_index()) != expert);
    const unsigned long long fenced = 1 | others << 1 | uint64_t{1} << 33;
    const int before = __clzll(fenced << (63 - place)), from_here = __ffsll(fenced >> (place + 1)) - 1;
    return before % kMostJoined == 0 ? min(from_here, kMostJoined) : 0;
  }

  // No address depends on another load.
  AWQ_DEVICE void read(Route& route) const {
    constexpr int kEach = ceil_div(C::kTokens, 32);
    const int block = first_ / kExpertBlock, expert = expert_of(block), count = *routing_.count;
    int slots[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int position = first_ + 32 * i + lane_index();
      slots[i] = position < routing_.length ? routing_.slots[position] : -1;
    }
    const int blocks = blocks_to_join(block, expert);
    const int end = is_expert(expert) ? min(count, first_ + blocks * kStride) : 0;

    int tokens = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int token = 32 * i + lane_index(), slot = slots[i];
      const bool is_used = first_ + token < end && is_slot(slot);
      route.y_row[token] = is_used ? slot : -1;
      if (!is_used) continue;
      route.x_row[token] = unsigned(slot) / routing_.slots_per_x_row;
      if (routing_.weights)
        ptx::copy_word_async(&route.weight_bits[token],
                             reinterpret_cast<const uint32_t*>(routing_.weights + slot), true);
      tokens = token + 1;
    }
    tokens = max_over_lanes(tokens);
    if (lane_index() == 0) route.expert = expert, route.column = column_, route.tokens = tokens;
  }

  const Matmul<typename C::Layout>& matmul_;
  const Routing& routing_;
  int first_, column_;  // first_ is a position in the sorted list
};

// The matrix that a tile multiplies by.
template <class C>
AWQ_DEVICE decltype(auto) matrix_of(const Matmul<typename C::Layout>& matmul,
                                    const typename C::Route& route) {
  if constexpr (C::kRouted) {
    return matmul.weights.expert(route.expert);
  } else {
    return (matmul.weights);
  }
}

}  // namespace awq

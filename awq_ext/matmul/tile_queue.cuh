// How the persistent blocks of the grouped GEMM find their tiles.
//
// A *run* is the neighbouring blocks of the sorted list that share an expert. It is cut evenly into rows of
// tiles, and the tiles are numbered run after run. They differ in cost, so after its first a block draws each
// number from a counter. No result depends on who computes it.
#pragma once

#include "matmul/schedule.cuh"
#include "ptx/async_copy.cuh"

namespace awq {

struct GroupedTile {
  int expert, column;
  int first, tokens;  // positions of the sorted list; no tokens past the last tile
  bool is_experts_only_row;
};

// By a whole warp, for rising numbers. A guess may be made while the previous kernel still writes the
// routing.
template <class C, bool kIsGuess = false>
class TileFinder {
 public:
  AWQ_DEVICE explicit TileFinder(const Matmul<typename C::Layout>& matmul)
      : problem_(matmul.problem),
        routing_(matmul.weights.routing),
        count_(min(load(routing_.count), routing_.length)) {}

  AWQ_DEVICE int count() const { return count_; }
  // All of them, once `find` has come to the end.
  AWQ_DEVICE int tiles_passed() const { return passed_; }

  // Looks at the runs that start within 32 blocks at a time.
  AWQ_DEVICE GroupedTile find(int number) {
    const int lane = lane_index(), across = ceil_div(problem_.n, C::kColumns);
    do {
      const int expert = expert_of(begin_ + lane), end = end_of_run(from_lane(expert, 31));
      const uint32_t starts = lanes_where(expert != from_lane(expert, max(lane - 1, 0))) | 1,
                     later = starts >> lane >> 1;
      const int blocks = later ? __ffs(later) : end - lane;
      const int rows = starts >> lane & 1 && expert >= 0 ? ceil_div(blocks, C::kTokens / kExpertBlock) : 0;
      const int through = passed_ + running_sum(rows) * across;
      if (const uint32_t beyond = lanes_where(number < through)) {
        const int run = __ffs(beyond) - 1, down = from_lane(rows, run), length = from_lane(blocks, run);
        const auto [row, column] = in_bands(number - from_lane(through, run) + down * across, down, across);
        const int top = row * length / down, bottom = (row + 1) * length / down;
        return {from_lane(expert, run), int(column) * C::kColumns, (begin_ + run + top) * kExpertBlock,
                (bottom - top) * kExpertBlock, down == 1};
      }
      passed_ = from_lane(through, 31), begin_ += end;
    } while (begin_ * kExpertBlock < count_);
    return {};
  }

 private:
  static constexpr int kLongestRun = 288;  // blocks; each search reads its run again

  static AWQ_DEVICE int load(const int* from) { return kIsGuess ? ptx::load_past_l1(from) : *from; }

  // Negative if none. The load does not wait for the count.
  AWQ_DEVICE int expert_of(int block) const {
    const int expert = block * kExpertBlock < routing_.length ? load(routing_.experts + block) : -1;
    return block * kExpertBlock < count_ && unsigned(expert) < problem_.experts ? expert : -1;
  }

  // Of the last run that starts in the window, counted from the window's start.
  AWQ_DEVICE int end_of_run(int expert) const {
    int end = 32;
#pragma unroll 1
    for (; expert >= 0 && end < kLongestRun; end += 32) {
      if (const uint32_t others = lanes_where(expert_of(begin_ + end + lane_index()) != expert))
        return end + __ffs(others) - 1;
    }
    return end;
  }

  const Problem& problem_;
  const Routing& routing_;
  int count_;
  int begin_ = 0, passed_ = 0;  // the window's first block, and the tiles before it
};

}  // namespace awq

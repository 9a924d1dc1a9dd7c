// Which part of the problem a block works on. The grid is (blocks, splits).
#pragma once

#include "matmul/matmul.h"

namespace awq {

// A kernel's compile-time choices.
template <class LayoutType, class ValueType, class ScaleType, int kTileIndex>
struct Config {
  using Layout = LayoutType;
  using Value = ValueType;
  using Scale = ScaleType;
  static constexpr int kTokens = kTiles[kTileIndex].tokens;
  static constexpr int kColumns = kTiles[kTileIndex].columns;
  static constexpr int kBlocksPerSm = kTiles[kTileIndex].blocks_per_sm;
  static constexpr int kStageBytes = kTiles[kTileIndex].stage_bytes();
  static constexpr bool kTempMma = kTiles[kTileIndex].temp_mma;
  static constexpr int kWarps = kColumns / kWarpColumns;
  static constexpr int kThreads = 32 * kWarps;
};

struct Origin {
  int token, column;
};

// Tiles are numbered down bands of eight, so that the blocks running together share x and W in L2.
template <class C>
AWQ_DEVICE Origin tile_origin(const Problem& p, unsigned tile) {
  constexpr unsigned kBand = 8;
  if (p.m <= C::kTokens) return {0, int(tile) * C::kColumns};
  const unsigned down = ceil_div(p.m, C::kTokens), across = ceil_div(p.n, C::kColumns);
  const unsigned top = tile / (kBand * across) * kBand, height = min(kBand, down - top);
  const unsigned within = tile - top * across;
  return {int(top + within % height) * C::kTokens, int(within / height) * C::kColumns};
}

template <class C>
AWQ_DEVICE unsigned tile_count(const Problem& p) {
  return unsigned(ceil_div(p.m, C::kTokens)) * ceil_div(p.n, C::kColumns);
}

// The stages of K that this block's split covers. Plans never leave a split empty.
struct StageRange {
  int begin, end;

  static AWQ_DEVICE StageRange of_block(const Problem& p) {
    const unsigned stages = ceil_div(p.k, kStageDepth);
    return {int(stages * blockIdx.y / gridDim.y), int(stages * (blockIdx.y + 1) / gridDim.y)};
  }
};

// How many quantization groups one stage can touch. Groups are whole chunks, or else there is only one.
AWQ_HOST_DEVICE int groups_per_stage(const Problem& p) {
  if (p.group_size == p.k || p.group_size % kStageDepth == 0) return 1;
  return p.group_size == kChunkDepth ? kChunksPerStage : 2;
}

// Follows the quantization group along K without dividing at every step.
class GroupCursor {
 public:
  AWQ_DEVICE GroupCursor(const Problem& p, int stage)
      : length_((p.group_size == p.k ? round_up(p.k, kStageDepth) : p.group_size) / kChunkDepth),
        group_(unsigned(stage * kChunksPerStage) / length_),
        left_((group_ + 1) * length_ - stage * kChunksPerStage) {}

  AWQ_DEVICE int group() const { return group_; }

  // True if the next chunk starts a new group.
  AWQ_DEVICE bool next_chunk() {
    if (--left_ > 0) return false;
    left_ = length_;
    ++group_;
    return true;
  }

  AWQ_DEVICE void next_stage() {
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerStage; ++chunk) next_chunk();
  }

 private:
  int length_, group_, left_;
};

// A position in the shared-memory ring; the parity flips on every lap.
struct RingSlot {
  int index = 0, parity = 0;

  AWQ_DEVICE void advance(int stages) {
    if (++index == stages) index = 0, parity ^= 1;
  }
};

// Through a shuffle, so that the compiler knows that the whole warp agrees on it.
AWQ_DEVICE int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }
AWQ_DEVICE int lane_index() { return threadIdx.x % 32; }

}  // namespace awq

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
  static_assert(kBlocksPerSm <= kMaxBlocksPerSm);
  static constexpr int kMostStageBytes =
      kTiles[kTileIndex].stage_bytes(Layout::kFormat, widest_bits(Layout::kFormat));
  static constexpr int kFixedBytes = kTiles[kTileIndex].fixed_bytes(Layout::kFormat);
  static constexpr int kWarps = kColumns / kWarpColumns;
  static constexpr int kThreads = 32 * kWarps;
};

// A tile's place in y. It may hang over the last column, but not over the last token.
struct Placement {
  int token, tokens, column;
};

// Tiles are numbered down bands of eight, so that the blocks running together share x and W in L2.
template <class C>
AWQ_DEVICE Placement place_tile(const Problem& p, const Plan& plan, unsigned tile) {
  constexpr unsigned kBand = 8;
  if (p.m <= C::kTokens) return {0, p.m, int(tile) * C::kColumns};
  const unsigned down = ceil_div(p.m, C::kTokens), across = ceil_div(p.n, C::kColumns);
  const unsigned top = tile / (kBand * across) * kBand, height = min(kBand, down - top);
  const unsigned within = tile - top * across;
  const int token = (top + within % height) * plan.tile_tokens;
  return {token, min(plan.tile_tokens, p.m - token), int(within / height) * C::kColumns};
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
  if (p.group_size >= p.k || p.group_size % kStageDepth == 0) return 1;
  return p.group_size == kChunkDepth ? kChunksPerStage : 2;
}

// Finds a chunk's quantization group by a multiplication, which is exact up to kMaxTensorCoreDepth.
class GroupMap {
 public:
  AWQ_DEVICE explicit GroupMap(const Problem& p)
      : reciprocal_(p.group_size >= p.k ? 0 : ceil_div<unsigned>(1u << 31, p.group_size / kChunkDepth)) {}

  AWQ_DEVICE int first(int stage) const { return of_chunk(stage * kChunksPerStage); }

  // Counted from the stage's first group.
  AWQ_DEVICE int within(int stage, int chunk) const {
    return of_chunk(stage * kChunksPerStage + chunk) - first(stage);
  }

 private:
  AWQ_DEVICE int of_chunk(int chunk) const { return __umulhi(2 * chunk, reciprocal_); }

  unsigned reciprocal_;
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

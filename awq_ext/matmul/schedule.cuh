// Which part of the problem a block works on. The grid is (blocks, splits).
#pragma once

#include "core/warp.cuh"
#include "matmul/matmul.h"

namespace awq {

// In shared memory: a tile of the grouped GEMM.
template <int kTokens>
struct alignas(16) RouteOf {
  int y_row[kTokens];  // negative for padding
  int x_row[kTokens];
  uint32_t weight_bits[kTokens];
  int expert, column, tokens;
  bool is_experts_only_row;  // of tiles; only elastic ones know
};
using Route = RouteOf<kMostRoutedTokens>;

// A kernel's compile-time choices.
template <class LayoutType, class ValueType, class ScaleType, int kTileIndex>
struct Config {
  using Layout = LayoutType;
  using Matrix = typename FormTraits<Layout>::Matrix;
  static constexpr Form kForm = FormTraits<Layout>::kForm;
  static constexpr bool kRouted = kForm == Form::kGrouped, kHasFp8X = kForm == Form::kFp8Activations;
  using Value = ValueType;
  using Scale = ScaleType;
  static constexpr bool kFolded = kTiles[kTileIndex].is_folded();
  static constexpr int kTileTokens = kTiles[kTileIndex].tokens;
  static constexpr int kTokens = kFolded ? kTileTokens / 2 : kTileTokens;  // of a warp's accumulators
  static constexpr bool kElastic = kTiles[kTileIndex].is_elastic();
  using Route = RouteOf<kElastic ? kTokens : kMostRoutedTokens>;
  static constexpr int kPanels = bytes_of_x(kForm);  // of x in a stage
  static constexpr int kColumns = kTiles[kTileIndex].columns;
  static constexpr int kBlocksPerSm = kTiles[kTileIndex].most_blocks(Layout::kTraits);
  static_assert(kBlocksPerSm <= kMaxBlocksPerSm);
  static constexpr int kMostStageBytes =
      kTiles[kTileIndex].stage_bytes(Layout::kTraits, kForm, Layout::kTraits.number.most_bits);
  static constexpr int kFixedBytes = kTiles[kTileIndex].fixed_bytes(Layout::kTraits, kForm);
  static constexpr int kCursorBytes = Layout::kTraits.packing.cursor_bytes_per_column * kColumns;
  static constexpr bool kStageBytesVary =
      Layout::kTraits.number.is_mixed() || Layout::kTraits.scales.is_trimmed;
  static constexpr MainLoop kLoop = kTiles[kTileIndex].loop;
  static constexpr bool kHasWorkspacePath =
      kLoop != MainLoop::kWgmma || (kTiles[kTileIndex].can_outgrow_cluster() && !kRouted);
  static constexpr bool kCanSplitLastWave = kTiles[kTileIndex].can_split_last_wave();
  static constexpr bool kCanStream = kTiles[kTileIndex].can_stream(Layout::kTraits) && !kRouted;
  static constexpr bool kHandsOver = kTiles[kTileIndex].hands_over_its_sm(kRouted);
  static constexpr bool kPaired = kTiles[kTileIndex].is_paired();
  static constexpr int kOperands = kPaired ? 1 : 2;  // of each warp
  static constexpr int kWarpsAcross = kColumns / kWarpColumns;
  static constexpr int kWarps = kTiles[kTileIndex].warps();
  static constexpr int kThreads = 32 * kWarps;
};

// A tile's place in y. It may hang over the last column, but not over the last token.
struct Placement {
  int token, tokens, column;
};

struct TileIndex {
  unsigned row, column;
};

// Tiles are numbered down bands of eight, so that the blocks running together share x and W in L2.
AWQ_DEVICE TileIndex in_bands(unsigned tile, unsigned down, unsigned across) {
  constexpr unsigned kBand = 8;
  const unsigned top = tile / (kBand * across) * kBand, height = min(kBand, down - top);
  const unsigned within = tile - top * across;
  return {top + within % height, within / height};
}

template <class C>
AWQ_DEVICE Placement place_tile(const Problem& p, const Plan& plan, const Route& route, unsigned tile) {
  if constexpr (C::kRouted) return {0, route.tokens, route.column};
  if constexpr (C::kCanSplitLastWave) tile += plan.whole_tiles;
  if (p.m <= C::kTileTokens) return {0, p.m, int(tile) * C::kColumns};
  const auto [row, column] = in_bands(tile, ceil_div(p.m, C::kTileTokens), ceil_div(p.n, C::kColumns));
  const int token = row * plan.tile_tokens;
  return {token, min(plan.tile_tokens, p.m - token), int(column) * C::kColumns};
}

// The stages of K that this block's split covers. Plans never leave a split empty.
struct StageRange {
  int begin, end;

  static AWQ_DEVICE StageRange of_block(const Plan& plan) {
    return {plan.run_begin(blockIdx.y), plan.run_begin(blockIdx.y + 1)};
  }
};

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
struct RingPosition {
  int index = 0, parity = 0;

  AWQ_DEVICE void advance(int stages) {
    if (++index == stages) index = 0, parity ^= 1;
  }
};

}  // namespace awq

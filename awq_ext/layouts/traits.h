// All that the planner and the main loops know of a layout: its number type, its kind of scales, and its
// packing. Each layout states its own, and docs/reference/format.md defines them.
#pragma once

#include "core/common.h"

namespace awq {

// The tensor-core loops move through K one stage at a time, and decode it one chunk at a time.
inline constexpr int kStageDepth = 128;
inline constexpr int kChunkDepth = 32;
inline constexpr int kChunksPerStage = kStageDepth / kChunkDepth;
inline constexpr int kWarpColumns = 32;

// What a code is. A decoder in decode/ turns it into a 16-bit float.
struct NumberType {
  int fewest_bits, most_bits;  // a matrix may mix them

  AWQ_HOST_DEVICE constexpr bool is_mixed() const { return fewest_bits != most_bits; }
};
inline constexpr NumberType kInt4{4, 4}, kMixedInts{2, 8};

// What a group has besides its codes.
struct ScaleKind {
  int bits_per_column;             // in a stage, for each group that it touches
  int table_bytes;                 // in a stage, whatever its width
  bool may_be_bfloat16;            // where x is; otherwise float16
  bool has_column_scales = false;  // in fp32, which multiply the accumulators once K is done
  bool is_trimmed = false;         // they end the stage, which has room only for the groups that it touches
};
inline constexpr ScaleKind kScalesAndZeroPoints{16 + 4, 0, true}, kScalesAndOffsets{16 + 16, 0, true};
inline constexpr ScaleKind kSquaredNibbles{0, 2048, false};

// What follows from where the codes lie. The defaults suit a new packing.
struct Packing {
  // Shared memory outside the stages, where the groups' parameters arrive by a cursor and not with the codes.
  int cursor_bytes_per_column = 0;
  bool needs_whole_chunks = false;  // on tensor cores
  bool may_gather_x = false;
  bool picks_bytes = false;     // to decode above 32 tokens, since a word holds eight rows of one column
  bool has_every_tile = false;  // which only the layouts that most checkpoints run on repay the build time of
  bool has_few_tiles = false;   // for the same reason
  bool pads_k = false;          // to whole stages
  // The decoder leaves too few registers for the tall mma tiles, or for looking ahead in one wgmma tile.
  bool crowds_mma = false, crowds_wgmma = false;
  bool crowds_producer = false;  // which works out addresses, where others have tensor maps
  int most_tall_stages = 8;      // measured; see size_ring in the planner
  int stages_per_lead = 5;       // measured; see stages_before_trigger in the planner
};

// Of a packed tensor, and of the matrix that it stands for. A k of 0 says that it stands for none.
struct Shape {
  int64_t rows, columns;
};
struct Features {
  int64_t k, n;
};

struct LayoutTraits {
  NumberType number;
  ScaleKind scales;
  Packing packing;

  // Shared memory for one stage of so many columns.
  constexpr int tile_bytes(int columns, int bits, int touched_groups) const {
    const int rows = scales.is_trimmed ? touched_groups : kChunksPerStage;
    const int groups = rows * columns * scales.bits_per_column / 8 + scales.table_bytes;
    return columns * kStageDepth * bits / 8 + (packing.cursor_bytes_per_column ? 0 : groups);
  }
};

}  // namespace awq

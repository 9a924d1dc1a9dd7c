// The tile shapes that are compiled. The planner and the launchers both read this one list.
#pragma once

#include "core/device.h"
#include "layouts/traits.h"
#include "matmul/forms.h"

namespace awq {

enum class MainLoop { kSimt, kMma, kWgmma, kBlas };

inline constexpr int kMaxStages = 8;
inline constexpr int kMaxMmaStages = 5;
// Stages of weights asked of L2 in one burst, while the previous kernel still runs. More measured slower.
inline constexpr int kPrefetchStages = 2;
inline constexpr int kSimtSlices = 8;       // of a block's rows; each takes a chunk at a time
inline constexpr int kFoldBytes = 32768;    // through which the warps of a folded tile trade
inline constexpr int kBarrierBytes = 1024;  // keeps the stages behind them aligned for the swizzle

// One block's part of the output, or the most of one call of the BLAS.
struct Tile {
  MainLoop loop;
  int tokens;
  int columns;
  int blocks_per_sm;  // that the register budget allows
  enum Kind {
    kPlain,
    // Two warps share each 32 columns, and take an operand each. One alone on its scheduler would leave the
    // tensor core idle between stages. Their accumulators meet in the inbox, even without a split.
    kPaired,
    // For FP8 x alone, where decoding binds. Two warps share each 32 columns too, and then trade halves of
    // the tokens.
    kFolded,
    // For the grouped GEMM alone. Its blocks persist, and each tile is only as tall as its expert needs.
    kElastic,
  } kind = kPlain;

  constexpr bool is_paired() const { return kind == kPaired; }
  constexpr bool is_folded() const { return kind == kFolded; }
  constexpr bool is_elastic() const { return kind == kElastic; }
  // That multiply.
  constexpr int warps() const { return columns / kWarpColumns * (is_paired() || is_folded() ? 2 : 1); }

  // A decoder that crowds the tall mma tiles does without the tallest, and has a block less of the next.
  constexpr bool is_short_of_registers(const LayoutTraits& layout) const {
    return loop == MainLoop::kMma && tokens >= 64 && layout.packing.crowds_mma;
  }
  constexpr int most_blocks(const LayoutTraits& layout) const {
    return blocks_per_sm - is_short_of_registers(layout);
  }

  // Under PDL, a kernel's blocks go wherever there is room, and two on one SM take nearly twice as long. So
  // these tiles launch with just over half of an SM's registers. The next kernel's block fits once the
  // producer has left.
  constexpr bool hands_over_its_sm(bool is_routed) const {
    return loop == MainLoop::kWgmma && columns == 256 && blocks_per_sm == 2 && !is_routed;
  }

  // Hopper's code needs mma only for the shapes that wgmma refuses, and does without some of its tiles.
  constexpr bool is_for_older_gpus() const {
    return loop == MainLoop::kMma && (tokens == 32 || tokens == 128);
  }

  constexpr bool serves(Form form) const {
    if (form == Form::kDense) return !is_elastic() && !is_folded();
    if (form == Form::kFp8Activations) return loop == MainLoop::kWgmma && (tokens == 128 || is_folded());
    if (loop == MainLoop::kSimt) return tokens > 1;
    if (loop == MainLoop::kMma) return tokens == kExpertBlock || tokens == kMostRoutedTokens;
    return is_elastic() || (tokens == kExpertBlock && columns == 256);  // 16 x 128 was never the fastest
  }

  constexpr bool is_compiled_for(MainLoop wanted, const LayoutTraits& layout, Form form) const {
    if ((tokens == 48 || tokens == 80 || tokens == 160) && !layout.packing.has_every_tile) return false;
    const bool is_in_between = tokens == 96 || (loop == MainLoop::kWgmma && columns == 128 && tokens <= 32);
    if ((is_in_between || is_folded()) && layout.packing.has_few_tiles) return false;
    return loop == wanted && (!is_short_of_registers(layout) || tokens < 128) && serves(form);
  }

  // Whether its splits may meet in a workspace on a GPU that has clusters. A cluster cannot span two GPCs,
  // so those of more than two blocks leave SMs idle, unless several blocks share each.
  constexpr bool can_outgrow_cluster() const { return loop == MainLoop::kWgmma && tokens >= 64; }

  // Whether a plan may split K in its last wave alone.
  constexpr bool can_split_last_wave() const {
    return loop == MainLoop::kWgmma && blocks_per_sm == 1 && !is_paired();
  }

  // Whether it is compiled for stream-K, which takes registers and build time.
  constexpr bool can_stream(const LayoutTraits& layout) const {
    if (loop != MainLoop::kWgmma || is_paired()) return false;
    if (layout.packing.has_every_tile) return true;
    return columns == 256 && tokens <= 64 && !(layout.packing.crowds_wgmma && tokens == 32);
  }

  constexpr int stage_bytes(const LayoutTraits& layout, Form form, int bits,
                            int groups = kChunksPerStage) const {
    return round_up(tokens * kStageDepth * bytes_of_x(form) + layout.tile_bytes(columns, bits, groups), 1024);
  }

  // Before the stages: the barriers, and then the cursors, the tile queue or each warp's tokens' scales.
  constexpr int fixed_bytes(const LayoutTraits& layout, Form form) const {
    if (is_elastic()) return kBarrierBytes + kTileQueueBytes;
    if (form == Form::kFp8Activations)
      return kBarrierBytes + warps() * 128 * 4 + (is_folded() ? kFoldBytes : 0);
    return kBarrierBytes + round_up(layout.packing.cursor_bytes_per_column * warps() * kWarpColumns, 1024);
  }

  // What a block receives from its cluster: every block's accumulators for its share of the tile, rounded up.
  constexpr int inbox_bytes(int splits) const {
    return round_up(tokens / 8 * (columns / kWarpColumns), splits) * 8 * kWarpColumns * 4;
  }
};

// Whether an elastic tile has a main loop for so many tokens. Each takes build time, and with more of those
// for several groups ptxas serializes the wgmmas.
constexpr bool is_elastic_height(const LayoutTraits& layout, int tokens, bool has_one_group) {
  if (layout.packing.has_every_tile)
    return has_one_group ? tokens != 112 : tokens != 48 && tokens != 96 && tokens != 112;
  return tokens == 32 || tokens == 80 || tokens == 144;
}

// clang-format off
inline constexpr Tile kTiles[] = {
    {MainLoop::kSimt, 1, 256, 2},
    {MainLoop::kSimt, 4, 128, 3},
    {MainLoop::kMma, 8, 128, 3},
    {MainLoop::kMma, 16, 128, 3},
    {MainLoop::kMma, 32, 128, 3},
    {MainLoop::kMma, 64, 128, 3},
    {MainLoop::kMma, 128, 128, 2},
    {MainLoop::kWgmma, 8, 256, 2},
    {MainLoop::kWgmma, 16, 128, 3},
    {MainLoop::kWgmma, 16, 256, 2},
    {MainLoop::kWgmma, 32, 128, 3},
    {MainLoop::kWgmma, 32, 256, 2},
    {MainLoop::kWgmma, 48, 256, 1},
    {MainLoop::kWgmma, 64, 128, 2},
    {MainLoop::kWgmma, 64, 256, 1},
    {MainLoop::kWgmma, 80, 256, 1},
    {MainLoop::kWgmma, 96, 256, 1},
    {MainLoop::kWgmma, 128, 128, 1, Tile::kPaired},
    {MainLoop::kWgmma, 128, 256, 1},
    {MainLoop::kWgmma, 160, 256, 1},
    {MainLoop::kWgmma, 144, 256, 1, Tile::kElastic},
    {MainLoop::kWgmma, 256, 128, 1, Tile::kFolded},
    {MainLoop::kBlas, 4096, 4096, 1},
};
// clang-format on
inline constexpr int kTileCount = sizeof(kTiles) / sizeof(Tile);

}  // namespace awq

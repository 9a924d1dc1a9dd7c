// What a layout gives the tensor-core loops.
//
// They compute the transposed GEMM: weights are the A operand and tokens the narrow side. A warp owns 32
// columns, as two 16-row A operands. Each thread sees four of them, its *fragments*: fragments 0 and 1 are
// rows lane / 4 and lane / 4 + 8 of the first operand, fragments 2 and 3 the same rows of the second. Which
// column a fragment holds is the layout's choice; `to_octet` undoes it.
#pragma once

#include "core/numeric.cuh"
#include "core/warp.cuh"
#include "layouts/traits.h"

#define AWQ_WEIGHT_TILE  // a layout's header defines its tile only if it is included after this one

namespace awq {

inline constexpr int kFragments = 4;
inline constexpr int kStepsPerChunk = kChunkDepth / 16;
inline constexpr int kStepsPerStage = kStageDepth / 16;
inline constexpr int kCopyThreads = 128;  // the mma loop's block

// A 16-bit value for each fragment, repeated in both halves of its register.
struct FragmentPairs {
  uint32_t fragment[kFragments];
};

AWQ_DEVICE FragmentPairs each_twice(uint2 v) {
  const auto low = [](uint32_t word) { return bit_cast<uint32_t>(__low2half2(bit_cast<__half2>(word))); };
  const auto high = [](uint32_t word) { return bit_cast<uint32_t>(__high2half2(bit_cast<__half2>(word))); };
  return {{low(v.x), high(v.x), low(v.y), high(v.y)}};
}

struct FragmentFloats {
  float fragment[kFragments];

  AWQ_DEVICE FragmentFloats times(float factor) const {
    return {{fragment[0] * factor, fragment[1] * factor, fragment[2] * factor, fragment[3] * factor}};
  }
};

// One step: sixteen rows of a warp's weights.
struct Operands {
  uint32_t a[2][4];

  // Rows 8 * lower + 2 * (lane % 4) and the next.
  AWQ_DEVICE uint32_t& at(int fragment, int lower) { return a[fragment / 2][2 * lower + fragment % 2]; }
};

// The part of W that a stage holds: its first row, column and group, and how many groups it can touch.
struct Corner {
  int row, column, group, groups;
};

// What a main loop asks of a decoder. Scales go either to the weights, which are then exactly the dequantized
// ones, or to each group's fp32 accumulators. That is cheaper while there are fewer accumulators than
// weights, but it takes a second set of accumulators.
template <class ValueType, class ScaleType, bool kScalesWeights, bool kXIsInterleaved,
          bool kHasSpareRegisters>
struct DecodeMode {
  using Value = ValueType;
  using Scale = ScaleType;
  static constexpr bool kScaleWeights = kScalesWeights;
  static constexpr bool kInterleaved = kXIsInterleaved;    // see matmul/interleave.cuh
  static constexpr bool kLooksAhead = kHasSpareRegisters;  // see ChunkQueue
};

// One stage of a block's packed weights in shared memory. Beside overriding TileDefaults, each has:
//
//   copy, prefetch (w, site)                  by kCopyThreads threads
//   make_maps; copy, prefetch (maps, site)    by the tensor memory accelerator
//   with_decoder<Mode>(cursor, use)           calls use(decoder)
//   to_octet(fragments, lane), octet_column       for the epilogue: from each fragment's 16-bit results for
//   operand
//                                             rows 2 * (lane % 4) and the next, to eight columns in order
//
//   column_scales_at, kColumnFactor           if the layout has_column_scales
//
// A decoder has enter(group), then load(step) and decode(step) for the steps in order, and
// accumulator_scales(group), which leave out its kAccumulatorFactor. Groups count from the stage's first.
// move_to(tile) turns it to another stage, and says whether it can read that.
// Unless kMayInterleave, no mode interleaves x.
template <class Layout, int kWarps, bool kMayInterleave>
struct WeightTile;

// What a decoding thread keeps from stage to stage. It starts anew for each output tile, and moves to each
// stage's first group in turn. Before the first, and again at the stage that it returns, it must `refill`.
// `memory` is what the packing's cursor_bytes_per_column asks for.
struct PlainCursor {
  int warp, lane;

  AWQ_DEVICE PlainCursor(void* /*memory*/, int warp, int lane) : warp(warp), lane(lane) {}
  template <class Layout>
  AWQ_DEVICE void start(const Layout&, int /*column*/, int /*group*/) {}
  template <class Layout>
  AWQ_DEVICE int refill(const Layout&, int /*group*/, int end_stage) {
    return end_stage;
  }
  AWQ_DEVICE void move_to(int /*group*/) {}
};

struct TileDefaults {
  // Whole warps that call the accelerator's copy, or 0 for a single thread. Each arrives at the barrier once.
  static constexpr int kCopyWarps = 0;
  // Without a tensor map. racecheck follows only such copies, so even unused loads must not race with them.
  static constexpr bool kCopiesRuns = false;
  template <class T>
  static constexpr int kMostTokensScalingAccumulators = 64;
  // Whether tall tiles have a loop for one group in all of K, which scales no weight. That takes build time.
  static constexpr bool kMayScaleLast = false;
  static constexpr bool kCanInterleave = false;
  // Otherwise every thread stays within one group for a whole stage.
  static constexpr bool kGroupFollowsStep = true;
  static constexpr bool kCrossesStages = false;  // even so, one decoder serves every stage

  using Cursor = PlainCursor;

  // Gives a copying thread the *site* of a stage: where in memory it is.
  struct Locator {
    template <class Layout>
    AWQ_DEVICE Corner operator()(const Layout&, Corner corner) {
      return corner;
    }
  };
};

// Hides how a thread's value was derived, or ptxas would derive it again for every stage.
AWQ_DEVICE int kept(int value, int lane) { return from_lane(value, lane); }

template <class T>
AWQ_DEVICE const T& at_byte(const void* base, int offset) {
  return *reinterpret_cast<const T*>(static_cast<const char*>(base) + offset);
}

// Where vector `index` of a row of kVectors 16-byte vectors is kept, so that eight rows of one index fall
// into different banks. These are the tensor memory accelerator's 64- and 128-byte swizzles.
template <int kVectors>
AWQ_DEVICE int swizzle(int row, int index) {
  static_assert(kVectors == 4 || kVectors == 8);
  return index ^ (unsigned(row) * kVectors / 8 % kVectors);
}

// 0, 4, 1, 5, ... A 16-byte load serves eight lanes at a time, two rows of an operand. Taking these four
// apart keeps a swizzle of the low two bits free of bank conflicts.
AWQ_DEVICE int spread(int row) { return row % 2 * 4 + row / 2 % 4; }

}  // namespace awq

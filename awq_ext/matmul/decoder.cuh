// From packed weights to A operands. Scales are applied in one of two places:
//
// - To the weights, which are then exactly the dequantized ones. The cost does not grow with the tokens.
// - To each group's fp32 sums. This is cheaper while there are fewer sums than weights, but it takes a
//   second set of accumulators.
#pragma once

#include "layouts/nibbles.cuh"
#include "matmul/stage.cuh"

namespace awq {

// Sixteen rows of a warp's weights.
struct Operands {
  uint32_t a[2][4];
};

inline constexpr int kStepsPerChunk = kChunkDepth / 16;
inline constexpr int kStepsPerStage = kStageDepth / 16;

// Decodes the chunks of one quantization group.
template <class C, bool kScaleWeights>
class Decoder {
 public:
  using T = typename C::Value;

  AWQ_DEVICE Decoder(const Weights<C>& tile, int group, int warp, int lane)
      : zeros_(tile.template load_zeros<T>(group, warp, lane)) {
    const SlotPairs scales = tile.load_scales(group, warp, lane);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      scalers_[slot] = Scaler<T, typename C::Scale>::from(scales.slot[slot]);
  }

  AWQ_DEVICE Operands decode(const typename Weights<C>::Packed& chunk, int step) const {
    Operands operands;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const uint32_t integers = Weights<C>::template decode<T>(chunk, zeros_, 2 * step + lower, slot);
        operands.a[slot / 2][2 * lower + slot % 2] = kScaleWeights ? scalers_[slot](integers) : integers;
      }
    }
    return operands;
  }

 private:
  SlotPairs zeros_;
  Scaler<T, typename C::Scale> scalers_[kSlots];
};

template <class C>
AWQ_DEVICE void add_scaled(Sums<C>& sums, Sums<C>& unscaled, const SlotPairs& scales) {
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const float scale = Pair<typename C::Scale>::low(scales.slot[slot]);
#pragma unroll
    for (int i = 0; i < C::kTokens / 4; ++i)
      sums.at(i / 2, slot, i % 2) += scale * unscaled.at(i / 2, slot, i % 2);
  }
}

}  // namespace awq

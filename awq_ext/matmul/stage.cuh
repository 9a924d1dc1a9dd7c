// Shared memory and registers as both tensor-core loops see them.
#pragma once

#include "layouts/nibbles.cuh"
#include "layouts/weight_tile.cuh"
#include "matmul/schedule.cuh"
#include "ptx/mbarrier.cuh"

namespace awq {

template <class C>
using Weights = WeightTile<typename C::Layout, C::kWarps>;

// x is kept in panels 128 bytes wide, the widest that a swizzle covers.
inline constexpr int kPanelDepth = 64;
inline constexpr int kPanels = kStageDepth / kPanelDepth;

template <class C>
struct alignas(1024) Stage {
  uint4 x[kPanels][C::kTokens][8];
  Weights<C> weights;
};

struct alignas(kBarrierBytes) Barriers {
  ptx::Barrier filled[kMaxStages], drained[kMaxStages], inbox;
};

template <class C>
struct SharedMemory {
  static_assert(sizeof(Stage<C>) == C::kStageBytes && sizeof(Barriers) == kBarrierBytes,
                "the planner sizes shared memory from tiles.h");
  Barriers& barriers;
  Stage<C>* stages;

  static AWQ_DEVICE SharedMemory get() {
    extern __shared__ __align__(1024) char memory[];
    return {*reinterpret_cast<Barriers*>(memory), reinterpret_cast<Stage<C>*>(memory + kBarrierBytes)};
  }
};

// One thread's share of the tile's sums, in the register order of mma and wgmma alike.
template <class C>
struct Sums {
  float operand[2][C::kTokens / 2] = {};

  // Token 8 * block + 2 * (lane % 4) + parity.
  AWQ_DEVICE float& at(int block, int slot, int parity) { return operand[slot / 2][4 * block + slot % 2 * 2 + parity]; }
};

// A chunk of a warp's weights as A operands: [16 rows of K][16 columns][register].
struct Fragments {
  uint32_t a[kChunkDepth / 16][2][4];
};

// The zero points and scales of the group that a thread is working through.
template <class C>
class Decoder {
 public:
  using T = typename C::Value;

  AWQ_DEVICE Decoder(const Weights<C>& tile, int index, int warp, int lane)
      : group_(tile.template load_group<T>(index, warp, lane)) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) scalers_[slot] = Scaler<T, typename C::Scale>::from(group_.scale[slot]);
  }

  AWQ_DEVICE float scale(int slot) const { return Pair<typename C::Scale>::low(group_.scale[slot]); }

  template <bool kScaled>
  AWQ_DEVICE Fragments decode(const typename Weights<C>::Packed& packed) const {
    Fragments fragments;
#pragma unroll
    for (int eighth = 0; eighth < kChunkDepth / 8; ++eighth) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const uint32_t integers = Weights<C>::template decode<T>(packed, group_, eighth, slot);
        fragments.a[eighth / 2][slot / 2][eighth % 2 * 2 + slot % 2] = kScaled ? scalers_[slot](integers) : integers;
      }
    }
    return fragments;
  }

 private:
  typename Weights<C>::Group group_;
  Scaler<T, typename C::Scale> scalers_[kSlots];
};

}  // namespace awq

// The decoder of the 4-bit layouts that have zero points.
#pragma once

#include "core/unroll.cuh"
#include "layouts/scalers.cuh"
#include "layouts/weight_tile.cuh"

namespace awq {

struct ChunkWords {
  uint32_t word[4];
};

struct WholeChunk {
  ChunkWords eighth[4];
};

// The chunk being decoded. Under wgmma, shared memory is so busy that a load can take longer than a step, so
// with registers to spare this holds the next chunk as well.
template <class Chunk, bool kLooksAhead>
class ChunkQueue {
 public:
  template <class Fetch>
  AWQ_DEVICE void load(int chunk, Fetch fetch) {
    if (!kLooksAhead || chunk == 0) chunks_[0] = fetch(chunk);
    if (kLooksAhead && chunk + 1 < kChunksPerStage) chunks_[(chunk + 1) % 2] = fetch(chunk + 1);
  }

  AWQ_DEVICE const Chunk& operator[](int chunk) const { return chunks_[kLooksAhead ? chunk % 2 : 0]; }

 private:
  Chunk chunks_[2];
};

// Where a thread finds the pair of codes of one slot in one *eighth*: eight of a chunk's rows.
enum class Packing {
  kNibbleIsSlot,    // Tile::load_chunk gives a word for each eighth
  kNibbleIsEighth,  // Tile::load_chunk gives a word for each slot
  kByteIsLane,      // Tile::load_whole_chunk gives a word for each eighth and slot, which four lanes share
};

// The tile also has load_scales, and load_zeros for a word with slot s's zero point in nibble s of both
// halves.
template <class Mode, Packing kPacking, class Tile>
class NibbleDecoder {
 public:
  AWQ_DEVICE NibbleDecoder(const Tile& tile, const typename Tile::Cursor& cursor)
      : tile_(&tile), cursor_(cursor) {}

  AWQ_DEVICE bool move_to(const Tile& tile) {
    tile_ = &tile;
    return true;
  }

  AWQ_DEVICE void enter(int group) {
    const uint32_t zeros = tile_->load_zeros(group, cursor_);
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) zeros_[i / 2][i % 2] = Nibbles::zero(zeros, i / 2, places(i));
    if constexpr (Mode::kScaleWeights) {
      const SlotPairs scales = tile_->load_scales(group, cursor_);
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot)
        scalers_[slot] = Scaler<T, Scale>::template from<Nibbles::kFactor>(scales.slot[slot]);
    }
  }

  AWQ_DEVICE void load(int step) {
    if (step % kStepsPerChunk != 0) return;
    chunks_.load(step / kStepsPerChunk, [&](int chunk) AWQ_INLINE {
      if constexpr (kByBytes) {
        return tile_->load_whole_chunk(chunk, cursor_);
      } else {
        return tile_->load_chunk(chunk, cursor_);
      }
    });
  }

  AWQ_DEVICE Operands decode(int step) const {
    Operands operands;
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) {
      const int slot = i / 2, eighth = step % kStepsPerChunk * 2 + i % 2;
      const int nibble = kPacking == Packing::kNibbleIsSlot ? slot : eighth;
      const auto& chunk = chunks_[step / kStepsPerChunk];
      uint32_t word;
      if constexpr (kByBytes) {
        word = __byte_perm(chunk.eighth[eighth].word[slot], 0, cursor_.lane % 4 * 0x1111);
      } else {
        word = shift_nibbles(chunk.word[slot + eighth - nibble], nibble);
      }
      uint32_t& pair = operands.at(slot, i % 2);
      pair = Nibbles::centre(word, places(nibble), zeros_[slot][nibble % 2]);
      if constexpr (Mode::kScaleWeights) pair = scalers_[slot](pair);
    }
    return operands;
  }

  AWQ_DEVICE SlotFloats sum_scales(int group) const {
    const SlotPairs scales = tile_->load_scales(group, cursor_);
    SlotFloats wide;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      wide.slot[slot] = Pair<Scale>::low(scales.slot[slot]) * Nibbles::kFactor;
    return wide;
  }

 private:
  using T = typename Mode::Value;
  using Scale = typename Mode::Scale;
  static constexpr bool kByBytes = kPacking == Packing::kByteIsLane;
  // Where a slot's codes change places, whole numbers need two registers for its zero point, and the tiles
  // that scale sums have none to spare.
  using Nibbles =
      std::conditional_t<kIsHalf<T> && (Mode::kScaleWeights || kPacking != Packing::kNibbleIsEighth),
                         NibbleIntegers, NibbleFractions<T>>;

  static AWQ_DEVICE Places places(int nibble) { return kByBytes ? Places{0, 4} : nibble_places(nibble); }

  const Tile* tile_;
  const typename Tile::Cursor& cursor_;
  ChunkQueue<std::conditional_t<kByBytes, WholeChunk, ChunkWords>, Mode::kLooksAhead> chunks_;
  uint32_t zeros_[kSlots][2];
  Scaler<T, Scale> scalers_[kSlots];
};

// For words that hold eight consecutive rows of a column.
template <class Mode>
inline constexpr Packing kRowPacking = Mode::kInterleaved ? Packing::kNibbleIsEighth : Packing::kByteIsLane;

}  // namespace awq

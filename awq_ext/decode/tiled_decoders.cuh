// The tensor-core decoders of the tiled layouts. A layout's scales are relative to its columns', and lie
// below 64, so that float16 can hold the scaled weights whatever the true ones are.
#pragma once

#include "decode/scalers.cuh"
#include "decode/tiled_codes.cuh"
#include "decode/weight_tile.cuh"

namespace awq {

inline constexpr int kPairsPerStep = 2 * kFragments;

// A thread's words of one stage. With registers to spare it loads them a step or two before their use.
template <int kBits, class Mode, class Tile>
class PieceLoader {
 public:
  AWQ_DEVICE PieceLoader(const Tile& tile, const typename Tile::Cursor& cursor)
      : tile_(&tile), cursor_(cursor) {}

  AWQ_DEVICE bool move_to(const Tile& tile) {
    tile_ = &tile;
    return true;
  }

  AWQ_DEVICE void load(int step) {
#pragma unroll
    for (int piece = 0; piece < kBits; ++piece) {
      if (piece >= pieces_by(step) || (step > 0 && piece < pieces_by(step - 1))) continue;
      const uint4 v = tile_->load_piece(piece, cursor_);
      uint32_t* to = words_ + 4 * piece;
      to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
    }
  }

 protected:
  static AWQ_DEVICE int pieces_by(int step) {
    const int steps = step + 1 + (Mode::kLooksAhead ? (kBits == 8 ? 1 : 2) : 0);
    return ceil_div(ceil_div(steps * kBits, 2), 4);
  }

  const Tile* tile_;
  const typename Tile::Cursor& cursor_;
  uint32_t words_[4 * kBits];
};

// Integers with a zero point, and FP8.
template <int kBits, bool kIsFloat, class Mode, class Tile>
class GroupDecoder : public PieceLoader<kBits, Mode, Tile> {
  using T = typename Mode::Value;
  using F = Fractions<T>;
  // Products with bfloat16's FP8 would underflow, so it is brought to its true size even where it is not
  // scaled.
  static constexpr bool kIsRestored = kIsFloat && !kIsHalf<T>;
  static constexpr float kShortfall = !kIsFloat ? F::kFactor : kIsHalf<T> ? 0x1p8f : 0x1p120f;

 public:
  using PieceLoader<kBits, Mode, Tile>::PieceLoader;
  static constexpr float kAccumulatorFactor = kIsRestored ? 1 : kShortfall;

  AWQ_DEVICE void enter(int group) {
    const uint4 v = this->tile_->load_scales(group, this->cursor_);
    const uint32_t words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if constexpr (!kIsFloat)
        minus_zeros_[fragment] =
            Pair<T>::mul(__byte_perm(words[fragment], 0, 0x4040), kSigns | twice(F::power_of_two(F::kBias)));
      if constexpr (Mode::kScaleWeights)
        scalers_[fragment] = SplitScaler<T>::from(scale_of(words[fragment]) * kShortfall);
    }
  }

  AWQ_DEVICE Operands decode(int step) const {
    Operands operands;
#pragma unroll
    for (int i = 0; i < kPairsPerStep; ++i) {
      uint32_t& pair = operands.at(i / 2, i % 2);
      if constexpr (kIsFloat) {
        pair = fp8_pair<T>(this->words_, kPairsPerStep * step + i);
      } else {
        const auto [bits, place] = integer_pair<kBits>(this->words_, kPairsPerStep * step + i);
        pair = Pair<T>::fma(bits, twice(F::power_of_two(F::kBias - place)), minus_zeros_[i / 2]);
      }
      if constexpr (Mode::kScaleWeights) {
        pair = scalers_[i / 2](pair);
      } else if constexpr (kIsRestored) {
        pair = Pair<T>::mul(pair, twice(F::power_of_two(kFp8Shortfall<T>)));
      }
    }
    return operands;
  }

  AWQ_DEVICE FragmentFloats accumulator_scales(int group) const {
    const uint4 v = this->tile_->load_scales(group, this->cursor_);
    return {{scale_of(v.x), scale_of(v.y), scale_of(v.z), scale_of(v.w)}};
  }

 private:
  static AWQ_DEVICE float scale_of(uint32_t word) {
    return kIsFloat ? __uint_as_float(word) : scale_in(word);
  }

  uint32_t minus_zeros_[kFragments];
  SplitScaler<T> scalers_[kFragments];
};

// FP4. A code times its block's scale is exact in either type, so the weights are always scaled.
template <int kBlocks, class Mode, class Tile>
class BlockDecoder : public PieceLoader<4, Mode, Tile> {
  using T = typename Mode::Value;
  using Loader = PieceLoader<4, Mode, Tile>;
  static constexpr int kStepsPerBlock = kStepsPerStage / kBlocks;

 public:
  using Loader::Loader;
  static constexpr float kAccumulatorFactor = 1;

  AWQ_DEVICE void enter(int /*group*/) {}

  AWQ_DEVICE void load(int step) {
    Loader::load(step);
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {  // four at a time would spill
      if (step != (block > 0 ? block * kStepsPerBlock - Mode::kLooksAhead : 0)) continue;
      const uint2 two = this->tile_->load_blocks(block, this->cursor_);
      scales_[block] = two.x, scales_[block + 1] = two.y;
    }
  }

  AWQ_DEVICE Operands decode(int step) const {
    const uint32_t bytes = scales_[step / kStepsPerBlock];
    const FragmentPairs scales = each_twice({two_scales(bytes, 0), two_scales(bytes, 1)});
    Operands operands;
#pragma unroll
    for (int i = 0; i < kPairsPerStep; ++i) {
      const int fragment = i / 2;
      operands.at(fragment, i % 2) = Pair<T>::mul(fp4_pair<T>(this->words_, kPairsPerStep * step + i),
                                                  scales.fragment[fragment % 2 * 2 + fragment / 2]);
    }
    return operands;
  }

  AWQ_DEVICE FragmentFloats accumulator_scales(int /*group*/) const { return {{1, 1, 1, 1}}; }

 private:
  // Bytes `first` and `first + 2`, moved so that their lowest bits lie at `place` of each half.
  static AWQ_DEVICE uint32_t moved(uint32_t bytes, int first, int place) {
    return (first ? bytes >> (8 - place) : bytes << place) & twice(0xff << place);
  }

  // Large enough to make up for the codes' shortfall, but for kTiledColumnFactor.
  static AWQ_DEVICE uint32_t two_scales(uint32_t bytes, int first) {
    using F = Fractions<T>;
    if constexpr (kBlocks == 4 && kIsHalf<T>) {  // the 30 highest exponents; integers order as subnormals do
      return (Pair<T>::max(__byte_perm(bytes, 0, first ? 0x4341 : 0x4240), twice(224)) - twice(224)) << 10;
    } else if constexpr (kBlocks == 4) {
      return moved(bytes, first, 7);
    } else if constexpr (kIsHalf<T>) {
      return Pair<T>::mul(moved(bytes, first, 7), twice(F::power_of_two(15)));
    } else {
      const uint32_t whole = Pair<T>::mul(moved(bytes, first, 4), twice(F::power_of_two(kFp8Shortfall<T>)));
      return Pair<T>::mul(whole, twice(F::power_of_two(119)));
    }
  }

  uint32_t scales_[kBlocks];
};

template <Number kNumber, class Mode, class Tile>
using TiledDecoder =
    std::conditional_t<(Tiled<kNumber>::kBlocksPerStage > 0),
                       BlockDecoder<Tiled<kNumber>::kBlocksPerStage, Mode, Tile>,
                       GroupDecoder<Tiled<kNumber>::kBits, kNumber == Number::kFp8, Mode, Tile>>;

}  // namespace awq

// The tiled layouts for the portable kernels, with the interface of decode/column_reader.cuh.
#pragma once

#include "decode/column_reader.cuh"
#include "decode/tiled_codes.cuh"

namespace awq {

template <Number kNumber, class Scale>
struct ColumnReader<Tiled<kNumber>, Scale> {
  using Layout = Tiled<kNumber>;
  static constexpr int kBits = Layout::kBits, kBlocks = Layout::kBlocksPerStage;
  static constexpr bool kRunsAlongK = true;

  struct Packed {};  // a chunk of 8-bit codes would take 64 registers

  static AWQ_DEVICE Packed fetch(const Layout&, int /*chunk*/, int /*octet*/) { return {}; }

  template <bool kKeepsSignOfZero, class Use>
  static AWQ_DEVICE void decode(const Layout& w, Packed, int chunk, int octet, Use use) {
    const int stage = chunk / kChunksPerStage, top = chunk * kChunkDepth, column = 8 * octet;
    const auto* codes = reinterpret_cast<const uint32_t*>(w.codes_at(stage, column));
    const bool has_one_group = kBlocks == 0 && (w.group_size % kChunkDepth == 0 || w.group_size >= w.k);
    Factors factors;
    if (has_one_group) factors = factors_of(w, top, column);
    // Two lanes hold a pair of rows for all eight columns.
#pragma unroll 1
    for (int lane = 0; lane < 4; ++lane) {
      uint32_t words[2][kBits];
#pragma unroll
      for (int i = 0; i < 2 * kBits; ++i) {
        const int word = chunk % kChunksPerStage * kBits + i % kBits;
        words[i / kBits][i % kBits] = codes[4 * (word / 4 * 8 + i / kBits * 4 + lane) + word % 4];
      }
#pragma unroll
      for (int i = 0; i < kChunkDepth / 4; ++i) {
        const int step = i / 4, lower = i / 2 % 2, half = i % 2,
                  row = 16 * step + 8 * lower + 2 * lane + half;
        if (kBlocks > 0 ? i % 4 == 0 : !has_one_group)
          factors = factors_of(w, min(top + row, w.k - 1), column);
        Octet weights;
#pragma unroll
        for (int j = 0; j < 8; ++j)
          weights.value[j] = factors.weight(words[j / 4], 8 * step + j % 4 * 2 + lower, half, j);
        use(chunk, row, weights, top + row < w.k);
      }
    }
  }

 private:
  struct Factors {
    Octet inner, outer;  // a zero point, or what a float's code is multiplied by exactly; then the rest

    AWQ_DEVICE float weight(const uint32_t* words, int pair, int half, int j) const {
      if constexpr (kBlocks > 0 || kNumber == Number::kFp8) {
        const uint32_t both = kBlocks ? fp4_pair<BFloat16>(words, pair) : fp8_pair<BFloat16>(words, pair);
        return __uint_as_float(half ? both & 0xffff0000 : both << 16) * inner.value[j] * outer.value[j];
      } else {
        const auto [bits, place] = integer_pair<kBits>(words, pair);
        return (whole_number(bits >> (16 * half + place) & 0xff) - inner.value[j]) * outer.value[j];
      }
    }
  };

  // Plus 2^23, without the slow integer-to-float unit.
  static AWQ_DEVICE float whole_number(uint32_t value) { return __uint_as_float(0x4b000000 | value); }

  static AWQ_DEVICE Factors factors_of(const Layout& w, int row, int column) {
    Factors factors{{}, {{1, 1, 1, 1, 1, 1, 1, 1}}};
    if (w.column_scales) factors.outer = *reinterpret_cast<const Octet*>(w.column_scales + column);
    const uint32_t* scales = w.scales_at(unsigned(row) / (kBlocks ? kStageDepth : w.group_size), column);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      float &inner = factors.inner.value[j], &outer = factors.outer.value[j];
      if constexpr (kBlocks > 0) {
        const uint32_t byte =
            scales[j / 4 * kBlocks + row % kStageDepth / (kStageDepth / kBlocks)] >> j % 4 * 8 & 0xff;
        inner = kNumber == Number::kMxfp4 ? __uint_as_float(byte << 23)
                                          : __uint_as_float(byte << 20) * 0x1p120f * 0x1p119f;
        outer *= kTiledColumnFactor<kNumber>;
      } else if constexpr (kNumber == Number::kFp8) {
        inner = 0x1p120f, outer *= __uint_as_float(scales[j]);
      } else {
        inner = whole_number(scales[j] & 0xff), outer *= scale_in(scales[j]);
      }
    }
    return factors;
  }
};

}  // namespace awq

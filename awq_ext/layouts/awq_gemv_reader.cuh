// The AWQ GEMV layout without tensor cores.
#pragma once

#include "layouts/awq_gemv.h"
#include "layouts/column_reader.cuh"

namespace awq {

template <>
struct NibbleColumns<AwqGemv> {
  static constexpr bool kHasOffsets = false;
  static constexpr bool kRunsAlongK = true;

  static AWQ_DEVICE ChunkWords fetch(const AwqGemv& w, int chunk, int octet) {
    const int pitch = w.k / 8, words_left = pitch - 4 * chunk, columns_left = w.n - 8 * octet;
    const uint32_t* from = w.codes + int64_t{8 * octet} * pitch + 4 * chunk;
    ChunkWords words{};
    if (w.k % kChunkDepth == 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i, from += pitch) {
        if (i < columns_left) words.set_vector(i, *reinterpret_cast<const uint4*>(from));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i, from += pitch) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (i < columns_left && j < words_left) words.word[4 * i + j] = from[j];
        }
      }
    }
    return words;
  }

  static AWQ_DEVICE float code(const ChunkWords& words, int row, int column) {
    return biased(words.word[4 * column + row / 8], row % 8);
  }

  struct PackedGroup {
    uint16_t scales[8];
    uint32_t zeros[8];
  };

  static AWQ_DEVICE PackedGroup fetch_group(const AwqGemv& w, int group, int octet) {
    const int64_t at = int64_t{8 * octet} * w.padded_groups + group;
    const uint16_t* scales = static_cast<const uint16_t*>(w.scales) + at;
    const uint32_t* zeros = w.zeros + (at >> 3);
    PackedGroup packed{};
#pragma unroll
    for (int i = 0; i < 8; ++i, scales += w.padded_groups, zeros += w.padded_groups >> 3) {
      if (8 * octet + i < w.n) packed.scales[i] = *scales, packed.zeros[i] = *zeros;
    }
    return packed;
  }

  template <class Scale>
  static AWQ_DEVICE OctetGroup unpack(const PackedGroup& packed, int group) {
    OctetGroup result{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      result.scales.value[i] = Pair<Scale>::low(packed.scales[i]);
      result.zeros.value[i] = biased(packed.zeros[i] >> (group & 7) * 4, 0);
    }
    return result;
  }
};

}  // namespace awq

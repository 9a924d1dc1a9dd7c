// The EXL2 layout without tensor cores. One loop serves every width: a window of two words slides down each
// column, and always holds both codes of a pair.
#pragma once

#include "layouts/column_reader.cuh"
#include "layouts/exl2.h"

namespace awq {

// For each width and pair: the first code's bit in its chunk, and how far on the second lies.
struct PairPlaces {
  struct alignas(2) Place {
    uint8_t bit = 0, gap = 0;
  } at[9][Exl2::kPairs];

  constexpr PairPlaces() {
    for (int bits = 2; bits <= 8; ++bits) {
      for (int pair = 0; pair < Exl2::kPairs; ++pair) {
        const int first = Exl2::code_number(bits, pair, 0), second = Exl2::code_number(bits, pair, 1);
        at[bits][pair].bit = first * bits, at[bits][pair].gap = (second - first) * bits;
      }
    }
  }
};

static __constant__ const PairPlaces kPairPlaces{};

template <class Scale>
struct ColumnReader<Exl2, Scale> {
  static constexpr bool kRunsAlongK = false;

  struct Words {
    uint32_t word[8];
  };

  struct Packed {
    Exl2::Chunk chunk;
    Words low, high, next;
    uint32_t scales;
  };

  static AWQ_DEVICE Packed fetch(const Exl2& w, int index, int octet) {
    const Exl2::Chunk chunk = w.chunks[index];
    return {chunk, words(w, chunk, 0, octet), words(w, chunk, 1, octet), words(w, chunk, 2, octet),
            w.scales[int64_t{chunk.group} * (w.n / 8) + octet]};
  }

  template <bool, class Use>
  static AWQ_DEVICE void decode(const Exl2& w, Packed p, unsigned index, int octet, Use use) {
    Octet scales;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float root = biased(p.scales, j) - (kNibbleBias - 1);
      scales.value[j] = root * root * p.chunk.scale_max;
    }
    const uint32_t mask = (1 << p.chunk.bits) - 1;
    const float zero = shifted(1 << (p.chunk.bits - 1));
    int low_row = 0;
#pragma unroll 2
    for (unsigned pair = 0; pair < Exl2::kPairs; ++pair) {
      const PairPlaces::Place place = kPairPlaces.at[p.chunk.bits][pair];
      if (place.bit / 32 > low_row)
        p.low = p.high, p.high = p.next, p.next = words(w, p.chunk, ++low_row + 2, octet);
      const unsigned row = index / kChunksPerStage * kStageDepth + 8 * pair + index % kChunksPerStage * 2;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Octet weights;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const uint32_t both = __funnelshift_r(p.low.word[j], p.high.word[j], place.bit);
          weights.value[j] = (shifted(both >> half * place.gap & mask) - zero) * scales.value[j];
        }
        use(row / kChunkDepth, row % kChunkDepth + half, weights, true);
      }
    }
  }

 private:
  // 2^23 + code
  static AWQ_DEVICE float shifted(uint32_t code) { return __uint_as_float(0x4b000000 | code); }

  static AWQ_DEVICE Words words(const Exl2& w, const Exl2::Chunk& chunk, int row, int octet) {
    const auto* from =
        reinterpret_cast<const uint4*>(w.row(chunk.first_row + min(row, chunk.bits - 1))) + 2 * octet;
    const uint4 a = from[0], b = from[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
};

}  // namespace awq

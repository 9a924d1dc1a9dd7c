// The EXL2 layout. Its rows come in the order of `tensor_core_order` in kernels_py/_formats/exl2.py.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vectors.h"

namespace awq::cpu {
namespace {

struct Exl2Chunk {
  uint32_t first_word, group, bits;
  float scale_max;
};

// By width and by a code's number in its chunk, the code's row in a stage whose first chunk that is.
struct Exl2Rows {
  uint8_t of[9][32] = {};

  constexpr Exl2Rows() {
    for (int bits = 1; bits <= 8; ++bits) {
      const int apart = bits == 6 ? 3 : 16 / bits;
      for (int pair = 0; pair < 16; ++pair) {
        for (int half = 0; half < 2; ++half) {
          const int spread = 2 * apart * (pair / apart) + pair % apart + apart * half;
          of[bits][pair < 16 / apart * apart ? spread : 2 * pair + half] = 8 * pair + half;
        }
      }
    }
  }
};

struct Exl2 {
  static constexpr int kVectors = 4, kInterleave = 1, kRowMultiple = 1, kSweep = kBlock;
  static constexpr Exl2Rows kRows{};

  template <class Sink>
  AWQ_INLINE static void decode(const Matrix& matrix, int64_t column, int first_row, int, Sink sink) {
    for (int index = 0; index < kBlock / 32; ++index) {
      // No op checks the table's contents, so a wrong one must not lead out of the tensors.
      const auto chunk =
          load<Exl2Chunk>(static_cast<const Exl2Chunk*>(matrix.extra) + first_row / 32 + index);
      const int bits = int(least(chunk.bits - 1, 7) + 1);
      const auto* factors = static_cast<const uint32_t*>(matrix.scales) +
                            least(chunk.group, matrix.scale_rows - 1) * (matrix.n / 8);
      Scaler scalers[kVectors];
      unroll<kVectors>([&](auto vector) AWQ_INLINE {
        const Floats root = to_floats(load_nibbles(factors, column + vector * kLanes) + 1);
        scalers[vector] = Scaler::around(Floats{} + float(1 << (bits - 1)), root * root * chunk.scale_max);
      });
      const Words mask = Words{} + ((1u << bits) - 1);
      const uint8_t* rows = kRows.of[bits];
      Words rest[kVectors] = {};
      for (int word = 0, left = 0; word < bits; ++word) {  // `left` bits are in `rest`
        const auto* codes = static_cast<const uint32_t*>(matrix.codes) +
                            least(int64_t(chunk.first_word) + word, matrix.code_rows - 1) * matrix.n + column;
        unroll<kVectors * kLanes / 16>(
            [&](auto line) AWQ_INLINE { prefetch(codes + 16 * line, kStripsAhead * sizeof rest); });
        const int row = 2 * index + *rows++;
        unroll<kVectors>([&](auto vector) AWQ_INLINE {
          const Words words = load<Words>(codes + vector * kLanes);
          sink(row, vector, scalers[vector]((rest[vector] | words << left) & mask));
          rest[vector] = words >> (bits - left);
        });
        for (left += 32 - bits; left >= bits; left -= bits, ++rows) {
          unroll<kVectors>([&](auto vector) AWQ_INLINE {
            sink(2 * index + *rows, vector, scalers[vector](rest[vector] & mask));
            rest[vector] >>= bits;
          });
        }
      }
    }
  }
};

}  // namespace
}  // namespace awq::cpu

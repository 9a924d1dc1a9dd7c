// The four layouts of 4-bit integers. kernels.cpp says what a decoder offers.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vectors.h"

namespace awq::cpu {
namespace {

// Calls `body(group, begin, end)` for each run of the rows that lies in one group.
template <class Body>
AWQ_INLINE inline void for_groups(const Matrix& matrix, int first_row, int rows, Body body) {
  const int size = int(matrix.group_size);
  for (int begin = first_row, end, group = first_row / size; begin < first_row + rows; begin = end, ++group) {
    end = int(least(first_row + rows, (group + 1) * size));
    body(int64_t(group), begin, end);
  }
}

struct AwqGemm {
  static constexpr int kVectors = 8, kInterleave = 8, kRowMultiple = 1, kSweep = 32;

  template <class Sink>
  AWQ_INLINE static void decode(const Matrix& matrix, int64_t column, int first_row, int rows, Sink sink) {
    const int64_t stride = matrix.n / 8;
    const auto code = [](Words words, int vector)
                          AWQ_INLINE { return lowest_nibble(words >> (vector / 2 + vector % 2 * 4) * 4); };
    for_groups(matrix, first_row, rows, [&](int64_t group, int begin, int end) AWQ_INLINE {
      const auto* scales = static_cast<const uint16_t*>(matrix.scales) + group * matrix.n + column;
      const auto* zeros = static_cast<const uint32_t*>(matrix.extra) + group * stride + column / 8;
      Words halves[4];
      load_transposed(halves, [&](int lane) AWQ_INLINE { return scales + 8 * lane; });
      Scaler scalers[kVectors];
      unroll<4>([&](auto index) AWQ_INLINE {
        const Pair pair = from_16_bits(halves[index], matrix.has_bfloat16_scales);
        scalers[2 * index] = Scaler::around(code(load<Words>(zeros), 2 * index), pair.low);
        scalers[2 * index + 1] = Scaler::around(code(load<Words>(zeros), 2 * index + 1), pair.high);
      });
      const auto* codes = static_cast<const uint32_t*>(matrix.codes) + begin * stride + column / 8;
      for (int row = begin; row < end; ++row, codes += stride) {
        prefetch(codes, kStripsAhead * sizeof(Words));
        const Words words = load<Words>(codes);
        unroll<kVectors>([&](auto vector) AWQ_INLINE {
          sink(row - first_row, vector, scalers[vector](code(words, vector)));
        });
      }
    });
  }
};

struct Gptq {
  static constexpr int kVectors = 4, kInterleave = 1, kRowMultiple = 8, kSweep = 128;

  template <class Sink>
  AWQ_INLINE static void decode(const Matrix& matrix, int64_t column, int first_row, int rows, Sink sink) {
    for_groups(matrix, first_row, rows, [&](int64_t group, int begin, int end) AWQ_INLINE {
      const auto* scales = static_cast<const uint16_t*>(matrix.scales) + group * matrix.n + column;
      const auto* zeros = static_cast<const uint32_t*>(matrix.extra) + group * (matrix.n / 8);
      Scaler scalers[kVectors];
      unroll<kVectors>([&](auto vector) AWQ_INLINE {
        const Words zero = (load_nibbles(zeros, column + vector * kLanes) + 1) & 15;
        scalers[vector] = Scaler::around(to_floats(zero),
                                         load_16_bits(scales + vector * kLanes, matrix.has_bfloat16_scales));
      });
      const auto* codes = static_cast<const uint32_t*>(matrix.codes) + begin / 8 * matrix.n + column;
      for (int row = begin - first_row; row < end - first_row; row += 8, codes += matrix.n) {
        Words words[kVectors];
        unroll<kVectors>([&](auto vector)
                             AWQ_INLINE { words[vector] = load<Words>(codes + vector * kLanes); });
        unroll<kVectors * kLanes / 16>(
            [&](auto line) AWQ_INLINE { prefetch(codes + 16 * line, kStripsAhead * sizeof words); });
#pragma GCC unroll 1
        for (int nibble = 0; nibble < 8; ++nibble) {
          unroll<kVectors>([&](auto vector) AWQ_INLINE {
            sink(row + nibble, vector, scalers[vector](lowest_nibble(words[vector])));
            words[vector] >>= 4;
          });
        }
      }
    });
  }
};

// The layouts in which four words hold 32 rows of one column.
template <class Packing>
struct AlongRows {
  static constexpr int kVectors = 4, kInterleave = 1, kRowMultiple = 32, kSweep = 1 << 20;

  template <class Sink>
  AWQ_INLINE static void decode(const Matrix& matrix, int64_t column, int first_row, int rows, Sink sink) {
    for_groups(matrix, first_row, rows, [&](int64_t group, int begin, int end) AWQ_INLINE {
      Scaler scalers[kVectors];
      for (int vector = 0; vector < kVectors; ++vector)
        scalers[vector] = Packing::scaler(matrix, group, column + vector * kLanes);
      for (int row = begin; row < end; row += 32) {
        Words words[kVectors][4];
        for (int vector = 0; vector < kVectors; ++vector) {
          const char* first =
              static_cast<const char*>(matrix.codes) + (column + vector * kLanes) * (matrix.k / 2);
          load_transposed(words[vector],
                          [&](int lane) AWQ_INLINE { return first + Packing::offset(matrix.k, lane, row); });
          // The next strip, which is one run of memory.
          for (int line = 0; line < kLanes / 4; ++line)
            prefetch(first, kVectors * kLanes * (matrix.k / 2) + row * kLanes / 2 + 64 * line);
        }
        for (int word = 0; word < 4; ++word) {
          Words rest[kVectors] = {words[0][word], words[1][word], words[2][word], words[3][word]};
#pragma GCC unroll 8
          for (int nibble = 0; nibble < 8; ++nibble) {
            unroll<kVectors>([&](auto vector) AWQ_INLINE {
              sink(row - first_row + Packing::row_of(word, nibble), vector,
                   scalers[vector](lowest_nibble(rest[vector])));
              rest[vector] >>= 4;
            });
          }
        }
      }
    });
  }
};

struct GemvPacking {
  static int64_t offset(int64_t k, int lane, int row) { return lane * (k / 2) + row / 2; }
  static int row_of(int word, int nibble) { return 8 * word + nibble; }

  static Scaler scaler(const Matrix& matrix, int64_t group, int64_t column) {
    const int64_t stride = matrix.scale_stride;
    const auto* scales = static_cast<const uint16_t*>(matrix.scales) + column * stride + group;
    const auto* zeros = static_cast<const uint32_t*>(matrix.extra) + column * (stride / 8) + group / 8;
    const Words halves = by_lane([&](int lane) { return scales[lane * stride]; });
    const Words words = by_lane([&](int lane) { return zeros[lane * (stride / 8)]; });
    return Scaler::around(lowest_nibble(words >> int(group % 8 * 4)),
                          from_16_bits(halves, matrix.has_bfloat16_scales).low);
  }
};

struct GemvFastPacking {
  static int64_t offset(int64_t k, int lane, int row) {
    return lane / 4 * 2 * k + lane % 4 * 32 + row / 64 * 128 + row % 64 / 2;
  }
  static int row_of(int word, int nibble) { return nibble % 4 * 8 + 2 * word + nibble / 4; }

  static Scaler scaler(const Matrix& matrix, int64_t group, int64_t column) {
    const auto at = [&](const void* numbers) {
      return load_16_bits(static_cast<const uint16_t*>(numbers) + group * matrix.n + column,
                          matrix.has_bfloat16_scales);
    };
    return {at(matrix.scales), at(matrix.extra)};
  }
};

}  // namespace
}  // namespace awq::cpu

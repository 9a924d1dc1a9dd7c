// The tiled layouts. A lane takes four neighbouring columns, and a step is 16 rows.
#pragma once

#include "cpu/kernels.h"
#include "cpu/vectors.h"

namespace awq::cpu {
namespace {

constexpr int kSteps = kBlock / 16;

// The scales of a lane's four columns, in each step of a stage.
template <class Scale>
struct StepScales {
  Scale distinct[kSteps][4];
  const Scale* of_step[kSteps];
};

// For the number types that have a word for each group and column.
template <class Scale, class Read>
AWQ_INLINE inline void read_groups(const Matrix& matrix, int64_t column, int stage, StepScales<Scale>& scales,
                                   Read read) {
  int64_t group = stage * kBlock / int(matrix.group_size), end = 0;
  for (int step = 0; step < kSteps; ++step) {
    if (step > 0 && (stage * kBlock + 16 * step < end || group == matrix.scale_rows)) {
      scales.of_step[step] = scales.of_step[step - 1];
      continue;
    }
    const auto* first = static_cast<const uint32_t*>(matrix.scales) + group * matrix.n + column;
    Words words[4];
    load_transposed(words, [&](int lane) AWQ_INLINE { return first + 4 * lane; });
    for (int vector = 0; vector < 4; ++vector) scales.distinct[step][vector] = read(words[vector]);
    scales.of_step[step] = scales.distinct[step], end = ++group * matrix.group_size;
  }
}

template <int kWidth>
struct Integers {
  static constexpr int kBits = kWidth;
  using Scale = Scaler;

  AWQ_INLINE static void read_scales(const Matrix& matrix, int64_t column, int stage,
                                     StepScales<Scale>& scales) {
    read_groups(matrix, column, stage, scales, [](Words word) AWQ_INLINE {
      return Scaler::around(to_floats(word & 0xff), Floats(word & ~0xffu));
    });
  }

  template <int kPair>
  AWQ_INLINE static Pair weights(const Words* words, const Scale& scaler) {
    const auto code = [&](int half) AWQ_INLINE {
      constexpr int kInAWord = 16 / kBits;
      if constexpr (kBits == 3 && kPair == 15) {
        const int place = 15 + 16 * half;
        return (words[0] >> place & 1) | (words[1] >> (place - 1) & 2) | (words[2] >> (place - 2) & 4);
      } else {
        return words[kPair / kInAWord] >> (kPair % kInAWord * kBits + 16 * half) & ((1 << kBits) - 1);
      }
    };
    return {scaler(code(0)), scaler(code(1))};
  }
};

// A small float's bits, at the bottom of float16's exponent and the top of its mantissa, are that number over
// a power of two. The scales make up for it. This takes the high byte of each half, and gives it over 2^8.
AWQ_INLINE inline Pair from_e4m3(Words words) { return from_float16(Words(Shorts(words) >> 1) & 0xbf80bf80); }

AWQ_INLINE inline Pair operator*(Pair pair, Floats scale) { return {pair.low * scale, pair.high * scale}; }

struct Fp8 {
  static constexpr int kBits = 8;
  using Scale = Floats;

  AWQ_INLINE static void read_scales(const Matrix& matrix, int64_t column, int stage,
                                     StepScales<Scale>& scales) {
    read_groups(matrix, column, stage, scales, [](Words word) AWQ_INLINE { return Floats(word) * 0x1p8f; });
  }

  template <int kPair>
  AWQ_INLINE static Pair weights(const Words* words, const Scale& scale) {
    return from_e4m3(words[kPair / 2] << (kPair % 2 ? 0 : 8)) * scale;
  }
};

template <int kRowsInABlock>
struct Fp4 {
  static constexpr int kBits = 4, kBlocks = kBlock / kRowsInABlock;
  using Scale = Floats;

  AWQ_INLINE static void read_scales(const Matrix& matrix, int64_t column, int stage,
                                     StepScales<Scale>& scales) {
    const auto* first =
        static_cast<const uint32_t*>(matrix.scales) + (stage * matrix.n + column) / 4 * kBlocks;
    Words words[kBlocks];
    for (int block = 0; block < kBlocks; block += 4)
      load_transposed(words + block, [&](int lane) AWQ_INLINE { return first + kBlocks * lane + block; });
    for (int block = 0; block < kBlocks; ++block) {
      Floats* own = scales.distinct[block];
      if constexpr (kRowsInABlock == 32) {  // a byte e stands for 2^(e - 254)
        for (int vector = 0; vector < 4; ++vector)
          own[vector] = Floats((words[block] >> 8 * vector & 0xff) << 23) * 0x1p-113f;
      } else {
        const Pair even = from_e4m3(words[block] << 8) * (Floats{} + 0x1p22f),
                   odd = from_e4m3(words[block]) * (Floats{} + 0x1p22f);
        own[0] = even.low, own[1] = odd.low, own[2] = even.high, own[3] = odd.high;
      }
    }
    for (int step = 0; step < kSteps; ++step)
      scales.of_step[step] = scales.distinct[16 * step / kRowsInABlock];
  }

  // The codes become float16 numbers that are 2^14 too small.
  template <int kPair>
  AWQ_INLINE static Pair weights(const Words* words, const Scale& scale) {
    constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x0e000e00;
    const Words word = words[kPair / 4];
    constexpr int kShift = kPair % 4 * 3;
    if constexpr (kShift == 9) {
      return from_float16(Words(Shorts(word & 0x001b001b) * 0x1280) & (kSigns | kMagnitudes)) * scale;
    } else if constexpr (kShift == 0) {
      return from_float16((word & kSigns) | (word << 3 & kMagnitudes)) * scale;
    } else {
      return from_float16(((word >> kShift | word << (32 - kShift)) & kSigns) |
                          (word >> (kShift - 3) & kMagnitudes)) *
             scale;
    }
  }
};

template <class Number>
struct Tiled {
  static constexpr int kVectors = 4, kInterleave = 4, kRowMultiple = 16, kSweep = kBlock;
  static constexpr bool kIsTiled = true;
  static constexpr int kBits = Number::kBits,
                       kPeriod = kBits == 3 ? 2 : 1;  // the steps that fill whole words

  template <class Sink>
  AWQ_INLINE static void decode(const Matrix& matrix, int64_t column, int first_row, int, Sink sink) {
    const int stage = first_row / kBlock;
    StepScales<typename Number::Scale> scales;
    Number::read_scales(matrix, column, stage, scales);
    const auto* codes = static_cast<const uint32_t*>(matrix.codes) + (stage * matrix.n + column) * 4 * kBits;
    for (int part = 0; part < 4; ++part) {  // each has two rows of every eight
      Words words[4 * kBits];
      for (int four = 0; four < kBits; ++four) {
        load_transposed(words + 4 * four, [&](int lane) AWQ_INLINE {
          return codes + lane / 2 * 32 * kBits + 32 * four + lane % 2 * 16 + 4 * part;
        });
      }
#pragma GCC unroll 1
      for (int step = 0; step < kSteps; step += kPeriod) {
        // The next strip follows this one in memory.
        const auto* ahead = codes + (4 * kSteps + part * kSteps + step) * kLanes * kBits / 2;
        unroll<(kPeriod * kLanes * kBits + 31) / 32>([&](auto line)
                                                         AWQ_INLINE { prefetch(ahead, 64 * line); });
        unroll<8 * kPeriod>([&](auto pair) AWQ_INLINE {
          const std::integral_constant<int, pair % 8 / 2> vector;
          const int own_step = step + pair / 8, row = 16 * own_step + pair % 2 * 8 + 2 * part;
          const Pair weights =
              Number::template weights<pair>(words + step * kBits / 2, scales.of_step[own_step][vector]);
          sink(row, vector, weights.low), sink(row + 1, vector, weights.high);
        });
      }
    }
  }
};

}  // namespace
}  // namespace awq::cpu

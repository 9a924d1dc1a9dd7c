// A warp's pass over its positions on tensor cores, straight from global memory to registers.
//
// The cache is the A operand of both GEMMs, and eight heads the narrow side. A sum's order is free, so a
// thread uses whichever elements its 16-byte loads bring, and takes the same ones from the queries.
#pragma once

#include "attention/softmax.cuh"
#include "attention/token.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"

namespace awq {

template <class Stored, int kWidth>
struct Words {
  uint32_t word[kWidth * sizeof(Stored) / 4];

  AWQ_DEVICE void read(const void* from) {
    *this = bit_cast<Words>(Vector<Stored, kWidth>::load(static_cast<const Stored*>(from)));
  }

  // Elements 2 * index and the next, as T.
  template <class T>
  AWQ_DEVICE uint32_t pair(int index) const {
    if constexpr (std::is_same_v<Stored, T>) {
      return word[index];
    } else {
      const uint32_t halves = __byte_perm(word[index / 2], 0, index % 2 ? 0x3424 : 0x1404);
      return kIsHalf<T> ? halves : Pair<T>::round(Pair<Half>::low(halves), Pair<Half>::high(halves));
    }
  }
};

// Serves head sizes up to kMostElements that are multiples of 16.
template <class ValueType, class Stored, int kMostElements, class Context = awq::Context>
class MmaSweep {
 public:
  using Value = ValueType;
  using Token = awq::Token<Value, Value, kMostElements>;
  static constexpr int kSize = kMostElements;
  static constexpr int kRegisters = kSize > 128 ? 255 : 168;
  static constexpr bool kCanRun = ptx::kHasMma<Value>;

  // One warp asks L2 for what all will load in their first two laps.
  static AWQ_DEVICE void prefetch(const Attention& a, const BlockHeads& heads, const Context& context) {
    const int count = min(context.end - context.begin, 2 * lap());
    const int begin = context.slot(context.begin), end = min(begin + count, a.capacity);
    HeadCache<Stored>(a.keys, heads).prefetch(begin, end, a.head_size);
    HeadCache<Stored>(a.values, heads).prefetch(begin, end, a.head_size);
  }

  AWQ_DEVICE MmaSweep(const Attention& a, const BlockHeads& heads, const Context& context, const Token& token,
                      int warp)
      : a_(a),
        heads_(heads),
        context_(context),
        token_(token),
        keys_(a.keys, heads),
        values_(a.values, heads),
        row_(lane_index() / 4),
        column_(lane_index() % 4),
        warp_(warp) {}

  // Needs no token yet, and may be repeated for another context.
  AWQ_DEVICE void start() { load_keys(first()), load_values(first()); }

  // The next keys are on their way while the values are used, and the other way round.
  AWQ_DEVICE void run() {
    const float slopes[] = {slope_of(a_, heads_, 2 * column_), slope_of(a_, heads_, 2 * column_ + 1)};
#pragma unroll 1
    for (int top = first(); top < context_.end; top += lap()) {
      if (std::is_same_v<Stored, Value> && a_.appends && unsigned(context_.newest - top) < kPositions)
        take_new_token(top);
      float scores[kSteps][4] = {};
      multiply_keys(scores);
      load_keys(top + lap());
      weigh(scores, top, slopes);
      add_values(scores);
      load_values(top + lap());
    }
  }

  // Those that have positions.
  AWQ_DEVICE int busy_warps() const {
    return ceil_div(min(context_.end - context_.begin, lap()), kPositions);
  }

  AWQ_DEVICE void publish(Records<kSize>& records) const {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float* record = records[2 * column_ + head];
      const Softmax softmax{softmax_[head].peak, sum_over_lanes<4>(softmax_[head].total)};
      if (row_ == 0) write_softmax(record, kSize, softmax);
#pragma unroll
      for (int i = 0; i < kValueLoads; ++i) {
#pragma unroll
        for (int j = 0; j < kValueWidth; j += 4) {
          Vector<float>::rounding([&](int e) {
            return sums_[i][(j + e) / 2][e % 2 * 2 + head];
          }).store(record + value_element(i) + j);
        }
      }
    }
  }

 private:
  // E5M2 is exact in float16, and the weights lie between 0 and 1.
  using Weight = std::conditional_t<std::is_same_v<Stored, E5m2>, Half, Value>;
  // Steps of 16 positions. Short rows take two, to keep enough bytes in flight.
  static constexpr int kSteps = kSize * sizeof(Stored) < 256 ? 2 : 1, kPositions = 16 * kSteps;
  // Four lanes share a key, and eight a value.
  static constexpr int kKeyWidth = kVectorWidth<Stored>, kKeyLoads = kSize / (4 * kKeyWidth);
  static constexpr int kValueWidth = kSize / 8 < kKeyWidth ? kSize / 8 : kKeyWidth;
  static constexpr int kValueLoads = kSize / (8 * kValueWidth);

  AWQ_DEVICE int key_element(int i) const { return (4 * i + column_) * kKeyWidth; }
  AWQ_DEVICE int value_element(int i) const { return (8 * i + row_) * kValueWidth; }

  AWQ_DEVICE int key_position(int top, int j) const { return context_.readable(top + 8 * j + row_); }
  AWQ_DEVICE int value_position(int top, int j) const {
    return context_.readable(top + j / 2 * 8 + 2 * column_ + j % 2);
  }
  AWQ_DEVICE int first() const { return context_.begin + warp_ * kPositions; }
  static AWQ_DEVICE int lap() { return blockDim.x / 32 * kPositions; }

  AWQ_DEVICE void load_keys(int top) {
    if (top >= context_.end) return;
#pragma unroll
    for (int j = 0; j < 2 * kSteps; ++j) {
      const Stored* from = keys_.at(context_.slot(key_position(top, j)), key_element(0));
#pragma unroll
      for (int i = 0; i < kKeyLoads; ++i, from += 4 * a_.keys.vector_stride) {
        if (key_element(i) < a_.head_size) ptx::load_once(key_words_[j][i].word, from);
      }
    }
  }

  AWQ_DEVICE void load_values(int top) {
    if (top >= context_.end) return;
#pragma unroll
    for (int j = 0; j < 4 * kSteps; ++j) {
      const Stored* row = values_.at(context_.slot(value_position(top, j)), 0);
#pragma unroll
      for (int i = 0; i < kValueLoads; ++i) {
        if (value_element(i) < a_.head_size) ptx::load_once(value_words_[j][i].word, row + value_element(i));
      }
    }
  }

  // In place of what the cache held there.
  AWQ_DEVICE void take_new_token(int top) {
#pragma unroll
    for (int j = 0; j < 2 * kSteps; ++j) {
      if (key_position(top, j) != context_.newest) continue;
#pragma unroll
      for (int i = 0; i < kKeyLoads; ++i) key_words_[j][i].read(token_.key + key_element(i));
    }
#pragma unroll
    for (int j = 0; j < 4 * kSteps; ++j) {
      if (value_position(top, j) != context_.newest) continue;
#pragma unroll
      for (int i = 0; i < kValueLoads; ++i) value_words_[j][i].read(token_.value + value_element(i));
    }
  }

  // scores[step][2 * lower + head] is for position 16 * step + 8 * lower + row, and head 2 * column + head.
  AWQ_DEVICE void multiply_keys(float (&scores)[kSteps][4]) const {
#pragma unroll
    for (int i = 0; i < kKeyLoads; ++i) {
#pragma unroll
      for (int octet = 0; octet < kKeyWidth / 8; ++octet) {
        Words<Value, 8> q;
        q.read(token_.queries[row_] + key_element(i) + 8 * octet);
#pragma unroll
        for (int j = 0; j < 4; j += 2) {
#pragma unroll
          for (int step = 0; step < kSteps; ++step) {
            uint32_t keys[4];
#pragma unroll
            for (int r = 0; r < 4; ++r)
              keys[r] = key_words_[2 * step + r % 2][i].template pair<Value>(4 * octet + j + r / 2);
            ptx::mma<Value>(scores[step], keys, q.word[j], q.word[j + 1]);
          }
        }
      }
    }
  }

  // Turns the scores into softmax weights.
  AWQ_DEVICE void weigh(float (&scores)[kSteps][4], int top, const float (&slopes)[2]) {
    if (a_.softcap) {
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) scores[i / 4][i % 4] = capped(a_, scores[i / 4][i % 4]);
    }
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const auto at = [&](int j) -> float& { return scores[j / 2][j % 2 * 2 + head]; };
      float peak = -INFINITY;
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j) {
        at(j) = context_.score(a_, top + 8 * j + row_, at(j), slopes[head]);
        peak = fmaxf(peak, at(j));
      }
      const float factor = softmax_[head].raise_peak(max_over_lanes<4>(peak));
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j) at(j) = softmax_[head].add(at(j));
#pragma unroll
      for (int e = 0; e < kValueLoads * kValueWidth; ++e)
        sums_[e / kValueWidth][e % kValueWidth / 2][e % 2 * 2 + head] *= factor;
    }
  }

  AWQ_DEVICE void add_values(const float (&weights)[kSteps][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t upper = ptx::transpose(Pair<Weight>::round(weights[step][0], weights[step][1]));
      const uint32_t lower = ptx::transpose(Pair<Weight>::round(weights[step][2], weights[step][3]));
#pragma unroll
      for (int i = 0; i < kValueLoads; ++i) {
#pragma unroll
        for (int j = 0; j < kValueWidth / 2; ++j) {
          const auto pair = [&](int position) {
            return value_words_[4 * step + position][i].template pair<Weight>(j);
          };
          // An operand register holds one element of two positions.
          const uint32_t values[] = {
              __byte_perm(pair(0), pair(1), 0x5410), __byte_perm(pair(0), pair(1), 0x7632),
              __byte_perm(pair(2), pair(3), 0x5410), __byte_perm(pair(2), pair(3), 0x7632)};
          ptx::mma<Weight>(sums_[i][j], values, upper, lower);
        }
      }
    }
  }

  const Attention& a_;
  const BlockHeads& heads_;
  const Context& context_;
  const Token& token_;
  HeadCache<Stored> keys_, values_;
  int row_, column_;  // of this lane in an operand
  int warp_;
  // Those past the head size stay zero.
  Words<Stored, kKeyWidth> key_words_[2 * kSteps][kKeyLoads] = {};
  Words<Stored, kValueWidth> value_words_[4 * kSteps][kValueLoads] = {};
  float sums_[kValueLoads][kValueWidth / 2][4] = {};
  Softmax softmax_[2];
};

}  // namespace awq

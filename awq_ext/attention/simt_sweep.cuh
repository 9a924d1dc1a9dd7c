// A warp's pass over its positions in fp32, for any type, head size and alignment. A lane takes one key, and
// every 32nd element of the values.
#pragma once

#include "attention/softmax.cuh"
#include "attention/token.cuh"

namespace awq {

template <class ValueType, class Stored, class Context = awq::Context>
class SimtSweep {
 public:
  using Value = ValueType;
  using Token = awq::Token<Value, float, kMaxHeadSize>;
  static constexpr int kSize = kMaxHeadSize;
  static constexpr int kRegisters = 255;
  static constexpr bool kCanRun = true;

  static AWQ_DEVICE void prefetch(const Attention&, const BlockHeads&, const Context&) {}

  AWQ_DEVICE SimtSweep(const Attention& a, const BlockHeads& heads, const Context& context,
                       const Token& token, int warp)
      : a_(a),
        heads_(heads),
        context_(context),
        token_(token),
        keys_(a.keys, heads),
        values_(a.values, heads),
        warp_(warp),
        lane_(lane_index()) {}

  AWQ_DEVICE void start() {}

  AWQ_DEVICE void run() {
#pragma unroll 1
    for (int top = context_.begin + 32 * warp_; top < context_.end; top += blockDim.x) {
      float weights[kHeadsPerBlock] = {};
      multiply_key(weights, context_.readable(top + lane_));
#pragma unroll
      for (int head = 0; head < kHeadsPerBlock; ++head) {
        const float product = a_.softcap ? capped(a_, weights[head]) : weights[head];
        const float score = context_.score(a_, top + lane_, product, slope_of(a_, heads_, head));
        const float factor = softmax_[head].raise_peak(max_over_lanes(score));
        weights[head] = softmax_[head].add(score);
#pragma unroll
        for (float& sum : sums_[head]) sum *= factor;
      }
#pragma unroll 1
      for (int i = 0; i < 32; i += kValuesAtOnce) add_values(weights, top, i);
    }
  }

  AWQ_DEVICE int busy_warps() const { return blockDim.x / 32; }

  AWQ_DEVICE void publish(Records<kSize>& records) const {
#pragma unroll
    for (int head = 0; head < kHeadsPerBlock; ++head) {
      const Softmax softmax{softmax_[head].peak, sum_over_lanes(softmax_[head].total)};
      if (lane_ == 0) write_softmax(records[head], kSize, softmax);
#pragma unroll
      for (int i = 0; i < kElements; ++i) records[head][32 * i + lane_] = sums_[head][i];
    }
  }

 private:
  static constexpr int kElements = kSize / 32, kValuesAtOnce = 8;

  AWQ_DEVICE const Stored* or_new(int position, const Stored* cached, const Value* of_token) const {
    if constexpr (std::is_same_v<Stored, Value>) {
      if (a_.appends && position == context_.newest) return of_token;
    }
    return cached;
  }

  AWQ_DEVICE void multiply_key(float (&products)[kHeadsPerBlock], int position) const {
#pragma unroll 4
    for (int element = 0; element < a_.head_size; element += 4) {
      const Stored* from = or_new(position, keys_.at(context_.slot(position), element), token_.key + element);
      const auto key = Vector<float>::rounding([&](int i) { return to_float(from[i]); });
#pragma unroll
      for (int head = 0; head < kHeadsPerBlock; ++head) {
        const auto query = Vector<float>::load(token_.queries[head] + element);
#pragma unroll
        for (int i = 0; i < 4; ++i) products[head] += key[i] * query[i];
      }
    }
  }

  AWQ_DEVICE void add_values(const float (&weights)[kHeadsPerBlock], int top, int first_lane) {
    Stored values[kValuesAtOnce][kElements] = {};
#pragma unroll
    for (int j = 0; j < kValuesAtOnce; ++j) {
      const int position = context_.readable(top + first_lane + j);
      const Stored* row = or_new(position, values_.at(context_.slot(position), 0), token_.value);
#pragma unroll
      for (int i = 0; i < kElements; ++i) {
        if (32 * i + lane_ < a_.head_size) values[j][i] = row[32 * i + lane_];
      }
    }
#pragma unroll
    for (int j = 0; j < kValuesAtOnce; ++j) {
#pragma unroll
      for (int head = 0; head < kHeadsPerBlock; ++head) {
        const float weight = from_lane(weights[head], first_lane + j);
#pragma unroll
        for (int i = 0; i < kElements; ++i) sums_[head][i] += weight * to_float(values[j][i]);
      }
    }
  }

  const Attention& a_;
  const BlockHeads& heads_;
  const Context& context_;
  const Token& token_;
  HeadCache<Stored> keys_, values_;
  int warp_, lane_;
  float sums_[kHeadsPerBlock][kElements] = {};
  Softmax softmax_[kHeadsPerBlock];
};

}  // namespace awq

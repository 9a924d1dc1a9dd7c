// The current token's queries, and for single_query_attention its key and value.
#pragma once

#include "attention/context.cuh"

namespace awq {

// The rotation of one element of every head.
class Rotation {
 public:
  Rotation() = default;

  AWQ_DEVICE Rotation(const NewToken& token, int element, int timestep)
      : element_(element), partner_(element) {
    if (element >= token.rotary_size) return;
    const int half = token.rotary_size / 2;
    partner_ = !token.neox ? element ^ 1 : element < half ? element + half : element - half;
    const int pair = token.neox ? min(element, partner_) : element / 2;
    // In float, the angle at timestep 32,767 could be off by 0.002.
    constexpr double kTurnsPerRadian = 0.15915494309189535;
    const double turns = timestep * kTurnsPerRadian * exp2(pair * token.log2_frequency_step);
    sincospif(2 * float(turns - rint(turns)), &sine_, &cosine_);
    if (partner_ > element_) sine_ = -sine_;
  }

  template <class T>
  struct Inputs {
    T own, partner;
  };

  template <class T>
  AWQ_DEVICE Inputs<T> load(const T* head) const {
    return {head[element_], head[partner_]};
  }

  template <class T>
  AWQ_DEVICE float apply(Inputs<T> inputs) const {
    const float own = to_float(inputs.own);
    return partner_ == element_ ? own : own * cosine_ + to_float(inputs.partner) * sine_;
  }

 private:
  int element_ = 0, partner_ = 0;
  float sine_ = 0, cosine_ = 1;
};

// In shared memory, rotated. Absent heads and elements are zeros. Sweeps take the new key and value from
// here, so no block waits for the cache to be written.
template <class T, class QueryType, int kMostElements>
struct alignas(16) Token {
  using Value = T;
  using Query = QueryType;
  static constexpr int kSize = kMostElements;

  Query queries[kHeadsPerBlock][kSize + 32];  // the padding puts two heads in different banks
  T key[kSize], value[kSize];

  AWQ_DEVICE void append(const Attention& a, const BlockHeads& heads, const Context& context) const {
    if (!a.appends || !context.holds(context.newest) || heads.first != heads.kv_head * a.heads_per_kv_head())
      return;
    // From the last thread, since the first warps hold a short context's positions.
    for (int element = blockDim.x - 1 - threadIdx.x; element < a.head_size; element += blockDim.x) {
      *HeadCache<T>(a.keys, heads).at(context.slot(context.newest), element) = key[element];
      *HeadCache<T>(a.values, heads).at(context.slot(context.newest), element) = value[element];
    }
  }
};

// Fills a Token in two steps, so that other loads can start between them.
template <class Token>
class TokenLoader {
 public:
  AWQ_DEVICE TokenLoader(const Attention& a, const BlockHeads& heads, const Context& context)
      : a_(a), heads_(heads) {
#pragma unroll
    for (int i = 0; i < kElements; ++i) rotations_[i] = Rotation(a.token, element(i), context.timestep);
  }

  AWQ_DEVICE void load() {
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      if (!is_loader() || element(i) >= a_.head_size) continue;
      const T* query = row_of(a_.query, heads_.first);
#pragma unroll
      for (int head = 0; head < kHeadsPerBlock; ++head, query += a_.query.head_stride) {
        if (head < heads_.count) queries_[i][head] = rotations_[i].load(query);
      }
      if (!a_.appends) continue;
      keys_[i] = rotations_[i].load(row_of(a_.token.key, heads_.kv_head));
      values_[i] = row_of(a_.token.value, heads_.kv_head)[element(i)];
    }
  }

  AWQ_DEVICE void store(Token& token) const {
    if (!is_loader()) return;
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
#pragma unroll
      for (int head = 0; head < kHeadsPerBlock; ++head)
        token.queries[head][element(i)] =
            from_float<typename Token::Query>(rotations_[i].apply(queries_[i][head]));
      token.key[element(i)] = from_float<T>(rotations_[i].apply(keys_[i]));
      token.value[element(i)] = values_[i];
    }
  }

 private:
  using T = typename Token::Value;
  static constexpr int kThreads = Token::kSize < 32 * kFewestWarps ? Token::kSize : 32 * kFewestWarps;
  static constexpr int kElements = Token::kSize / kThreads;  // of each head, in a thread

  static AWQ_DEVICE bool is_loader() { return threadIdx.x < kThreads; }
  static AWQ_DEVICE int element(int i) { return i * kThreads + threadIdx.x; }

  AWQ_DEVICE const T* row_of(const HeadRows& rows, int head) const {
    return rows.at<T>(heads_.sample, heads_.token, head);
  }

  const Attention& a_;
  const BlockHeads& heads_;
  Rotation rotations_[kElements];
  Rotation::Inputs<T> queries_[kElements][kHeadsPerBlock] = {}, keys_[kElements] = {};
  T values_[kElements] = {};
};

}  // namespace awq

#include "cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/norm.h"

namespace awq::cpu {
namespace {

constexpr int64_t kLongest = 1 << 30;

int64_t clamped(int64_t position) { return std::clamp<int64_t>(position, 0, kLongest); }

// One thread's work, a head at a time.
class Heads {
 public:
  Heads(const InstructionSet& kernels, const RingAttention& op)
      : kernels_(kernels), op_(op), head_(op.size), other_(op.size) {}

  void store(int64_t sample, int64_t token, int64_t kv_head) {
    const int64_t slot = (clamped(op_.lengths[sample]) + token) % op_.capacity;
    prepare(op_.k, op_.k_gain, sample, token, kv_head);
    op_.keys.write(sample, kv_head, slot, op_.size, head_.data());
    op_.v.read(sample, token, kv_head, op_.size, head_.data());
    op_.values.write(sample, kv_head, slot, op_.size, head_.data());
  }

  void attend(int64_t sample, int64_t token, int64_t head) {
    const int64_t length = clamped(op_.lengths[sample]), own = length + token,
                  kv_head = head / (op_.heads / op_.kv_heads);
    const int64_t oldest =
        std::max({clamped(op_.starts[sample]), own + 1 - op_.window, length + op_.tokens - op_.capacity});
    const int64_t first = std::min(own, oldest), count = own + 1 - first;
    // The positions lie in two runs of slots, of which the second may be empty.
    const int64_t slot = first % op_.capacity, before_the_end = std::min(count, op_.capacity - slot);
    const auto run = [&](const View& ring, bool is_second) {
      const auto* start =
          static_cast<const uint16_t*>(ring.data) + sample * ring.strides[0] + kv_head * ring.strides[1];
      return Context{start + (is_second ? 0 : slot) * ring.strides[2], ring.strides[2],
                     is_second ? count - before_the_end : before_the_end, op_.size,
                     ring.type == Float::kBFloat16};
    };
    prepare(op_.q, op_.q_gain, sample, token, head);
    scores_.resize(count);
    for (bool is_second : {false, true})
      kernels_.score(run(op_.keys, is_second), head_.data(), scores_.data() + is_second * before_the_end);
    take_softmax(head);
    std::fill(head_.begin(), head_.end(), 0.f);
    for (bool is_second : {false, true})
      kernels_.mix(run(op_.values, is_second), scores_.data() + is_second * before_the_end, head_.data());
    op_.out.write(sample, token, head, op_.size, head_.data());
  }

 private:
  // Norms and rotates one head of q or k, into head_.
  void prepare(const View& heads, const View& gain, int64_t sample, int64_t token, int64_t head) {
    heads.read(sample, token, head, op_.size, head_.data());
    if (gain.data) {
      const float factor = inverse_rms(head_.data(), op_.size, op_.eps);
      gain.read(0, 0, 0, op_.size, other_.data());
      for (int64_t index = 0; index < op_.size; ++index)
        head_[index] = head_[index] * factor * (other_[index] + op_.adds_one);
    }
    const int64_t pairs = op_.rotated_pairs;
    if (pairs == 0) return;
    float *cos = other_.data(), *sin = cos + pairs;
    op_.cos.read(0, sample, token, pairs, cos), op_.sin.read(0, sample, token, pairs, sin);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      float &a = head_[op_.is_interleaved ? 2 * pair : pair],
            &b = head_[op_.is_interleaved ? 2 * pair + 1 : pair + pairs];
      const float rotated = a * cos[pair] - b * sin[pair];
      b = b * cos[pair] + a * sin[pair], a = rotated;
    }
  }

  void take_softmax(int64_t head) {
    const float sink =
        op_.sinks.data ? static_cast<const float*>(op_.sinks.data)[head * op_.sinks.step()] : -INFINITY;
    float largest = sink;
    for (float& score : scores_) {
      score = op_.softcap ? op_.softcap * std::tanh(score * op_.scale / op_.softcap) : score * op_.scale;
      largest = std::max(largest, score);
    }
    double total = std::exp(sink - largest);
    for (float& score : scores_) total += score = std::exp(score - largest);
    const float share = float(1 / total);
    for (float& score : scores_) score *= share;
  }

  const InstructionSet& kernels_;
  const RingAttention& op_;
  std::vector<float> head_, other_, scores_;
};

}  // namespace

void attend(const InstructionSet& kernels, const RingAttention& op) {
  const auto for_heads = [&](int64_t heads, int64_t positions,
                             void (Heads::*work)(int64_t, int64_t, int64_t)) {
    parallel_for(op.batch * heads * op.tokens, ceil_div(kElementsGrain, positions * op.size),
                 [&](int64_t begin, int64_t end) {
                   Heads own(kernels, op);
                   for (int64_t index = begin; index < end; ++index)
                     (own.*work)(index / op.tokens / heads, index % op.tokens, index / op.tokens % heads);
                 });
  };
  for_heads(op.kv_heads, 1, &Heads::store);
  const int64_t longest = clamped(*std::max_element(op.lengths, op.lengths + op.batch)) + op.tokens;
  for_heads(op.heads, std::min({longest, op.window, op.capacity}), &Heads::attend);
}

}  // namespace awq::cpu

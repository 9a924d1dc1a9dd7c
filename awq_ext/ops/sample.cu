// A block takes a row. Top-k and top-p become thresholds, found by histograms in place of a sort. Weights are
// integers, so that their sums do not depend on the order of the atomics.
#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/warp.cuh"
#include "ops/rank.cuh"
#include "ops/sample.h"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / 32;
// A token's depth is how far its log-probability lies below the best, in fixed point. Past 32 nats it has
// none.
constexpr int kBinBits = 11, kBins = 1 << kBinBits, kDeepest = kBins * kBins - 1;
constexpr float kDepthPerNat = kBins * kBins / 32;
constexpr float kWholeWeight = 1u << 31;

// Gives every thread the same result.
template <class T, class Combine>
AWQ_DEVICE T over_block(T value, Combine combine_lanes) {
  __shared__ T of_warps[kWarps];
  value = combine_lanes(value);
  __syncthreads();
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return combine_lanes(of_warps[lane_index()]);
}

struct Scan {
  unsigned before, before_warp, of_warp, total;

  AWQ_DEVICE explicit Scan(unsigned value) {
    __shared__ unsigned of_warps[kWarps];
    before = value;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned lower = from_lane(before, max(0, lane_index() - distance));
      before += lane_index() >= distance ? lower : 0;
    }
    of_warp = from_lane(before, 31);
    __syncthreads();
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    const int warp = warp_index();
    const unsigned each = of_warps[lane_index()];
    total = sum_over_lanes(each), before_warp = sum_over_lanes(lane_index() < warp ? each : 0);
    before += before_warp - value;
  }
};

// A place in a sequence of weights, and what is left of the target there.
struct Found {
  int index;
  unsigned rest;

  // From the one thread that has it.
  AWQ_DEVICE Found shared_if(bool has_it) const {
    __shared__ Found found;
    if (has_it) found = *this;
    __syncthreads();
    return found;
  }
};

// Each warp has one run of the tokens.
template <class T, int kWidth>
struct Row {
  const T* logits;
  int size;

  AWQ_DEVICE int run() const { return round_up(ceil_div(size, kWarps), kWidth); }

  template <class Use>
  AWQ_DEVICE void for_each(Use use) const {
    constexpr int kAtOnce = 4, kStep = 32 * kWidth;
    const int begin = warp_index() * run(), end = min(size, begin + run());
#pragma unroll 1
    for (int first = begin + lane_index() * kWidth; first < end; first += kAtOnce * kStep) {
      Vector<T, kWidth> loaded[kAtOnce] = {};
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (first + j * kStep < end) loaded[j] = Vector<T, kWidth>::load(logits + first + j * kStep);
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (first + j * kStep >= end) break;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) use(first + j * kStep + i, loaded[j][i]);
      }
    }
  }

  // The first of the largest, as torch.argmax finds it.
  AWQ_DEVICE Rank best() const {
    float peak = -INFINITY;
    int index = threadIdx.x == 0 ? 0 : size;
    for_each([&](int token, float logit) {
      if (!(logit <= peak) && !isnan(peak)) peak = logit, index = token;
    });
    return over_block(rank_of(peak, index), [](Rank rank) { return best_of_warp(rank); });
  }
};

template <class Row>
class Distribution {
 public:
  AWQ_DEVICE Distribution(const Row& row, float peak, float temperature)
      : row_(row), peak_(peak), depth_per_logit_(fminf(kDepthPerNat / temperature, FLT_MAX)) {}

  // In transformers' order.
  AWQ_DEVICE void narrow(float top_k, float top_p, float min_p) {
    if (top_k >= 1 && top_k < row_.size) keep(unsigned(top_k), [](int) { return 1u; });
    float total = 0;
    row_.for_each([&](int, float logit) {
      if (const int depth = depth_of(logit); depth <= limit_) total += odds(depth);
    });
    unit_ = kWholeWeight / over_block(total, [](float part) { return sum_over_lanes(part); });
    if (top_p < 1)
      keep(max(1u, unsigned(fmaxf(top_p, 0) * kWholeWeight)), [&](int depth) { return weight(depth); });
    if (min_p > 0) limit_ = min(limit_, int(-logf(fminf(min_p, 1)) * kDepthPerNat));
  }

  // The token at `fraction` / 2^32 of the cumulative weight: first its warp's run, then its place there.
  AWQ_DEVICE int draw(uint32_t fraction) const {
    unsigned sum = 0;
    row_.for_each([&](int, float logit) { sum += weight(depth_of(logit)); });
    const Scan runs(sum);
    const unsigned rest = __umulhi(fraction, runs.total) - runs.before_warp;
    const Found run = Found{warp_index(), rest}.shared_if(rest < runs.of_warp && lane_index() == 0);

    const int each = ceil_div(row_.run(), kThreads), first = run.index * row_.run() + threadIdx.x * each;
    const int end = min(first + each, min(row_.size, (run.index + 1) * row_.run()));
    const auto weight_at = [&](int token) { return weight(depth_of(to_float(row_.logits[token]))); };
    sum = 0;
    for (int token = first; token < end; ++token) sum += weight_at(token);
    Found own{first, run.rest - Scan(sum).before};
    const bool has_it = own.rest < sum;
    while (has_it && own.rest >= weight_at(own.index)) own.rest -= weight_at(own.index++);
    return own.shared_if(has_it).index;
  }

 private:
  AWQ_DEVICE int depth_of(float logit) const {
    return int(fminf((peak_ - logit) * depth_per_logit_, kDeepest));
  }
  static AWQ_DEVICE float odds(int depth) { return __expf(depth * (-1 / kDepthPerNat)); }
  AWQ_DEVICE unsigned weight(int depth) const {
    return depth <= limit_ ? __float2uint_rn(odds(depth) * unit_) : 0;
  }

  // Lowers the limit to the least depth by which the tokens weigh `target`, if they ever do.
  template <class Weigh>
  AWQ_DEVICE void keep(unsigned target, Weigh weigh) {
    static_assert(kBins == 2 * kThreads);
    __shared__ unsigned bins[kBins];
    unsigned* own = bins + 2 * threadIdx.x;
    int base = 0;
#pragma unroll 1
    for (int shift = kBinBits; shift >= 0; shift -= kBinBits) {
      own[0] = own[1] = 0;
      __syncthreads();
      row_.for_each([&](int, float logit) {
        const int depth = depth_of(logit);
        const unsigned bin = unsigned(depth - base) >> shift;
        if (depth <= limit_ && bin < kBins) atomicAdd(bins + bin, weigh(depth));
      });
      __syncthreads();
      const Scan scan(own[0] + own[1]);
      if (scan.total < target) return;
      const unsigned rest = target - scan.before;
      const bool is_second = rest > own[0];
      const Found found = Found{int(2 * threadIdx.x + is_second), is_second ? rest - own[0] : rest}.shared_if(
          scan.before < target && rest <= own[0] + own[1]);
      base += found.index << shift, target = found.rest;
    }
    limit_ = base;
  }

  const Row& row_;
  float peak_, depth_per_logit_, unit_ = 0;
  int limit_ = kDeepest - 1;
};

// SplitMix64's output for that place in its sequence.
AWQ_DEVICE uint32_t random_fraction(uint64_t seed) {
  uint64_t bits = (seed + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return (bits ^ bits >> 31) >> 32;
}

template <class T, int kWidth>
__global__ __launch_bounds__(kThreads) void sample_kernel(const Sampling s) {
  ptx::wait_for_previous_kernel();
  const Row<T, kWidth> row{static_cast<const T*>(s.logits) + blockIdx.x * s.row_stride, s.vocabulary};
  const float temperature = s.settings[0];
  int64_t status = s.statuses[blockIdx.x];
  const bool is_padded = status != kRunning && s.stop_count > 0 && s.stops[0] >= 0;
  const Rank best = row.best();
  int token = index_of(best);
  if (temperature > 0 && !is_padded) {
    if (isfinite(logit_of(best))) {
      Distribution<Row<T, kWidth>> distribution(row, logit_of(best), temperature);
      distribution.narrow(s.settings[1], s.settings[2], s.settings[3]);
      token = distribution.draw(random_fraction(s.seeds[blockIdx.x]));
    } else {
      status = kHasNoDistribution;
    }
  }
  if (warp_index() != 0) return;
  bool stops = false;
  for (int i = 1 + lane_index(); i < s.stop_count; i += 32) stops |= s.stops[i] == token;
  if (lanes_where(stops) && status == kRunning) status = kFinished;
  if (lane_index() != 0) return;
  s.tokens[blockIdx.x] = is_padded ? s.stops[0] : token;
  s.statuses[blockIdx.x] = status;
}

}  // namespace

void launch_sample(const Sampling& s, DType dtype, const Device& device, Stream stream) {
  LaunchShape shape{dim3(s.rows), kThreads};
  shape.uses_pdl = device.has_dependent_launch;
  shape.carveout = 10;  // every pass reads the row again
  with_float_type(dtype, [&](auto value) {
    using T = decltype(value);
    if (is_aligned(s.logits) && (s.row_stride | s.vocabulary) % kVectorWidth<T> == 0) {
      launch<sample_kernel<T, kVectorWidth<T>>>(shape, device, stream, s);
    } else {
      launch<sample_kernel<T, 1>>(shape, device, stream, s);
    }
  });
}

}  // namespace awq

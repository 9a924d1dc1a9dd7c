#include <algorithm>
#include <cmath>

#include "attention/paged.h"

namespace awq {
namespace {

constexpr int kFewestPositions = 128;  // in a split; fewer would leave warps idle
// With lengths on the device, one sample may be far longer than the rest.
constexpr int kMostRaggedPositions = 4096;
constexpr int kMostSplits = 128, kSplitsTried = 8;
constexpr double kClearGain = 0.98;  // less is within the model's error
// Both are fitted to H100 timings.
constexpr double kBytesPerBlockStart = 28e3;  // that an SM could have read meanwhile
constexpr double kSaturatingShare = 0.72;     // of the SMs; fewer cannot keep the memory busy
constexpr double kBytesPerMerge = 60e3;       // by a second kernel, beyond a cluster's

bool has_aligned_vectors(const CacheLayout& cache, DType dtype) {
  const int64_t strides = cache.sample_stride | cache.head_stride | cache.position_stride |
                          cache.vector_stride | cache.page_stride;
  return is_aligned(cache.data) && strides * element_bytes(dtype) % 16 == 0;
}

// In bytes that one SM reads. The merge of the splits counts as one more start.
double estimate_time(const Attention& a, int positions, int splits, const Device& device) {
  const double bytes = 2.0 * a.head_size * element_bytes(a.cache_dtype) * positions / splits;
  const double rounds = double(a.blocks_per_split()) * splits / device.sms, started = std::ceil(rounds);
  return std::max(rounds, started - 1 + kSaturatingShare) * bytes +
         (started + (splits > 1)) * kBytesPerBlockStart;
}

// At least enough to fill the GPU, and more where the last round would leave it half idle.
int choose_splits(const Attention& a, int longest, bool is_ragged, const Device& device) {
  const int most = std::clamp(ceil_div(longest, kFewestPositions), 1, kMostSplits);
  const int for_ragged = is_ragged ? ceil_div(longest, kMostRaggedPositions) : 1;
  const int fewest = std::clamp(std::max(device.sms / a.blocks_per_split(), for_ragged), 1, most);
  int best = fewest;
  for (int splits = fewest + 1; splits <= std::min(most, fewest + kSplitsTried); ++splits) {
    if (estimate_time(a, longest, splits, device) < kClearGain * estimate_time(a, longest, best, device))
      best = splits;
  }
  return best;
}

AttentionPlan plan_with(const Attention& a, int splits, bool merges_in_cluster, const Device& device) {
  AttentionPlan plan{};
  const bool has_mma = a.dtype != DType::kFloat32 && device.has_mma(a.dtype);
  plan.uses_tensor_cores = has_mma && a.head_size % 16 == 0 && has_aligned_vectors(a.keys, a.cache_dtype) &&
                           has_aligned_vectors(a.values, a.cache_dtype);
  plan.padded_head_size = !plan.uses_tensor_cores || a.head_size > 128 ? kMaxHeadSize
                          : a.head_size > 64                           ? 128
                                                                       : 64;
  plan.splits = splits, plan.merges_in_cluster = merges_in_cluster;
  plan.is_one_wave = int64_t{a.blocks_per_split()} * plan.splits <= device.sms;
  // With more waves, two smaller blocks share an SM's registers, and each hides the other's start.
  plan.warps = plan.is_one_wave ? kMostWarps : plan.padded_head_size == kMaxHeadSize ? kFewestWarps : 5;
  while (plan.record_bytes() + kMostTokenBytes > device.shared_bytes_per_block) --plan.warps;
  return plan;
}

}  // namespace

int attention_carveout(const Device& device) {
  constexpr int kBytes = 92 * 1024;  // enough for two blocks; the loads in flight need the rest of L1
  return std::min(100, 100 * kBytes / device.shared_bytes_per_sm);
}

AttentionPlan plan_attention(const Attention& a, const Device& device) {
  const int longest = a.appends && !a.lengths ? std::min(a.token.timestep, a.capacity - 1) + 1 : a.capacity;
  return plan_with(a, choose_splits(a, longest, a.lengths || a.mask, device), false, device);
}

AttentionPlan plan_attention(const Attention& a, const Ring& ring, const Device& device) {
  const int longest = std::min(a.capacity, ring.window);
  // A ring is seldom full, so more splits than fill the GPU would cost more than they save.
  const bool fills_the_gpu = 2 * a.blocks_per_split() > device.sms;
  const int splits =
      fills_the_gpu && longest <= kMostRaggedPositions ? 1 : choose_splits(a, longest, true, device);
  int cluster = 1;  // a power of two, so that a block's heads divide among its ranks
  while (2 * cluster <= std::min(splits, kMaxClusterSize) && device.has_clusters &&
         a.blocks_per_split() <= device.clusters[1][2 * cluster])
    cluster *= 2;
  const bool is_quicker =
      estimate_time(a, longest, cluster, device) - kBytesPerMerge < estimate_time(a, longest, splits, device);
  return cluster > 1 && is_quicker ? plan_with(a, cluster, true, device)
                                   : plan_with(a, splits, false, device);
}

PagedPlan plan_paged_attention(const Attention& a, const Device& device) {
  const AttentionPlan block = plan_with(a, 1, false, device);
  return {block, block.is_one_wave ? device.sms : 2 * device.sms};
}

}  // namespace awq

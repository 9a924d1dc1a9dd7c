#include "matmul/cost.h"

#include <algorithm>
#include <cmath>

#include "matmul/plan.h"

namespace awq {
namespace {

struct Linear {
  double fixed, per_token;
  double operator()(int tokens) const { return fixed + per_token * tokens; }
};

// Microseconds for one stage.
struct StageTimes {
  Linear issue;    // of an SM's instructions, per 128 columns
  double x_token;  // to bring one token of x into one block
  Linear latency;  // for a block that has its SM to itself
};

// The tensor-core rows and the constants below are fitted to H100 timings of every candidate
// (docs/reference/performance.md). The SIMT row is fitted to those of the chosen plans.
StageTimes stage_times(MainLoop loop) {
  switch (loop) {
    case MainLoop::kWgmma:
      return {{0.194, 0.00182}, 0.00276, {0.257, 0.00204}};
    case MainLoop::kMma:
      return {{0.233, 0.00826}, 0, {0.317, 0.0111}};
    default:
      return {{0.39, 0.09}, 0, {1.05, 0.18}};
  }
}

// Microseconds, unless noted.
constexpr double kPerWave = 1.85;
constexpr double kBetweenClusterWaves =
    1.3;  // memory idles, since a cluster starts only when a whole one has left
constexpr double kPerExchangedOutput = 0.114 / 1024;
constexpr double kSmallGroups = 0.131;  // more issue time, for several groups in a stage
constexpr double kSecondKernel = 0.78;
constexpr double kPerPartial = 0.188;
constexpr double kPerWorkspaceFloat = 1.47e-6;
constexpr double kColdStart = 0.703;
constexpr double kCrowdingOfLoadedSms = 0.545;  // blocks
constexpr double kCrowdingOfOddClusters = 0.363;
constexpr double kNarrowTileBytes = 1.23;  // a factor, since half a cache line of each row is read at a time
constexpr double kRoutedBytes = 1.1;       // a factor, since blocks that do not persist leave gaps

// How many tiles run at once with so many blocks on each SM.
int capacity(const Plan& plan, const Device& device, int blocks_per_sm) {
  return std::max(1, tiles_at_once(plan, device, blocks_per_sm));
}

// What a plan has to do. For a grouped GEMM that is a guess, from a uniformly random routing.
struct Work {
  int tiles, tile_tokens, matrices;
};

Work expected_work(const Problem& p, const Plan& plan) {
  if (!p.experts) return {plan.tiles, plan.tile_tokens, 1};
  const Tile& tile = plan.tile();
  const double active = active_experts(p), slots = p.m / active;
  const double down = active * std::max(1.0, slots / tile.tokens + 0.5);
  return {int(down) * ceil_div(p.n, tile.columns), int(std::ceil(p.m / down)), int(active)};
}

// Of an SM's issue time, for one stage of one block.
double issue_time(const Problem& p, const Tile& tile) {
  const StageTimes times = stage_times(tile.loop);
  const double groups = p.group_size < kStageDepth ? kSmallGroups : 0;
  return tile.columns / 128.0 * (times.issue(tile.tokens) + groups) + times.x_token * tile.tokens;
}

// One launch, if memory were no limit.
struct Compute {
  double reading;  // while weights arrive
  double rest;
};

Compute compute_time(const Problem& p, const Plan& plan, const Work& work, const Device& device) {
  const Tile& tile = plan.tile();
  const int depth = ceil_div(ceil_div(p.k, kStageDepth), plan.splits);
  const int steps = round_up(depth, tile.loop == MainLoop::kSimt ? kSimtSlices / kChunksPerStage : 1);
  // The ring holds half as many stages of 8-bit codes.
  const double latency =
      stage_times(tile.loop).latency(tile.tokens) * std::max(1, p.layout->number.fewest_bits / 4);
  const auto main_loop = [&](double blocks) {
    return std::max(depth * (blocks * issue_time(p, tile)), steps * latency);
  };
  const auto ends = [&](double blocks) {
    return kPerWave + (plan.cluster ? blocks * work.tile_tokens * tile.columns * kPerExchangedOutput : 0);
  };

  const int full_waves = (work.tiles - 1) / capacity(plan, device, plan.blocks_per_sm);
  const int rest = work.tiles - full_waves * capacity(plan, device, plan.blocks_per_sm);
  int last_load = 1;
  while (rest > capacity(plan, device, last_load)) ++last_load;

  // With room to spare, a kernel starts and prefetches beside the one before it. Its blocks then go wherever
  // there is room, which doubles some up; measured, that hurts odd clusters and loaded SMs.
  const bool overlaps = plan.uses_pdl && full_waves == 0 && last_load < plan.blocks_per_sm;
  double crowding = last_load > 1 ? kCrowdingOfLoadedSms : plan.cluster % 2 * kCrowdingOfOddClusters;
  // Between a workspace's second kernel and a gather of x, they were seen to double up always.
  if (plan.partials() > 1 && p.layout->packing.may_gather_x) crowding = 1;
  const double last = last_load + (overlaps ? crowding : 0);

  return {full_waves * (main_loop(plan.blocks_per_sm) + ends(plan.blocks_per_sm)) + main_loop(last),
          ends(last) + (overlaps ? 0 : kColdStart) + (plan.cluster ? full_waves * kBetweenClusterWaves : 0)};
}

// W is read packed, then written and read dense. The accumulators are written, read and rounded.
double blas_time(const Problem& p, const Plan& plan, const Device& device) {
  constexpr double kFlopsPerSm = 2e6,
                   kPerTile = 8;  // any GPU with matrix units has about that rate, or more
  const double weights = double(p.k) * p.n, bytes_per_us = 1e3 * device.memory_gb_per_s;
  const double gemm = std::max(2 * weights / bytes_per_us, 2 * weights * p.m / (kFlopsPerSm * device.sms));
  return (2.5 * weights + 10.0 * p.m * p.n) / bytes_per_us + gemm + kPerTile * plan.tiles;
}

}  // namespace

double active_experts(const Problem& p) {
  return std::ceil(p.experts * (1 - std::pow(1 - 1.0 / p.experts, p.m)));
}

double estimate_time(const Problem& p, const Plan& plan, const Device& device) {
  if (plan.tile().loop == MainLoop::kBlas) return blas_time(p, plan, device);
  if (plan.tile().loop == MainLoop::kWgmma && !p.experts) return estimate_wgmma_time(p, plan, device);
  if (plan.tile().is_elastic()) return estimate_elastic_time(p, plan, device);
  const Work work = expected_work(p, plan);
  const Compute compute = compute_time(p, plan, work, device);
  const double bytes_each = p.layout->number.is_mixed() ? 0.5 : p.bits / 8.0;
  const double bytes = bytes_each * work.matrices * p.k * p.n *
                       (plan.tile().columns < 256 ? kNarrowTileBytes
                        : p.experts               ? kRoutedBytes
                                                  : 1);
  const double memory = bytes / (1e3 * device.memory_gb_per_s);
  const double workspace = plan.partials() > 1 ? kSecondKernel + kPerPartial * plan.partials() +
                                                     kPerWorkspaceFloat * workspace_floats(p, plan)
                                               : 0;
  // A soft maximum, since the two never overlap perfectly.
  return std::sqrt(std::hypot(compute.reading * compute.reading, memory * memory)) + compute.rest + workspace;
}

}  // namespace awq

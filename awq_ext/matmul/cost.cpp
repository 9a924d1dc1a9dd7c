#include "matmul/cost.h"

#include <algorithm>
#include <cmath>

namespace awq {
namespace {

struct Linear {
  double fixed, per_token;
  double operator()(int tokens) const { return fixed + per_token * tokens; }
};

// Microseconds for one stage.
struct StageTimes {
  Linear issue;    // of an SM's instruction slots, per 128 columns
  double x_token;  // to bring one token of x into one block
  Linear latency;  // for a block that has its SM to itself
};

// The tensor-core rows and the constants below are fitted to H100 timings of every candidate
// (docs/performance.md). The SIMT row comes from instruction counts.
StageTimes stage_times(MainLoop loop) {
  switch (loop) {
    case MainLoop::kWgmma:
      return {{0.206, 0.0017}, 0.0029, {0.293, 0.0040}};
    case MainLoop::kMma:
      return {{0.217, 0.0087}, 0, {0.268, 0.0122}};
    default:
      return {{0.3, 0.09}, 0, {1.5, 0.2}};
  }
}

// Microseconds, unless noted.
constexpr double kPerWave = 1.06;
constexpr double kPerStoredOutput = 0.040 / 1024;
constexpr double kPerExchangedOutput = 0.118 / 1024;
constexpr double kClusterMeeting = 0.61;
constexpr double kSecondKernel = 0.46;
constexpr double kPerWorkspaceFloat = 1.6e-6;
constexpr double kColdStart = 1.55;
constexpr double kCrowding = 0.59;       // blocks
constexpr double kBytesPerWeight = 0.4;  // under the true half, because the soft maximum adds to it

// How many tiles run at once with so many blocks on each SM.
int capacity(const Plan& plan, const Device& device, int blocks_per_sm) {
  return std::max(1, plan.cluster ? device.clusters[blocks_per_sm][plan.cluster] / plan.planes()
                                  : blocks_per_sm * device.sms / plan.splits);
}

// What a plan has to do. For a grouped product that is a guess, from a uniformly random routing.
struct Work {
  int tiles, tile_tokens, matrices;
};

Work expected_work(const Problem& p, const Plan& plan) {
  if (!p.experts) return {plan.tiles, plan.tile_tokens, 1};
  const Tile& tile = plan.tile();
  const double active = std::ceil(p.experts * (1 - std::pow(1 - 1.0 / p.experts, p.m))), slots = p.m / active;
  const double down = active * std::max(1.0, slots / tile.tokens + 0.5);
  return {int(down) * ceil_div(p.n, tile.columns), int(std::ceil(p.m / down)), int(active)};
}

}  // namespace

double estimate_time(const Problem& p, const Plan& plan, const Device& device) {
  const Tile& tile = plan.tile();
  if (plan.whole_tiles) {
    Plan last = plan;
    last.whole_tiles = 0;
    Problem q = p;
    q.n = 8;
    return estimate_time(p, plan.of_whole_tiles(device), device) + estimate_time(q, last, device);
  }
  const Work work = expected_work(p, plan);
  const StageTimes times = stage_times(tile.loop);
  const int depth = ceil_div(ceil_div(p.k, kStageDepth), plan.splits);
  const auto wave = [&](double blocks) {
    const double issue = tile.columns / 128.0 * times.issue(tile.tokens) + times.x_token * tile.tokens;
    const double per_output = plan.splits > 1 ? kPerExchangedOutput : kPerStoredOutput;
    return kPerWave + depth * std::max(blocks * issue, times.latency(tile.tokens)) +
           blocks * work.tile_tokens * tile.columns * per_output + (plan.cluster ? kClusterMeeting : 0);
  };

  const int full_waves = (work.tiles - 1) / capacity(plan, device, plan.blocks_per_sm);
  const int rest = work.tiles - full_waves * capacity(plan, device, plan.blocks_per_sm);
  int last_load = 1;
  while (rest > capacity(plan, device, last_load)) ++last_load;

  // With room to spare, a kernel starts and prefetches beside the one before it. Its blocks then go wherever
  // there is room, which doubles some up; measured, that hurts odd clusters and loaded SMs.
  const bool overlaps = plan.starts_early && full_waves == 0 && last_load < plan.blocks_per_sm;
  const bool crowded = overlaps && (last_load > 1 || (plan.cluster && plan.splits % 2 == 1));

  const double compute = full_waves * wave(plan.blocks_per_sm) + wave(last_load + (crowded ? kCrowding : 0));
  const double memory = kBytesPerWeight * work.matrices * p.k * p.n / (1e3 * device.memory_gb_per_s);
  const double workspace =
      plan.workspace_floats(p) ? kSecondKernel + kPerWorkspaceFloat * plan.workspace_floats(p) : 0;
  // A soft maximum, since the two never overlap perfectly.
  return std::sqrt(std::hypot(compute * compute, memory * memory)) + workspace + (overlaps ? 0 : kColdStart);
}

}  // namespace awq

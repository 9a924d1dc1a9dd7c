// The time of a plain or an elastic GEMM on the wgmma loop, between kernels of other shapes. Its blocks keep
// apart, so the busiest SM decides.
#include <algorithm>
#include <cmath>

#include "matmul/cost.h"
#include "matmul/plan.h"

namespace awq {
namespace {

// Fitted to H100 timings of every candidate (docs/reference/performance.md). Microseconds, unless noted.
// For one stage of 256 columns.
constexpr double kStage = 0.506;
constexpr double kStagePerToken = 0.00836;
constexpr double kSmallGroups = 0.159;
constexpr double kPickingBytes = 0.0564;
constexpr double kTensorCoresPerToken = 0.0123;  // which bind the tallest tiles
// With FP8 x, for as many outputs.
constexpr double kFp8Stage = 0.82;
constexpr double kFp8PairedStage = 0.9;
constexpr double kFp8FoldedStage = 0.78;
constexpr double kFp8PerFurtherGroup = 0.14;
constexpr double kUnfolding = 2.0;  // for each tile
constexpr double kFp8Softness = 4;
constexpr double kQuantizing = 2.0;  // besides its bytes
// Of an elastic tile.
constexpr double kElasticStage = 0.36, kElasticStagePerToken = 0.009;
constexpr double kElasticEnd = 0.2, kElasticEndPerToken = 0.02;
constexpr double kElasticBytes = 1.09;
constexpr double kElasticLaunch = 6;
// Factors for tiles of 128 columns.
constexpr double kNarrow = 1.21;
constexpr double kNarrowAlone = 1.33;
constexpr double kPaired = 1.04;
constexpr double kNarrowPicking = 0.939;  // a second block hides the longer decoding
constexpr double kNarrowBytes = 1.09;
// Memory.
constexpr double kWeightBytes = 1.02;
constexpr double kStreamedBytes = 1.14;
constexpr double kSoftness = 1.48;  // a power
// The two ends of a launch.
constexpr double kLaunch = 3.98;
constexpr double kLaunchPerToken = 0.00354;
constexpr double kFullGpu = 2.65;           // idle SMs let the next kernel start early
constexpr double kPerSharingBlock = 0.177;  // beyond an SM's first
// Outputs count in units of 1,024.
constexpr double kPerStoredOutput = 0.085;
constexpr double kCluster = 0.153;
constexpr double kPerExchangedOutput = 0.149;
constexpr double kPerClusterBlock = 0.00559;
constexpr double kBetweenClusterWaves = 3.25;
constexpr double kSecondKernel = 2.25;
constexpr double kPerWorkspaceFloat = 1.05;
constexpr double kMailbox = 1.24;
constexpr double kPerSentOutput = 0.107;
constexpr double kPerReceivedOutput = 0.069;

double stage_time(const Problem& p, const Tile& tile, int blocks_per_sm) {
  if (p.has_fp8_x) {
    const int runs = kChunksPerStage / chunks_per_run(p);
    const double further = kFp8PerFurtherGroup * (runs - 1);
    if (tile.is_paired()) return (kFp8PairedStage + further) / 2;
    return further +
           (tile.is_folded() ? kFp8FoldedStage + kUnfolding / ceil_div(p.k, kStageDepth) : kFp8Stage);
  }
  double time = kStage + kStagePerToken * tile.tokens;
  if (p.group_size < kStageDepth) time += kSmallGroups;
  const bool picks_bytes = p.layout->packing.picks_bytes && tile.tokens > 32;
  if (picks_bytes) time += kPickingBytes;
  time = std::max(time, kTensorCoresPerToken * tile.tokens);
  if (tile.columns == 256) return time;
  if (picks_bytes && !tile.is_paired()) time *= kNarrowPicking;
  return time / 2 * (tile.is_paired() ? kPaired : blocks_per_sm == 1 ? kNarrowAlone : kNarrow);
}

// Of so many tiles that run together, if the busiest SM's arithmetic takes so long.
double main_loop_time(const Problem& p, const Plan& plan, const Device& device, int tiles,
                      double arithmetic) {
  const double bytes = kWeightBytes * p.bits / 8 * p.k * p.n * tiles /
                       (ceil_div(p.m, plan.tile().tokens) * ceil_div(p.n, plan.tile().columns)) *
                       (plan.tile().columns < 256 ? kNarrowBytes : 1) *
                       (plan.streamed_tiles ? kStreamedBytes : 1);
  const double memory = bytes / (1e3 * device.memory_gb_per_s);
  // A soft maximum, since the two never overlap perfectly.
  const double power = p.has_fp8_x ? kFp8Softness : kSoftness;
  return std::pow(std::pow(arithmetic, power) + std::pow(memory, power), 1 / power);
}

double launch_time(const Problem& p, const Plan& plan, const Device& device) {
  const Tile& tile = plan.tile();
  const auto main_loop = [&](int tiles, int blocks_per_sm, int stages) {
    return main_loop_time(p, plan, device, tiles,
                          blocks_per_sm * stage_time(p, tile, blocks_per_sm) * stages);
  };
  const double outputs = plan.tile_tokens * tile.columns / 1024.0;
  const double busy = std::min(1.0, double(plan.blocks) * plan.splits / plan.blocks_per_sm / device.sms);
  double ends = kLaunch + kLaunchPerToken * plan.tile_tokens + kFullGpu * busy +
                kPerSharingBlock * (plan.blocks_per_sm - 1);
  const int longest_run = plan.run_stages + (plan.longer_runs > 0);
  if (plan.streamed_tiles) {
    const int whole = (plan.tiles - plan.streamed_tiles) / plan.blocks;
    const double senders = std::max(1.0, double(plan.depth) / plan.run_stages);
    const double each =
        kPerSentOutput + kPerReceivedOutput * senders + kPerStoredOutput * ceil_div(plan.tiles, plan.blocks);
    return main_loop(plan.tiles, plan.blocks_per_sm, whole * plan.depth + longest_run) + ends + kMailbox +
           plan.blocks_per_sm * outputs * each;
  }
  const int at_once = std::max(1, tiles_at_once(plan, device, plan.blocks_per_sm));
  const int full_waves = (plan.tiles - 1) / at_once, rest = plan.tiles - full_waves * at_once;
  int last_load = 1;
  while (rest > std::max(1, tiles_at_once(plan, device, last_load))) ++last_load;
  const int turns = full_waves * plan.blocks_per_sm + last_load;
  ends += turns * outputs * (plan.cluster ? kPerExchangedOutput : kPerStoredOutput);
  if (plan.cluster) ends += kCluster + kPerClusterBlock * plan.cluster + full_waves * kBetweenClusterWaves;
  return full_waves * main_loop(at_once, plan.blocks_per_sm, longest_run) +
         main_loop(rest, last_load, longest_run) + ends;
}

}  // namespace

double on_the_scale_of_fp8(double wgmma_time) { return 0.83 * wgmma_time - 5.5; }

double estimate_elastic_time(const Problem& p, const Plan& plan, const Device& device) {
  const double active = active_experts(p),
               slots = std::max<double>(kExpertBlock, p.m / active + kExpertBlock / 2);
  const double down = std::ceil(slots / plan.tile().tokens), tokens = slots / down;
  const double stage =
      kElasticStage + kElasticStagePerToken * tokens + (p.group_size < kStageDepth ? kSmallGroups : 0);
  const double turns = std::ceil(active * down * ceil_div(p.n, plan.tile().columns) / device.sms);
  const double memory = kElasticBytes * active * p.k * p.n * p.bits / 8 / (1e3 * device.memory_gb_per_s);
  return kElasticLaunch +
         std::max(memory, turns * (plan.depth * stage + kElasticEnd + kElasticEndPerToken * tokens));
}

double estimate_wgmma_time(const Problem& p, const Plan& plan, const Device& device) {
  double time = launch_time(p, plan, device);
  if (p.has_fp8_x) time += kQuantizing + 3.0 * p.m * p.k / (1e3 * device.memory_gb_per_s);
  if (plan.whole_tiles) time += launch_time(p, plan_of_whole_tiles(p, plan, device), device);
  if (plan.partials() > 1) time += kSecondKernel + kPerWorkspaceFloat * 1e-6 * workspace_floats(p, plan);
  return time;
}

}  // namespace awq

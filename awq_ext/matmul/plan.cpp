#include "matmul/plan.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "matmul/cost.h"

namespace awq {
namespace {

constexpr int kMaxSplits = 16;
constexpr int kMostStreamingBlocksPerSm = 2;
constexpr int kMaxSplitWaves = 4;  // beyond that the GPU is full without a split

constexpr const char* kNoBFloat16 =
    "bfloat16 tensor cores need a GPU and code of compute capability 8.0 or later";
constexpr const char* kTooDeep = "K is above 2^17";

bool is_simt(const Tile& tile) { return tile.loop == MainLoop::kSimt; }

// Sizes the ring for as many blocks per SM as still leaves each of them two stages.
bool fit_shared_memory(Plan& plan, const Problem& p, const Device& device) {
  const Tile& tile = plan.tile();
  const int most_stages = tile.loop == MainLoop::kMma ? kMaxMmaStages : kMaxStages;
  const int fixed_bytes = tile.fixed_bytes(*p.layout, p.form()),
            inbox = plan.cluster ? tile.inbox_bytes(plan.cluster) : 0;
  for (; plan.blocks_per_sm > 0; --plan.blocks_per_sm) {
    const int room = device.shared_bytes_each(plan.blocks_per_sm) - fixed_bytes;
    plan.stages = std::min(most_stages, room / plan.stage_bytes);
    plan.shared_bytes = fixed_bytes + std::max(plan.stages * plan.stage_bytes, inbox);
    if (plan.stages >= 2 && inbox <= room) return true;
  }
  return false;
}

// Lets no more blocks onto an SM than the grid needs there; see Tile::hands_over_its_sm. The other tiles
// ask for so much shared memory that one more would not fit.
void keep_blocks_apart(Plan& plan, const Problem& p, const Device& device, int streaming_blocks_per_sm) {
  if (plan.tile().hands_over_its_sm(false)) {
    plan.blocks_per_sm = 1;
    return;
  }
  int needed = std::max(1, streaming_blocks_per_sm);
  while (!streaming_blocks_per_sm && needed < plan.blocks_per_sm &&
         plan.tiles > tiles_at_once(plan, device, needed))
    ++needed;
  if (needed >= plan.blocks_per_sm) return;
  plan.blocks_per_sm = needed;
  fit_shared_memory(plan, p, device);
  plan.shared_bytes = std::max(plan.shared_bytes, device.shared_bytes_each(needed + 1) + 1024);
}

// Short tiles wait for memory, so they ask for all that they can. Tall ones take long over a stage, and in a
// short launch more copies only delay the first.
void size_ring(Plan& plan, const Problem& p) {
  const bool is_tall = plan.tile().tokens > 32;
  plan.prefetch_stages = is_tall ? kPrefetchStages : kMaxStages;
  plan.prefetch_cycles = 3 * plan.tile().columns * std::max(1, p.layout->number.fewest_bits / 4);
  if (is_tall && p.m <= 160) plan.stages = std::min(plan.stages, p.layout->packing.most_tall_stages);
}

// The next kernel's blocks spread evenly over the SMs only if none of these has left yet, and blocks drift
// apart as they run. But the sooner they start, the more their prefetches compete with these copies.
int stages_before_trigger(const Problem& p, const Plan& plan) {
  const int turns = ceil_div(plan.tiles - plan.streamed_tiles, plan.blocks);
  const int stages = plan.streamed_tiles ? plan.run_stages + turns * plan.depth : turns * plan.run_stages;
  return stages - plan.run_stages / p.layout->packing.stages_per_lead;
}

// Whole waves go tile by tile, but for one: with it, no run is shorter than a tile, so none has two senders.
bool deal_stages(Plan& plan, int most_blocks) {
  const int depth = plan.depth;
  plan.blocks = int(std::min<int64_t>(most_blocks, int64_t{plan.tiles} * std::min(depth, kMaxSplits)));
  if (depth == 1 || plan.tiles % plan.blocks == 0) return false;
  plan.depth_reciprocal = ~0u / depth + 1;
  plan.streamed_tiles = std::min(plan.tiles, plan.tiles % plan.blocks + plan.blocks);
  plan.run_stages = plan.streamed_tiles * depth / plan.blocks;
  plan.longer_runs = plan.streamed_tiles * depth % plan.blocks;
  return true;
}

// Rows of tiles. A grouped GEMM has one wherever its sorted list could start a tile.
int count_tiles_down(const Problem& p, const Tile& tile) {
  if (!p.experts) return ceil_div(p.m, tile.tokens);
  return int(most_expert_blocks(p.m, p.experts)) * ceil_div(kExpertBlock, tile.tokens);
}

// Each reads the whole sorted list, but may have many rows to zero.
int count_sweepers(const Problem& p, const Device& device) {
  constexpr int kFewestSlots = 64;
  return std::max(ceil_div(p.m, kMostSlotsPerSweep), std::min(ceil_div(p.m, kFewestSlots), device.sms));
}

// How the tiles' K is cut up.
struct Split {
  int parts, cluster;
  bool only_last_wave = false;
  int streaming_blocks_per_sm = 0;
};

std::vector<Split> ways_to_split(const Problem& p, const Device& device, const Tile& tile, int parts) {
  if (!device.has_clusters || is_simt(tile)) return {{parts, 0}};
  const Split without_partners{parts, tile.is_paired() ? 1 : 0};
  std::vector<Split> ways;
  if (parts == 1) {
    ways.push_back(without_partners);
    const int most = tile.can_stream(*p.layout) && !p.experts
                         ? std::min(tile.blocks_per_sm, kMostStreamingBlocksPerSm)
                         : 0;
    for (int blocks = 1; blocks <= most; ++blocks) ways.push_back({1, 0, false, blocks});
    return ways;
  }
  if (parts <= kMaxClusterSize && !tile.is_elastic()) ways.push_back({parts, parts});
  if (p.experts) return ways;
  if (parts <= kMaxClusterSize && tile.can_split_last_wave()) ways.push_back({parts, parts, true});
  if (tile.can_outgrow_cluster())
    ways.push_back(parts % 2 == 0 && parts > 2 ? Split{parts, 2} : without_partners);
  return ways;
}

std::optional<Plan> make_plan(const Problem& p, const Device& device, int tile_index, Split split) {
  const Tile& tile = kTiles[tile_index];
  const int tiles_down = count_tiles_down(p, tile);
  Plan plan;
  plan.tile_index = tile_index;
  plan.tile_tokens = p.experts ? tile.tokens : ceil_div(p.m, tiles_down);
  plan.tiles = plan.blocks = tiles_down * ceil_div(p.n, tile.columns);
  plan.blocks_per_sm = tile.most_blocks(*p.layout);
  plan.depth = ceil_div(p.k, kStageDepth);
  plan.splits = split.parts;
  plan.run_stages = plan.depth / plan.splits, plan.longer_runs = plan.depth % plan.splits;
  plan.stage_bytes = tile.stage_bytes(*p.layout, p.form(), p.bits, groups_per_stage(p));
  plan.cluster = split.cluster;
  plan.uses_pdl = device.has_dependent_launch && !is_simt(tile);
  if (!is_simt(tile) && !fit_shared_memory(plan, p, device)) return {};
  if (tile.loop == MainLoop::kWgmma && !p.experts)
    keep_blocks_apart(plan, p, device, split.streaming_blocks_per_sm);
  if (plan.cluster && device.clusters[plan.blocks_per_sm][plan.cluster] == 0) return {};
  const int resident = device.sms * plan.blocks_per_sm;
  if (split.only_last_wave) {
    plan.whole_tiles = plan.tiles / resident * resident;
    plan.tiles = plan.blocks = plan.tiles % resident;
    if (!plan.whole_tiles || !plan.tiles || plan.tiles > device.clusters[plan.blocks_per_sm][plan.cluster])
      return {};
  }
  const int most_waves = plan.partials() > 1 && tile.loop == MainLoop::kWgmma ? 1 : kMaxSplitWaves;
  if (plan.splits > 1 && int64_t{plan.tiles} * plan.splits > most_waves * resident) return {};
  if (tile.is_elastic()) {
    plan.blocks = std::min(plan.tiles, resident);
  } else if (p.experts) {
    plan.blocks += count_sweepers(p, device);
  } else if (const int each = split.streaming_blocks_per_sm) {
    if (each > plan.blocks_per_sm || !deal_stages(plan, each * device.sms)) return {};
    if (plan.blocks <= (each - 1) * device.sms) return {};  // the same plan again
  } else if (tile.loop == MainLoop::kWgmma && !plan.cluster) {
    plan.blocks = std::min(plan.tiles, resident);
  }
  if (tile.loop == MainLoop::kWgmma && !p.experts) size_ring(plan, p);
  // A block alone on its SM has nothing to do until its first stage lands, which all the blocks' later copies
  // would delay.
  if (tile.blocks_per_sm == 1) plan.ramp_stages = tile.is_paired() ? 2 : 1;
  plan.stages_before_trigger = stages_before_trigger(p, plan);
  return plan;
}

const char* obstacle_to_blas(const Problem& p, const Device& device) {
  if (p.experts) return "only the GPU knows which rows go to each expert";
  if (device.arch != 0 && !device.has_mma(p.dtype)) return kNoBFloat16;
  return p.k > kMaxTensorCoreDepth ? kTooDeep : nullptr;
}

// Every loop but simt may round the weights to x's type. The error promised for 4,096 outputs in bfloat16 has
// room for an average rounding alone, and few different weights do not average out.
bool needs_unrounded_weights(const Problem& p) {
  if (p.has_fp8_x || (p.layout->scales.has_column_scales && p.group_size >= p.k))
    return false;  // no loop rounds these
  int64_t different = int64_t{p.n} * ceil_div(p.k, p.group_size) * std::min(p.group_size, 1 << p.bits);
  if (p.shared_weights > 0) different = std::min<int64_t>(different, p.shared_weights);
  return p.dtype == DType::kBFloat16 && int64_t{p.m} * p.n >= 4096 && different < 2048;
}

Plan plan_on_blas(const Problem& p) {
  static_assert(kTiles[kTileCount - 1].loop == MainLoop::kBlas);
  Plan plan;
  plan.tile_index = kTileCount - 1;
  const int down = count_tiles_down(p, plan.tile());
  plan.tile_tokens = ceil_div(p.m, down);
  plan.tiles = down * ceil_div(p.n, dense_columns(p, plan));
  return plan;
}

std::vector<Plan> plans_on(MainLoop loop, const Problem& p, const Device& device) {
  if (loop == MainLoop::kBlas) return {plan_on_blas(p)};
  std::vector<Plan> plans;
  for (int tile = 0; tile < kTileCount; ++tile) {
    if (!kTiles[tile].is_compiled_for(loop, *p.layout, p.form())) continue;
    if (kTiles[tile].is_for_older_gpus() && !device.has_older_tiles) continue;
    for (int splits = 1; splits <= std::min(kMaxSplits, ceil_div(p.k, kStageDepth)); ++splits) {
      for (const Split split : ways_to_split(p, device, kTiles[tile], splits)) {
        if (const auto plan = make_plan(p, device, tile, split)) plans.push_back(*plan);
      }
    }
  }
  return plans;
}

}  // namespace

const char* name_of(MainLoop loop) {
  constexpr const char* kNames[] = {"simt", "mma", "wgmma", "blas"};
  return kNames[int(loop)];
}

const char* obstacle(MainLoop loop, const Problem& p, const Device& device) {
  if (p.has_fp8_x && loop != MainLoop::kWgmma) return "it takes no FP8 activations";
  if (loop == MainLoop::kSimt) return nullptr;
  if (loop == MainLoop::kBlas) return obstacle_to_blas(p, device);
  if (device.arch == 0) return "it needs an NVIDIA GPU";
  if (loop == MainLoop::kWgmma && !(device.has_wgmma && device.has_clusters))
    return "it needs a Hopper GPU and code compiled for 9.0a";
  if (!device.has_mma(p.dtype)) return kNoBFloat16;
  if (p.group_size % kChunkDepth != 0 && p.group_size < p.k) return "the group size is not a multiple of 32";
  if (p.layout->packing.needs_whole_chunks && p.k % kChunkDepth != 0) return "K is not a multiple of 32";
  if (p.k > kMaxTensorCoreDepth) return kTooDeep;
  if (loop == MainLoop::kWgmma && (p.n % 32 != 0 || p.n_is_padded)) return "N is not a multiple of 32";
  // Or the last stage would reach into the next expert.
  if (loop == MainLoop::kWgmma && p.experts && p.k % kStageDepth != 0 && !p.layout->packing.pads_k)
    return "K is not a multiple of 128";
  return nullptr;
}

std::vector<Plan> candidate_plans(const Problem& p, const Device& device, std::optional<MainLoop> loop) {
  if (loop) {
    if (const char* reason = obstacle(*loop, p, device))
      throw std::invalid_argument(std::string("the ") + name_of(*loop) + " main loop was forced, but " +
                                  reason);
    return plans_on(*loop, p, device);
  }
  if (p.has_fp8_x) {
    if (const char* reason = obstacle(MainLoop::kWgmma, p, device))
      throw std::invalid_argument(std::string("FP8 activations were forced, but ") + reason);
    return plans_on(MainLoop::kWgmma, p, device);
  }
  if (needs_unrounded_weights(p)) return plans_on(MainLoop::kSimt, p, device);
  const MainLoop fastest = *std::find_if(std::begin(kFastestFirst), std::end(kFastestFirst),
                                         [&](MainLoop each) { return !obstacle(each, p, device); });
  std::vector<Plan> plans = plans_on(fastest, p, device);
  if (fastest == MainLoop::kSimt && !obstacle_to_blas(p, device)) plans.push_back(plan_on_blas(p));
  return plans;
}

Plan choose_plan(const Problem& p, const Device& device, std::optional<MainLoop> loop) {
  const std::vector<Plan> plans = candidate_plans(p, device, loop);
  std::vector<double> times;
  for (const Plan& plan : plans) times.push_back(estimate_time(p, plan, device));
  return plans.at(std::min_element(times.begin(), times.end()) - times.begin());
}

bool gains_from_fp8(const Problem& p, const Device& device) {
  constexpr int kMostRowsOfAShortTile = 64;  // which memory binds
  Problem fp8 = p;
  fp8.has_fp8_x = true;
  if (p.m <= kMostRowsOfAShortTile || obstacle(MainLoop::kWgmma, fp8, device)) return false;
  const auto time = [&](const Problem& each) {
    return estimate_time(each, choose_plan(each, device, MainLoop::kWgmma), device);
  };
  return time(fp8) < on_the_scale_of_fp8(time(p));
}

int tiles_at_once(const Plan& plan, const Device& device, int blocks_per_sm) {
  return plan.cluster ? device.clusters[blocks_per_sm][plan.cluster] / plan.partials()
                      : blocks_per_sm * device.sms / plan.splits;
}

Plan plan_of_whole_tiles(const Problem& p, const Plan& plan, const Device& device) {
  Plan whole = plan;
  whole.tiles = plan.whole_tiles, whole.whole_tiles = 0, whole.blocks = device.sms * plan.blocks_per_sm;
  whole.splits = 1, whole.cluster = 0, whole.run_stages = plan.depth, whole.longer_runs = 0;
  whole.stages_before_trigger = stages_before_trigger(p, whole);
  return whole;
}

int64_t workspace_floats(const Problem& p, const Plan& plan) {
  if (plan.tile().is_elastic()) return plan.needs_stamp() ? 4 : 0;  // a TicketCounter
  // Each block has room for a partial, and a flag for each warp.
  if (const Tile& tile = plan.tile(); plan.streamed_tiles)
    return int64_t{plan.blocks} * (tile.tokens * tile.columns + 2 * tile.warps());
  return plan.partials() > 1 ? int64_t{plan.partials()} * p.m * p.n : 0;
}

int dense_columns(const Problem& p, const Plan& plan) {
  return std::min({p.n, plan.tile().columns, (1 << 25) / p.k / 256 * 256});
}

}  // namespace awq

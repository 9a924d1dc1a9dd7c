// Holds every candidate plan, on a model of each GPU, to that GPU's limits.
#include "matmul/plan.h"

#include <cstdio>
#include <cstdlib>

#include "gpus.h"
#include "layouts/awq_gemm.h"
#include "layouts/awq_gemv.h"
#include "layouts/awq_gemv_fast.h"
#include "layouts/exl2.h"
#include "layouts/gptq.h"
#include "layouts/tiled.h"

using namespace awq;

#define EXPECT(condition)                                                                                \
  if (!(condition)) {                                                                                    \
    std::printf("line %d: %s on sm_%d, M=%d K=%d N=%d G=%d\n", __LINE__, #condition, gpu.arch, p.m, p.k, \
                p.n, p.group_size);                                                                      \
    std::exit(1);                                                                                        \
  }

namespace {

// kSimt stands for both portable loops.
MainLoop expected_loop(const Problem& p, const Device& gpu) {
  if (gpu.arch == 0) return MainLoop::kSimt;
  // Of the layers in main(), only those of 8 columns can have fewer than 2,048 different weights.
  const bool is_never_rounded = p.layout->scales.has_column_scales && p.group_size == p.k;
  const bool has_few_weights = p.n == 8 && (p.bits < 8 || p.k == 1) && !is_never_rounded;
  if (has_few_weights && p.dtype == DType::kBFloat16 && p.m >= 512) return MainLoop::kSimt;
  if ((p.group_size % 32 && p.group_size != p.k) || (p.dtype == DType::kBFloat16 && gpu.arch == 75))
    return MainLoop::kSimt;
  if (p.layout == &AwqGemv::kTraits && p.k % 32) return MainLoop::kSimt;
  return gpu.arch == 90 && p.n % 32 == 0 && (!p.experts || p.k % kStageDepth == 0) ? MainLoop::kWgmma
                                                                                   : MainLoop::kMma;
}

// The runs cover the streamed tiles, none is empty, and a warp has a lane for each sender of a tile.
void check_stream_k(const Plan& plan, const Problem& p, const Device& gpu) {
  const int depth = ceil_div(p.k, kStageDepth);
  EXPECT(plan.tile().can_stream(*p.layout) && plan.splits == 1 && !plan.cluster && !plan.whole_tiles);
  EXPECT(plan.blocks <= plan.blocks_per_sm * gpu.sms &&
         (plan.tiles - plan.streamed_tiles) % plan.blocks == 0);
  EXPECT(plan.run_stages > 0 && plan.longer_runs < plan.blocks);
  EXPECT(plan.run_stages * plan.blocks + plan.longer_runs == plan.streamed_tiles * depth);
  EXPECT(ceil_div(depth - 1, plan.run_stages) <= 32);
}

void check_dense_grid(const Plan& plan, const Problem& p, const Device& gpu) {
  const Tile& tile = plan.tile();
  const int down = ceil_div(p.m, tile.tokens);
  EXPECT(plan.tile_tokens <= tile.tokens && down * plan.tile_tokens >= p.m &&
         (down - 1) * plan.tile_tokens < p.m);
  EXPECT(plan.tiles > 0 && plan.whole_tiles + plan.tiles == down * ceil_div(p.n, tile.columns));
  EXPECT(plan.blocks == plan.tiles ||
         (tile.loop == MainLoop::kWgmma && plan.splits == 1 && !plan.cluster && plan.blocks > 0));
  if (plan.streamed_tiles) check_stream_k(plan, p, gpu);
  if (!plan.whole_tiles) return;
  // The second kernel of a workspace would overwrite the whole tiles.
  EXPECT(tile.can_split_last_wave() && plan.splits > 1 && plan.partials() == 1);
  EXPECT(plan.whole_tiles % plan_of_whole_tiles(p, plan, gpu).blocks == 0);
}

// In the worst routing, every expert but the last has one slot, and so a block of its own.
void check_grouped_grid(const Plan& plan, const Problem& p, const Device& gpu) {
  const Tile& tile = plan.tile();
  const int singles = std::min(p.m, p.experts) - 1, blocks = singles + ceil_div(p.m - singles, 16);
  EXPECT(plan.tiles == blocks * ceil_div(16, tile.tokens) * ceil_div(p.n, tile.columns));
  if (!tile.is_elastic()) {
    EXPECT(plan.blocks > plan.tiles);
    return;
  }
  // Without a counter, a block does only its first tile.
  EXPECT(plan.blocks <= gpu.sms && plan.splits == 1 && !plan.cluster);
  EXPECT(plan.blocks == plan.tiles || (plan.needs_stamp() && workspace_floats(p, plan) >= 3));
}

void check_blas(const Plan& plan, const Problem& p, const Device& gpu) {
  const int64_t columns = dense_columns(p, plan);
  EXPECT(!p.experts && workspace_floats(p, plan) == 0 && (gpu.arch != 75 || p.dtype == DType::kFloat16));
  EXPECT(columns > 0 && columns % 8 == 0 && plan.tile_tokens > 0);
  EXPECT(2 * columns * p.k <= 64 << 20 && 4 * columns * plan.tile_tokens <= 64 << 20);
}

void check_valid(const Plan& plan, const Problem& p, const Device& gpu) {
  const Tile& tile = plan.tile();
  if (tile.loop == MainLoop::kBlas) return check_blas(plan, p, gpu);
  (p.experts ? check_grouped_grid : check_dense_grid)(plan, p, gpu);
  EXPECT(plan.splits >= 1 && plan.splits <= ceil_div(p.k, kStageDepth));
  EXPECT(tile.is_compiled_for(tile.loop, *p.layout, p.form()) &&
         plan.blocks_per_sm <= tile.most_blocks(*p.layout));
  EXPECT(gpu.has_older_tiles || !tile.is_for_older_gpus());
  EXPECT(!plan.cluster || (gpu.arch >= 90 && plan.cluster <= 8 && plan.splits % plan.cluster == 0));
  EXPECT(tile.is_paired() ? plan.cluster >= 1 : plan.cluster != 1);
  EXPECT(plan.partials() == 1 || tile.loop != MainLoop::kWgmma || (tile.can_outgrow_cluster() && !p.experts));
  EXPECT(!plan.uses_pdl || gpu.arch >= 90);
  EXPECT(workspace_floats(p, plan) * 4 <= 128 << 20);
  if (tile.loop == MainLoop::kSimt) return;
  EXPECT(plan.stages >= 2 && plan.stages <= kMaxStages);
  EXPECT(plan.stage_bytes >= (bytes_of_x(p.form()) * tile.tokens + tile.columns * p.bits / 8) * kStageDepth &&
         plan.stage_bytes % 1024 == 0);
  EXPECT(plan.shared_bytes >= tile.fixed_bytes(*p.layout, p.form()) + plan.stages * plan.stage_bytes);
  // Otherwise a block would never let the next kernel start.
  EXPECT(plan.stages_before_trigger > 0);
  EXPECT(!plan.cluster ||
         plan.shared_bytes >= tile.fixed_bytes(*p.layout, p.form()) + tile.inbox_bytes(plan.cluster));
  EXPECT(plan.shared_bytes <= gpu.shared_bytes_per_block);
  EXPECT(plan.blocks_per_sm * plan.shared_bytes <= gpu.shared_bytes_per_sm);
}

void check_choices(const Problem& p, const Device& gpu) {
  const Plan chosen = choose_plan(p, gpu, {});
  const bool is_blas = chosen.tile().loop == MainLoop::kBlas;
  EXPECT((is_blas ? MainLoop::kSimt : chosen.tile().loop) == expected_loop(p, gpu));
  if (p.k >= 4096 && p.n >= 4096 && expected_loop(p, gpu) == MainLoop::kSimt &&
      !obstacle(MainLoop::kBlas, p, gpu))
    EXPECT(p.m <= 2 ? !is_blas : p.m < 128 || is_blas);
  if (p.k >= 4096 && p.n >= 4096 && !is_blas)
    EXPECT(3 * (chosen.whole_tiles + chosen.tiles * chosen.splits) >= gpu.sms);  // the GPU is not left idle
  if (p.m == 1 && p.n >= 4096) EXPECT(chosen.tile().tokens <= 16 || chosen.tile().is_elastic());
  for (const MainLoop loop : kFastestFirst) {
    if (obstacle(loop, p, gpu)) continue;
    for (const Plan& plan : candidate_plans(p, gpu, loop)) check_valid(plan, p, gpu);
  }
}

void check_fp8(Problem p, const Device& gpu) {
  const bool gains = gains_from_fp8(p, gpu), can_run = !obstacle(MainLoop::kWgmma, p, gpu);
  if (p.m <= 64 || !can_run) EXPECT(!gains);
  if (can_run && p.m >= 1024 && p.k >= 4096 && p.n >= 4096 && p.group_size == 128) EXPECT(gains);
  p.has_fp8_x = true;
  if (!can_run) return;
  for (const Plan& plan : candidate_plans(p, gpu, {})) check_valid(plan, p, gpu);
}

}  // namespace

int main() {
  const int layers[][3] = {{4096, 4096, 128}, {4096, 28672, 128}, {18944, 3584, 32},
                           {576, 192, 64},    {1000, 8, 1000},    {96, 40, 16},
                           {1, 8, 1},         {14784, 8192, 64},  {1 << 17, 512, 128}};
  const std::pair<const LayoutTraits*, int> layouts[] = {
      {&AwqGemm::kTraits, 4},   {&AwqGemv::kTraits, 4},   {&AwqGemvFast::kTraits, 4},
      {&Gptq::kTraits, 4},      {&Exl2::kTraits, 2},      {&Exl2::kTraits, 5},
      {&Exl2::kTraits, 8},      {&TiledInt8::kTraits, 8}, {&TiledInt2::kTraits, 2},
      {&TiledNvfp4::kTraits, 4}};
  int problems = 0;
  for (const Device& gpu : kGpus) {
    for (const auto& [k, n, group_size] : layers) {
      for (const int m : {1, 2, 8, 9, 17, 33, 64, 65, 100, 129, 329, 1024, 4097, 100000}) {
        for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
          for (const auto& [layout, bits] : layouts) {
            check_choices({m, k, n, group_size, dtype, DType::kFloat16, layout, bits}, gpu);
            ++problems;
          }
          for (const auto& [layout, bits] : {layouts[0], layouts[3], {&TiledFp8::kTraits, 8}})
            check_fp8({m, k, n, group_size, dtype, DType::kFloat16, layout, bits}, gpu);
          for (const int experts : {1, 8, 512}) {
            check_choices({m, k, n, group_size, dtype, DType::kFloat16, &AwqGemm::kTraits, 4, false, experts},
                          gpu);
            ++problems;
          }
        }
      }
    }
  }
  std::printf("%d problems planned\n", problems);
}

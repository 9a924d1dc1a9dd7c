// A warp takes a token, and finds each choice as the best rank below the one before.
#include "core/launch.cuh"
#include "ops/rank.cuh"
#include "ops/routing.h"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kWarps = 4;

// A lane holds the ranks of its first kHeld experts, and reads any others again for every choice.
template <int kHeld>
__global__ __launch_bounds__(32 * kWarps) void topk_softmax_kernel(const TopK t) {
  ptx::let_next_kernel_start();
  const int token = blockIdx.x * kWarps + warp_index();
  const float* logits = t.logits + int64_t{token} * t.experts;
  ptx::wait_for_previous_kernel();
  if (token >= t.tokens) return;

  Rank held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int expert = 32 * i + lane_index();
    const Rank rank = rank_of(logits[min(expert, t.experts - 1)], expert);
    held[i] = expert < t.experts ? rank : 0;
  }
  const auto for_each_rank = [&](auto use) {
#pragma unroll
    for (const Rank rank : held) use(rank);
#pragma unroll 1
    for (int expert = 32 * kHeld + lane_index(); expert < t.experts; expert += 32)
      use(rank_of(logits[expert], expert));
  };
  const auto best_below = [&](Rank limit) {
    Rank best = 0;
    for_each_rank([&](Rank rank) { best = max(best, rank < limit ? rank : 0); });
    return best_of_warp(best);
  };

  Rank chosen = best_below(~Rank{0});
  const float peak = logit_of(chosen);
  float total = 0;
  for_each_rank([&](Rank rank) { total += rank ? __expf(logit_of(rank) - peak) : 0; });
  total = sum_over_lanes(total);
#pragma unroll 1
  for (int j = 0; j < t.k; ++j) {
    if (j > 0) chosen = best_below(chosen);
    if (const int at = token * t.k + j; lane_index() == 0) {
      t.weights[at] = __fdividef(__expf(logit_of(chosen) - peak), total);
      t.ids[at] = index_of(chosen);
      t.indices[at] = j * t.tokens + token;
    }
  }
}

}  // namespace

void launch_topk_softmax(const TopK& t, const Device& device, Stream stream) {
  LaunchShape shape{dim3(ceil_div(t.tokens, kWarps)), 32 * kWarps};
  shape.uses_pdl = device.has_dependent_launch;
  if (t.experts <= 32 * 4) return launch<topk_softmax_kernel<4>>(shape, device, stream, t);
  launch<topk_softmax_kernel<16>>(shape, device, stream, t);
}

}  // namespace awq

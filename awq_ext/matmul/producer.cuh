// The wgmma loop's producer warpgroup, which fills the ring through the tensor memory accelerator. That is
// mostly one thread's work. Where x is interleaved, the other three warps do it once a stage has landed.
// In the grouped GEMM, they gather x instead.
#pragma once

#include "core/tensor_map.cuh"
#include "matmul/interleave.cuh"
#include "matmul/route.cuh"
#include "matmul/stream_k.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"

namespace awq {

template <class C>
struct TensorMaps {
  CUtensorMap x;
  typename Weights<C>::Maps weights;
};

// With more tokens, the extra pass over x would starve wgmma of shared-memory bandwidth.
template <class C>
inline constexpr bool kProducerInterleaves = Weights<C>::kCanInterleave && !C::kHasFp8X;

template <class C>
class Producer {
 public:
  AWQ_DEVICE Producer(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared)
      : matmul_(matmul), shared_(shared), itinerary_(matmul.plan), groups_(matmul.problem) {}

  static AWQ_DEVICE void init_barriers(Barriers& barriers, int entry) {
    constexpr int kCopiers = (C::kRouted ? 32 : 1) + (kCopyWarps ? kCopyWarps : 1);  // x, and the weights
    if (kInterleaves) barriers.landed[entry].init(kCopiers);
    barriers.filled[entry].init(kInterleaves ? 32 * kSpareWarps : kCopiers);
  }

  // By the whole block. Here and below, `warp` counts from the warpgroup's first.
  AWQ_DEVICE bool enter_route(const TensorMaps<C>& maps, int warp) const {
    const Router<C> router(matmul_);
    if (warp == 0 && ptx::elect_one()) {
      typename Weights<C>::Locator locate;
      if (const int expert = router.guess_expert(); expert >= 0)
        prefetch(maps, locate, itinerary_.first().range, router.column(), origin_of(expert));
    }
    return router.enter(shared_.barriers.route, warp == 1, shared_.ring);
  }

  AWQ_DEVICE void run(const TensorMaps<C>& maps, int warp) const {
    if constexpr (kCopyWarps > 0) {
      static_assert(kCopyWarps == 4 && !kInterleaves);
      copy(maps, warp == 0);
    } else if (warp == 0) {
      if (ptx::elect_one()) copy(maps, true);
    } else if constexpr (C::kRouted) {
      gather_x(warp - 1);
    } else {
      if (warp == kSpareWarps && ptx::elect_one()) prefetch_until_started(maps);
      __syncwarp();
      if constexpr (kInterleaves) interleave(warp - 1);
    }
  }

 private:
  static constexpr bool kInterleaves = kProducerInterleaves<C>;
  static constexpr int kCopyWarps = Weights<C>::kCopyWarps, kSpareWarps = 3;

  // Where a matrix starts in the tensor maps, which stack the experts.
  struct Origin {
    int row = 0, group = 0;
  };

  AWQ_DEVICE Origin origin_of(int expert) const {
    if constexpr (C::kRouted)
      return {expert * matmul_.weights.stacked_rows(), expert * matmul_.weights.groups()};
    return {};
  }

  AWQ_DEVICE Corner corner(int index, int column, Origin origin) const {
    return {origin.row + index * kStageDepth, column, origin.group + groups_.first(index),
            groups_per_stage(matmul_.problem)};
  }

  AWQ_DEVICE void prefetch(const TensorMaps<C>& maps, typename Weights<C>::Locator& locate, StageRange range,
                           int column, Origin origin) const {
#pragma unroll 1
    for (int index = range.begin; index < min(range.end, range.begin + kPrefetchStages); ++index) {
      Weights<C>::prefetch(maps.weights, locate(matmul_.weights, corner(index, column, origin)));
    }
  }

  // Keeps the memory busy while the previous kernel ends. It goes at about the memory's own rate: a burst
  // would hold up that kernel's last loads, and this one's first.
  AWQ_DEVICE void prefetch_until_started(const TensorMaps<C>& maps) const {
    typename Weights<C>::Locator locate;
    int left = matmul_.plan.prefetch_stages;
    Segment segment = itinerary_.first();
    do {
      const int column = place(segment.tile).column;
#pragma unroll 1
      for (int index = segment.range.begin; index < segment.range.end; ++index) {
        const unsigned start = clock();
        Weights<C>::prefetch(maps.weights, locate(matmul_.weights, corner(index, column, {})));
        if (--left <= 0) return;
        do {
          __nanosleep(20);
          if (copied_barrier(0).has_passed(0)) return;
        } while (unsigned(clock()) - start < unsigned(matmul_.plan.prefetch_cycles));
      }
    } while (itinerary_.advance(segment));
  }

  AWQ_DEVICE ptx::Barrier& copied_barrier(int entry) const {
    return (kInterleaves ? shared_.barriers.landed : shared_.barriers.filled)[entry];
  }

  AWQ_DEVICE Placement place(int number) const {
    return place_tile<C>(matmul_.problem, matmul_.plan, shared_.barriers.route, number);
  }

  AWQ_DEVICE void copy(const TensorMaps<C>& maps, bool first_warp) const {
    const Problem& p = matmul_.problem;
    const int x_bytes = matmul_.plan.tile_tokens * kStageDepth * C::kPanels;
    const bool is_read_once = C::kRouted ? 2 * p.m <= p.experts * C::kTokens : p.m <= C::kTileTokens;
    const uint64_t weight_policy = ptx::cache_policy(is_read_once), x_policy = ptx::cache_policy(false);

    typename Weights<C>::Locator locate;
    Segment segment = itinerary_.first();
    Placement tile = place(segment.tile);
    const Origin origin = origin_of(shared_.barriers.route.expert);
    if constexpr (!C::kRouted) {
      if (first_warp) ptx::prefetch_map(maps.x);
      if constexpr (kCopyWarps > 0) prefetch(maps, locate, segment.range, tile.column, origin);
      ptx::wait_for_previous_kernel();  // the consumers write only after these copies
    }

    RingPosition entry;
    for (int copied = 0;; tile = place(segment.tile)) {
#pragma unroll 1
      for (int index = segment.range.begin; index < segment.range.end; ++index) {
        const auto site = locate(matmul_.weights, corner(index, tile.column, origin));
        Stage<C>& stage = shared_.stage(entry.index);
        ptx::Barrier& done = copied_barrier(entry.index);
        shared_.barriers.drained[entry.index].wait(entry.parity ^ 1);  // passes at once on the first lap
        if (copied == matmul_.plan.ramp_stages) shared_.barriers.filled[0].wait(0);
        stage.weights.copy(maps.weights, site, done, weight_policy);
        if (!C::kRouted && (kCopyWarps == 0 || (first_warp && ptx::elect_one()))) {
          done.arrive_expecting(x_bytes);
#pragma unroll
          for (int panel = 0; panel < C::kPanels; ++panel) {
            ptx::copy_tile(stage.x[panel], maps.x, (index * C::kPanels + panel) * kPanelDepth, tile.token,
                           done, x_policy);
          }
        }
        entry.advance(matmul_.plan.stages);
        if (++copied == matmul_.plan.stages_before_trigger) ptx::let_next_kernel_start();
      }
      if (!itinerary_.advance(segment)) break;
    }
  }

  AWQ_DEVICE void interleave(int warp) const {
    const int lane = lane_index();
    RingPosition entry;
    Segment segment = itinerary_.first();
    do {
#pragma unroll 1
      for (int index = segment.range.begin; index < segment.range.end; ++index) {
        shared_.barriers.landed[entry.index].wait(entry.parity);
        interleave_in_place<kSpareWarps>(shared_.stage(entry.index), warp, lane);
        ptx::publish_to_async_proxy();
        shared_.barriers.filled[entry.index].arrive();
        entry.advance(matmul_.plan.stages);
      }
    } while (itinerary_.advance(segment));
  }

  // The warps take turns, a stage each. With more warps than ring entries, one could mistake a barrier's lap.
  AWQ_DEVICE void gather_x(int warp) const {
    const int stages = matmul_.plan.stages, warps = min(kSpareWarps, stages);
    if (warp >= warps) return;
    const StageRange range = itinerary_.first().range;
    RingPosition entry{warp};
#pragma unroll 1
    for (int index = range.begin + warp; index < range.end; index += warps) {
      shared_.barriers.drained[entry.index].wait(entry.parity ^ 1);
      copy_routed_activations<32>(shared_.stage(entry.index), matmul_, shared_.barriers.route,
                                  index * kStageDepth, lane_index());
      ptx::wait_for_all_copies();
      ptx::publish_to_async_proxy();
      shared_.barriers.filled[entry.index].arrive();
      if ((entry.index += warps) >= stages) entry.index -= stages, entry.parity ^= 1;
    }
  }

  const Matmul<typename C::Layout>& matmul_;
  SharedMemory<C> shared_;
  Itinerary<C> itinerary_;
  GroupMap groups_;
};

}  // namespace awq

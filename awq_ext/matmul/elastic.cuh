// The grouped GEMM for many slots (sm_90a). Its blocks persist, as the dense kernel's do. wgmma's height is a
// constant, so there is a main loop for each of several heights, and a tile takes the shortest that holds it.
#pragma once

#include "matmul/elastic_producer.cuh"
#include "matmul/wgmma.cuh"

namespace awq {

template <class C, int kHeight>
struct Shortened : C {
  static constexpr int kTokens = kHeight;
};

template <class Tallest, Groups kGroups, int kHeight = kExpertBlock>
AWQ_DEVICE void multiply_tile(const Matmul<typename Tallest::Layout>& matmul,
                              const SharedMemory<Tallest>& memory, const typename Tallest::Route& route,
                              int tokens, int warp, RingPosition& entry) {
  if constexpr (kHeight == Tallest::kTokens ||
                is_elastic_height(Tallest::Layout::kTraits, kHeight, kGroups == Groups::kOne)) {
    if (kHeight == Tallest::kTokens || tokens <= kHeight) {
      using C = Shortened<Tallest, kHeight>;
      const SharedMemory<C> shared{memory.barriers, memory.ring, memory.stage_bytes};
      const auto column_scales = [&](auto config, int lane) AWQ_INLINE {
        return Weights<decltype(config)>::column_scales_at(matrix_of<C>(matmul, route), route.column, warp,
                                                           lane);
      };
      Multiplier<C, kGroups, 0> multiplier(matmul, shared, warp, lane_index(), entry);
      multiplier.start(0, route.column);
      if constexpr (kHasColumnScales<C>) ptx::prefetch_to_l2(column_scales(C{}, lane_index()));
      Accumulators<C> accumulators;
      multiplier.add_to(accumulators, {0, matmul.plan.depth});
      entry = multiplier.position();
      // Or the epilogue's addresses would be worked out before the loop, and spill.
      const int lane = kept(lane_index(), lane_index()) & 31;
      if constexpr (kHasColumnScales<C>) accumulators.template scale_columns<0>(column_scales(C{}, lane));
      return Epilogue<C>(matmul, route, {0, route.tokens, route.column}, warp, lane)
          .finish(accumulators, shared, [] {});
    }
  }
  if constexpr (kHeight < Tallest::kTokens)
    multiply_tile<Tallest, kGroups, kHeight + kExpertBlock>(matmul, memory, route, tokens, warp, entry);
}

template <class C, Groups kGroups>
AWQ_DEVICE void multiply_tiles(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared,
                               int warp) {
  RingPosition entry;
  shared.template fixed<RouteQueue<C>>()->template for_each<true>(
      [&](const typename C::Route& route) AWQ_INLINE {
        multiply_tile<C, kGroups>(matmul, shared, route, from_lane(route.tokens, 0), warp, entry);
      });
}

template <class C>
__global__ __maxnreg__(Registers<C>::kAtLaunch) void elastic_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul, const __grid_constant__ TensorMaps<C> maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const auto shared = SharedMemory<C>::get(matmul.plan);
  auto& queue = *shared.template fixed<RouteQueue<C>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    for (int i = 0; i < matmul.plan.stages; ++i) {
      shared.barriers.filled[i].init(ElasticProducer<C>::kArrivals);
      shared.barriers.drained[i].init(C::kWarps * kReleasingLanes<C>);
    }
    queue.init_barriers();
    ptx::publish_barriers();
  }
  __syncthreads();
  if (warp >= C::kWarps) {
    ptx::shrink_registers<Registers<C>::kProducer>();
    return ElasticProducer<C>(matmul, maps, shared).run(warp - C::kWarps);
  }
  ptx::grow_registers<Registers<C>::kConsumer>();
  ptx::wait_for_previous_kernel();
  // While the first stage is on its way.
  zero_unrouted_rows<C, 16>(matmul, {blockIdx.x, gridDim.x, C::kThreads}, queue.is_routed,
                            [] { ptx::meet_at(1, C::kThreads); });
  // With both kinds of loop for each height inside one loop over tiles, ptxas serializes the wgmmas.
  if constexpr (Weights<C>::kGroupFollowsStep) {
    if (groups_per_stage(matmul.problem) == 1) return multiply_tiles<C, Groups::kOne>(matmul, shared, warp);
  }
  multiply_tiles<C, Groups::kSeveral>(matmul, shared, warp);
#else
  __trap();  // never planned
#endif
}

template <>
struct Launcher<MainLoop::kWgmma, true> {
  template <class C>
  static void launch(const Matmul<typename C::Layout>& matmul, const Device& device, Stream stream) {
    const Problem& p = matmul.problem;
    const TensorMaps<C> maps{{},
                             Weights<C>::make_maps(matmul.weights.stacked(p.experts), groups_per_stage(p))};
    launch_planned<elastic_kernel<C>>(matmul.plan, C::kThreads + kWarpgroupThreads, device, stream, matmul,
                                      maps);
  }
};

}  // namespace awq

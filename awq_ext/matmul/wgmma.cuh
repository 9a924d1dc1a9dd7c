// The wgmma main loop (sm_90a). A producer warpgroup fills the ring, and one or two more decode and multiply.
// Without a K split a block walks over several tiles, and the next tile's copies run under this one's
// epilogue.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/launch.cuh"
#include "matmul/multiplier.cuh"

namespace awq {

inline constexpr int kWarpgroupThreads = 128;

// Registers per thread. Where they are short, the producer's warpgroup gives most of its own away.
template <class C>
struct Registers {
  static constexpr int kConsumers = C::kThreads / kWarpgroupThreads;
  static constexpr int kAtLaunch =
      65536 / kWarpgroupThreads / (kConsumers + 1) / C::kBlocksPerSm / 8 * 8 + 8 * C::kHandsOver;
  static constexpr bool kShort = kAtLaunch < 256;
  static constexpr bool kProducerNeedsMore =
      kProducerInterleaves<C> || (C::Layout::kTraits.packing.crowds_producer && !C::kRouted);
  static constexpr int kProducer = C::kCanStream || C::kPaired || C::kElastic || kProducerNeedsMore ? 40 : 32;
  static constexpr int kConsumer = (kAtLaunch * (kConsumers + 1) - kProducer) / kConsumers / 8 * 8;
};

// In fp8_multiplier.cuh, which only the kernels that need it include.
template <class C, int kFirstOperand>
class Fp8Multiplier;

// A warp that multiplies, from tile to tile.
template <class C, Groups kGroups, int kFirstOperand>
class Consumer {
 public:
  AWQ_DEVICE Consumer(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared, int warp)
      : matmul_(matmul),
        shared_(shared),
        warp_(warp),
        lane_(lane_index()),
        multiplier_(matmul, shared, warp, lane_) {}

  AWQ_DEVICE void run() {
    const Itinerary<C> itinerary(matmul_.plan);
    start(itinerary.first());
    for (bool goes_on = true; goes_on;) {
      Accumulators<C> accumulators;
      multiplier_.add_to(accumulators, segment_.range);
      if constexpr (kHasColumnScales<C>) accumulators.template scale_columns<kFirstOperand>(column_scales());
      const Segment done = segment_;
      if (Segment next = done; (goes_on = itinerary.advance(next))) start(next);
      const Placement tile = place(done.tile);
      // Or the epilogue's addresses would be worked out before this loop, and spill.
      const int lane = kept(lane_, lane_) & 31;
      const Mailbox<C> mailbox(matmul_.buffers, tile.tokens, warp_, lane);
      if constexpr (C::kCanStream) {
        if (itinerary.must_send(done)) {
          mailbox.send(accumulators);
          continue;
        }
      }
      Epilogue<C>(matmul_, shared_.barriers.route, tile, warp_, lane)
          .finish(accumulators, shared_, [&]() AWQ_INLINE {
            if constexpr (C::kCanStream) {
              if (itinerary.must_receive(done))
                mailbox.receive(accumulators, itinerary.count_senders(done, lane));
            }
          });
    }
  }

 private:
  AWQ_DEVICE Placement place(int number) const {
    return place_tile<C>(matmul_.problem, matmul_.plan, shared_.barriers.route, number);
  }

  AWQ_DEVICE void start(const Segment& segment) {
    segment_ = segment;
    multiplier_.start(segment.range.begin, place(segment.tile).column);
    if constexpr (C::kHasFp8X) multiplier_.fetch_token_scales(place(segment.tile));
    if constexpr (kHasColumnScales<C>) ptx::prefetch_to_l2(column_scales());
  }

  AWQ_DEVICE const float* column_scales() const {
    return Weights<C>::column_scales_at(matrix_of<C>(matmul_, shared_.barriers.route),
                                        place(segment_.tile).column, warp_ % C::kWarpsAcross,
                                        kept(lane_, lane_) & 31);
  }

  const Matmul<typename C::Layout>& matmul_;
  SharedMemory<C> shared_;
  Segment segment_;
  int warp_, lane_;
  std::conditional_t<C::kHasFp8X, Fp8Multiplier<C, kFirstOperand>, Multiplier<C, kGroups, kFirstOperand>>
      multiplier_;
};

template <class C, Groups kGroups>
AWQ_DEVICE void consume(const Matmul<typename C::Layout>& matmul, const SharedMemory<C>& shared, int warp) {
  if constexpr (C::kWarps > C::kWarpsAcross) {
    if (warp >= C::kWarpsAcross) return Consumer<C, kGroups, 1>(matmul, shared, warp).run();
  }
  Consumer<C, kGroups, 0>(matmul, shared, warp).run();
}

template <class C>
__global__ __maxnreg__(Registers<C>::kAtLaunch) void wgmma_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul, const __grid_constant__ TensorMaps<C> maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const auto shared = SharedMemory<C>::get(matmul.plan);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    for (int i = 0; i < matmul.plan.stages; ++i) {
      Producer<C>::init_barriers(shared.barriers, i);
      shared.barriers.drained[i].init(C::kWarps * kReleasingLanes<C>);
    }
    Epilogue<C>::init_barrier(shared.barriers);
    if constexpr (C::kFolded) {
      for (int i = 0; i < C::kWarpsAcross; ++i) shared.barriers.landed[i].init(64);  // see unfold
    }
    ptx::publish_barriers();
  }
  if constexpr (C::kRouted) {
    if (!Producer<C>(matmul, shared).enter_route(maps, warp - C::kWarps)) return;
  } else {
    __syncthreads();
  }
  if (warp >= C::kWarps) {
    if constexpr (Registers<C>::kShort) ptx::shrink_registers<Registers<C>::kProducer>();
    Producer<C>(matmul, shared).run(maps, warp - C::kWarps);
  } else {
    if constexpr (Registers<C>::kShort) ptx::grow_registers<Registers<C>::kConsumer>();
    if constexpr (!kGainsFromOneGroup<C>) {
      consume<C, Groups::kSeveral>(matmul, shared, warp);
    } else if constexpr (C::kBlocksPerSm == 1 || C::kTokens == 64 ||
                         (C::kColumns == 256 && C::kTokens < (kIsCrowded<C> ? 16 : 32))) {
      consume<C, Groups::kEither>(matmul, shared, warp);
    } else if (groups_per_stage(matmul.problem) == 1) {
      consume<C, Groups::kOne>(matmul, shared, warp);
    } else {
      consume<C, Groups::kSeveral>(matmul, shared, warp);
    }
  }
#else
  __trap();  // never planned
#endif
}

template <>
struct Launcher<MainLoop::kWgmma> {
  template <class C>
  static void launch(const Matmul<typename C::Layout>& matmul, const Device& device, Stream stream) {
    const Problem& p = matmul.problem;
    TensorMaps<C> maps{};
    if constexpr (C::kRouted) {
      maps.weights = Weights<C>::make_maps(matmul.weights.stacked(p.experts), groups_per_stage(p));
    } else {
      maps.weights = Weights<C>::make_maps(matmul.weights, groups_per_stage(p));
      // Rows of the stage past tile_tokens keep whatever they held. Tokens never mix, and those are not
      // stored.
      const int width = C::kHasFp8X ? int(matmul.buffers.x_stride) : p.k;  // in 16-bit elements
      maps.x = make_tensor_map(
          matmul.buffers.x, {{width, kPanelDepth}, {p.m, matmul.plan.tile_tokens, matmul.buffers.x_stride}},
          true);
    }
    launch_planned<wgmma_kernel<C>>(matmul.plan, C::kThreads + kWarpgroupThreads, device, stream, matmul,
                                    maps);
  }
};

}  // namespace awq

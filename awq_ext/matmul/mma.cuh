// The mma.sync main loop (sm_75 and later). Every warp both copies and multiplies.
#pragma once

#include "core/unroll.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/interleave.cuh"
#include "matmul/launch.cuh"
#include "matmul/route.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace awq {

template <class C>
inline constexpr bool kInterleavesLoads = Weights<C>::kCanInterleave && C::kTokens <= 32;

// Where a token's vector is kept in its panel. ldmatrix reads one vector of eight tokens at a time, and the
// loads for interleaving read four vectors of two.
template <class C>
AWQ_DEVICE int x_place(int token, int vector) {
  return kInterleavesLoads<C> ? vector ^ token % 2 * 4 : swizzle<8>(token, vector);
}

template <class C>
AWQ_DEVICE void copy_activations(Stage<C>& stage, const Problem& p, const Buffers& buffers, Placement tile,
                                 int row) {
  constexpr int kVectors = kStageDepth / 8, kTokensPerPass = C::kThreads / kVectors;
  static_assert(C::kTokens % kTokensPerPass == 0);
  const int vector = threadIdx.x % kVectors, top = threadIdx.x / kVectors, k = row + 8 * vector;
  const auto* from = static_cast<const uint16_t*>(buffers.x) + (tile.token + top) * buffers.x_stride + k;
#pragma unroll
  for (int i = 0; i < C::kTokens; i += kTokensPerPass, from += kTokensPerPass * buffers.x_stride) {
    ptx::copy_async(&stage.x[vector / 8][top + i][x_place<C>(top, vector % 8)], from,
                    top + i < tile.tokens && k < p.k);
  }
}

// The B operands of eight tokens for one chunk.
template <class C>
AWQ_DEVICE void load_activations(uint32_t (&x)[4], const Stage<C>& stage, int chunk, int block, int lane) {
  const auto* tokens = stage.x[chunk / 2] + 8 * block;
  if constexpr (kInterleavesLoads<C>) {
    interleave(x, tokens[lane / 4][x_place<C>(lane / 4, chunk % 2 * 4 + lane % 4)]);
  } else {
    ptx::load_matrices(x, &tokens[lane % 8][x_place<C>(lane, chunk % 2 * 4 + lane / 8)]);
  }
}

// With split scales that change within a stage, the tallest tile has registers for one step's weights only.
template <class C>
inline constexpr bool kTakesSingleSteps = C::kTokens == 128 && Weights<C>::kGroupFollowsStep &&
                                          !std::is_same_v<typename C::Value, typename C::Scale>;

template <class C>
AWQ_DEVICE void mma_step(Accumulators<C>& accumulators, const Stage<C>& stage, Operands weights, int step,
                         int lane) {
  const int vector = x_place<C>(lane, step % 4 * 2 + lane / 8 % 2);
#pragma unroll
  for (int block = 0; block < C::kTokens / 8; block += 2) {
    uint32_t x[4];
    ptx::load_matrices(x, &stage.x[step / 4][8 * (block + lane / 16) + lane % 8][vector]);
#pragma unroll
    for (int next = 0; next < 2; ++next) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::mma<typename C::Value>(&accumulators.operand[half][4 * (block + next)], weights.a[half],
                                    x[2 * next], x[2 * next + 1]);
      }
    }
  }
}

template <class C, int kChunk, class Decoder>
AWQ_DEVICE void mma_chunk(Accumulators<C>& accumulators, const Stage<C>& stage, Decoder& decoder, int lane) {
  constexpr Constant<kStepsPerChunk * kChunk> kFirst;
  constexpr Constant<kStepsPerChunk * kChunk + 1> kSecond;
  decoder.load(kFirst), decoder.load(kSecond);
  if constexpr (kTakesSingleSteps<C>) {
    mma_step(accumulators, stage, decoder.decode(kFirst), kFirst, lane);
    mma_step(accumulators, stage, decoder.decode(kSecond), kSecond, lane);
  } else {
    const Operands weights[kStepsPerChunk] = {decoder.decode(kFirst), decoder.decode(kSecond)};
#pragma unroll
    for (int block = 0; block < C::kTokens / 8; ++block) {
      uint32_t x[4];
      load_activations(x, stage, kChunk, block, lane);
#pragma unroll
      for (int step = 0; step < kStepsPerChunk; ++step) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          ptx::mma<typename C::Value>(&accumulators.operand[half][4 * block], weights[step].a[half],
                                      x[2 * step], x[2 * step + 1]);
        }
      }
    }
  }
}

// Works in runs of chunks over which each thread has one quantization group.
template <class C, bool kOneGroup>
AWQ_DEVICE void mma_stage(Accumulators<C>& accumulators, const Stage<C>& stage, int index, GroupMap groups,
                          const typename Weights<C>::Cursor& cursor) {
  constexpr bool kFollows = Weights<C>::kGroupFollowsStep;
  constexpr int kRun = kOneGroup || !kFollows ? kChunksPerStage : 1;
  constexpr bool kScaleAccumulators =
      kCanScaleAccumulators<C> && (kOneGroup || kFollows) && C::kTokens <= 16 * kRun && C::kTokens <= 32;
  stage.weights.template with_decoder<Mode<C, !kScaleAccumulators, kInterleavesLoads<C>>>(
      cursor, [&](auto decoder) AWQ_INLINE {
        unroll<kChunksPerStage / kRun>([&](auto run) AWQ_INLINE {
          constexpr int kFirst = decltype(run)::value * kRun;
          const int group = groups.within(index, kFirst);
          Accumulators<C> unscaled;
          decoder.enter(group);
          unroll<kRun>([&](auto i) AWQ_INLINE {
            mma_chunk<C, kFirst + decltype(i)::value>(kScaleAccumulators ? unscaled : accumulators, stage,
                                                      decoder, cursor.lane);
          });
          if constexpr (kScaleAccumulators)
            accumulators.add_scaled(unscaled,
                                    decoder.accumulator_scales(group).times(decoder.kAccumulatorFactor));
        });
      });
}

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocksPerSm) void mma_kernel(
    const __grid_constant__ Matmul<typename C::Layout> matmul) {
  if constexpr (!ptx::kHasMma<typename C::Value>) {
    __trap();  // never planned
  } else {
    static_assert(C::kThreads == kCopyThreads);
    const Problem& p = matmul.problem;
    const auto shared = SharedMemory<C>::get(matmul.plan);
    Route& route = shared.barriers.route;
    if constexpr (C::kRouted) {
      if (!Router<C>(matmul).enter(route, threadIdx.x < 32, shared.ring)) return;
    }
    const auto& matrix = matrix_of<C>(matmul, route);
    const Placement tile = place_tile<C>(p, matmul.plan, route, blockIdx.x);
    const StageRange range = StageRange::of_block(matmul.plan);
    const int warp = warp_index(), lane = lane_index();
    const int stages = matmul.plan.stages, group_rows = groups_per_stage(p);
    const GroupMap groups(p);
    typename Weights<C>::Locator locate;
    const auto site = [&](int index) {
      return locate(matrix, {index * kStageDepth, tile.column, groups.first(index), group_rows});
    };
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      Epilogue<C>::init_barrier(shared.barriers);
      ptx::publish_barriers();  // the main loop's __syncthreads comes before any use
    }
    if constexpr (!C::kRouted) {  // a Router has already waited
      for (int index = range.begin; index < min(range.end, range.begin + kPrefetchStages); ++index)
        Weights<C>::prefetch(matrix, site(index));
    }
#endif
    auto cursor = shared.cursor(warp, lane);
    cursor.start(matrix, tile.column, groups.first(range.begin));
    RingPosition copy_entry, entry;
    ptx::wait_for_previous_kernel();

    Accumulators<C> accumulators;
    int refill_at = range.begin;
    // Copies run stages - 1 ahead, so the first laps only copy and the last only multiply.
#pragma unroll 1
    for (int index = range.begin - (stages - 1); index < range.end; ++index) {
      if (index >= range.begin) {
        if (index == refill_at) refill_at = cursor.refill(matrix, groups.first(index), range.end);
        cursor.move_to(groups.first(index));
        ptx::wait_for_copies<kMaxMmaStages - 2>(stages - 2);
        __syncthreads();
      }
      if (const int ahead = index + stages - 1; ahead < range.end) {
        Stage<C>& stage = shared.stage(copy_entry.index);
        stage.weights.copy(matrix, site(ahead));
        if constexpr (C::kRouted) {
          copy_routed_activations<kCopyThreads>(stage, matmul, route, ahead * kStageDepth, threadIdx.x);
        } else {
          copy_activations(stage, p, matmul.buffers, tile, ahead * kStageDepth);
        }
        copy_entry.advance(stages);
      }
      ptx::commit_copies();
      if (index >= range.begin) {
        if ((Weights<C>::kGroupFollowsStep || C::kTokens <= 32) && group_rows == 1) {
          mma_stage<C, true>(accumulators, shared.stage(entry.index), index, groups, cursor);
        } else {
          mma_stage<C, false>(accumulators, shared.stage(entry.index), index, groups, cursor);
        }
        entry.advance(stages);
      }
    }
    ptx::let_next_kernel_start();
    if constexpr (kHasColumnScales<C>)
      accumulators.template scale_columns<0>(
          Weights<C>::column_scales_at(matrix, tile.column, warp, kept(lane, lane) & 31));
    // The lane is hidden, or addresses would be worked out before the loop, and spill.
    Epilogue<C>(matmul, route, tile, warp, kept(lane, lane) & 31).finish(accumulators, shared, [] {});
  }
}

template <>
struct Launcher<MainLoop::kMma> {
  template <class C>
  static void launch(const Matmul<typename C::Layout>& matmul, const Device& device, Stream stream) {
    launch_planned<mma_kernel<C>>(matmul.plan, C::kThreads, device, stream, matmul);
  }
};

}  // namespace awq

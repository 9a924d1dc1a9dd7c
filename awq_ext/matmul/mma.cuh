// The mma.sync main loop (sm_75 and later). Every warp both copies and multiplies.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/launch.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

namespace awq {

template <class C>
AWQ_DEVICE void copy_activations(Stage<C>& stage, const Problem& p, const Buffers& buffers, int first_token, int row) {
  constexpr int kVectors = kStageDepth / 8, kTokensPerPass = C::kThreads / kVectors;
  const int vector = threadIdx.x % kVectors, top = threadIdx.x / kVectors, k = row + 8 * vector;
  const int valid_bytes = 2 * max(0, min(8, p.k - k));
  const auto* from = static_cast<const uint16_t*>(buffers.x) + (first_token + top) * buffers.x_stride + k;
#pragma unroll
  for (int i = 0; i < C::kTokens; i += kTokensPerPass, from += kTokensPerPass * buffers.x_stride) {
    if (C::kTokens < kTokensPerPass && top >= C::kTokens) break;
    ptx::copy_async(&stage.x[vector / 8][top + i][swizzle<8>(top, vector % 8)], from,
                    first_token + top + i < p.m ? valid_bytes : 0);
  }
}

// Multiplies kChunks chunks that share one quantization group.
template <class C, int kChunks>
AWQ_DEVICE void multiply_group(Sums<C>& sums, const Stage<C>& stage, int first_chunk, int group, int warp, int lane) {
  // With few tokens there are fewer sums than weights, so it is cheaper to scale those.
  constexpr bool kScaleSums = C::kTokens <= 8 * kChunks || C::kTokens <= 16;
  const Decoder<C> decoder(stage.weights, group, warp, lane);
  Sums<C> unscaled;
  Sums<C>& target = kScaleSums ? unscaled : sums;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int chunk = first_chunk + i;
    const Fragments weights = decoder.template decode<!kScaleSums>(stage.weights.load_chunk(chunk, warp, lane));
#pragma unroll
    for (int block = 0; block < C::kTokens / 8; ++block) {
      uint32_t x[4];
      ptx::load_matrices(x, &stage.x[chunk / 2][8 * block + lane % 8][swizzle<8>(lane, chunk % 2 * 4 + lane / 8)]);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          ptx::mma<typename C::Value>(&target.operand[half][4 * block], weights.a[step][half], x[2 * step], x[2 * step + 1]);
        }
      }
    }
  }
  if constexpr (kScaleSums) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int i = 0; i < C::kTokens / 4; ++i) {
        sums.at(i / 2, slot, i % 2) += decoder.scale(slot) * unscaled.at(i / 2, slot, i % 2);
      }
    }
  }
}

template <class C>
AWQ_DEVICE void multiply_stage(Sums<C>& sums, const Stage<C>& stage, int groups, GroupCursor& cursor, int warp, int lane) {
  if (groups == 1) return multiply_group<C, kChunksPerStage>(sums, stage, 0, 0, warp, lane);
  int group = 0;
#pragma unroll
  for (int chunk = 0; chunk < kChunksPerStage; ++chunk) {
    multiply_group<C, 1>(sums, stage, chunk, group, warp, lane);
    group += cursor.next_chunk();
  }
}

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocksPerSm) void mma_kernel(const __grid_constant__ Matmul<typename C::Layout> matmul) {
  if constexpr (!ptx::kHasMma<typename C::Value>) {
    __trap();  // never planned
  } else {
    const Problem& p = matmul.problem;
    const auto shared = SharedMemory<C>::get();
    const Origin origin = tile_origin<C>(p, blockIdx.x);
    const StageRange range = StageRange::of_block(p);
    const int warp = warp_index(), lane = lane_index(), stages = matmul.plan.stages, groups = groups_per_stage(p);
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      Epilogue<C>::init_barrier(shared.barriers);
      ptx::publish_barriers();
    }
    Weights<C>::prefetch(matmul.weights, range.begin * kStageDepth,
                         min(matmul.plan.prefetch_stages, range.end - range.begin) * kStageDepth, origin.column);
#endif
    GroupCursor copy_cursor(p, range.begin), cursor = copy_cursor;
    RingSlot copy_slot, slot;
    ptx::wait_for_previous_kernel();
    if (!(matmul.plan.knobs & 1)) ptx::let_next_kernel_start();

    Sums<C> sums;
    // Copies run stages - 1 ahead, so the first laps only copy and the last only multiply.
#pragma unroll 1
    for (int index = range.begin - (stages - 1); index < range.end; ++index) {
      if (index >= range.begin) {
        ptx::wait_for_copies<kMaxStages / 2 - 1>(stages - 2);
        __syncthreads();
      }
      if (const int ahead = index + stages - 1; ahead < range.end) {
        Stage<C>& stage = shared.stages[copy_slot.index];
        stage.weights.copy(matmul.weights, ahead * kStageDepth, origin.column, copy_cursor.group(), groups);
        copy_activations(stage, p, matmul.buffers, origin.token, ahead * kStageDepth);
        copy_cursor.next_stage();
        copy_slot.advance(stages);
      }
      ptx::commit_copies();
      if (index >= range.begin) {
        multiply_stage(sums, shared.stages[slot.index], groups, cursor, warp, lane);
        slot.advance(stages);
      }
    }
    if (matmul.plan.knobs & 1) ptx::let_next_kernel_start();
    Epilogue<C>(matmul, origin, warp, lane).finish(sums, shared);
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

// A block's warps sweep its positions in turns, each with a softmax of its own. The block merges its warps,
// and a second kernel merges the splits.
#include <algorithm>

#include "attention/simt_sweep.cuh"
#include "core/launch.cuh"
#include "ptx/dependent_launch.cuh"

#if AWQ_HIP
#define AWQ_SWEEP_BOUNDS(Sweep) __launch_bounds__(32 * kMostWarps)
#else
#include "attention/mma_sweep.cuh"
#define AWQ_SWEEP_BOUNDS(Sweep) __maxnreg__(Sweep::kRegisters)
#endif

namespace awq {
namespace {

constexpr int kCarveoutBytes = 92 * 1024;  // enough for two blocks; the loads in flight need the rest of L1
// In the second kernel, a warp takes 16 elements of a head, and its lanes every eighth split.
constexpr int kElementsPerWarp = 16, kSplitLanes = 8;
constexpr int kMostMergeThreads = 32 * kMaxHeadSize / kElementsPerWarp;

AWQ_DEVICE float* record_of(const Attention& a, float* workspace, int64_t row, int splits, int split) {
  return workspace + (row * splits + split) * record_floats(a.head_size);
}

template <class Sweep>
AWQ_DEVICE void merge_warps(const Records<Sweep::kSize>* of_warps, const Attention& a,
                            const BlockHeads& heads, float* workspace) {
  constexpr int kSize = Sweep::kSize;
  for (int i = 4 * threadIdx.x; i < heads.count * kSize; i += 4 * blockDim.x) {
    const int head = i / kSize, element = i % kSize;
    if (element >= a.head_size) continue;
    Partial total, parts[kMostWarps];
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp) {
      if (32 * warp < blockDim.x) parts[warp] = Partial::read(of_warps[warp][head], kSize, element);
    }
    total.merge(parts);
    const int64_t row = int64_t{heads.sample} * a.heads + heads.first + head;
    if (workspace) {
      total.write(record_of(a, workspace, row, gridDim.y, blockIdx.y), a.head_size, element);
    } else {
      total.finish(static_cast<typename Sweep::Value*>(a.out) + row * a.head_size + element);
    }
  }
}

// A mask has kernels of its own, because its branches cost a short context a tenth of its time.
template <class Sweep, bool kIsMasked>
__global__ AWQ_SWEEP_BOUNDS(Sweep) void attention_kernel(const __grid_constant__ Attention a,
                                                         float* workspace, bool is_one_wave) {
  if constexpr (!Sweep::kCanRun) {
#if !AWQ_HIP
    __trap();  // never planned
#endif
  } else {
    __shared__ typename Sweep::Token token;
    static_assert(sizeof(token) <= kMostTokenBytes);
    extern __shared__ __align__(16) float memory[];
    auto* records = reinterpret_cast<Records<Sweep::kSize>*>(memory);
    const BlockHeads heads(a);
    const int warp = warp_index();

    if (warp == blockDim.x / 32 - 1 && is_one_wave)
      Sweep::prefetch(a, heads, Context::of_block<true>(a, heads.sample));
    if (a.lengths || kIsMasked) ptx::wait_for_previous_kernel();
    Context context = Context::of_block(a, heads.sample);
    if constexpr (kIsMasked)
      context.narrow_to(a.mask + int64_t{heads.sample} * a.capacity, reinterpret_cast<MaskSpan*>(memory));
    Sweep sweep(a, heads, context, token, warp);
    TokenLoader<typename Sweep::Token> loader(a, heads, context);
    ptx::wait_for_previous_kernel();
    loader.load();
    sweep.start();
    loader.store(token);
    __syncthreads();
    if (is_one_wave) ptx::let_next_kernel_start();
    token.append(a, heads, context);

    sweep.run();
    ptx::let_next_kernel_start();
    sweep.publish(records[warp]);
    __syncthreads();
    merge_warps<Sweep>(records, a, heads, workspace);
  }
}

template <class T>
__global__ __launch_bounds__(kMostMergeThreads) void merge_splits_kernel(const __grid_constant__ Attention a,
                                                                         float* workspace, int splits) {
  constexpr int kElementLanes = 32 / kSplitLanes, kAtOnce = 4;
  ptx::let_next_kernel_start();
  const int element = warp_index() * kElementsPerWarp + lane_index() % kElementLanes * 4;
  const int first = lane_index() / kElementLanes;
  const bool exists = element < a.head_size;
  ptx::wait_for_previous_kernel();
  Partial total;
  for (int split = first; exists && split < splits;) {
    Partial parts[kAtOnce];
#pragma unroll
    for (Partial& part : parts) {
      if (split < splits)
        part = Partial::read(record_of(a, workspace, blockIdx.x, splits, split), a.head_size, element);
      split += kSplitLanes;
    }
    total.merge(parts);
  }
  total.merge_over_lanes<kElementLanes>();
  if (exists && first == 0)
    total.finish(static_cast<T*>(a.out) + int64_t{blockIdx.x} * a.head_size + element);
}

template <class Sweep>
void launch_sweep(const Attention& a, const AttentionPlan& plan, float* workspace, const Device& device,
                  Stream stream) {
  LaunchShape shape{dim3(a.blocks_per_split(), plan.splits), 32 * plan.warps, plan.record_bytes()};
  shape.uses_pdl = device.has_dependent_launch;
  shape.carveout = std::min(100, 100 * kCarveoutBytes / device.shared_bytes_per_sm);
  if (a.mask) {
    launch<attention_kernel<Sweep, true>>(shape, device, stream, a, workspace, plan.is_one_wave);
  } else {
    launch<attention_kernel<Sweep, false>>(shape, device, stream, a, workspace, plan.is_one_wave);
  }
  if (!workspace) return;
  shape.grid = dim3(a.batch * a.heads);
  shape.threads = 32 * ceil_div(a.head_size, kElementsPerWarp);
  shape.shared_bytes = 0;
  launch<merge_splits_kernel<typename Sweep::Value>>(shape, device, stream, a, workspace, plan.splits);
}

template <class T, class Stored>
auto launcher_for(const AttentionPlan& plan) {
#if !AWQ_HIP
  if constexpr (!std::is_same_v<T, float>) {
    if (plan.uses_tensor_cores) {
      return plan.padded_head_size == 64    ? launch_sweep<MmaSweep<T, Stored, 64>>
             : plan.padded_head_size == 128 ? launch_sweep<MmaSweep<T, Stored, 128>>
                                            : launch_sweep<MmaSweep<T, Stored, kMaxHeadSize>>;
    }
  }
#endif
  return launch_sweep<SimtSweep<T, Stored>>;
}

}  // namespace

void launch_attention(const Attention& a, const AttentionPlan& plan, float* workspace, const Device& device,
                      Stream stream) {
  with_float_type(a.dtype, [&](auto value) {
    using T = decltype(value);
    const auto launcher =
        a.cache_dtype == DType::kE5m2 ? launcher_for<T, E5m2>(plan) : launcher_for<T, T>(plan);
    launcher(a, plan, workspace, device, stream);
  });
}

}  // namespace awq

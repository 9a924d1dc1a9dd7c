// A block's warps sweep its positions in turns, each with a softmax of its own. The block merges its warps,
// and a second kernel merges the splits.
#include "attention/block.cuh"

namespace awq {
namespace {

// In the second kernel, a warp takes 16 elements of a head, and its lanes every eighth split.
constexpr int kElementsPerWarp = 16, kSplitLanes = 8;
constexpr int kMostMergeThreads = 32 * kMaxHeadSize / kElementsPerWarp;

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
      Sweep::prefetch(a, heads, Context::of_block<true>(a, heads));
    if (a.lengths || kIsMasked) ptx::wait_for_previous_kernel();
    Context context = Context::of_block(a, heads);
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
    merge_warps<Sweep>(records, sweep.busy_warps(), a, heads,
                       Delivery<typename Sweep::Value>{a, heads, workspace});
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

}  // namespace

void launch_merge_splits(const Attention& a, const AttentionPlan& plan, float* workspace,
                         const Device& device, Stream stream) {
  LaunchShape shape = shape_of(a, plan, device);
  shape.grid = dim3(a.rows());
  shape.threads = 32 * ceil_div(a.head_size, kElementsPerWarp);
  shape.shared_bytes = 0;
  with_float_type(a.dtype, [&](auto value) {
    launch<merge_splits_kernel<decltype(value)>>(shape, device, stream, a, workspace, plan.splits);
  });
}

void launch_attention(const Attention& a, const AttentionPlan& plan, float* workspace, const Device& device,
                      Stream stream) {
  const LaunchShape shape = shape_of(a, plan, device);
  with_float_type(a.dtype, [&](auto value) {
    with_sweep<decltype(value)>(a, plan, [&](auto* sweep) {
      using Sweep = std::remove_pointer_t<decltype(sweep)>;
      if (a.mask) {
        launch<attention_kernel<Sweep, true>>(shape, device, stream, a, workspace, plan.is_one_wave);
      } else {
        launch<attention_kernel<Sweep, false>>(shape, device, stream, a, workspace, plan.is_one_wave);
      }
    });
  });
  if (workspace) launch_merge_splits(a, plan, workspace, device, stream);
}

}  // namespace awq

// What the attention kernels share around their sweeps: the choice of one, and the merging of its warps.
#pragma once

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

AWQ_DEVICE float* record_of(const Attention& a, float* workspace, int64_t row, int splits, int split) {
  return workspace + (row * splits + split) * record_floats(a.head_size);
}

// Writes a block's result: to the workspace if there is one, and otherwise to the output.
template <class T>
struct Delivery {
  const Attention& a;
  const BlockHeads& heads;
  float* workspace;

  AWQ_DEVICE void operator()(int head, int element, const Partial& total) const {
    const int64_t row = heads.row(a, head);
    if (workspace) {
      total.write(record_of(a, workspace, row, gridDim.y, blockIdx.y), a.head_size, element);
    } else {
      total.finish(static_cast<T*>(a.out) + row * a.head_size + element);
    }
  }
};

template <class Sweep, class Deliver>
AWQ_DEVICE void merge_warps(const Records<Sweep::kSize>* of_warps, int warps, const Attention& a,
                            const BlockHeads& heads, Deliver deliver) {
  constexpr int kSize = Sweep::kSize, kAtOnce = 4;
  for (int i = 4 * threadIdx.x; i < heads.count * kSize; i += 4 * blockDim.x) {
    const int head = i / kSize, element = i % kSize;
    if (element >= a.head_size) continue;
    Partial total;
    if (a.sinks && blockIdx.y == 0)
      total.softmax = {fmaxf(kLog2E * a.sinks[heads.first + head], -FLT_MAX), 1};
#pragma unroll 1
    for (int first = 0; first < warps; first += kAtOnce) {
      Partial parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < warps) parts[i] = Partial::read(of_warps[first + i][head], kSize, element);
      }
      total.merge(parts);
    }
    deliver(head, element, total);
  }
}

inline LaunchShape shape_of(const Attention& a, const AttentionPlan& plan, const Device& device) {
  LaunchShape shape{dim3(a.blocks_per_split(), plan.splits), 32 * plan.warps, plan.record_bytes()};
  shape.uses_pdl = device.has_dependent_launch;
  shape.carveout = attention_carveout(device);
  return shape;
}

// Calls `use` with a null pointer to the plan's kind of sweep.
template <class T, class Stored, class Context, class Use>
void with_sweep_of(const AttentionPlan& plan, Use use) {
#if !AWQ_HIP
  if constexpr (!std::is_same_v<T, float>) {
    if (plan.uses_tensor_cores) {
      if (plan.padded_head_size == 64) return use(static_cast<MmaSweep<T, Stored, 64, Context>*>(nullptr));
      if (plan.padded_head_size == 128) return use(static_cast<MmaSweep<T, Stored, 128, Context>*>(nullptr));
      return use(static_cast<MmaSweep<T, Stored, kMaxHeadSize, Context>*>(nullptr));
    }
  }
#endif
  return use(static_cast<SimtSweep<T, Stored, Context>*>(nullptr));
}

template <class T, class Use>
void with_sweep(const Attention& a, const AttentionPlan& plan, Use use) {
  a.cache_dtype == DType::kE5m2 ? with_sweep_of<T, E5m2, Context>(plan, use)
                                : with_sweep_of<T, T, Context>(plan, use);
}

}  // namespace awq

// Merges a context's splits within a cluster, which saves a kernel. Head h goes to rank h % splits.
#pragma once

#include "attention/context.cuh"
#include "attention/softmax.cuh"
#if !AWQ_HIP
#include "ptx/cluster.cuh"
#endif

namespace awq {

template <int kSize>
class ClusterMerge {
 public:
  // The splits divide kHeadsPerBlock, so `inbox` has a record for each split of each head of this rank.
  AWQ_DEVICE ClusterMerge(const Attention& a, const BlockHeads& heads, Records<kSize>& inbox)
      : a_(a), heads_(heads), inbox_(inbox) {}

  // By every thread of the cluster.
  AWQ_DEVICE void open() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      arrived().init(1);
      arrived().arrive_expecting(own_heads() * gridDim.y * record_floats(a_.head_size) * 4);
      ptx::publish_barriers();
    }
    __syncwarp();
    ptx::cluster_rendezvous();
#endif
  }

  AWQ_DEVICE void send(int head, int element, const Partial& partial) {
#if __CUDA_ARCH__ >= 900
    const int rank = head & (gridDim.y - 1);
    float* record = inbox_[head - rank + blockIdx.y];
    ptx::send(rank, reinterpret_cast<float4*>(record + element), bit_cast<float4>(partial.sums), arrived());
    if (element == 0) {
      const float4 state = {partial.softmax.peak, partial.softmax.total, 0, 0};
      ptx::send(rank, reinterpret_cast<float4*>(record + kSize), state, arrived());
    }
#endif
  }

  template <class Deliver>
  AWQ_DEVICE void receive(Deliver deliver) {
#if __CUDA_ARCH__ >= 900
    for (int i = 4 * threadIdx.x; i < own_heads() * kSize; i += 4 * blockDim.x) {
      const int first = i / kSize * gridDim.y, element = i % kSize;
      if (element >= a_.head_size) continue;
      arrived().wait(0);
      Partial total, parts[kMaxClusterSize];
#pragma unroll
      for (int split = 0; split < kMaxClusterSize; ++split) {
        if (split < gridDim.y) parts[split] = Partial::read(inbox_[first + split], kSize, element);
      }
      total.merge(parts);
      deliver(first + blockIdx.y, element, total);
    }
#endif
  }

 private:
#if __CUDA_ARCH__ >= 900
  static AWQ_DEVICE ptx::Barrier& arrived() {
    __shared__ ptx::Barrier barrier;
    return barrier;
  }
#endif

  AWQ_DEVICE int own_heads() const { return (heads_.count + gridDim.y - 1 - blockIdx.y) / gridDim.y; }

  const Attention& a_;
  const BlockHeads& heads_;
  Records<kSize>& inbox_;
};

}  // namespace awq

// From the tensor cores' sums to y. The unit is a *patch*: eight tokens by one warp's 32 columns, which is
// an octet for each lane.
#pragma once

#include "matmul/output.cuh"
#include "matmul/stage.cuh"
#include "ptx/cluster.cuh"

namespace awq {

template <class C>
class Epilogue {
 public:
  AWQ_DEVICE Epilogue(const Matmul<typename C::Layout>& matmul, const Route& route, Placement tile, int warp,
                      int lane)
      : matmul_(matmul), route_(route), tile_(tile), warp_(warp), lane_(lane) {}

  static AWQ_DEVICE void init_barrier(Barriers& barriers) { barriers.inbox.init(C::kThreads); }

  AWQ_DEVICE void finish(Sums<C>& sums, const SharedMemory<C>& shared) const {
#if __CUDA_ARCH__ >= 900
    if (matmul_.plan.cluster) return sum_over_cluster(sums, shared);
#endif
#pragma unroll
    for (int block = 0; block < C::kTokens / 8; ++block) store(block, warp_, gather(sums, block));
  }

 private:
  AWQ_DEVICE Octet gather(Sums<C>& sums, int block) const {
    float patch[kSlots][2];
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) patch[i / 2][i % 2] = sums.at(block, i / 2, i % 2);
    return Weights<C>::gather(patch, lane_);
  }

  AWQ_DEVICE int token(int block) const { return 8 * block + Weights<C>::octet_token(lane_); }

  AWQ_DEVICE void store(int block, int warp, const Octet& octet) const {
    const int column = warp * kWarpColumns + Weights<C>::octet_column(lane_);
    store_in_tile<C>(matmul_, route_, tile_, token(block), column, octet);
  }

  // Patches are dealt round the cluster. Every block sends each patch to its owner, who adds them in rank
  // order. Nobody reads remote memory, so a block may exit as soon as its own patches are done.
  AWQ_DEVICE void sum_over_cluster(Sums<C>& sums, const SharedMemory<C>& shared) const {
    const int splits = gridDim.y, rank = blockIdx.y, patches = ceil_div(tile_.tokens, 8) * C::kWarps;
    const unsigned reciprocal = ceil_div(1u << 16, gridDim.y);  // exact for every patch number
    auto* inbox = reinterpret_cast<float4(*)[2][32]>(shared.ring);
    ptx::Barrier& arrived = shared.barriers.inbox;

    int expected_tokens = 0;
#pragma unroll 1
    for (int patch = warp_ * splits + rank; patch < patches; patch += C::kWarps * splits) {
      expected_tokens += min(8, tile_.tokens - patch / C::kWarps * 8);
    }

    ptx::cluster_rendezvous();  // the inbox reuses the stages, so everyone must be done with them
#pragma unroll
    for (int block = 0; block < C::kTokens / 8; ++block) {
      const auto [v] = gather(sums, block);
      if (token(block) >= tile_.tokens) continue;
      const int patch = block * C::kWarps + warp_;
      const int first = (patch * reciprocal >> 16) * splits, owner = patch - first;
      auto& place = inbox[first + rank];
      const float4 low{v[0], v[1], v[2], v[3]}, high{v[4], v[5], v[6], v[7]};
      if (owner == rank) {
        place[0][lane_] = low, place[1][lane_] = high;
      } else {
        ptx::send(owner, &place[0][lane_], low, arrived);
        ptx::send(owner, &place[1][lane_], high, arrived);
      }
    }
    // Each lane publishes its own stores, and expects one column's worth of what its warp will add up.
    arrived.arrive_expecting(expected_tokens * sizeof(float) * (splits - 1));
    arrived.wait(0);

#pragma unroll 1
    for (int patch = warp_ * splits + rank; patch < patches; patch += C::kWarps * splits) {
      if (token(patch / C::kWarps) >= tile_.tokens) continue;
      Octet total{};
#pragma unroll 4
      for (int sender = 0; sender < splits; ++sender) {
        const auto& sent = inbox[patch - rank + sender];
        const float4 low = sent[0][lane_], high = sent[1][lane_];
        total += {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
      }
      store(patch / C::kWarps, patch % C::kWarps, total);
    }
  }

  const Matmul<typename C::Layout>& matmul_;
  const Route& route_;
  Placement tile_;
  int warp_, lane_;
};

}  // namespace awq

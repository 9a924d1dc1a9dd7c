// From the tensor cores' accumulators to y. The unit is a *patch*: eight tokens by 32 columns, which leaves
// as an octet from each lane.
#pragma once

#include "matmul/output.cuh"
#include "matmul/stage.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"

namespace awq {

template <class C>
class Epilogue {
 public:
  AWQ_DEVICE Epilogue(const Matmul<typename C::Layout>& matmul, const Route& route, Placement tile, int warp,
                      int lane)
      : matmul_(matmul), route_(route), tile_(tile), warp_(warp), lane_(lane) {}

  static AWQ_DEVICE void init_barrier(Barriers& barriers) { barriers.inbox.init(C::kThreads); }

  AWQ_DEVICE void finish(const Accumulators<C>& accumulators, const SharedMemory<C>& shared) const {
#if __CUDA_ARCH__ >= 900
    if (C::kPaired || matmul_.plan.cluster) return sum_over_cluster(accumulators, shared);
#endif
    if constexpr (!C::kPaired) {
      has_workspace() ? store_all<true>(accumulators) : store_all<false>(accumulators);
    }
  }

 private:
  static constexpr int kBlocks = C::kTokens / 8, kAcross = C::kWarpsAcross;

  AWQ_DEVICE bool has_workspace() const { return C::kHasWorkspacePath && matmul_.buffers.workspace; }

  template <bool kToWorkspace>
  AWQ_DEVICE void store_all(const Accumulators<C>& accumulators) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      store(kToWorkspace, blockIdx.y, block, warp_, accumulators.of_block(0, block),
            accumulators.of_block(1, block));
  }

  // Exact for every patch number.
  struct Divisor {
    unsigned value, reciprocal;

    AWQ_DEVICE explicit Divisor(int value) : value(value) {
      reciprocal = unsigned(__fdividef(65536, value)) + 1;
    }
    AWQ_DEVICE int quotient(int patch) const { return patch * reciprocal >> 16; }
    AWQ_DEVICE int remainder(int patch) const { return patch - quotient(patch) * value; }
  };

  // From each fragment's two tokens to token lane / 4. Neighbouring lanes then fill whole sectors of y, which
  // doubles the rate of the stores.
  template <class Pack>
  AWQ_DEVICE uint4 transposed(float4 low, float4 high, Pack pack) const {
    return Weights<C>::to_octet({ptx::transpose(pack(low.x, low.y)), ptx::transpose(pack(low.z, low.w)),
                                 ptx::transpose(pack(high.x, high.y)), ptx::transpose(pack(high.z, high.w))},
                                lane_);
  }

  // The transposition moves 16 bits at a time.
  AWQ_DEVICE Octet transposed_exactly(float4 low, float4 high) const {
    const auto halves = [&](uint32_t bytes) {
      return transposed(low, high, [=](float a, float b) {
        return __byte_perm(__float_as_uint(a), __float_as_uint(b), bytes);
      });
    };
    const uint4 lower = halves(0x5410), upper = halves(0x7632);
    const auto join = [](uint32_t a, uint32_t b, uint32_t bytes) {
      return __uint_as_float(__byte_perm(a, b, bytes));
    };
    return {{join(lower.x, upper.x, 0x5410), join(lower.x, upper.x, 0x7632), join(lower.y, upper.y, 0x5410),
             join(lower.y, upper.y, 0x7632), join(lower.z, upper.z, 0x5410), join(lower.z, upper.z, 0x7632),
             join(lower.w, upper.w, 0x5410), join(lower.w, upper.w, 0x7632)}};
  }

  // By a whole warp. `low` and `high` are the patch's two operands.
  AWQ_DEVICE void store(bool to_workspace, int partial, int block, int across, float4 low,
                        float4 high) const {
    using T = typename C::Value;
    const Problem& p = matmul_.problem;
    if constexpr (C::kRouted) {
      const int token = 8 * block + lane_ % 4 * 2;
      const float even = token_weight<C>(matmul_, route_, token),
                  odd = token_weight<C>(matmul_, route_, token + 1);
      low = {low.x * even, low.y * odd, low.z * even, low.w * odd};
      high = {high.x * even, high.y * odd, high.z * even, high.w * odd};
    }
    const int row = y_row<C>(route_, tile_, 8 * block + lane_ / 4);
    const int column = tile_.column + across * kWarpColumns + Weights<C>::octet_column(lane_);
    const bool is_inside = row >= 0 && column < p.n;
    if (to_workspace) {
      const Octet octet = transposed_exactly(low, high);
      if (is_inside) store_in_partial(p, matmul_.buffers.workspace, partial, row, column, octet);
    } else {
      const uint4 octet = transposed(low, high, Pair<T>::round);
      if (is_inside) store_in_y(p, matmul_.buffers.y, row, column, octet);
    }
  }

  // Patches are dealt round the cluster. Every block sends each patch to its owner, who adds them in rank
  // order. Nobody reads remote memory, so a block may exit as soon as its own patches are done.
  AWQ_DEVICE void sum_over_cluster(const Accumulators<C>& accumulators, const SharedMemory<C>& shared) const {
    const auto [rank, splits, partial] = ptx::cluster_place();
    const int sent_tokens = round_up(tile_.tokens, 2);
    const int blocks = kBlocks == 1 ? 1 : ceil_div(tile_.tokens, 8), patches = blocks * kAcross;
    const Divisor by_splits(splits), by_blocks(blocks);
    const int first_operand = C::kPaired ? warp_ / kAcross : 0, across = warp_ - first_operand * kAcross;
    auto* inbox = reinterpret_cast<float4(*)[2][32]>(shared.ring);
    ptx::Barrier& arrived = shared.barriers.inbox;

    int expected_tokens = 0;
#pragma unroll 1
    for (int patch = warp_ * splits + rank; patch < patches; patch += C::kWarps * splits)
      expected_tokens += min(8, sent_tokens - 8 * by_blocks.remainder(patch));

    int owner = by_splits.remainder(across * blocks);
    float4* place = &inbox[across * blocks - owner + rank][first_operand][lane_];
    const int tokens_left = sent_tokens - lane_ % 4 * 2;
    ptx::cluster_rendezvous();  // the inbox reuses the stages, so everyone must be done with them
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (8 * block >= tokens_left) break;
#pragma unroll
      for (int i = 0; i < C::kOperands; ++i) {
        if (owner == rank) {
          place[32 * i] = accumulators.of_block(i, block);
        } else {
          ptx::send(owner, place + 32 * i, accumulators.of_block(i, block), arrived);
        }
      }
      if (++owner == splits) owner = 0, place += splits * 2 * 32;
    }
    // Each lane publishes its own stores, and expects one column's worth of what its warp will add up.
    arrived.arrive_expecting(expected_tokens * sizeof(float) * (splits - 1));
    arrived.wait(0);

#pragma unroll 1
    for (int patch = warp_ * splits + rank; patch < patches; patch += C::kWarps * splits) {
      const auto* sent = inbox + patch - rank;
      float4 low = sent[0][0][lane_], high = sent[0][1][lane_];
#pragma unroll
      for (int sender = 1; sender < kMaxClusterSize; ++sender) {
        if (sender >= splits) break;
        add(low, sent[sender][0][lane_]), add(high, sent[sender][1][lane_]);
      }
      store(C::kLoop == MainLoop::kWgmma && has_workspace(), partial, by_blocks.remainder(patch),
            by_blocks.quotient(patch), low, high);
    }
  }

  static AWQ_DEVICE void add(float4& sum, float4 v) {
    sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w;
  }

  const Matmul<typename C::Layout>& matmul_;
  const Route& route_;
  Placement tile_;
  int warp_, lane_;
};

}  // namespace awq

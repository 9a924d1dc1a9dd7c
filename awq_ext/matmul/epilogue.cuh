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
  AWQ_DEVICE Epilogue(const Matmul<typename C::Layout>& matmul, const typename C::Route& route,
                      Placement tile, int warp, int lane)
      : matmul_(matmul), route_(route), tile_(tile), warp_(warp), lane_(lane) {}

  static AWQ_DEVICE void init_barrier(Barriers& barriers) { barriers.inbox.init(C::kThreads); }

  // `complete` adds what other blocks have of the tile, if they are no cluster.
  template <class Complete>
  AWQ_DEVICE void finish(Accumulators<C>& accumulators, const SharedMemory<C>& shared,
                         Complete complete) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (!C::kElastic) {
      if (C::kPaired || matmul_.plan.cluster) return sum_over_cluster(accumulators, shared);
    }
#endif
    if constexpr (!C::kPaired) {
      constexpr bool kLoadsWhileWaiting = C::kTokens <= 64;  // taller tiles lack the registers
      if constexpr (!kLoadsWhileWaiting) complete();
      const uint4 bias = bias_of(warp_);
      const Residuals residuals = residuals_from(0);
      if constexpr (kLoadsWhileWaiting) complete();
      has_workspace() || is_fused() ? store_all_exactly(accumulators, bias, residuals)
                                    : store_all(accumulators);
    }
  }

 private:
  static constexpr int kBlocks = C::kTokens / 8, kAcross = C::kFolded ? C::kWarps : C::kWarpsAcross;
  // Two at a time would spill in the 16-token tile that has column scales.
  static constexpr int kLapBlocks =
      C::kElastic || (kBlocks == 2 && !kHasColumnScales<C>) ||
              (kBlocks > 4 && kBlocks <= 16 && !C::Layout::kTraits.packing.crowds_mma &&
               C::kLoop == MainLoop::kWgmma)
          ? 2
          : 1;

  // That a warp has at most. The lower half of a folded tile counts as lying beside the upper.
  AWQ_DEVICE int tokens() const { return C::kFolded ? min(tile_.tokens, C::kTokens) : tile_.tokens; }

  AWQ_DEVICE bool has_workspace() const {
    return C::kHasWorkspacePath && matmul_.buffers.workspace && !matmul_.plan.streamed_tiles;
  }
  AWQ_DEVICE bool is_fused() const {
    const Fusion& fusion = matmul_.buffers.fusion;
    return !has_workspace() && (C::kRouted ? fusion.gate != Gate::kNone : !fusion.is_empty());
  }
  AWQ_DEVICE bool has_addends() const { return !C::kRouted && is_fused(); }

  // Of this lane's octet of a patch.
  struct Site {
    int row, column;
    bool is_inside;
  };

  AWQ_DEVICE Site site_of(int block, int across) const {
    if constexpr (C::kFolded) block += across / C::kWarpsAcross * kBlocks, across %= C::kWarpsAcross;
    const int row = y_row<C>(route_, tile_, 8 * block + lane_ / 4);
    const int column = tile_.column + across * kWarpColumns + Weights<C>::octet_column(lane_);
    return {row, column, row >= 0 && column < matmul_.problem.n};
  }

  struct Addends {
    uint4 bias, residual;
  };

  struct Residuals {
    uint4 of_block[kLapBlocks];
  };

  AWQ_DEVICE uint4 bias_of(int across) const {
    const Site site = site_of(0, across);
    return has_addends() && site.is_inside ? load_bias(matmul_.buffers.fusion, site.column) : uint4{};
  }

  AWQ_DEVICE uint4 residual_of(int block, int across) const {
    const auto [row, column, is_inside] = site_of(block, across);
    return has_addends() && is_inside ? load_residual(matmul_.problem, matmul_.buffers.fusion, row, column)
                                      : uint4{};
  }

  AWQ_DEVICE Residuals residuals_from(int first) const {
    Residuals residuals;
#pragma unroll
    for (int i = 0; i < kLapBlocks; ++i) residuals.of_block[i] = residual_of(first + i, warp_);
    return residuals;
  }

  AWQ_DEVICE void store_all(const Accumulators<C>& accumulators) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      store(block, warp_, accumulators.of_block(0, block), accumulators.of_block(1, block));
  }

  // A few patches at a time, since unrolling all would double the kernel. The compiler would not move a
  // residual's load above a store to y, so each lap asks for those of the next.
  AWQ_DEVICE void store_all_exactly(Accumulators<C>& accumulators, uint4 bias, Residuals residuals) const {
#pragma unroll 1
    for (int first = 0; 8 * first < tokens(); first += kLapBlocks) {
      const Residuals next = kLapBlocks < kBlocks ? residuals_from(first + kLapBlocks) : Residuals{};
#pragma unroll
      for (int i = 0; i < kLapBlocks; ++i)
        store_exactly(blockIdx.y, first + i, warp_, accumulators.of_block(0, i), accumulators.of_block(1, i),
                      {bias, residuals.of_block[i]});
      if constexpr (kLapBlocks == kBlocks) break;
      accumulators.template shift_down<kLapBlocks>();
      residuals = next;
    }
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

  AWQ_DEVICE void weigh(int block, float4& low, float4& high) const {
    if constexpr (C::kRouted) {
      const int token = 8 * block + lane_ % 4 * 2;
      const float even = token_weight<C>(matmul_, route_, token),
                  odd = token_weight<C>(matmul_, route_, token + 1);
      low = {low.x * even, low.y * odd, low.z * even, low.w * odd};
      high = {high.x * even, high.y * odd, high.z * even, high.w * odd};
    }
  }

  // These two are called by a whole warp. `low` and `high` are the patch's two operands.
  AWQ_DEVICE void store(int block, int across, float4 low, float4 high) const {
    weigh(block, low, high);
    const Site site = site_of(block, across);
    const uint4 octet = transposed(low, high, Pair<typename C::Value>::round);
    if (site.is_inside) store_in_y(matmul_.problem, matmul_.buffers.y, site.row, site.column, octet);
  }

  // To the workspace, or else through the fusion.
  AWQ_DEVICE void store_exactly(int partial, int block, int across, float4 low, float4 high,
                                Addends addends) const {
    if (has_workspace()) weigh(block, low, high);  // a gate has no weights
    const auto [row, column, is_inside] = site_of(block, across);
    const Octet octet = transposed_exactly(low, high);
    if (!is_inside) return;
    if (has_workspace()) {
      store_in_partial(matmul_.problem, matmul_.buffers.workspace, partial, row, column, octet);
    } else {
      store_fused<typename C::Value>(matmul_.problem, matmul_.buffers, row, column, octet, addends.bias,
                                     addends.residual);
    }
  }

  // Patches are dealt round the cluster. Every block sends each patch to its owner, who adds them in rank
  // order. Nobody reads remote memory, so a block may exit as soon as its own patches are done.
  AWQ_DEVICE void sum_over_cluster(const Accumulators<C>& accumulators, const SharedMemory<C>& shared) const {
    const auto [rank, splits, partial] = ptx::cluster_place();
    const int sent_tokens = round_up(tokens(), 2);
    const int blocks = kBlocks == 1 ? 1 : ceil_div(tokens(), 8), patches = blocks * kAcross;
    const Divisor by_splits(splits), by_blocks(blocks);
    const int first_operand = C::kPaired ? warp_ / kAcross : 0, across = warp_ - first_operand * kAcross;
    auto* inbox = reinterpret_cast<float4(*)[2][32]>(shared.ring);
    ptx::Barrier& arrived = shared.barriers.inbox;

    int expected_tokens = 0;
#pragma unroll 1
    for (int patch = warp_ * splits + rank; patch < patches; patch += C::kWarps * splits)
      expected_tokens += min(8, sent_tokens - 8 * by_blocks.remainder(patch));

    const auto addends_of = [&](int patch) {
      if (!has_addends() || patch >= patches) return Addends{};
      return Addends{bias_of(by_blocks.quotient(patch)),
                     residual_of(by_blocks.remainder(patch), by_blocks.quotient(patch))};
    };
    Addends addends = addends_of(warp_ * splits + rank);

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
      const Addends next = addends_of(patch + C::kWarps * splits);
      const auto* sent = inbox + patch - rank;
      float4 low = sent[0][0][lane_], high = sent[0][1][lane_];
#pragma unroll
      for (int sender = 1; sender < kMaxClusterSize; ++sender) {
        if (sender >= splits) break;
        add(low, sent[sender][0][lane_]), add(high, sent[sender][1][lane_]);
      }
      const int block = by_blocks.remainder(patch), patch_across = by_blocks.quotient(patch);
      has_workspace() || is_fused() ? store_exactly(partial, block, patch_across, low, high, addends)
                                    : store(block, patch_across, low, high);
      addends = next;
    }
  }

  static AWQ_DEVICE void add(float4& sum, float4 v) {
    sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w;
  }

  const Matmul<typename C::Layout>& matmul_;
  const typename C::Route& route_;
  Placement tile_;
  int warp_, lane_;
};

}  // namespace awq

// Some blocks of a grouped GEMM, the *sweepers*, share out the slots and zero those that no tile will write.
// Clearing y beforehand would cost a launch.
#pragma once

#include "matmul/output.cuh"

namespace awq {

struct Sweeper {
  unsigned index, count, threads;  // a block's first so many threads
};

// `is_routed` has a bit for kMostSlotsPerSweep, in shared memory. A thread has kAtOnce loads in flight.
template <class C, int kAtOnce, class Synchronize>
AWQ_DEVICE void zero_unrouted_rows(const Matmul<typename C::Layout>& matmul, Sweeper sweeper,
                                   unsigned* is_routed, Synchronize synchronize) {
  const Problem& p = matmul.problem;
  const Routing& routing = matmul.weights.routing;
  const int each = min(ceil_div<int>(p.m, sweeper.count), kMostSlotsPerSweep), threads = sweeper.threads;
  const int count = min(*routing.count, routing.length);
#pragma unroll 1
  for (unsigned begin = each * sweeper.index; begin < p.m; begin += each * sweeper.count) {
    const int slots = min(each, p.m - int(begin));
    for (int word = threadIdx.x; 32 * word < slots; word += threads) is_routed[word] = 0;
    synchronize();
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kAtOnce * threads) {
      unsigned places[kAtOnce], experts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int position = first + min(i * threads, count - 1 - first);
        places[i] = routing.slots[position] - begin, experts[i] = routing.experts[position / kExpertBlock];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (experts[i] < p.experts && places[i] < slots && (i == 0 || i * threads < count - first))
          atomicOr(is_routed + places[i] / 32, 1u << places[i] % 32);
      }
    }
    synchronize();
    for (int i = threadIdx.x / 32; i < slots; i += threads / 32) {
      if (is_routed[i / 32] >> i % 32 & 1) continue;
      for (int column = 8 * lane_index(); column < p.n; column += 8 * 32) {
        C::kHasWorkspacePath
            ? store_octet<typename C::Value>(p, matmul.buffers, begin + i, column, {})
            : store_fused<typename C::Value>(p, matmul.buffers, begin + i, column, {}, {}, {});
      }
    }
    synchronize();
  }
}

}  // namespace awq

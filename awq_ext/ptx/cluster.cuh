// Thread-block clusters (sm_90 and later).
#pragma once

#include "ptx/mbarrier.cuh"

namespace awq::ptx {

// Waits for every thread of the cluster that has not exited. It publishes no writes, which would cost a
// device-wide fence.
AWQ_DEVICE void cluster_rendezvous() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Along y, which is the only way that clusters extend here.
struct ClusterPlace {
  int rank, size, index;
};

AWQ_DEVICE ClusterPlace cluster_place() {
  ClusterPlace place;
  asm("mov.u32 %0, %%cluster_ctaid.y; mov.u32 %1, %%cluster_nctaid.y; mov.u32 %2, %%clusterid.y;"
      : "=r"(place.rank), "=r"(place.size), "=r"(place.index));
  return place;
}

AWQ_DEVICE uint32_t address_in_block(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Writes to block `rank`'s copy of `to`, and counts the 16 bytes on its copy of `done`.
AWQ_DEVICE void send(int rank, float4* to, float4 value, Barrier& done) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
          address_in_block(to, rank)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(address_in_block(&done, rank))
      : "memory");
}

}  // namespace awq::ptx

// Tile copies by the tensor memory accelerator (sm_90 and later).
#pragma once

#include <cuda.h>

#include "ptx/mbarrier.cuh"

namespace awq::ptx {

// Whatever lies outside the tensor arrives as zeros, and counts towards the barrier's bytes.
AWQ_DEVICE void copy_tile(void* to, const CUtensorMap& map, int column, int row, Barrier& done,
                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)), "l"(policy)
      : "memory");
}

AWQ_DEVICE void copy_tile(void* to, const CUtensorMap& map, int column, int row, int layer, Barrier& done,
                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(layer), "r"(shared_address(&done)), "l"(policy)
      : "memory");
}

// The pointers and `bytes` are multiples of 16.
AWQ_DEVICE void copy_bytes(void* to, const void* from, int bytes, Barrier& done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy)
      : "memory");
}

// Makes this thread's writes to shared memory visible to the tensor memory accelerator and to wgmma.
AWQ_DEVICE void publish_to_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// L2 drops data that is read once before anything else.
AWQ_DEVICE uint64_t cache_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

AWQ_DEVICE void prefetch_tile(const CUtensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column),
               "r"(row));
}

AWQ_DEVICE void prefetch_tile(const CUtensorMap& map, int column, int row, int layer) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(column),
               "r"(row), "r"(layer));
}

AWQ_DEVICE void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// True in one lane. The compiler knows that it is only one, and issues tile copies without a loop over lanes.
AWQ_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

}  // namespace awq::ptx

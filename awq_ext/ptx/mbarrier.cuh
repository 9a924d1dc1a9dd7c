// Shared-memory barriers that count threads and bytes (sm_90 and later).
#pragma once

#include "ptx/address.cuh"

namespace awq::ptx {

struct Barrier {
  uint64_t state;

  AWQ_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  AWQ_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  AWQ_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Once this thread's earlier copy_async calls have landed.
  AWQ_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  AWQ_DEVICE bool has_passed(int parity) {
    uint32_t passed;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return passed;
  }

  AWQ_DEVICE void wait(int parity) {
    asm volatile(
        "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "AGAIN;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// A block's hardware barriers, for some of its warps. __syncthreads takes number 0.
AWQ_DEVICE void meet_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Makes initialized barriers visible to the copy engine and to the rest of the cluster.
AWQ_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace awq::ptx

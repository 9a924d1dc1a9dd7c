// Flags in global memory, by which one block tells another that its writes are done.
#pragma once

#include "core/common.h"

namespace awq::ptx {

AWQ_DEVICE void set_flag(uint64_t* flag, uint64_t stamp) {
#if AWQ_HIP
  __atomic_store_n(flag, stamp, __ATOMIC_RELEASE);
#else
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(stamp) : "memory");
#endif
}

AWQ_DEVICE bool is_flag_set(const uint64_t* flag, uint64_t stamp) {
#if AWQ_HIP
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE) == stamp;
#else
  uint64_t seen;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
  return seen == stamp;
#endif
}

AWQ_DEVICE void wait_for_flag(const uint64_t* flag, uint64_t stamp) {
  while (!is_flag_set(flag, stamp)) continue;
}

// Waits until it is set, and clears it.
AWQ_DEVICE void take_flag(uint64_t* flag, uint64_t stamp) {
  wait_for_flag(flag, stamp);
#if AWQ_HIP
  __atomic_store_n(flag, 0, __ATOMIC_RELAXED);
#else
  asm volatile("st.relaxed.gpu.global.u64 [%0], 0;" ::"l"(flag) : "memory");
#endif
}

}  // namespace awq::ptx

// Flags in global memory, by which one block tells another that its writes are done.
#pragma once

#include "core/common.h"

namespace awq::ptx {

AWQ_DEVICE void set_flag(uint64_t* flag, uint64_t stamp) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(stamp) : "memory");
}

AWQ_DEVICE void wait_for_flag(const uint64_t* flag, uint64_t stamp) {
  uint64_t seen;
  do {
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
  } while (seen != stamp);
}

// Waits until it is set, and clears it.
AWQ_DEVICE void take_flag(uint64_t* flag, uint64_t stamp) {
  wait_for_flag(flag, stamp);
  asm volatile("st.relaxed.gpu.global.u64 [%0], 0;" ::"l"(flag) : "memory");
}

}  // namespace awq::ptx

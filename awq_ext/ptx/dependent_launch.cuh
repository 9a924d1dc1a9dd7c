// Programmatic dependent launch (sm_90 and later): a kernel starts while the one before it still runs.
#pragma once

#include "core/common.h"

namespace awq::ptx {

// Until this returns, a kernel may prefetch global memory but not write it, and what it reads there may
// be stale.
AWQ_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

AWQ_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace awq::ptx

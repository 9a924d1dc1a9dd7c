// Per-thread copies from global to shared memory, which before sm_80 and under HIP are ordinary loads and
// stores; and accesses that steer the caches.
#pragma once

#include "ptx/address.cuh"

namespace awq::ptx {

// Unless `valid`, these read nothing and write zeros.
AWQ_DEVICE void copy_async(uint4* to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
#else
  *to = valid ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

AWQ_DEVICE void copy_word_async(uint32_t* to, const uint32_t* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 4 : 0)
               : "memory");
#else
  *to = valid ? *from : 0;
#endif
}

#if !AWQ_HIP
// A vector from so many rows below `from`, in three instructions (sm_80 and later). A negative row copies
// nothing.
AWQ_DEVICE void copy_row_async(uint32_t to, const void* from, int row, uint32_t row_bytes,
                               bool writes_zeros) {
  asm volatile(
      "{.reg .pred p, z; .reg .u64 a; .reg .u32 low, high; setp.ge.s32 p, %2, 0; setp.ne.u32 z, %4, 0;"
      "mov.b64 {low, high}, %1; mad.lo.cc.u32 low, %2, %3, low; madc.hi.u32 high, %2, %3, high; mov.b64 a, "
      "{low, high};"
      "@p cp.async.cg.shared.global.L2::128B [%0], [a], 16, z;}" ::"r"(to),
      "l"(from), "r"(row), "r"(row_bytes), "r"(int{writes_zeros})
      : "memory");
}
#endif

AWQ_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `pending` committed groups are in flight. The instruction takes only a constant.
template <int kMost>
AWQ_DEVICE void wait_for_copies(int pending) {
#if __CUDA_ARCH__ >= 800
  if (kMost == 0 || pending >= kMost) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
  } else if constexpr (kMost > 0) {
    wait_for_copies<kMost - 1>(pending);
  }
#endif
}

AWQ_DEVICE void wait_for_all_copies() {
  commit_copies();
  wait_for_copies<0>(0);
}

AWQ_DEVICE void prefetch_to_l2(const void* pointer) {
#if !AWQ_HIP
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
#endif
}

AWQ_DEVICE void prefetch_to_l1(const void* pointer) {
#if !AWQ_HIP
  asm volatile("prefetch.global.L1 [%0];" ::"l"(pointer));
#endif
}

// Both are multiples of 16. It does nothing before sm_90.
AWQ_DEVICE void prefetch_to_l2(const void* pointer, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(pointer), "r"(bytes));
#endif
}

// For a value that another kernel may still change.
template <class T>
AWQ_DEVICE T load_past_l1(const T* from) {
#if AWQ_HIP
  return *from;  // kernels never overlap there
#else
  return __ldcg(from);
#endif
}

#if !AWQ_HIP
// Leaves L1 to the loads in flight.
AWQ_DEVICE void load_once(uint32_t (&r)[4], const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "l"(from)
               : "memory");
}

AWQ_DEVICE void load_once(uint32_t (&r)[2], const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0,%1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "l"(from)
               : "memory");
}
#endif

}  // namespace awq::ptx

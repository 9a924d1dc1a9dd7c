// Enough of CUDA to run a block's decoders on the host. Each thread is a fiber, which yields where lanes
// meet.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#define AWQ_DEVICE inline
#define __constant__

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
inline struct {
  unsigned x;
} threadIdx;

namespace host_cuda {

inline constexpr int kThreads = 128;
inline ucontext_t scheduler, fibers[kThreads];

struct Barrier {
  int arrived = 0, generation = 0;

  void wait(int count) {
    const int mine = generation;
    if (++arrived == count) arrived = 0, ++generation;
    while (generation == mine) swapcontext(&fibers[threadIdx.x], &scheduler);
  }
};
inline Barrier block_barrier, warp_barriers[kThreads / 32];

inline void run_block(const std::function<void()>& kernel) {
  static const std::function<void()>* running;
  static bool is_done[kThreads];
  static std::vector<char> stacks(kThreads << 17);
  running = &kernel;
  for (int thread = 0; thread < kThreads; ++thread) {
    getcontext(&fibers[thread]);
    fibers[thread].uc_stack = {stacks.data() + (thread << 17), 0, 1 << 17};
    fibers[thread].uc_link = &scheduler;
    makecontext(&fibers[thread], [] { (*running)(), is_done[threadIdx.x] = true; }, 0);
    is_done[thread] = false;
  }
  while (std::count(is_done, is_done + kThreads, false)) {
    for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) {
      if (!is_done[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
    }
  }
}

}  // namespace host_cuda

inline void __syncwarp() { host_cuda::warp_barriers[threadIdx.x / 32].wait(32); }
inline void __syncthreads() { host_cuda::block_barrier.wait(host_cuda::kThreads); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  static T offered[host_cuda::kThreads];
  offered[threadIdx.x] = value;
  __syncwarp();
  value = offered[threadIdx.x / 32 * 32 + lane % 32];
  __syncwarp();
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ flipped);
}
unsigned __ballot_sync(unsigned, bool);
unsigned __match_any_sync(unsigned, int);

template <class A, class B>
auto min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
inline int max(int a, int b) { return std::max(a, b); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

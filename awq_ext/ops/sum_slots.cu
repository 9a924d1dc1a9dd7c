// A thread takes one column of a token: a step has too few to gain from vectors.
#include "core/elements.cuh"
#include "core/launch.cuh"
#include "ops/routing.h"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ __launch_bounds__(kThreads) void sum_slots_kernel(const SlotSum s) {
  ptx::let_next_kernel_start();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, token = index / s.width;
  const T* slots = static_cast<const T*>(s.slots) + index + token * (s.top - 1) * s.width;
  ptx::wait_for_previous_kernel();
  if (token >= s.tokens) return;
  const float residual = s.residual ? to_float(static_cast<const T*>(s.residual)[index]) : 0;
  float sum = 0, total = 0;
#pragma unroll 8
  for (int slot = 0; slot < s.top; ++slot) {
    const float share = s.shares[token * s.top + slot];
    sum += share * to_float(slots[int64_t{slot} * s.width]), total += share;
  }
  static_cast<T*>(s.out)[index] = from_float<T>(residual + (s.normalizes ? __fdividef(sum, total) : sum));
}

}  // namespace

void launch_sum_slots(const SlotSum& s, DType dtype, const Device& device, Stream stream) {
  LaunchShape shape{dim3(ceil_div<int64_t>(int64_t{s.tokens} * s.width, kThreads)), kThreads};
  shape.uses_pdl = device.has_dependent_launch;
  if (dtype == DType::kFloat16) return launch<sum_slots_kernel<Half>>(shape, device, stream, s);
  launch<sum_slots_kernel<BFloat16>>(shape, device, stream, s);
}

}  // namespace awq

// A warp takes a row of the weights, with many loads in flight. x comes from L1.
#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/warp.cuh"
#include "ops/dense_gemv.h"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kWarps = 4, kAtOnce = 8;

template <class T, int kWidth>
__global__ __launch_bounds__(32 * kWarps) void dense_gemv_kernel(const DenseGemv g, int first_wave) {
  using Run = Vector<T, kWidth>;
  constexpr int kStep = 32 * kWidth;
  const int row = blockIdx.x * kWarps + warp_index();
  const T *x = static_cast<const T*>(g.x), *weight = static_cast<const T*>(g.weight) + int64_t{row} * g.k;
  if (kWidth > 1 && blockIdx.x < first_wave && row < g.n && g.k > 0 && lane_index() == 0)
    ptx::prefetch_to_l2(weight, min(g.k, 8192) * sizeof(T));
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (row >= g.n) return;
  float sum = 0;
#pragma unroll 1
  for (int first = lane_index() * kWidth; first < g.k; first += kAtOnce * kStep) {
    Run weights[kAtOnce] = {}, inputs[kAtOnce] = {};
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (const int at = first + j * kStep; at < g.k)
        weights[j] = Run::load(weight + at), inputs[j] = Run::load(x + at);
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum += weights[j][i] * inputs[j][i];
    }
  }
  sum = sum_over_lanes(sum);
  if (lane_index() != 0) return;
  if (g.is_wide) {
    static_cast<float*>(g.y)[row] = sum;
  } else {
    static_cast<T*>(g.y)[row] = from_float<T>(sum);
  }
}

template <class T>
void launch_with(const DenseGemv& g, const Device& device, Stream stream) {
  LaunchShape shape{dim3(ceil_div(g.n, kWarps)), 32 * kWarps};
  shape.uses_pdl = device.has_dependent_launch;
  shape.carveout = 10;  // L1 holds the loads in flight
  if (g.k % kVectorWidth<T> == 0)
    return launch<dense_gemv_kernel<T, kVectorWidth<T>>>(shape, device, stream, g, device.sms);
  launch<dense_gemv_kernel<T, 1>>(shape, device, stream, g, device.sms);
}

}  // namespace

void launch_dense_gemv(const DenseGemv& g, DType dtype, const Device& device, Stream stream) {
  (dtype == DType::kFloat16 ? launch_with<Half> : launch_with<BFloat16>)(g, device, stream);
}

}  // namespace awq

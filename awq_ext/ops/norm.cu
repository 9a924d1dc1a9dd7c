// A row stays in registers between its sum and its scaling, as far as it fits. Narrow rows share a block.
#include <algorithm>

#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/warp.cuh"
#include "ops/elementwise.h"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"

namespace awq {
namespace {

constexpr int kHeld = 2;  // vectors in a thread
constexpr int kFewestThreads = 256, kMostThreads = 1024;
constexpr int kMostPrefetchedRows = 256;  // more would not all start before the previous kernel ends
constexpr int kMostSummingThreads = 512;  // which need more registers

template <class T>
AWQ_DEVICE float saturated(float value) {
  constexpr float kLimit = 64512;
  return kIsHalf<T> && fabsf(value) > kLimit ? copysignf(kLimit, value) : value;  // keeps NaN
}

// A row's threads are a power of two below 32, or else whole warps.
AWQ_DEVICE float sum_over_row(float value, unsigned threads) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    if (bit < threads) value += from_partner(value, bit);
  }
  if (threads <= 32) return value;
  __shared__ float of_warps[kMostThreads / 32];
  const int warps = threads / 32;
  const float* of_row = of_warps + threadIdx.x / threads * warps;
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_over_lanes(lane_index() < warps ? of_row[lane_index()] : 0);
}

// A thread's share of its row.
template <class T, int kWidth>
class RowShare {
 public:
  using Run = Vector<T, kWidth>;

  AWQ_DEVICE RowShare(const Norm& n, unsigned threads)
      : n_(n), threads_(threads), row_(blockIdx.x * (blockDim.x / threads) + threadIdx.x / threads) {}

  AWQ_DEVICE int column(int i) const { return kWidth * (threadIdx.x % threads_ + i * threads_); }
  AWQ_DEVICE bool has(int i) const { return row_ < n_.rows && column(i) < n_.width; }

  AWQ_DEVICE T* at(const Rows& rows, int i) const {
    return static_cast<T*>(rows.data) + row_ * rows.stride + column(i);
  }
  AWQ_DEVICE Run load(const Rows& rows, int i) const { return Run::load(at(rows, i)); }
  AWQ_DEVICE Run weights(int i) const { return Run::load(weight() + column(i)); }

  // The weight is cold, and with one token nothing else would hide that.
  AWQ_DEVICE void prefetch_weights() const {
    for (int i = 0; row_ == 0 && has(i); ++i) ptx::prefetch_to_l2(weight() + column(i));
  }

  template <class Values>
  AWQ_DEVICE void add_squares(const Values& values) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) squares_ += values[j] * values[j];
  }

  // By the whole block.
  AWQ_DEVICE float factor() const { return rsqrtf(sum_over_row(squares_, threads_) / n_.width + n_.eps); }

  template <class Values>
  AWQ_DEVICE void write(int i, const Values& values, float factor, const Run& weights) const {
    Run::rounding([&](int j) {
      return saturated<T>(values[j] * factor * (n_.adds_one ? 1 + weights[j] : weights[j]));
    }).store(at(n_.out, i));
  }

 private:
  AWQ_DEVICE const T* weight() const { return static_cast<const T*>(n_.weight); }

  const Norm& n_;
  unsigned threads_;
  int64_t row_;
  float squares_ = 0;
};

// The residual has kernels of its own, because its registers would cost the others blocks on an SM.
template <class T, int kWidth, bool kAdds>
__global__ __launch_bounds__(kMostThreads) void rms_norm_kernel(const Norm n, unsigned threads) {
  using Run = Vector<T, kWidth>;
  ptx::let_next_kernel_start();
  RowShare<T, kWidth> share(n, threads);
  share.prefetch_weights();
  ptx::wait_for_previous_kernel();

  const auto add_to_residual = [&](int i, const Run& run, const Run& before) {
    const Run sum = Run::rounding([&](int j) { return run[j] + before[j]; });
    sum.store(share.at(n.residual, i));
    return sum;
  };
  // A residual's registers go to the weights once it has been added.
  Run held[kHeld] = {}, others[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (share.has(i))
      held[i] = share.load(n.x, i), others[i] = kAdds ? share.load(n.residual, i) : share.weights(i);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (kAdds && share.has(i)) held[i] = add_to_residual(i, held[i], others[i]), others[i] = share.weights(i);
  }
#pragma unroll
  for (const Run& run : held) share.add_squares(run);
#pragma unroll 1
  for (int i = kHeld; share.has(i); ++i) {
    const Run run = share.load(n.x, i);
    share.add_squares(kAdds ? add_to_residual(i, run, share.load(n.residual, i)) : run);
  }

  const float factor = share.factor();
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (share.has(i)) share.write(i, held[i], factor, others[i]);
  }
#pragma unroll 1
  for (int i = kHeld; share.has(i); ++i)
    share.write(i, share.load(kAdds ? n.residual : n.x, i), factor, share.weights(i));
}

template <class T, int kWidth>
struct Terms {
  Vector<T, kWidth> first, second, third;

  AWQ_DEVICE Vector<float, kWidth> sum() const {
    return Vector<float, kWidth>::rounding([&](int j) { return first[j] + second[j] + third[j]; });
  }
};

template <class T, int kWidth>
__global__ __launch_bounds__(kMostSummingThreads) void norm_of_sum_kernel(const NormOfSum sum,
                                                                          unsigned threads) {
  using Run = Vector<T, kWidth>;
  ptx::let_next_kernel_start();
  const Norm& n = sum.norm;
  RowShare<T, kWidth> share(n, threads);
  share.prefetch_weights();
  // The weights of a block's matmuls have pushed the older terms out of L2.
  for (int i = 0; n.rows <= kMostPrefetchedRows && share.has(i); ++i)
    ptx::prefetch_to_l2(share.at(n.x, i)), ptx::prefetch_to_l2(share.at(sum.addends[0], i));
  ptx::wait_for_previous_kernel();

  const auto load = [&](int i) {
    return Terms<T, kWidth>{share.load(n.x, i), share.load(sum.addends[0], i),
                            sum.addends[1].data ? share.load(sum.addends[1], i) : Run{}};
  };
  Terms<T, kWidth> terms[kHeld] = {};
  Vector<float, kWidth> held[kHeld];
  Run weights[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (share.has(i)) terms[i] = load(i), weights[i] = share.weights(i);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) share.add_squares(held[i] = terms[i].sum());
#pragma unroll 1
  for (int i = kHeld; share.has(i); ++i) share.add_squares(load(i).sum());

  const float factor = share.factor();
  const auto write = [&](int i, const Vector<float, kWidth>& values, const Run& own_weights) {
    share.write(i, values, factor, own_weights);
    if (n.residual.data) Run::rounding([&](int j) { return values[j]; }).store(share.at(n.residual, i));
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (share.has(i)) write(i, held[i], weights[i]);
  }
#pragma unroll 1
  for (int i = kHeld; share.has(i); ++i) write(i, load(i).sum(), share.weights(i));
}

int threads_of_row(int vectors, int most) {
  const int wanted = ceil_div(vectors, kHeld);
  if (wanted > 32) return std::min(round_up(wanted, 32), most);
  int threads = 1;
  while (threads < wanted) threads *= 2;
  return threads;
}

template <auto kKernel, class Operands>
void launch_rows(const Operands& operands, const Norm& n, int threads, const Device& device, Stream stream) {
  const int rows = ceil_div(kFewestThreads, threads);
  LaunchShape shape{dim3(ceil_div(n.rows, rows)), threads * rows};
  shape.uses_pdl = device.has_dependent_launch;
  launch<kKernel>(shape, device, stream, operands, unsigned(threads));
}

// Calls `use` with a value of the type, and the elements in a run as a constant.
template <class Use>
void with_runs(const Norm& n, DType dtype, Use use) {
  with_float_type(dtype, [&](auto value) {
    constexpr int kWidest = kVectorWidth<decltype(value)>;
    n.width % kWidest == 0 ? use(value, std::integral_constant<int, kWidest>{})
                           : use(value, std::integral_constant<int, 1>{});
  });
}

}  // namespace

void launch_rms_norm(const Norm& n, DType dtype, const Device& device, Stream stream) {
  with_runs(n, dtype, [&](auto value, auto width) {
    using T = decltype(value);
    constexpr int kWidth = decltype(width)::value;
    const int threads = threads_of_row(n.width / kWidth, kMostThreads);
    if (n.residual.data) {
      launch_rows<rms_norm_kernel<T, kWidth, true>>(n, n, threads, device, stream);
    } else {
      launch_rows<rms_norm_kernel<T, kWidth, false>>(n, n, threads, device, stream);
    }
  });
}

void launch_rms_norm(const NormOfSum& sum, DType dtype, const Device& device, Stream stream) {
  with_runs(sum.norm, dtype, [&](auto value, auto width) {
    constexpr int kWidth = decltype(width)::value;
    const int threads = threads_of_row(sum.norm.width / kWidth, kMostSummingThreads);
    launch_rows<norm_of_sum_kernel<decltype(value), kWidth>>(sum, sum.norm, threads, device, stream);
  });
}

}  // namespace awq

#include "ops/elementwise.h"
#include "ops/items.cuh"

namespace awq {
namespace {

template <class T, int kWidth>
__global__ __launch_bounds__(kItemsPerBlock) void silu_and_mul_kernel(const Activation a) {
  using Run = Vector<T, kWidth>;
  Item item;
  const int column = kWidth * item.take(a.width / kWidth);
  const int64_t row = item.outermost();
  ptx::wait_for_previous_kernel();
  // No sooner, or the next GEMM's blocks would crowd onto the few SMs that the last one leaves idle.
  ptx::let_next_kernel_start();
  if (row >= a.rows) return;
  const T* x = static_cast<const T*>(a.x.data) + row * a.x.stride + column;
  const Run gates = Run::load(x), factors = Run::load(x + a.width);
  Run::rounding([&](int i) {
    return __fdividef(gates[i], 1 + __expf(-gates[i])) * factors[i];
  }).store(static_cast<T*>(a.out.data) + row * a.out.stride + column);
}

template <class T, int kWidth>
void launch_with(const Activation& a, const Device& device, Stream stream) {
  launch_items<silu_and_mul_kernel<T, kWidth>>(int64_t{a.rows} * (a.width / kWidth), device, stream, a);
}

}  // namespace

void launch_silu_and_mul(const Activation& a, DType dtype, const Device& device, Stream stream) {
  with_float_type(dtype, [&](auto value) {
    using T = decltype(value);
    const bool fits =
        fits_vectors<T>(a.x.data, a.x.stride, a.width) && fits_vectors<T>(a.out.data, a.out.stride);
    (fits ? launch_with<T, kVectorWidth<T>> : launch_with<T, 1>)(a, device, stream);
  });
}

}  // namespace awq

// A thread takes one column of a token, or a vector of them where there are enough to fill the GPU.
#include "ops/items.cuh"
#include "ops/routing.h"

namespace awq {
namespace {

template <class T, int kWidth>
__global__ __launch_bounds__(kItemsPerBlock) void sum_slots_kernel(const SlotSum s) {
  using Columns = Vector<T, kWidth>;
  ptx::let_next_kernel_start();
  Item item;
  const int column = item.take(s.width / kWidth) * kWidth;
  const int64_t token = item.outermost(), index = token * s.width + column;
  const T* slots = static_cast<const T*>(s.slots) + token * s.top * s.width + column;
  ptx::wait_for_previous_kernel();
  if (token >= s.tokens) return;
  const Columns residual = s.residual ? Columns::load(static_cast<const T*>(s.residual) + index) : Columns{};
  float sums[kWidth] = {}, total = 0;
#pragma unroll 8
  for (int slot = 0; slot < s.top; ++slot) {
    const float share = s.shares[token * s.top + slot];
    const Columns values = Columns::load(slots + int64_t{slot} * s.width);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] = fmaf(share, values[i], sums[i]);
    total += share;
  }
  const float factor = s.normalizes ? __fdividef(1, total) : 1;
  Columns::rounding([&](int i) {
    return fmaf(sums[i], factor, residual[i]);
  }).store(static_cast<T*>(s.out) + index);
}

template <class T>
void launch_for(const SlotSum& s, const Device& device, Stream stream) {
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t outputs = int64_t{s.tokens} * s.width;
  const bool fits = fits_vectors<T>(s.slots, s.width) && is_aligned(s.residual) && is_aligned(s.out);
  if (fits && outputs > 4 * kItemsPerBlock * device.sms)
    return launch_items<sum_slots_kernel<T, kWidth>>(outputs / kWidth, device, stream, s);
  launch_items<sum_slots_kernel<T, 1>>(outputs, device, stream, s);
}

}  // namespace

void launch_sum_slots(const SlotSum& s, DType dtype, const Device& device, Stream stream) {
  (dtype == DType::kFloat16 ? launch_for<Half> : launch_for<BFloat16>)(s, device, stream);
}

}  // namespace awq

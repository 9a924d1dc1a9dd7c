#include "attention/copy_kv.h"

#include <algorithm>

#include "ops/items.cuh"

namespace awq {
namespace {

template <class From, class To, int kWidth>
__global__ __launch_bounds__(kItemsPerBlock) void copy_kv_kernel(const KvCopy c) {
  ptx::let_next_kernel_start();
  Item item;
  const int element = kWidth * item.take(c.head_size / kWidth);
  const int position = item.take(c.length), head = item.take(c.heads);
  const int64_t sample = item.outermost();
  const auto offset_in = [&](const CacheView& view) {
    return sample * view.sample_stride + head * view.head_stride + position * view.position_stride + element;
  };
  ptx::wait_for_previous_kernel();
  if (sample >= c.batch) return;

  Vector<From, kWidth> runs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    runs[i] = runs[i].load(static_cast<const From*>(c.from[i].data) + offset_in(c.from[i]));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    To* to = static_cast<To*>(c.to[i].data) + offset_in(c.to[i]);
    if constexpr (std::is_same_v<From, To>) {
      runs[i].store(to);
    } else {
      Vector<To, kWidth>::rounding([&](int j) { return runs[i][j]; }).store(to);
    }
  }
}

template <class From, class To, int kWidth>
void launch_with(const KvCopy& c, const Device& device, Stream stream) {
  const int64_t items = int64_t{c.batch} * c.heads * c.length * (c.head_size / kWidth);
  launch_items<copy_kv_kernel<From, To, kWidth>>(items, device, stream, c);
}

template <class T, int kWidth>
bool both_fit(const CacheView (&views)[2], int head_size) {
  return std::all_of(views, views + 2, [&](const CacheView& view) {
    return fits_vectors<T, kWidth>(view.data, view.sample_stride, view.head_stride, view.position_stride,
                                   head_size);
  });
}

template <class From, class To>
void launch_between(const KvCopy& c, const Device& device, Stream stream) {
  constexpr int kWidth = std::min(kVectorWidth<From>, kVectorWidth<To>);
  const bool fits = both_fit<From, kWidth>(c.from, c.head_size) && both_fit<To, kWidth>(c.to, c.head_size);
  (fits ? launch_with<From, To, kWidth> : launch_with<From, To, 1>)(c, device, stream);
}

}  // namespace

void launch_copy_kv(const KvCopy& c, DType from, DType to, const Device& device, Stream stream) {
  with_float_type(from == DType::kE5m2 ? to : from, [&](auto value) {
    using T = decltype(value);
    (from == to           ? launch_between<T, T>
     : to == DType::kE5m2 ? launch_between<T, E5m2>
                          : launch_between<E5m2, T>)(c, device, stream);
  });
}

}  // namespace awq

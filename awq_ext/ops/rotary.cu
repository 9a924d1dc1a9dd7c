#include <cmath>

#include "ops/elementwise.h"
#include "ops/items.cuh"
#include "ptx/async_copy.cuh"

namespace awq {
namespace {

template <class T, int kWidth>
__global__ __launch_bounds__(kItemsPerBlock) void rotary_kernel(const Rotary r) {
  using Run = Vector<T, kWidth>;
  ptx::let_next_kernel_start();
  Item item;
  const int pair = kWidth * item.take(r.pairs / kWidth), head = item.take(r.query.heads + r.key.heads);
  const int64_t token = item.outermost();
  const auto start_of = [&](const TokenHeads& heads, int index) {
    return static_cast<T*>(heads.data) + token * heads.token_stride + index * heads.head_stride;
  };
  const auto elements_in = [&](const TokenHeads& query, const TokenHeads& key) {
    return pair + (head < query.heads ? start_of(query, head) : start_of(key, head - query.heads));
  };
  const T *elements = elements_in(r.query, r.key), *table = static_cast<const T*>(r.table.data) + pair;
  T* out = elements_in(r.query_out, r.key_out);
  // The table is cold. The position is a guess, which the previous kernel may still change.
  if (head == 0 && token < r.tokens) {
    if (const uint64_t guess = ptx::load_past_l1(r.positions + token); guess < r.table_rows)
      ptx::prefetch_to_l2(table + guess * r.table.stride),
          ptx::prefetch_to_l2(table + guess * r.table.stride + r.pairs);
  }
  ptx::wait_for_previous_kernel();
  if (token >= r.tokens) return;

  const uint64_t position = r.positions[token];
  const Run a = Run::load(elements), b = Run::load(elements + r.pairs);
  // Raising for a position outside the table would need a sync.
  Run first = Run::rounding([](int) { return NAN; }), second = first;
  if (position < r.table_rows) {
    const T* angles = table + position * r.table.stride;
    const Run cos = Run::load(angles), sin = Run::load(angles + r.pairs);
    first = Run::rounding([&](int i) { return a[i] * cos[i] - b[i] * sin[i]; });
    second = Run::rounding([&](int i) { return b[i] * cos[i] + a[i] * sin[i]; });
  }
  first.store(out);
  second.store(out + r.pairs);
}

template <class T, int kWidth>
void launch_with(const Rotary& r, const Device& device, Stream stream) {
  const int64_t heads = int64_t{r.tokens} * (r.query.heads + r.key.heads);
  launch_items<rotary_kernel<T, kWidth>>(heads * (r.pairs / kWidth), device, stream, r);
}

}  // namespace

void launch_rotary(const Rotary& r, DType dtype, const Device& device, Stream stream) {
  with_float_type(dtype, [&](auto value) {
    using T = decltype(value);
    bool fits = fits_vectors<T>(r.table.data, r.table.stride, r.pairs);
    for (const TokenHeads& each : {r.query, r.key, r.query_out, r.key_out})
      fits &= fits_vectors<T>(each.data, each.token_stride, each.head_stride);
    (fits ? launch_with<T, kVectorWidth<T>> : launch_with<T, 1>)(r, device, stream);
  });
}

}  // namespace awq

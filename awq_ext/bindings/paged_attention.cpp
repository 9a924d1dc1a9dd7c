// The CUDA side of kernels_py/_ops/paged_attention.py.
#include <algorithm>
#include <bit>

#include "attention/paged.h"
#include "bindings/attention.h"

namespace awq {
namespace {

// For q or k.
void check_heads_and_cache(const char* name, const Tensor& heads, const Tensor& cache) {
  expect_same_device("cache", cache, name, heads);
  expect_dtype(name, heads, {ScalarType::Half, ScalarType::BFloat16});
  if (heads.dim() != 3 || heads.size(2) % 8 != 0 || heads.size(2) < 8 || heads.size(2) > kMaxHeadSize)
    reject(name, "shape [B, H, D], with D a multiple of 8 from 8 to 256", to_string(heads.sizes()));
  checked_size("B * H", heads.size(0) * heads.size(1), Limit::kWidth);
  expect_dtype("cache", cache, {heads.scalar_type()});
  if (cache.dim() != 4 || cache.numel() == 0 || !std::has_single_bit(uint64_t(cache.size(2))) ||
      cache.size(3) != 2 * heads.size(2))
    reject("cache", "shape [pages, Hkv, a power of 2, " + std::to_string(2 * heads.size(2)) + "]",
           to_string(cache.sizes()));
  checked_size("pages", cache.size(0), Limit::kRows);
  checked_size("page size", cache.size(2), Limit::kWidth);
}

bool has_aligned_rows(const Tensor& tensor) {
  bool is_usable = has_dense_rows(tensor) && is_aligned(tensor.data_ptr());
  for (int axis = 0; axis < tensor.dim() - 1; ++axis) is_usable &= stride_of(tensor, axis) % 8 == 0;
  return is_usable;
}

int page_bits(const Tensor& cache) { return std::countr_zero(uint64_t(cache.size(2))); }

// The keys are the first half of each row, and the values the second.
CacheLayout half_of(const Tensor& cache, int half) {
  return {static_cast<uint16_t*>(cache.data_ptr()) + half * cache.size(3) / 2,
          0,
          stride_of(cache, 1),
          stride_of(cache, 2),
          vector_width(cache),
          stride_of(cache, 0)};
}

void store_paged(const Tensor& k, const Tensor& v, const Tensor& cache, const Tensor& slots) {
  expect_on_device_of("k", k, {{"v", v}, {"slots", slots}});
  check_heads_and_cache("k", k, cache);
  expect_shape("k", k, {k.size(0), cache.size(1), k.size(2)});
  expect_tensor("v", v, k.scalar_type(), k.sizes());
  expect_tensor("slots", slots, ScalarType::Long, {k.size(0)});
  expect_writable({{"cache", cache}});
  if (k.numel() == 0) return;

  const DeviceScope scope(k.get_device_index());
  Staging staging(scope);
  const Tensor held = staging.output(cache, has_aligned_rows(cache));
  const auto rows = [&](const Tensor& heads) {
    return head_rows(staging.input(heads, has_aligned_rows(heads)), staging);
  };
  launch_store_paged(
      {rows(k), rows(v), half_of(held, 0), half_of(held, 1), staging.contiguous<int64_t>(slots),
       int(k.size(0)), int(k.size(1)), int(k.size(2)), int(cache.size(0)), page_bits(cache)},
      scope.device(), scope.stream());
  staging.deliver();
}

void paged_attention(const Tensor& q, const Tensor& cache, const Tensor& table, const Tensor& lengths,
                     int64_t window, double scale, double softcap, const Tensor& out) {
  expect_on_device_of("q", q, {{"table", table}, {"lengths", lengths}, {"out", out}});
  check_heads_and_cache("q", q, cache);
  const Query query{q, lengths, {}, {}, softcap};
  query.check();
  if (query.heads() % cache.size(1) != 0)
    reject("cache", "a number of heads that divides H = " + std::to_string(query.heads()),
           std::to_string(cache.size(1)));
  expect_dtype("table", table, {ScalarType::Int});
  if (table.dim() != 2 || table.size(0) != query.batch())
    reject("table", "shape [" + std::to_string(query.batch()) + ", P]", to_string(table.sizes()));
  const int capacity = checked_size("P * page size", table.size(1) * cache.size(2), Limit::kRows);
  if (window < 1) reject("window", "1 or more", std::to_string(window));
  expect_tensor("out", out, q.scalar_type(), q.sizes());
  expect_writable({{"out", out}});
  if (q.numel() == 0) return;

  const DeviceScope scope(q.get_device_index());
  Staging staging(scope);
  const Tensor target = staging.output(out, out.is_contiguous() && is_aligned(out.data_ptr()));
  const Tensor held = staging.input(cache, has_dense_rows(cache));
  const Tensor rows = staging.input(table, has_dense_rows(table));
  Attention a = describe(query, held, target, staging);
  a.keys = half_of(held, 0), a.values = half_of(held, 1), a.capacity = capacity, a.scale = float(scale);
  const Pages pages{static_cast<const int*>(rows.data_ptr()),
                    stride_of(rows, 0),
                    int(cache.size(0)),
                    page_bits(cache),
                    int(std::min<int64_t>(window, capacity)),
                    a.heads_per_kv_head(),
                    a.kv_heads * a.blocks_per_kv_head()};
  const PagedPlan plan = plan_paged_attention(a, scope.device());
  launch_attention(a, pages, plan, staging.scratch<char>(plan.workspace_bytes(a)), new_stamp(),
                   scope.device(), scope.stream());
  staging.deliver();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {
  library.impl("store_paged", TORCH_BOX(&store_paged));
  library.impl("paged_attention", TORCH_BOX(&paged_attention));
}

}  // namespace awq

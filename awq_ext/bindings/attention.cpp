// The CUDA side of kernels_py/_ops/attention.py.
#include "bindings/attention.h"

#include <climits>
#include <cmath>

namespace awq {
namespace {

// [B, Hkv, D / width, T, width]
CacheLayout faster_transformer_keys(const Tensor& cache) {
  return {cache.data_ptr(), stride_of(cache, 0), stride_of(cache, 1), stride_of(cache, 3),
          stride_of(cache, 2)};
}

void attend(const Attention& a, Staging& staging) {
  const DeviceScope& scope = staging.scope();
  const AttentionPlan plan = plan_attention(a, scope.device());
  launch_attention(a, plan, staging.scratch<float>(plan.workspace_floats(a)), scope.device(), scope.stream());
}

void check_ring(const Query& query, const Tensor& k, const Tensor& v, const Tensor& k_cache,
                const Tensor& v_cache) {
  const std::initializer_list<Named> others = {
      {"k", k}, {"v", v}, {"k_cache", k_cache}, {"v_cache", v_cache}};
  expect_on_device_of("q", query.q, others);
  if (query.q.dim() != 3) reject("q", "shape [B, H, D]", to_string(query.q.sizes()));
  query.check();
  for (const Named& each : others) expect_dtype(each.name, each.tensor, {query.q.scalar_type()});
  const int64_t batch = query.batch(), size = query.head_size(), width = vector_width(k_cache);
  if (size % width != 0)
    reject("q", "a head size that is a multiple of " + std::to_string(width), std::to_string(size));
  query.check_cache("v_cache", v_cache);
  const int64_t kv_heads = v_cache.size(1), capacity = v_cache.size(2);
  if (capacity == 0) reject("v_cache", "room for at least one token", "0");
  expect_shape("k_cache", k_cache, {batch, kv_heads, size / width, capacity, width});
  expect_shape("k", k, {batch, kv_heads, size});
  expect_shape("v", v, {batch, kv_heads, size});
  for (const Named& cache : {Named{"k_cache", k_cache}, Named{"v_cache", v_cache}}) {
    if (batch > 0 && !has_dense_rows(cache.tensor))
      reject(cache.name, "a last axis of stride 1", std::to_string(cache.tensor.strides().back()));
  }
}

void check_rotation(int64_t size, double base, int64_t head_size) {
  if (size % 2 != 0 || size < 0 || size > head_size)
    reject("rotary_embedding_dim", "an even number from 0 to " + std::to_string(head_size),
           std::to_string(size));
  if (size > 0 && !(base > 0 && std::isfinite(base)))
    reject("rotary_base", "a finite positive number", shortly(base));
}

Tensor single_query_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& k_cache,
                              const Tensor& v_cache, std::optional<Tensor> lengths,
                              std::optional<Tensor> slopes, int64_t timestep, int64_t rotary_size,
                              double rotary_base, bool neox) {
  const Query query{q, lengths, slopes, {}, 0};
  check_ring(query, k, v, k_cache, v_cache);
  if (!lengths && (timestep < 0 || timestep > INT_MAX))
    reject("timestep", "0 to 2^31 - 1", std::to_string(timestep));
  check_rotation(rotary_size, rotary_base, query.head_size());
  expect_writable({{"k_cache", k_cache}, {"v_cache", v_cache}});

  const DeviceScope scope(q.get_device_index());
  Tensor out = scope.empty(q.sizes(), q.scalar_type());
  if (out.numel() == 0) return out;
  Staging staging(scope);
  const Tensor keys = staging.output(k_cache, true), values = staging.output(v_cache, true);
  Attention a = describe(query, values, out, staging);
  a.keys = faster_transformer_keys(keys);
  a.appends = true;
  a.token = {head_rows(k, staging),
             head_rows(v, staging),
             lengths ? 0 : int(timestep),
             int(rotary_size),
             rotary_size ? -2 * std::log2(rotary_base) / rotary_size : 0,
             neox};
  attend(a, staging);
  return out;
}

Tensor decode_attention(const Tensor& q, const Tensor& keys, const Tensor& values,
                        std::optional<Tensor> lengths, std::optional<Tensor> slopes,
                        std::optional<double> scale, std::optional<Tensor> mask, double softcap,
                        std::optional<Tensor> sinks) {
  const Query query{q, lengths, slopes, sinks, softcap};
  expect_on_device_of("q", q, {{"keys", keys}, {"values", values}});
  query.check();
  query.check_caches(keys, values);
  if (mask) {
    expect_same_device("mask", *mask, "q", q);
    expect_tensor("mask", *mask, ScalarType::Bool, {keys.size(0), keys.size(2)});
  }

  const DeviceScope scope(q.get_device_index());
  Tensor out = scope.empty(q.sizes(), q.scalar_type());
  if (out.numel() == 0) return out;
  Staging staging(scope);
  Attention a = describe(query, staging.input(values, has_dense_rows(values)), out, staging);
  a.keys = ordinary_layout(staging.input(keys, has_dense_rows(keys)));
  if (scale) a.scale = float(*scale);
  if (mask) a.mask = staging.contiguous<uint8_t>(*mask);
  attend(a, staging);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {
  library.impl("single_query_attention", TORCH_BOX(&single_query_attention));
  library.impl("decode_attention", TORCH_BOX(&decode_attention));
}

}  // namespace awq

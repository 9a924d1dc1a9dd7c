// The CUDA side of kernels_py/_ops/ring_attention.py.
#include <algorithm>

#include "bindings/attention.h"

namespace awq {
namespace {

using Optional = std::optional<Tensor>;

void expect_both_or_neither(const char* name, const Optional& tensor, const char* other_name,
                            const Optional& other) {
  if (tensor.has_value() != other.has_value())
    reject(name, std::string(other ? "a tensor" : "None") + ", like " + other_name,
           tensor ? "a tensor" : "None");
}

void check_angles(const Query& query, const Tensor& cos, const Tensor& sin) {
  expect_on_device_of("q", query.q, {{"cos", cos}, {"sin", sin}});
  expect_dtype("cos", cos, {query.q.scalar_type(), ScalarType::Float});
  if (cos.dim() != 3 || (cos.size(0) != 1 && cos.size(0) != query.batch()) || cos.size(1) != query.tokens() ||
      2 * cos.size(2) > query.head_size())
    reject("cos", "shape [B or 1, Tq, at most D / 2]", to_string(cos.sizes()));
  expect_tensor("sin", sin, cos.scalar_type(), cos.sizes());
}

Angles angles(const Tensor& tensor, Staging& staging) {
  const Tensor table = staging.input(tensor, true);
  return {table.data_ptr(), stride_of(table, 0), stride_of(table, 1), stride_of(table, 2)};
}

Tensor ring_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& keys,
                      const Tensor& values, const Tensor& starts, const Tensor& lengths, int64_t window,
                      double scale, double softcap, Optional sinks, Optional cos, Optional sin,
                      bool is_interleaved, Optional q_gain, Optional k_gain, double eps, bool adds_one) {
  const Query query{q, {}, {}, sinks, softcap};
  expect_on_device_of(
      "q", q,
      {{"k", k}, {"v", v}, {"keys", keys}, {"values", values}, {"starts", starts}, {"lengths", lengths}});
  expect_dtype("q", q, {ScalarType::Half, ScalarType::BFloat16});
  if (q.dim() != 4) reject("q", "shape [B, Tq, H, D]", to_string(q.sizes()));
  query.check();
  query.check_caches(keys, values);
  if (keys.size(2) < std::max<int64_t>(1, query.tokens()))
    reject("keys", "room for the new tokens", std::to_string(keys.size(2)));
  expect_tensor("k", k, q.scalar_type(), {query.batch(), query.tokens(), keys.size(1), query.head_size()});
  expect_tensor("v", v, q.scalar_type(), k.sizes());
  expect_tensor("starts", starts, ScalarType::Long, {query.batch()});
  expect_tensor("lengths", lengths, ScalarType::Long, {query.batch()});
  if (window < 1) reject("window", "1 or more", std::to_string(window));
  expect_both_or_neither("sin", sin, "cos", cos);
  if (cos) check_angles(query, *cos, *sin);
  expect_both_or_neither("k_gain", k_gain, "q_gain", q_gain);
  query.check_optional("q_gain", q_gain, q.scalar_type(), query.head_size());
  query.check_optional("k_gain", k_gain, q.scalar_type(), query.head_size());
  expect_writable({{"keys", keys}, {"values", values}});

  const DeviceScope scope(q.get_device_index());
  Tensor out = scope.empty(q.sizes(), q.scalar_type());
  if (out.numel() == 0) return out;
  Staging staging(scope);
  const Tensor held_keys = staging.output(keys, has_dense_rows(keys));
  Attention a = describe(query, staging.output(values, has_dense_rows(values)), out, staging);
  a.keys = ordinary_layout(held_keys);
  a.scale = float(scale);
  a.appends = a.tokens == 1 && a.cache_dtype == a.dtype;
  a.token = {head_rows(k, staging), head_rows(v, staging)};
  Ring ring{staging.contiguous<int64_t>(starts), staging.contiguous<int64_t>(lengths),
            int(std::min<int64_t>(window, a.capacity))};
  if (q_gain) {
    ring.query_gain = staging.contiguous(*q_gain), ring.key_gain = staging.contiguous(*k_gain);
    ring.eps = float(eps), ring.adds_one = adds_one;
  }
  if (cos) {
    ring.cos = angles(*cos, staging), ring.sin = angles(*sin, staging), ring.pairs = int(cos->size(2));
    ring.is_interleaved = is_interleaved, ring.has_wide_angles = cos->scalar_type() == ScalarType::Float;
  }
  const AttentionPlan plan = plan_attention(a, ring, scope.device());
  launch_attention(a, ring, plan, staging.scratch<float>(plan.workspace_floats(a)), scope.device(),
                   scope.stream());
  staging.deliver();
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {
  library.impl("ring_attention", TORCH_BOX(&ring_attention));
}

}  // namespace awq

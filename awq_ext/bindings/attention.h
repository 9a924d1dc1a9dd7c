// What the attention ops share: checking queries and caches, and describing them to the kernels.
#pragma once

#include <cmath>
#include <sstream>

#include "attention/attention.h"
#include "bindings/arguments.h"
#include "bindings/staging.h"

namespace awq {

inline std::string shortly(double number) {
  std::ostringstream text;
  text << number;
  return text.str();
}

struct Query {
  const Tensor& q;  // [B, H, D] or [B, Tq, H, D]
  std::optional<Tensor> lengths, slopes, sinks;
  double softcap;

  int64_t batch() const { return q.size(0); }
  int64_t tokens() const { return q.dim() == 4 ? q.size(1) : 1; }
  int64_t heads() const { return q.size(q.dim() - 2); }
  int64_t head_size() const { return q.size(q.dim() - 1); }

  void check() const {
    expect_any_float("q", q);
    if (q.dim() != 3 && q.dim() != 4)
      reject("q", "shape [B, H, D], or with an axis of tokens", to_string(q.sizes()));
    if (head_size() % 4 != 0 || head_size() < 4 || head_size() > kMaxHeadSize)
      reject("q", "a head size that is a multiple of 4 from 4 to 256", std::to_string(head_size()));
    check_optional("lengths", lengths, ScalarType::Int, batch());
    check_optional("alibi_slopes", slopes, ScalarType::Float, heads());
    check_optional("sinks", sinks, ScalarType::Float, heads());
    if (!(softcap >= 0 && softcap < 1e30))
      reject("softcap", "a positive number below 1e30", shortly(softcap));
    checked_size("B * H", batch() * tokens() * heads(), Limit::kWidth);
  }

  void check_optional(const char* name, const std::optional<Tensor>& tensor, ScalarType dtype,
                      int64_t length) const {
    if (!tensor) return;
    expect_same_device(name, *tensor, "q", q);
    expect_tensor(name, *tensor, dtype, {length});
  }

  void check_cache(const char* name, const Tensor& cache) const {
    if (cache.dim() != 4 || cache.size(0) != batch() || cache.size(3) != head_size())
      reject(name, "shape [" + std::to_string(batch()) + ", Hkv, T, " + std::to_string(head_size()) + "]",
             to_string(cache.sizes()));
    if (cache.size(1) == 0 || heads() % cache.size(1) != 0)
      reject(name, "a number of heads that divides H = " + std::to_string(heads()),
             std::to_string(cache.size(1)));
    checked_size("T", cache.size(2), Limit::kWidth);
  }

  // In the ordinary layout.
  void check_caches(const Tensor& keys, const Tensor& values) const {
    expect_dtype("keys", keys, {q.scalar_type(), ScalarType::Byte});
    expect_dtype("values", values, {keys.scalar_type()});
    check_cache("keys", keys);
    expect_shape("values", values, keys.sizes());
  }
};

inline int64_t vector_width(const Tensor& tensor) { return 16 / tensor.element_size(); }

inline HeadRows head_rows(const Tensor& tensor, Staging& staging) {
  const Tensor rows = staging.input(tensor, has_dense_rows(tensor));
  const int head_axis = int(rows.dim()) - 2;
  return {rows.data_ptr(), stride_of(rows, 0), head_axis == 2 ? stride_of(rows, 1) : 0,
          stride_of(rows, head_axis)};
}

// [B, Hkv, T, D]
inline CacheLayout ordinary_layout(const Tensor& cache) {
  return {cache.data_ptr(), stride_of(cache, 0), stride_of(cache, 1), stride_of(cache, 2),
          vector_width(cache)};
}

// All but the keys, and new tokens.
inline Attention describe(const Query& query, const Tensor& values, const Tensor& out, Staging& staging) {
  Attention a{int(query.batch()),  int(query.tokens()),    int(query.heads()),
              int(values.size(1)), int(query.head_size()), int(values.size(2))};
  a.dtype = engine_dtype(query.q.scalar_type());
  a.cache_dtype = engine_dtype(values.scalar_type());
  a.query = head_rows(query.q, staging);
  a.values = ordinary_layout(values);
  if (query.lengths) a.lengths = staging.contiguous<int>(*query.lengths);
  if (query.slopes) a.slopes = staging.contiguous<float>(*query.slopes);
  if (query.sinks) a.sinks = staging.contiguous<float>(*query.sinks);
  a.scale = float(1 / std::sqrt(a.head_size));
  a.softcap = float(query.softcap);
  a.out = out.data_ptr();
  return a;
}

}  // namespace awq
